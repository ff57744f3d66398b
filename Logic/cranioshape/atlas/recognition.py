"""Classification of a bone by its overlap with each atlas."""

from cranioshape.atlas.anatomy import ANATOMIES
from cranioshape.atlas.midline import centre_on_midline
from cranioshape.atlas.registration import AtlasRegistration, register_to_atlas
from cranioshape.atlas.volumes import load_atlas
from cranioshape.geometry.volume import Volume
from cranioshape.schema.errors import InputError

# A single ramus exceeds the minimum; the other bone or a solid head does not.
_MIN_OVERLAP, _CONFIDENT_OVERLAP = 0.18, 0.42


def recognize_anatomy(bone_lps: Volume, anatomy_name: str | None) -> tuple[str, AtlasRegistration]:
    """Return the name of the anatomy that the mask `bone_lps` matches best, and its registration.

    Args:
        anatomy_name: The only anatomy to try, if it is known.
    """
    names = [anatomy_name] if anatomy_name else list(ANATOMIES)
    registrations = {}
    for name in names:
        registrations[name] = register_to_atlas(bone_lps, load_atlas(name), ANATOMIES[name].search)
        if registrations[name].overlap >= _CONFIDENT_OVERLAP:
            break
    else:
        for name in names:
            search = ANATOMIES[name].fallback_search
            fallback = register_to_atlas(bone_lps, load_atlas(name), search)
            if fallback.overlap > search.min_overlap_ratio * registrations[name].overlap:
                registrations[name] = fallback
    name, registration = max(registrations.items(), key=lambda item: item[1].overlap)
    if registration.overlap < _MIN_OVERLAP:
        raise InputError(
            f"does not look like a {' or a '.join(names)}; check the mask and its voxel size"
        )
    if ANATOMIES[name].has_cranial_cavity:
        registration = centre_on_midline(bone_lps, registration, load_atlas(name).shape)
    return name, registration
