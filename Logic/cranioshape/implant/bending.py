"""The user's points on the outer face: bends a part or the samples through them, and checks them.

The surface bends as a plate that is clamped at its rim, which is the smoothest way to get there.
"""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from scipy.spatial.distance import cdist

from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.completion.samples import SampleSet
from cranioshape.geometry.closest_points import SurfaceLocator, build_kd_tree
from cranioshape.geometry.mesh import Mesh, compute_smooth_step
from cranioshape.implant.features import format_point
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.preform import ImplantPreform, create_preforms
from cranioshape.schema.checks import CheckCode, CheckResult, evaluate_check, require_at_most
from cranioshape.schema.errors import InputError

# A point pushes on a patch of this radius, so that the plate has no peak there.
_LOAD_RADIUS_MM = 20.0
_FIXED_BAND_MM = 2.5
_RIM_POINT_COUNT = 160
# Below 1, a displacement cannot fold the part through itself.
_MAX_SLOPE = 0.8
_MAX_RESIDUAL_MM = 0.2
_MAX_ANCHOR_DISTANCE_MM = 0.3
# The errors have Laplace tails, so fewer than 1 in 1,000 exceed 5 standard deviations.
_MAX_DEVIATION_STD, _MIN_STD_MM = 5.0, 0.4


@dataclass(frozen=True)
class _ClampedPlate:
    preform: ImplantPreform
    host_bone: HostBone
    through_mm: np.ndarray
    """(P, 3)."""

    @cached_property
    def _face_indices(self) -> np.ndarray:
        return self.preform.face[0].query(self.through_mm)[1]

    @property
    def normals(self) -> np.ndarray:
        return self.preform.face[1][self._face_indices]

    @cached_property
    def lifts_mm(self) -> np.ndarray:
        """(P,): the height of each point above the outer face."""
        offsets_mm = self.through_mm - self.preform.face[0].data[self._face_indices]
        return (offsets_mm * self.normals).sum(1)

    @cached_property
    def anchors_mm(self) -> np.ndarray:
        """(P, 3): the points of the outer face that move to `through_mm`."""
        anchors_mm = self.through_mm - self.lifts_mm[:, None] * self.normals
        # Beyond a free edge, such as the alveolar crest, the projection misses the surface.
        distances_mm = SurfaceLocator(self.preform.surface).find_closest(anchors_mm).distances
        if distances_mm.max() > _MAX_ANCHOR_DISTANCE_MM:
            raise InputError(
                f"the surface cannot bend smoothly to "
                f"{format_point(self.through_mm[distances_mm.argmax()])}, which is "
                f"{distances_mm.max():.1f} mm beyond the outer face's edge; move it over that face"
            )
        return anchors_mm

    def _compute_rim_distances_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return a smooth distance. The plain one would crease the middle of the plate."""
        rim_mm = self.preform.rim.data[:: len(self.preform.rim.data) // _RIM_POINT_COUNT + 1]
        inverse_squares = 1 / (cdist(points_mm, rim_mm, "sqeuclidean").astype(np.float32) + 9)
        distances_mm = np.sqrt(inverse_squares.sum(1) / (2 * np.square(inverse_squares).sum(1)))
        # Whatever lies on bone stays, tabs too.
        bone_distances_mm = self.host_bone.measure_distances_mm(points_mm, 2 * _FIXED_BAND_MM)
        return distances_mm * compute_smooth_step(bone_distances_mm / _FIXED_BAND_MM - 1)

    def _evaluate_green_function(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N, P) deflections under a load at each anchor, by Boggio's formula."""
        products = 4 * np.outer(*map(self._compute_rim_distances_mm, (points_mm, self.anchors_mm)))
        squares = cdist(points_mm, self.anchors_mm, "sqeuclidean") + _LOAD_RADIUS_MM**2
        return products - squares * np.log1p(products / squares)

    def compute_responses(self, points_mm: np.ndarray) -> np.ndarray:
        """Return (N, P) deflections that are each 1 at one anchor, and 0 at the others."""
        inverse = np.linalg.pinv(self._evaluate_green_function(self.anchors_mm), rcond=1e-6)
        return self._evaluate_green_function(points_mm) @ inverse

    def bend_mesh(self, mesh: Mesh, responses: np.ndarray) -> Mesh:
        """Displace both faces equally, given the `responses` of the vertices."""
        target_shifts_mm = self.lifts_mm[:, None] * self.normals
        residuals_mm = self.compute_responses(self.anchors_mm) @ target_shifts_mm - target_shifts_mm
        shifts_mm = responses @ target_shifts_mm
        edge_starts, edge_ends = mesh.adjacency.nonzero()
        slopes = np.linalg.norm(shifts_mm[edge_starts] - shifts_mm[edge_ends], axis=1) / (
            np.linalg.norm(mesh.vertices[edge_starts] - mesh.vertices[edge_ends], axis=1) + 1e-6
        )
        if slopes.max() > _MAX_SLOPE or np.abs(residuals_mm).max() > _MAX_RESIDUAL_MM:
            rim_distances_mm = self._compute_rim_distances_mm(self.anchors_mm)
            worst_mm = self.through_mm[(np.abs(self.lifts_mm) / (rim_distances_mm + 0.1)).argmax()]
            raise InputError(
                f"the surface cannot bend smoothly to {format_point(worst_mm)}; "
                "move that point nearer to it, or farther from the rim and from other points"
            )
        return mesh.with_vertices(mesh.vertices + shifts_mm)


