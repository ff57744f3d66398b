"""The mesh that is fitted to every subject, with its control points and named regions."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.mesh import Mesh, build_orthonormal_frames, normalize_vectors
from cranioshape.geometry.spline import LocalThinPlateSpline, ThinPlateSpline
from cranioshape.schema.errors import InputError

COARSE_CONTROL_COUNT = 512
"""The control points that TRACE predicts. More cost far more time, and fit no better."""
_NEIGHBOUR_COUNT = 10
_VERTEX_NAME_PATTERN = re.compile(r"vertex_([0-9]{1,9})")


def name_vertex(vertex_index: int) -> str:
    """Return the name of a correction at the template's vertex `vertex_index`."""
    return f"vertex_{vertex_index}"


class Region(StrEnum):
    """The parts of a template. `Analysis.region` stores the values of the first three."""

    WHOLE = "whole"
    CRANIUM = "cranium"
    """The region of the cranial measures."""
    FACE = "face"
    """The front of the head below the hairline, which hair or a cap leaves visible."""
    CENTRAL_FACE = "central_face"
    """Eyes, nose and mouth, whose features determine their correspondence."""
    IDENTIFYING_FEATURES = "identifying_features"
    """The central face with cheeks and chin, which reports smooth away."""
    EARS = "ears"
    NOSE_AND_EARS = "nose_and_ears"


@dataclass(frozen=True)
class Template:
    """A template of any anatomy. Subclasses add what is known about theirs."""

    mesh_mm: Mesh
    control_indices: np.ndarray
    """(K,) vertices that drive the deformation; every prefix of them is evenly distributed."""
    landmarks: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each name, vertex indices and their barycentric weights."""
    to_frame: np.ndarray
    """Into the fitting frame, where the template is centred and as large as a child's head."""

    is_custom: ClassVar[bool] = True
    """Whether the user supplied it. A model then stores it, and no pretrained network applies."""
    relative_size_range: ClassVar[tuple[float, float]] = (0.2, 5.0)
    """The plausible sizes of a subject, as multiples of the template's."""
    recognized_units: ClassVar[tuple[str, ...]] = ()
    """The units that a subject's size tells apart. Empty if the template's own unit is unknown."""

    @cached_property
    def regions(self) -> Mapping[Region, np.ndarray]:
        """A (V,) mask for each region that this anatomy has."""
        return {Region.WHOLE: np.ones(len(self.mesh_mm.vertices), bool)}

    @cached_property
    def mirror_indices(self) -> np.ndarray | None:
        """(V,): each vertex's counterpart on the other side. None if there is no symmetry."""
        return None

    @cached_property
    def frame_mesh_mm(self) -> Mesh:
        """`mesh_mm` in the fitting frame."""
        return self.mesh_mm.apply_transform(self.to_frame)

    @cached_property
    def controls_mm(self) -> np.ndarray:
        """(K, 3), in the fitting frame."""
        return self.frame_mesh_mm.vertices[self.control_indices]

    @cached_property
    def spline(self) -> LocalThinPlateSpline:
        """Interpolates from the control points to all vertices."""
        return LocalThinPlateSpline(self.controls_mm, self.frame_mesh_mm.vertices, smoothing=0.5)

    @cached_property
    def coarse_spline(self) -> ThinPlateSpline:
        """Interpolates from the first `COARSE_CONTROL_COUNT` control points to all of them."""
        coarse_mm = self.controls_mm[:COARSE_CONTROL_COUNT]
        return ThinPlateSpline(coarse_mm, self.controls_mm, smoothing=0.5)

    @cached_property
    def warp_matrix(self) -> np.ndarray:
        """The (V, K) thin-plate spline from all control points to the vertices, for training."""
        return ThinPlateSpline(self.controls_mm, self.frame_mesh_mm.vertices, 0.5).to_matrix()

    def warp_mesh(self, controls_mm: np.ndarray) -> Mesh:
        return self.mesh_mm.with_vertices(self.spline(controls_mm))

    @cached_property
    def _tangent_operators(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each control: neighbours, two tangents, and their derivatives by the neighbours."""
        points_mm = self.controls_mm
        normals = self.frame_mesh_mm.vertex_normals[self.control_indices]
        tangents = build_orthonormal_frames(normals)[:, :2]
        neighbour_indices = KDTree(points_mm).query(points_mm, _NEIGHBOUR_COUNT)[1]
        offsets_mm = points_mm[neighbour_indices] - points_mm[:, None]
        gradients = np.linalg.solve(offsets_mm.mT @ offsets_mm + np.eye(3), offsets_mm.mT)
        return neighbour_indices, tangents, tangents @ gradients

    def compute_control_normals(self, controls_mm: np.ndarray) -> np.ndarray:
        """Return the normals of `warp_mesh(controls_mm)` at its controls, without warping it."""
        neighbour_indices, tangents, derivatives = self._tangent_operators
        displacements_mm = controls_mm - self.controls_mm
        relative_mm = displacements_mm.take(neighbour_indices, 0) - displacements_mm[:, None]
        tangents = tangents + derivatives @ relative_mm
        return normalize_vectors(np.cross(tangents[:, 0], tangents[:, 1]))

    def find_correction_target(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the vertex indices and weights of a landmark, or of a `name_vertex` name."""
        if name in self.landmarks:
            return self.landmarks[name]
        match = _VERTEX_NAME_PATTERN.fullmatch(name)
        if match and int(match[1]) < len(self.mesh_mm.vertices):
            return np.array([int(match[1])]), np.ones(1)
        return None

    def interpolate_correction_targets(
        self, names: Iterable[str], vertices: np.ndarray
    ) -> np.ndarray:
        """Return (N, 3): the position among the (V, 3) `vertices` of each of `names`."""
        points = []
        for name in names:
            if (target := self.find_correction_target(name)) is None:
                choices = ", ".join([*self.landmarks, "vertex_INDEX"])
                raise InputError(f"the template has no landmark '{name}' ({choices})")
            points.append(target[1] @ vertices[target[0]])
        return np.reshape(points, (-1, 3))

    def interpolate_landmarks(self, vertex_values: np.ndarray) -> dict[str, np.ndarray]:
        """Return the (V, ...) `vertex_values` at each landmark."""
        return {
            name: weights @ vertex_values[indices]
            for name, (indices, weights) in self.landmarks.items()
        }
