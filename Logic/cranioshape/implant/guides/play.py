"""How far a guide can be misplaced on its seat with no gap under it that would show the error.

A rigid displacement of the contact points changes their heights over the bone. The guide then
rests on the lowest, so the range of those changes is the gap that opens. The misfit is that gap
over the smallest that is both visible and larger than the scan's own steps.
"""

import numpy as np
from scipy import linalg
from scipy.spatial.transform import Rotation

from cranioshape.geometry.mesh import build_orthonormal_frames, compute_norms, dot
from cranioshape.geometry.signed_distance import interpolate_volume
from cranioshape.implant.guides.seat import Seat
from cranioshape.implant.insertion import sample_cone

MAX_PLAY_MM = 3.0
_VISIBLE_GAP_MM = 0.5
# The range of a smoothed surface's error, in voxels across that surface.
_STEP_VOXELS = 0.6
_TRIAL_SLIDES_MM = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6.5, 8, 10, 12.5, 15])
_POINT_COUNT = 600
# Combinations of the three motions that the seat resists least. Many are near the weakest.
_WEAKEST = np.array([1.0, 0.0, 0.0])
_MIXTURES = np.r_[sample_cone(_WEAKEST, 0.5, 12), sample_cone(_WEAKEST, np.pi / 2, 24)]
# Other seats are sought from each of these rotations and offsets within the seat's surface.
_SEARCH_ANGLES_RAD = np.radians(np.arange(0, 360, 45))
_SEARCH_OFFSETS_MM = 14.0 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
# The points of each step that settles those poses. The last step and the test take them all.
_SEARCH_POINT_COUNTS = (100,) * 7 + (_POINT_COUNT,)
_SEARCH_DAMPING = 2e-4
_MIN_BEARING_FRACTION = 0.8


def _compute_visible_gaps_mm(seat: Seat, normals: np.ndarray) -> np.ndarray:
    axis_steps_mm = normals @ seat.intact.ijk_to_mm[:3, :3]
    steps_mm = np.abs(axis_steps_mm).max(-1)
    return np.hypot(_VISIBLE_GAP_MM, _STEP_VOXELS * steps_mm)


def _compute_inertia(offsets_mm: np.ndarray) -> np.ndarray:
    """Return the (6, 6) form that maps a small motion to its mean squared displacement."""
    moments = offsets_mm.T @ offsets_mm / len(offsets_mm)
    return linalg.block_diag(np.eye(3), (np.trace(moments) + 1e-6) * np.eye(3) - moments)


