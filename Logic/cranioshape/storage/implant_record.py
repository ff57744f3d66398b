"""The record that identifies an implant's results by their inputs."""

from collections.abc import Mapping

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.volume import Volume
from cranioshape.storage.hashing import hash_geometry
from cranioshape.storage.record import Job, Record

REMOVED_ROLE, FILLED_ROLE, REFERENCE_ROLE = "region to remove", "region to fill", "reference"
CORRECTED_ROLE, EDITED_ROLE = "corrected bone", "edited segment"


def create_implant_record(
    bone: Mesh | Volume | str,
    anatomy_name: str,
    other_inputs: Mapping[str, Mesh | Volume | str | None],
) -> Record:
    """Identify an implant by its inputs, so that a run with other settings replaces it.

    Args:
        bone: The CT, mask or mesh, before any region is removed, or its `hash_geometry`.
        anatomy_name: Part of the identity, as one CT holds both bones.
        other_inputs: By role: `REMOVED_ROLE`, `FILLED_ROLE`, `REFERENCE_ROLE` and `CORRECTED_ROLE`.
    """
    hashes = {
        role: value if isinstance(value, str) else hash_geometry(value)
        for role, value in {anatomy_name: bone, **other_inputs}.items()
        if value is not None
    }
    return Record(Job.IMPLANT, hashes)
