"""Opens one bone's stored results in the Slicer module's session."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from cranioshape.completion import restoration
from cranioshape.completion.estimate import NoDefectError
from cranioshape.completion.model import CompletionModel
from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.completion.surfaces import extract_component_surfaces
from cranioshape.geometry.mesh import concatenate_meshes
from cranioshape.geometry.overlap import compute_dice
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.volume import Volume
from cranioshape.jobs import implant_session as session
from cranioshape.jobs.implant_stages import PreparedBone, complete_bone
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.errors import InputError
from cranioshape.schema.implant_inputs import ImplantInputs
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.storage.implant_result import StoredImplant, read_stored_implant, read_stored_mask

_MIN_SAME_BONE_DICE = 0.99


def _is_same_bone(mask: Volume, stored_mask: Volume) -> bool:
    """Tolerate another voxel order, as Slicer and the command read some files differently."""
    stored_mask = stored_mask.crop_to_foreground()
    resampled_kji = resample_volume(mask, stored_mask.grid).array_kji > 0.5
    return compute_dice(resampled_kji, stored_mask.array_kji) >= _MIN_SAME_BONE_DICE


def _restore_reconstruction(
    directory: Path,
    stored: StoredImplant,
    settings: ImplantSettings,
    prepared: PreparedBone,
    model: CompletionModel,
) -> Reconstruction:
    surface, mask = stored.surface, prepared.bone.mask
    if stored.bone_mask is None:
        is_same_bone = session.is_surface_seated(prepared, surface, stored.std_mm)
    else:
        is_same_bone = mask is stored.bone_mask or _is_same_bone(mask, stored.bone_mask)
    if not is_same_bone:
        raise InputError("the selected inputs give another bone")
    if stored.settings.design.through:  # then only the mask holds the estimate before bending
        missing = read_stored_mask(directory / "missing_bone.nrrd")
        surface = concatenate_meshes(extract_component_surfaces(missing))
        with suppress(NoDefectError):
            reconstruction = complete_bone(prepared, settings, model)
            if restoration.is_similar(reconstruction, surface):
                return reconstruction
    return session.restore_surface(prepared, surface, settings, model)


def open_result(request: requests.OpenResult) -> requests.OpenedResult:
    directory, selected = request.directory, request.selected_settings
    stored = read_stored_implant(directory)
    settings = replace(stored.settings, unit="mm", weights_path=selected.weights_path)

    def open_with(inputs: ImplantInputs, settings: ImplantSettings) -> requests.OpenedResult:
        restore = partial(_restore_reconstruction, directory, stored, settings)
        prepared, reconstruction = session.start_session(stored.name, inputs, settings, restore)
        sample, ijk_to_lps = stored.source_sample, prepared.bone.mask.ijk_to_mm
        return requests.OpenedResult(
            name=stored.name,
            bone_mask=None if inputs is request.selected_inputs else stored.bone_mask,
            settings=settings,
            estimate=session.describe_estimate(prepared, reconstruction),
            source_name=stored.source_name,
            source_sample=(sample, restoration.voxelise_surface(sample, ijk_to_lps))
            if sample
            else None,
        )

    if request.selected_inputs:
        with suppress(InputError):
            return open_with(request.selected_inputs, replace(settings, segment=selected.segment))
    if stored.bone_mask is None or stored.needs_original_input:
        cause = (
            "has guides or checks that need more than bone.nrrd"
            if stored.bone_mask
            else "has no bone"
        )
        raise InputError(
            f"{directory}: {cause}. Choose the bone and any regions that it was made from, and "
            "open it again."
        )
    return open_with(
        ImplantInputs(stored.bone_mask), replace(settings, threshold_hu=None, margin_mm=0.0)
    )
