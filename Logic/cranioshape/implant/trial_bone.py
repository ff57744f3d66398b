"""A printable model of the bone around the implants, for a trial fit."""

import numpy as np

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.morphology import ConnectedComponents
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.signed_distance import mask_near_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.obstacles import PATH_LENGTH_MM
from cranioshape.implant.part import distribute_design
from cranioshape.implant.preform import CONTACT_MM, ImplantPreform
from cranioshape.schema.settings import Design

_MIN_COLLAR_MM, _MAX_COLLAR_MM, _COLLAR_MARGIN_MM = 16.0, 28.0, 8.0
_STRUT_RADIUS_MM = 2.5
_MIN_COMPONENT_MM3 = 100.0
_MIN_STRUT_GAP_MM = 3.0
_ANCHOR_COUNT = 30


def _add_strut(occupancy: Volume, start_mm: np.ndarray, end_mm: np.ndarray) -> None:
    line_mm, grid = np.linspace(start_mm, end_mm, 800), occupancy.grid
    strut = Volume(mask_near_points(line_mm, grid, _STRUT_RADIUS_MM + 1), grid.ijk_to_mm)
    distances_mm = build_kd_tree(line_mm).query(strut.get_foreground_points_mm())[0]
    union = np.maximum(occupancy.array_kji[strut.array_kji], 0.5 + _STRUT_RADIUS_MM - distances_mm)
    occupancy.array_kji[strut.array_kji] = union


def _find_strut_mm(preform: ImplantPreform, first: Mesh, second: Mesh) -> np.ndarray | None:
    """Return the (2, 3) ends of the shortest strut that clears the part and its path, if any."""
    starts_mm, ends_mm, part_mm = (
        mesh.vertices[:: len(mesh.vertices) // count + 1]
        for mesh, count in ((first, _ANCHOR_COUNT), (second, _ANCHOR_COUNT), (preform.surface, 800))
    )
    path_mm = part_mm + np.arange(0, PATH_LENGTH_MM, 2)[:, None, None] * preform.insertion_axis
    lines_mm = np.linspace(starts_mm[:, None], ends_mm, 24, axis=2).reshape(-1, 24, 3)
    distances_mm = build_kd_tree(path_mm.reshape(-1, 3)).query(
        lines_mm, distance_upper_bound=_STRUT_RADIUS_MM + _MIN_STRUT_GAP_MM
    )[0]
    struts_mm = lines_mm[np.isinf(distances_mm).all(1)][:, [0, -1]]
    if not len(struts_mm):
        return None
    return struts_mm[np.linalg.norm(struts_mm[:, 0] - struts_mm[:, 1], axis=1).argmin()]


def _extract_braced_collar(preform: ImplantPreform, occupancy: Volume) -> Mesh:
    """Return the largest piece of `occupancy`, joined to each other piece that bears the rim."""
    largest, *pieces = sorted(
        extract_isosurface(occupancy).split_components(), key=lambda piece: -piece.volume
    )
    struts_mm = [
        strut_mm
        for piece in pieces
        if piece.volume > _MIN_COMPONENT_MM3
        and preform.rim.query(piece.vertices)[0].min() < CONTACT_MM
        and (strut_mm := _find_strut_mm(preform, largest, piece)) is not None
    ]
    for strut_mm in struts_mm:
        _add_strut(occupancy, *strut_mm)
    return extract_isosurface(occupancy).extract_largest_component() if struts_mm else largest


def build_rim_collar(preform: ImplantPreform, width_mm: float = _MIN_COLLAR_MM) -> Mesh:
    """Return the bone within `width_mm` of the preform's rim."""
    rim_mm = preform.rim.data
    coarse = Grid.from_points(rim_mm, 2.0, width_mm + 4)
    band = Volume(mask_near_points(rim_mm, coarse, width_mm + 3), coarse.ijk_to_mm)
    collar_depths_mm = np.full(coarse.shape_kji, -3.0, np.float32)
    collar_depths_mm[band.array_kji] = (
        width_mm - build_kd_tree(rim_mm[::5]).query(band.get_foreground_points_mm())[0]
    )
    grid = Grid.from_points(rim_mm, preform.spacing_mm, width_mm + _STRUT_RADIUS_MM + 1)
    shape_occupancy = resample_volume(
        Volume(0.5 + collar_depths_mm, coarse.ijk_to_mm), grid, -1
    ).array_kji
    occupancy = np.minimum(preform.host_bone.resample_occupancy(grid).array_kji, shape_occupancy)
    return _extract_braced_collar(preform, Volume(occupancy, grid.ijk_to_mm))


def build_braced_mandible(bone: HostBone) -> Mesh:
    """Return the whole mandible. Struts join its fragments at the ends farthest from a defect."""
    occupancy, defect_points_mm = bone.occupancy, bone.bounding_points_mm
    points_mm = Volume(occupancy.array_kji > 0.5, occupancy.ijk_to_mm).get_foreground_points_mm()
    fine = bone.resample_occupancy(Grid.from_points(points_mm, 0.6, 6.0))
    components = ConnectedComponents(fine.array_kji > 0.5)
    sizes = components.sizes
    defect_tree, anchors_mm = build_kd_tree(defect_points_mm[::10]), []
    for label in np.argsort(-sizes)[: (sizes * fine.grid.voxel_mm3 > _MIN_COMPONENT_MM3).sum()]:
        component_mm = Volume(
            components.build_mask(np.arange(len(sizes)) == label), fine.ijk_to_mm
        ).get_foreground_points_mm(3000)
        anchors_mm.append(component_mm[defect_tree.query(component_mm)[0].argmax()])
    for anchor_mm in anchors_mm[1:]:
        _add_strut(fine, anchors_mm[0], anchor_mm)
    return extract_isosurface(fine).extract_largest_component()


def _choose_collar_width_mm(preform: ImplantPreform, design: Design) -> float:
    """The collar must carry the part's overlap and its tabs."""
    tab_lengths_mm = preform.rim.query(np.reshape(design.tabs, (-1, 3)))[0]
    extent_mm = tab_lengths_mm.max(initial=design.effective_overlap_mm)
    return float(np.clip(extent_mm + _COLLAR_MARGIN_MM, _MIN_COLLAR_MM, _MAX_COLLAR_MM))


def build_trial_bones(
    reconstruction: Reconstruction, preforms: list[ImplantPreform], design: Design
) -> list[Mesh]:
    """Return a collar around each defect of a skull, or one braced mandible."""
    if reconstruction.estimate.anatomy.has_cranial_cavity:
        widths_mm = map(_choose_collar_width_mm, preforms, distribute_design(design, preforms))
        return list(map(build_rim_collar, preforms, widths_mm))
    defects_mm, cut = reconstruction.surface.vertices, reconstruction.bone.planned_cut
    return [build_braced_mandible(HostBone(reconstruction.bone_occupancy, defects_mm, cut))]
