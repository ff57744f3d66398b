"""The bone to complete, from a CT, a label map or a mesh."""

from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from cranioshape.atlas.anatomy import ANATOMIES, Anatomy
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.repair import describe_mesh_defects, fill_small_holes
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import has_interior, voxelise_shells
from cranioshape.io.annotated import get_reader_notes, get_slice_spacings_mm, get_stated_unit
from cranioshape.io.bones import infer_unit_mm
from cranioshape.io.files import BONE_MARGIN_MM
from cranioshape.io.intensity import SOFT_TISSUE_HU, estimate_calibration
from cranioshape.io.segments import extract_label_mask
from cranioshape.runtime.memory import release_free_memory
from cranioshape.schema.bone_annotations import (
    BoneChange,
    BoneNote,
    BoneNoteCode,
)
from cranioshape.schema.errors import InputError
from cranioshape.segmentation.ct import LabelledCt, extract_bone, label_ct
from cranioshape.segmentation.fill_region import FillRegion
from cranioshape.segmentation.findings import Findings
from cranioshape.segmentation.metal import METAL_HU
from cranioshape.segmentation.open_meshes import inspect_closure
from cranioshape.segmentation.planned_cut import PlannedCut

_MESH_SPACING_MM = 0.5
_MESH_SIZE_RANGE_MM = (40.0, 450.0)
_GRID_SIZE_RANGE_MM = (2.0, 3000.0)
_SAMPLES_PER_VOXEL_FACE = 2


@dataclass(frozen=True)
class Bone:
    mask: Volume
    """Boolean, on the input's whole grid; at 0.5 mm with a margin for a mesh."""
    occupancy: Volume | None = None
    """From 0 to 1 on the mask's voxels, cropped. The surface lies at 0.5. None for a label map."""
    ct: Volume | None = None
    """In Hounsfield units."""
    changes: tuple[BoneChange, ...] = ()
    notes: tuple[BoneNote, ...] = ()
    findings: Findings = field(default_factory=Findings, kw_only=True)
    fill_region: FillRegion | None = None
    """Where bone was removed, or is stated to be missing."""
    cut_face_lps_mm: np.ndarray | None = None
    """(N, 3): the voxels of the remaining bone that a removal exposed."""
    planned_cut: PlannedCut | None = None
    slice_spacings_mm: Volume | None = None
    """(K, 1, 1) on the mask's slices: the scan's own spacing, which may be uneven."""

    @property
    def is_resected(self) -> bool:
        return self.cut_face_lps_mm is not None

    @property
    def is_restricted(self) -> bool:
        """Whether only `fill_region` is to be filled."""
        return self.fill_region is not None and self.fill_region.is_exclusive

    @property
    def is_modified(self) -> bool:
        """Whether `mask` was segmented or cut, so that the user does not have it already."""
        return self.ct is not None or self.is_resected


def _compute_mesh_occupancy(mesh: Mesh, mask: Volume) -> Volume:
    """Set the voxels beside the surface from their distance to it. `mask` gives the sign."""
    sample_count = _SAMPLES_PER_VOXEL_FACE * mesh.triangle_areas.sum() / _MESH_SPACING_MM**2
    points_mm, normals = mesh.sample_surface(int(sample_count), np.random.default_rng(0))
    cells_kji, offsets_kji = np.divmod(mask.grid.to_indices_kji(points_mm), 1)
    normals_kji, shape_kji = normals[:, ::-1].astype(np.float32), mask.array_kji.shape
    heights = np.einsum("nd,nd->n", offsets_kji.astype(np.float32), normals_kji)
    cells = np.ravel_multi_index(tuple(cells_kji.astype(int).T), shape_kji)
    corners_kji = list(product((0, 1), repeat=3))
    corner_strides = np.ravel_multi_index(tuple(np.transpose(corners_kji)), shape_kji)
    # Where shells overlap, a surface runs through solid bone.
    is_exposed = ~np.all([mask.array_kji.take(cells + stride) for stride in corner_strides], 0)
    cells, normals_kji, heights = cells[is_exposed], normals_kji[is_exposed], heights[is_exposed]
    # A voxel with no sample beside it counts as a whole voxel away.
    sums, counts = (np.full(mask.array_kji.size, 1e-3, np.float32) for _ in range(2))
    for corner_kji, stride in zip(corners_kji, corner_strides, strict=True):
        flat_indices = cells + stride
        np.add.at(
            sums, flat_indices, np.abs(normals_kji @ np.array(corner_kji, np.float32) - heights)
        )
        np.add.at(counts, flat_indices, np.float32(1))
    sums /= counts
    occupancy_kji = sums.clip(1e-3, 1, out=sums).reshape(shape_kji)
    np.negative(occupancy_kji, out=occupancy_kji, where=~mask.array_kji)
    occupancy_kji += 1
    occupancy_kji /= 2
    return Volume(occupancy_kji, mask.ijk_to_mm)


