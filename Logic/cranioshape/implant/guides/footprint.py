"""The area of the seat that a guide covers: a band along the cut, and arms that stop it sliding."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.implant.guides.play import estimate_plays_mm, measure_play_mm
from cranioshape.implant.guides.seat import Seat
from cranioshape.schema.errors import InputError

_MIN_PAD_MM2 = 40.0
_ARM_HALF_WIDTH_MM = 5.0
_MIN_ARM_FACING = 0.25
_MAX_ARM_COUNT = 4
_MIN_ARM_GAIN = 0.03
# One more arm costs as much as this length of one.
_ARM_COST_MM = 25.0
_TIP_SPACING_MM = 6.0
_MAX_SAMPLE_COUNT = 800
_MAX_DEPTH_MM, _FRINGE_MM = 6.0, 0.8


@dataclass(frozen=True)
class Footprint:
    pad_labels: np.ndarray
    """(V,): the connected component of each covered vertex of the seat, from 0; -1 elsewhere."""
    arm_count: int

    @property
    def is_covered(self) -> np.ndarray:
        return self.pad_labels >= 0


def select_spaced_points(points_mm: np.ndarray, spacing_mm: float) -> np.ndarray:
    """Return the index of one of (N, 3) points in each cube of a lattice."""
    return np.unique(np.floor(points_mm / spacing_mm), axis=0, return_index=True)[1]


def _label_pads(seat: Seat, is_covered: np.ndarray) -> np.ndarray:
    """Label the connected components by decreasing area. Small ones get -1, as the rest does."""
    graph = seat.edge_lengths_mm[is_covered][:, is_covered]
    components = sparse.csgraph.connected_components(graph)[1]
    areas_mm2 = np.bincount(components, seat.surface.vertex_areas[is_covered])
    ranks = np.where(areas_mm2 >= _MIN_PAD_MM2, (-areas_mm2).argsort().argsort(), -1)
    labels = np.full(len(is_covered), -1)
    labels[is_covered] = ranks[components]
    return labels


def _trace_path(predecessors: np.ndarray, tip: int) -> list[int]:
    path = [tip]
    while predecessors[path[-1]] >= 0:
        path.append(predecessors[path[-1]])
    return path


def _create_arm(seat: Seat, path: list[int], is_allowed: np.ndarray) -> np.ndarray:
    """Return the vertices beside `path`, which is smoothed first as it follows the mesh's edges."""
    line_mm = seat.surface.vertices[path]
    for _ in range(30):
        line_mm[1:-1] = (line_mm[:-2] + line_mm[1:-1] + line_mm[2:]) / 3
    distances_mm = build_kd_tree(line_mm).query(
        seat.surface.vertices, distance_upper_bound=_ARM_HALF_WIDTH_MM
    )[0]
    return np.isfinite(distances_mm) & is_allowed


def _find_best_arm(
    seat: Seat, is_covered: np.ndarray, path_lengths_mm: np.ndarray, predecessors: np.ndarray
) -> list[int] | None:
    """Return the path of the arm that reduces the play most for its length, if any does."""
    vertices = seat.surface.vertices
    reachable = np.flatnonzero(np.isfinite(path_lengths_mm) & (path_lengths_mm > 0) & ~is_covered)
    rates = np.random.default_rng(0).random(len(vertices))
    is_sampled = rates < _MAX_SAMPLE_COUNT / is_covered.sum()
    covered, spare = np.flatnonzero(is_covered & is_sampled), reachable[is_sampled[reachable]]

    def compute_cost(vertex_indices: np.ndarray) -> float:
        return float(np.log(np.linalg.norm(estimate_plays_mm(seat, vertex_indices), 4)))

    spare_tree, cost = build_kd_tree(vertices[spare]), compute_cost(covered)
    best_score, best_path = 0.0, None
    for tip in reachable[select_spaced_points(vertices[reachable], _TIP_SPACING_MM)]:
        path = _trace_path(predecessors, tip)
        nearby = spare_tree.query_ball_point(vertices[path[::3]], _ARM_HALF_WIDTH_MM - 1)
        added = spare[np.unique(np.concatenate(nearby)).astype(int)]
        gain = cost - compute_cost(np.r_[covered, added])
        score = gain / (path_lengths_mm[tip] + _ARM_COST_MM)
        if gain > _MIN_ARM_GAIN and score > best_score:
            best_score, best_path = score, path
    return best_path


def plan_footprint(
    seat: Seat,
    is_band: np.ndarray,
    is_allowed: np.ndarray,
    max_arm_mm: float,
    max_pad_count: int,
    target_play_mm: float,
) -> Footprint:
    """Cover the vertices `is_band`, and add arms over `is_allowed` while the guide would slide."""
    is_covered = np.isin(_label_pads(seat, is_band), range(max_pad_count))
    if not is_covered.any():
        raise InputError(
            "a guide finds no bare bone to rest on beside the cut; "
            "give the guide another direction, or move the cut"
        )
    # An arm's middle keeps away from where it may not lie, so that it has its full width.
    is_level = is_allowed & (seat.surface.vertex_normals @ seat.lift_axis > _MIN_ARM_FACING)
    is_core = seat.surface.smooth_vertex_values(is_level.astype(float), 10) > 0.85
    paths = seat.measure_path_lengths_mm(
        is_covered, is_allowed & is_core, max(max_arm_mm - _ARM_HALF_WIDTH_MM, 0)
    )
    arm_count = 0
    while arm_count < _MAX_ARM_COUNT:
        # The smoothed outline loses narrow fringes, so they must not count as holding the guide.
        is_contact = measure_footprint_depths_mm(seat, is_covered) > _FRINGE_MM
        if measure_play_mm(seat, seat.surface.vertices[is_contact]) <= target_play_mm:
            break
        if is_contact.sum() < 10 or not (path := _find_best_arm(seat, is_contact, *paths)):
            break
        is_covered = is_covered | _create_arm(seat, path, is_allowed)
        arm_count += 1
    return Footprint(_label_pads(seat, is_covered), arm_count)


def measure_footprint_depths_mm(seat: Seat, is_covered: np.ndarray) -> np.ndarray:
    """Return each vertex's signed distance from the smoothed outline of `is_covered`."""
    vertices = seat.surface.vertices
    is_border = np.abs(seat.surface.neighbour_mean @ is_covered - is_covered) > 1e-6
    tree = build_kd_tree(vertices[is_border])
    depths_mm = tree.query(vertices, distance_upper_bound=_MAX_DEPTH_MM)[0].clip(max=_MAX_DEPTH_MM)
    return seat.surface.smooth_vertex_values((depths_mm + 0.5) * (2 * is_covered - 1), 16)
