"""The outer surface of the body in a CT, an MRI or a label map."""

import numpy as np
from scipy import ndimage

from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.meshing import extract_contour, smooth_mesh
from cranioshape.geometry.morphology import ConnectedComponents, dilate, erode
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.intensity import SOFT_TISSUE_HU, estimate_calibration
from cranioshape.schema.errors import InputError

_SPACING_MM, _MAX_VOXEL_COUNT = 1.25, 16e6
_AIR_HU = -1000.0
# A table or a head holder is thinner than this sphere, and reaches farther from the head than the
# ears and the nose do.
_CORE_RADIUS_MM, _MAX_PROTRUSION_MM = 5.0, 30.0
# Air that this sphere cannot reach from outside, as in the nose or the ear, counts as body.
_PROBE_RADIUS_MM = 5.0
# Of the median of an MR image's tissue. The skin is darker than that, and coils fade at the neck.
_MR_SKIN_FRACTION = 0.6
# Over this depth the section of a round surface doubles at least, and that of a flat face does not.
_FLAT_FACE_DEPTH_MM, _FLAT_FACE_RATIO = 3.0, 0.62
_MIN_FLAT_COSINE, _MIN_FLAT_AREA_MM2 = 0.9994, 800.0
_MAX_STEPLESS_SPACING_MM = 2.0
_MIN_TISSUE_FRACTION = 0.55
_MIN_BODY_MM3 = 1e4
_MIN_BODY_TO_BONE_RATIO, _MIN_COVERED_BONE_FRACTION = 1.5, 0.7


def _estimate_mr_levels(samples: np.ndarray) -> tuple[float, float]:
    """Return the values of air and of skin, by iterative thresholding (Ridler and Calvard)."""
    samples = samples.clip(max=np.quantile(samples, 0.99))
    air, tissue = samples.min(), samples.max()
    if air == tissue:
        raise InputError("shows no head: its voxels have nearly all the same value")
    for _ in range(10):
        is_tissue = samples > air + _MR_SKIN_FRACTION / 2 * (tissue - air)
        air, tissue = np.median(samples[~is_tissue]), np.median(samples[is_tissue])
    return float(air), float(air + _MR_SKIN_FRACTION * (tissue - air))


def _estimate_levels(image: Volume) -> tuple[float, float, bool]:
    """Return the values of air and of skin, and whether `image` is an MRI."""
    if calibration := estimate_calibration(image):
        air, skin = calibration.convert_from_hu(np.array([_AIR_HU, SOFT_TISSUE_HU]))
        return float(air), float(skin), False
    samples = image.array_kji[::2, ::3, ::3].astype(np.float32)
    samples = samples[np.isfinite(samples)]
    foreground = samples[samples > samples.min(initial=np.inf)]
    if not len(foreground):
        raise InputError("shows no head: its voxels have all the same value")
    if (foreground[1:] == foreground[:-1]).mean() > 0.7:  # a label map is piecewise constant
        return float(samples.min()), float(foreground.min()), False
    return *_estimate_mr_levels(samples), True


def _count_padding_slices(tissue: np.ndarray, spacing_mm: float) -> int:
    """Return the first index along axis 0 after a flat face, or 0 if the body begins gradually."""
    start = int(tissue.any((1, 2)).argmax())
    inner_index = start + 1 + max(2, round(_FLAT_FACE_DEPTH_MM / spacing_mm))
    if not start or inner_index >= len(tissue):
        return 0
    outer_area, inner_area = (
        ndimage.binary_fill_holes(tissue[index]).sum() for index in (start + 1, inner_index)
    )
    return start + 1 if outer_area > _FLAT_FACE_RATIO * inner_area else 0


def _crop_padding(occupancy: Volume) -> Volume:
    """Remove the empty slices beyond each flat face, where the scan ended before it was padded."""
    tissue_kji, box = occupancy.array_kji > 0.5, []
    for axis, spacing_mm in enumerate(occupancy.grid.spacing_kji_mm):
        tissue = np.moveaxis(tissue_kji, axis, 0)
        start, end = (_count_padding_slices(each, spacing_mm) for each in (tissue, tissue[::-1]))
        box.append(slice(start, len(tissue) - end))
    return Volume(occupancy.array_kji[tuple(box)], occupancy.grid.crop(tuple(box)).ijk_to_mm)