def _compute_modes(
    offsets_mm: np.ndarray, normals: np.ndarray, gaps_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return six rigid motions of 1 mm RMS, the least resisted first.

    Returns:
        (6, 6) columns of a translation and a rotation vector, and the (N, 6) changes of height
        that they cause, over `gaps_mm`.
    """
    jacobian = np.c_[normals, np.cross(offsets_mm, normals)] / gaps_mm[:, None]
    modes = linalg.eigh(jacobian.T @ jacobian, _compute_inertia(offsets_mm))[1]
    return modes, jacobian @ modes


def _measure_misfits(heights: np.ndarray) -> np.ndarray:
    """Return the range of (N, ...) relative heights, without the extreme 1% at each end."""
    outlier_count = len(heights) // 100
    return np.ptp(np.sort(heights, 0)[[outlier_count, -1 - outlier_count]], axis=0)


def _apply_motions(points_mm: np.ndarray, centre_mm: np.ndarray, motions: np.ndarray) -> np.ndarray:
    """Return (M, N, 3) points after each of (M, 6) translations and rotations about `centre_mm`."""
    rotations = Rotation.from_rotvec(motions[:, 3:]).as_matrix()
    return (points_mm - centre_mm) @ rotations.swapaxes(1, 2) + centre_mm + motions[:, None, :3]


def estimate_plays_mm(seat: Seat, vertex_indices: np.ndarray) -> np.ndarray:
    """Return the play of a guide on these vertices in its three weakest motions, to first order."""
    points_mm = seat.surface.vertices[vertex_indices]
    normals = seat.surface.vertex_normals[vertex_indices]
    gaps_mm = _compute_visible_gaps_mm(seat, normals)
    heights = _compute_modes(points_mm - points_mm.mean(0), normals, gaps_mm)[1]
    return 1 / (_measure_misfits(heights[:, :3]) + 1e-3)


def _measure_slide_mm(seat: Seat, points_mm: np.ndarray) -> float:
    """Slide the points in their weakest motions, press them back down, and find the first gap."""
    normals = seat.surface.vertex_normals[seat.tree.query(points_mm)[1]]
    centre_mm, seated_mm = points_mm.mean(0), interpolate_volume(seat.heights_mm, points_mm)
    gaps_mm = _compute_visible_gaps_mm(seat, normals)
    modes, mode_heights = _compute_modes(points_mm - centre_mm, normals, gaps_mm)
    to_correction = modes[:, 3:] @ np.linalg.pinv(mode_heights[:, 3:])
    directions = np.r_[_MIXTURES, -_MIXTURES] @ modes[:, :3].T
    misfits, motions = [0.0], np.zeros_like(directions)
    for step_mm in np.diff(_TRIAL_SLIDES_MM):
        motions += step_mm * directions
        for _ in range(2):
            moved_mm = _apply_motions(points_mm, centre_mm, motions)
            heights = (interpolate_volume(seat.heights_mm, moved_mm) - seated_mm) / gaps_mm
            motions -= heights @ to_correction.T
        misfits.append(_measure_misfits(heights.T).min())
        if misfits[-1] > 2:
            break
    last = np.flatnonzero(np.array(misfits) < 1)[-1]
    slides_mm = _TRIAL_SLIDES_MM[: len(misfits)]
    return float(np.interp(1, misfits[last : last + 2], slides_mm[last : last + 2]))


def _find_other_seat_mm(seat: Seat, contacts_mm: np.ndarray) -> float:
    """Return the mean distance to the farthest pose that fits, such as the guide turned round."""
    vertices, normals = seat.surface.vertices, seat.surface.vertex_normals
    indices = seat.tree.query(contacts_mm)[1]
    points_mm, mean_normal = vertices[indices], normals[indices].mean(0) + 0.01 * seat.lift_axis
    frame = build_orthonormal_frames(mean_normal / np.linalg.norm(mean_normal))
    centre_mm = points_mm.mean(0)
    starts = [
        np.r_[offset_mm @ frame[:2], angle_rad * frame[2]]
        for offset_mm in _SEARCH_OFFSETS_MM
        for angle_rad in _SEARCH_ANGLES_RAD
    ]
    moved_mm = _apply_motions(points_mm, centre_mm, np.array(starts))
    damping = _SEARCH_DAMPING * _compute_inertia(points_mm - centre_mm)
    for count in _SEARCH_POINT_COUNTS:
        sample_mm, centres_mm = moved_mm[:, :count], moved_mm.mean(1, keepdims=True)
        nearest = seat.tree.query(sample_mm, eps=0.2)[1]
        heights_mm = dot(sample_mm - vertices[nearest], normals[nearest])
        jacobians = np.concatenate(
            [normals[nearest], np.cross(sample_mm - centres_mm, normals[nearest])], 2
        ).swapaxes(1, 2)
        matrices = jacobians @ jacobians.swapaxes(1, 2) + heights_mm.shape[1] * damping
        gradients = jacobians @ heights_mm[..., None]
        motions = -np.linalg.solve(matrices, gradients)[..., 0]
        moved_mm = _apply_motions(moved_mm, centres_mm, motions)
    distances_mm, nearest = seat.tree.query(moved_mm)
    heights_mm = dot(moved_mm - vertices[nearest], normals[nearest])
    is_seated = (
        _measure_misfits((heights_mm / _compute_visible_gaps_mm(seat, normals[nearest])).T) < 1
    )
    is_seated &= (seat.is_bearing[nearest] & (distances_mm < 2)).mean(1) > _MIN_BEARING_FRACTION
    return float(compute_norms(moved_mm - points_mm)[is_seated].mean(1).max(initial=0))


def measure_play_mm(seat: Seat, contacts_mm: np.ndarray) -> float:
    """Return how far a guide that rests on (N, 3) `contacts_mm` can be misplaced unnoticed."""
    if len(contacts_mm) < 10:
        return float(_TRIAL_SLIDES_MM[-1])
    points_mm = np.random.default_rng(0).permutation(contacts_mm)[:_POINT_COUNT]
    return max(_measure_slide_mm(seat, points_mm), _find_other_seat_mm(seat, points_mm))