def bend_through_points(
    part: Mesh, preform: ImplantPreform, host_bone: HostBone, through_mm: np.ndarray
) -> Mesh:
    """Return `part` with its outer face through (P, 3) `through_mm`, and its rim fixed."""
    plate = _ClampedPlate(preform, host_bone, through_mm)
    return plate.bend_mesh(part, plate.compute_responses(part.vertices))


# Each drag of a point in the module needs them twice.
_estimate_preforms: WeakKeyDictionary[Reconstruction, list[ImplantPreform]] = WeakKeyDictionary()


def _create_estimate_plates(
    reconstruction: Reconstruction, through_mm: np.ndarray
) -> dict[int, _ClampedPlate]:
    """Return a plate for each defect of the estimate that is nearest to a point, by its index."""
    if (preforms := _estimate_preforms.get(reconstruction)) is None:
        preforms = create_preforms(reconstruction, reconstruction.defect_surfaces)
        _estimate_preforms[reconstruction] = preforms
    owners = np.argmin([preform.face[0].query(through_mm)[0] for preform in preforms], 0)
    return {
        index: _ClampedPlate(preform, preform.host_bone, through_mm[owners == index])
        for index, preform in enumerate(preforms)
        if index in owners
    }


def condition_samples(
    reconstruction: Reconstruction, samples: SampleSet, through_mm: np.ndarray
) -> SampleSet:
    """Return `samples` given that the outer face passes through (P, 3) `through_mm`."""
    if not len(through_mm):
        return samples
    starts = np.cumsum([0] + [len(mesh.vertices) for mesh in reconstruction.defect_surfaces])
    for index, plate in _create_estimate_plates(reconstruction, through_mm).items():
        mesh, rows = plate.preform.surface, slice(starts[index], starts[index + 1])
        responses = plate.compute_responses(mesh.vertices)
        vertices_mm = samples.surface.vertices.copy()
        vertices_mm[rows] = plate.bend_mesh(mesh, responses).vertices

        anchor_indices = build_kd_tree(mesh.vertices).query(plate.anchors_mm)[1]
        normal_responses = np.zeros((len(vertices_mm), len(anchor_indices)))
        normal_responses[rows] = responses * (mesh.vertex_normals @ plate.normals.T)
        samples = samples.pin_vertices(
            samples.surface.with_vertices(vertices_mm),
            starts[index] + anchor_indices,
            (normal_responses @ np.linalg.pinv(normal_responses[rows][anchor_indices], 1e-3)).T,
        )
    return samples


def check_through_points(
    reconstruction: Reconstruction, through_mm: np.ndarray
) -> list[CheckResult]:
    """Compare the height of each of (P, 3) points above the estimate with the samples' spread."""
    if not len(through_mm):
        return []
    tree, results = build_kd_tree(reconstruction.surface.vertices), []
    for index, plate in _create_estimate_plates(reconstruction, through_mm).items():
        std_mm = reconstruction.sampler.expected_std_mm[tree.query(plate.anchors_mm)[1]]
        deviation_std = (np.abs(plate.lifts_mm) / std_mm.clip(_MIN_STD_MM)).max()
        criterion = require_at_most("deviation_std", deviation_std, _MAX_DEVIATION_STD)
        results.append(evaluate_check(CheckCode.POINTS_PLAUSIBLE, criterion, part_index=index))
    return results