def _compute_occupancy(image: Volume, air: float, skin: float, min_spacing_mm: float) -> Volume:
    """Return the fraction of tissue in each voxel of a grid with the axes and ends of `image`."""
    values_kji = np.subtract(image.array_kji, np.float32(air), dtype=np.float32)
    values_kji /= np.float32(skin - air)
    np.fmax(values_kji, 0, out=values_kji).clip(0, 1, out=values_kji)  # NaN becomes air
    occupancy = _crop_padding(Volume(values_kji, image.ijk_to_mm))
    extents_mm = (np.array(occupancy.array_kji.shape) - 1) * image.grid.spacing_kji_mm
    spacing_mm = max(min_spacing_mm, (extents_mm.prod() / _MAX_VOXEL_COUNT) ** (1 / 3))
    grid = occupancy.grid.resize(spacing_mm)
    if min(grid.shape_kji) <= 8:
        raise InputError(f"is only {extents_mm.min():.3g} mm across, too little for a head")
    return resample_volume(occupancy, grid)


def _select_largest_component(mask_kji: np.ndarray) -> np.ndarray:
    components = ConnectedComponents(mask_kji)
    return components.build_mask(components.sizes == components.sizes.max())


def _find_supports(tissue_kji: np.ndarray, spacing_mm: float) -> np.ndarray:
    """Return the mask of tables, holders and tubes in a CT, with whatever else is far and thin."""
    radius = round(_CORE_RADIUS_MM / spacing_mm)
    eroded_kji = erode(tissue_kji, radius)
    head_kji = _select_largest_component(eroded_kji)
    near_kji = dilate(head_kji, radius + round(_MAX_PROTRUSION_MM / spacing_mm))
    thin_parts = ConnectedComponents(tissue_kji & ~dilate(eroded_kji & near_kji, radius + 1))
    return thin_parts.build_mask(thin_parts.compute_fractions_in(~near_kji) > 0)


def _fill_air_spaces(tissue_kji: np.ndarray, spacing_mm: float) -> np.ndarray:
    """Return the largest solid that `tissue_kji` encloses."""
    radius = round(_PROBE_RADIUS_MM / spacing_mm)
    # The airway opens on a face of the grid. Only the surrounding air reaches its edges.
    indices: tuple[np.ndarray, ...] = np.indices(tissue_kji.shape, sparse=True)
    k, j, i = (~np.isin(index, (0, index.max())) for index in indices)
    is_edge_kji = ~((k & j) | (k & i) | (j & i))
    air_spaces = ConnectedComponents(~dilate(tissue_kji, radius))
    outside_kji = dilate(
        air_spaces.build_mask(air_spaces.compute_fractions_in(is_edge_kji) > 0), radius
    )
    for _ in range(2 * radius):  # into the creases of the skin
        outside_kji = dilate(outside_kji, 1) & ~tissue_kji
    # The sphere does not fit between the body and a face of the grid that it nearly touches.
    is_margin_kji = np.ones_like(tissue_kji)
    is_margin_kji[(slice(radius, -radius),) * 3] = False
    gaps = ConnectedComponents(is_margin_kji & ~tissue_kji)
    outside_kji |= gaps.build_mask(gaps.compute_fractions_in(outside_kji) > 0)
    return _select_largest_component(~outside_kji)


def _find_flat_faces(skin_mm: Mesh, grid: Grid) -> np.ndarray:
    """Return the (F,) mask of wide planes along `grid`, where the field of view ends."""
    plane_normals = normalize_vectors(np.linalg.inv(grid.ijk_to_mm)[:3, :3])
    is_flat = np.abs(skin_mm.triangle_normals @ plane_normals.T).max(1) > _MIN_FLAT_COSINE
    flat_mm = skin_mm.select_triangles(is_flat)
    areas_mm2 = np.bincount(flat_mm.component_labels, flat_mm.triangle_areas)
    # The last slice that touches a round head gives a smaller plane.
    min_area_mm2 = _MIN_FLAT_AREA_MM2 * max(1, grid.spacing_kji_mm.max())
    is_flat[is_flat.copy()] = areas_mm2[flat_mm.component_labels] > min_area_mm2
    return is_flat