def _voxelise_bone_mesh(mesh: Mesh, unit: str | None) -> Bone:
    size = np.ptp(mesh.get_corners()[0], axis=0).max()
    unit_mm = infer_unit_mm(mesh, unit)
    if not _MESH_SIZE_RANGE_MM[0] < size * unit_mm < _MESH_SIZE_RANGE_MM[1]:
        is_stated = get_stated_unit(mesh) is not None
        unit = unit or (f"the unit that it states, {unit_mm:g} mm" if is_stated else "mm or m")
        raise InputError(
            f"is {size:.3g} across, so is no skull or mandible in {unit}; "
            "scale it, or give the command its --unit"
        )
    mesh, mesh_defects = fill_small_holes(mesh.apply_transform(build_affine(unit_mm * np.eye(3))))
    mask = voxelise_shells(mesh, Grid.from_points(mesh.vertices, _MESH_SPACING_MM, BONE_MARGIN_MM))
    occupancy = _compute_mesh_occupancy(
        mesh, mask.crop(mask.grid.get_bounding_box(mesh.vertices, 1))
    )
    is_watertight, notes, findings = has_interior(mesh), [], Findings()
    if unit_mm != 1:
        notes.append(BoneNote(BoneNoteCode.MESH_SCALED, unit_mm))
    if any(mesh_defects.values()):
        is_filled = is_watertight and mesh_defects["holes"]
        code = BoneNoteCode.MESH_HOLES_FILLED if is_filled else BoneNoteCode.MESH_DEFECTS
        notes.append(BoneNote(code, detail=describe_mesh_defects(mesh_defects)))
    if not is_watertight:
        interpolated_mm, note = inspect_closure(mesh, mask)
        findings = Findings(interpolated_mm=interpolated_mm)
        notes.append(note)
    return Bone(mask, occupancy, notes=tuple(notes), findings=findings)


@dataclass(frozen=True)
class CtSegmenter:
    """Segments any bone of one CT."""

    ct: Volume
    """In Hounsfield units."""
    labelled: LabelledCt
    notes: tuple[BoneNote, ...]

    def segment(self, anatomy: Anatomy | None) -> Bone:
        """Return `anatomy`, or by default the bone by which the head was located."""
        occupancy, changes, findings = extract_bone(
            self.labelled, anatomy or self.labelled.pose.anatomy
        )
        release_free_memory()
        mask = Volume(occupancy.array_kji > 0.5, occupancy.ijk_to_mm).crop_to_grid(self.ct.grid)
        return Bone(mask, occupancy, self.ct, tuple(changes), self.notes, findings=findings)


def _list_reader_notes(values: Volume) -> tuple[BoneNote, ...]:
    texts = get_reader_notes(values)
    return tuple(BoneNote(BoneNoteCode.INPUT_HEADER, detail=text) for text in texts)


def create_ct_segmenter(
    image: Volume, anatomy: Anatomy | None, threshold: float | None
) -> CtSegmenter | None:
    """Return None if `image` is no CT. `threshold` is on its own scale, as a viewer displays it."""
    size_mm = (image.grid.spacing_kji_mm * image.array_kji.shape).max()
    if not _GRID_SIZE_RANGE_MM[0] <= size_mm < _GRID_SIZE_RANGE_MM[1]:
        raise InputError(f"is {size_mm:.3g} mm across, so is no head; correct its voxel size")
    if image.array_kji.dtype == bool or (calibration := estimate_calibration(image)) is None:
        return None
    threshold_hu = None
    if threshold is not None:
        min_value, max_value = calibration.convert_from_hu(np.array([2 * SOFT_TISSUE_HU, METAL_HU]))
        if not min_value <= threshold < max_value:
            scale = "HU" if calibration.is_identity else "on this image's own scale"
            raise InputError(
                f"the threshold must be from {min_value:.5g} to {max_value:.5g} {scale}, "
                f"not {threshold:g}"
            )
        threshold_hu = float(calibration.convert_to_hu(threshold))
    ct = image if calibration.is_identity else calibration.convert_volume(image)
    notes = _list_reader_notes(image)
    if not calibration.is_identity:
        notes += (BoneNote(BoneNoteCode.INTENSITY_CALIBRATED, detail=calibration.describe()),)
    return CtSegmenter(ct, label_ct(ct, anatomy, threshold_hu), notes)


def segment_bone(
    values: Mesh | Volume,
    anatomy_name: str | None = None,
    segment: str | None = None,
    threshold_hu: float | None = None,
    unit: str | None = "mm",
) -> Bone:
    """Segment a CT, voxelise a mesh, or select a label of a label map.

    Args:
        anatomy_name: The bone to take from a CT; the skull, if it holds one, when None.
        segment: The value to take from a label map that has several.
        threshold_hu: The level of the bone's surface, in the CT's own values; found locally
            when None.
        unit: A mesh's; mm or m, by its size, when None.
    """
    if isinstance(values, Mesh):
        return _voxelise_bone_mesh(values, unit)
    anatomy = ANATOMIES[anatomy_name] if anatomy_name else None
    if segmenter := create_ct_segmenter(values, anatomy, threshold_hu):
        return replace(segmenter.segment(anatomy), slice_spacings_mm=get_slice_spacings_mm(values))
    mask = values if values.array_kji.dtype == bool else extract_label_mask(values, segment)
    return Bone(mask, notes=_list_reader_notes(values))
