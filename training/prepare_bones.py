"""Build an anatomy's atlas, and resample its training bones into that frame."""

from pathlib import Path

import numpy as np
from scipy import ndimage
from tqdm import tqdm

from cranioshape.atlas.anatomy import ANATOMIES, SPACING_MM, Anatomy
from cranioshape.atlas.registration import register_to_atlas
from cranioshape.atlas.volumes import ATLAS_SPACING_MM, load_atlas
from cranioshape.geometry.resampling import compute_occupancy, resample_volume
from cranioshape.geometry.transforms import build_affine, get_scale_factor
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.bones import collect_bone_inputs
from cranioshape.jobs.bone_inputs import read_bone
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.segmentation.separation import compute_watershed
from training import prepare_vault
from training.data_files import (
    get_data_directory,
    get_extracranial_path,
    list_complete_training_paths,
    save_mask,
)

_TOP_MARGIN_MM = 13.0
_ATLAS_ITERATION_COUNT = 3
_EARLY_ITERATION_BONE_COUNT = 26


def _list_training_paths(anatomy: Anatomy) -> list[Path]:
    incomplete = (get_data_directory() / f"{anatomy.name}s/incomplete").glob("*.nrrd")
    return list_complete_training_paths(anatomy.name) + sorted(incomplete)


def _read_cropped_mask(path: Path) -> Volume:
    with prefix_input_errors(path):
        return read_bone(path).mask.crop_to_foreground()


def _build_atlas(bones: list[Volume], poses: list[np.ndarray], anatomy: Anatomy) -> np.ndarray:
    """Average the bones and their mirror images, centred on the grid at their mean size."""
    grid = Grid.create_centred(tuple(side // 2 + 8 for side in anatomy.shape_kji), ATLAS_SPACING_MM)

    def compute_mean_occupancy(transform: np.ndarray) -> np.ndarray:
        transformed_bones = [
            bone.apply_transform(transform @ pose) for bone, pose in zip(bones, poses, strict=True)
        ]
        occupancy = np.mean(
            [compute_occupancy(bone, grid).array_kji for bone in transformed_bones], 0
        )
        return (occupancy + occupancy[..., ::-1]) / 2

    to_mean_size = build_affine(
        np.eye(3) / np.exp(np.mean(np.log([get_scale_factor(pose) for pose in poses])))
    )
    mean_points_mm = Volume(
        compute_mean_occupancy(to_mean_size) > 0.15, grid.ijk_to_mm
    ).get_foreground_points_mm()
    shift_mm = -(mean_points_mm.min(0) + mean_points_mm.max(0)) / 2
    # The network's grid may crop the teeth, but never the top of a tall vault.
    max_z_mm = SPACING_MM * anatomy.shape_kji[0] / 2 - _TOP_MARGIN_MM
    shift_mm[2] = min(shift_mm[2], max_z_mm - mean_points_mm[:, 2].max())
    return compute_mean_occupancy(build_affine(np.eye(3), shift_mm) @ to_mean_size)


def find_extracranial_bone(mask_kji: np.ndarray) -> np.ndarray:
    """Return the mandible and the spine of a skull mask on the atlas's fine grid."""
    skull = Volume(mask_kji, Grid.create_centred(mask_kji.shape, SPACING_MM / 2).ijk_to_mm)
    x_mm, y_mm, z_mm = skull.get_foreground_points_mm().T
    lateral_mm = np.abs(x_mm)
    is_ramus = (z_mm < -72) & (lateral_mm > 37) & (y_mm > -40) & (y_mm < -4)
    is_spine = (z_mm < -82) & (y_mm > -10)
    is_cranium = (z_mm > -47) | (y_mm < -45) & (z_mm > -82)
    is_cranium |= (z_mm > -64) & ((lateral_mm < 32) | (y_mm > 4))
    seeds = np.select([is_ramus | is_spine, is_cranium], [2, 1]).astype(np.uint8)
    # The blurred mask is lowest at thin bridges, such as those across a joint.
    blurred_kji = ndimage.gaussian_filter(mask_kji.astype(np.float32), 1.5)
    labels_kji = compute_watershed(mask_kji, blurred_kji, seeds)
    # A condyle that the scan cuts off has no seed, and touches nothing.
    return mask_kji & (labels_kji != 1)


def _resample_bones(
    source_paths: dict[Path, Path], atlas_kji: np.ndarray, anatomy: Anatomy
) -> None:
    fine_grid = Grid.create_centred(
        tuple(2 * side + 16 for side in anatomy.shape_kji), SPACING_MM / 2
    )
    for output_path, path in tqdm(source_paths.items(), "Bones"):
        bone = _read_cropped_mask(path)
        alignment = register_to_atlas(bone, atlas_kji, anatomy.search)
        mask_kji = (
            resample_volume(bone.apply_transform(alignment.lps_to_atlas), fine_grid).array_kji > 0.5
        )
        save_mask(output_path, mask_kji)
        if anatomy.name == "skull":
            save_mask(get_extracranial_path(output_path), find_extracranial_bone(mask_kji))


def prepare_custom_bones(
    anatomy_name: str, prepared_directory: Path, bones_directory: Path
) -> None:
    """Resample the bones in `bones_directory` into the pretrained atlas, which stays unchanged."""
    source_paths = {
        prepared_directory / anatomy_name / f"complete/{stem}.npy.xz": path
        for stem, path in collect_bone_inputs([bones_directory]).items()
    }
    _resample_bones(source_paths, load_atlas(anatomy_name), ANATOMIES[anatomy_name])


def prepare_default_bones(anatomy_name: str, prepared_directory: Path) -> None:
    anatomy = ANATOMIES[anatomy_name]
    paths = _list_training_paths(anatomy)
    bones = [_read_cropped_mask(path) for path in paths if path.parent.name == "complete"]
    # The headers of these data sets put every bone roughly upright.
    poses = [
        build_affine(np.eye(3), -bone.get_foreground_points_mm(8000).mean(0)) for bone in bones
    ]
    atlas_kji = _build_atlas(bones, poses, anatomy)
    for remaining_count in tqdm(range(_ATLAS_ITERATION_COUNT)[::-1], "Atlas"):
        bone_count = _EARLY_ITERATION_BONE_COUNT if remaining_count else len(bones)
        poses = [
            register_to_atlas(bone, atlas_kji, anatomy.search).lps_to_atlas
            for bone in bones[:bone_count]
        ]
        atlas_kji = _build_atlas(bones[:bone_count], poses, anatomy)
    directory = prepared_directory / anatomy.name
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / "atlas.npy", atlas_kji.astype(np.float16))
    source_paths = {directory / path.parent.name / f"{path.stem}.npy.xz": path for path in paths}
    _resample_bones(source_paths, atlas_kji, anatomy)
    if anatomy_name == "skull":
        prepare_vault.prepare_vault_prior(prepared_directory)