def _covers_bone(body: Volume, bone: Volume) -> bool:
    is_inside = interpolate_volume(body, bone.get_foreground_points_mm(2000)) > 0.5
    is_larger = body.foreground_mm3 > _MIN_BODY_TO_BONE_RATIO * bone.foreground_mm3
    return bool(is_larger and is_inside.mean() > _MIN_COVERED_BONE_FRACTION)


def segment_body(
    image: Volume, min_spacing_mm: float = _SPACING_MM, bone: Volume | None = None
) -> tuple[Volume, np.ndarray]:
    """Return the occupancy of the largest body, without air spaces, and where supports touch it.

    Args:
        bone: A mask that the body must contain. Without it, a dry bone can pass for a body.

    Raises:
        InputError: `image` shows no body, or only bone.
    """
    air, skin, is_mr = _estimate_levels(image)
    occupancy = _compute_occupancy(image, air, skin, min_spacing_mm)
    values_kji, grid = occupancy.array_kji, occupancy.grid
    spacing_mm = float(grid.spacing_kji_mm.mean())
    # Isolated noise must not seal the air around an MRI.
    tissue_kji = ndimage.uniform_filter(values_kji, 3) > 0.5 if is_mr else values_kji > 0.5
    support_kji = np.zeros_like(tissue_kji) if is_mr else _find_supports(tissue_kji, spacing_mm)
    body_kji = _fill_air_spaces(tissue_kji & ~support_kji, spacing_mm)
    if (
        body_kji.all()
        or body_kji.sum() * grid.voxel_mm3 < _MIN_BODY_MM3
        or (not is_mr and tissue_kji[body_kji].mean() < _MIN_TISSUE_FRACTION)
        or (bone is not None and not _covers_bone(Volume(body_kji, grid.ijk_to_mm), bone))
    ):
        raise InputError("shows no skin; give a CT, an MRI or a label map of the whole head")

    values_kji[support_kji | ~dilate(body_kji, 2)] = 0
    values_kji[erode(body_kji, 2) | (body_kji & ~tissue_kji)] = 1
    slice_spacing_mm = image.grid.spacing_kji_mm.max()
    sigma_mm = max(0.6 * spacing_mm, 0.4 * slice_spacing_mm)
    values_kji = ndimage.gaussian_filter(values_kji, sigma_mm / grid.spacing_kji_mm, mode="nearest")
    return Volume(values_kji, grid.ijk_to_mm), support_kji & dilate(body_kji, 1)


def extract_skin(
    image: Volume, min_spacing_mm: float = _SPACING_MM, bone: Volume | None = None
) -> Mesh:
    """Return the skin of the largest body in `image`, in mm, without inner surfaces.

    The surface is open where the image ends, and where a support touches the body.

    Raises:
        InputError: `image` shows no body, or only bone.
    """
    body, contact_kji = segment_body(image, min_spacing_mm, bone)
    skin_mm = extract_contour(body)
    # Inside the rim of a contact lies the support's far side, which is thereby cut off too.
    rim_kji = dilate(contact_kji, 2)
    indices_kji = body.grid.to_indices_kji(skin_mm.triangle_centres).round().astype(int)
    is_removed = rim_kji[*indices_kji.T] | _find_flat_faces(skin_mm, image.grid)
    skin_mm = skin_mm.select_triangles(~is_removed).extract_largest_component()
    spacing_mm, slice_spacing_mm = body.grid.spacing_kji_mm.mean(), image.grid.spacing_kji_mm.max()
    if slice_spacing_mm <= _MAX_STEPLESS_SPACING_MM:
        return skin_mm
    return smooth_mesh(skin_mm, 0.1 * (spacing_mm / slice_spacing_mm) ** 2, iterations=60)
