"""Fits a template to a raw scan, and flags a fit that cannot be trusted."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, compute_norms
from cranioshape.geometry.meshing import orient_outward
from cranioshape.geometry.transforms import fit_similarity, get_scale_factor, transform_points
from cranioshape.schema.errors import InputError
from cranioshape.schema.flags import Flag, FlagCode
from cranioshape.trace.head_selection import locate_patient
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.network import CROP_RADIUS_MM, POINT_COUNT, Trace
from cranioshape.trace.outer_surface import OuterSurface, extract_outer_surface
from cranioshape.trace.point_pool import PointCloud, PointPool
from cranioshape.trace.pose_rounding import round_similarity
from cranioshape.trace.refine import build_priors, refine_head
from cranioshape.trace.register import CustomTemplateRegistration
from cranioshape.trace.skin_labels import SkinLabels
from cranioshape.trace.slide import build_sliding_model
from cranioshape.trace.template import COARSE_CONTROL_COUNT, Region, Template
from cranioshape.trace.vault_pose import ends_above_ears, estimate_vault_pose
from cranioshape.trace.vertex_states import (
    MAX_OBSERVED_DISTANCE_MM,
    VertexState,
    classify_by_distance,
    compute_state_fractions,
)

FITTER_VERSION = 3
"""Increment this when a change to this package changes fits. It invalidates all stored ones."""

type Landmarks = Mapping[str, np.ndarray]
# The network alone is less accurate than the refinement.
_MAX_UNREFINED_DISTANCE_MM = 4.0
_MIN_OBSERVED_FRACTION = 0.15
_MAX_STRAIN = 0.2
_MIN_TRIANGLE_COUNT = 200
# If the user's landmarks are this far from where the pose puts them, the pose is wrong.
_MAX_LANDMARK_ERROR_MM = 25.0
# TRACE's answers for several samplings are averaged, to reduce their noise.
_VIEW_COUNT = 2


@dataclass(frozen=True)
class Fit:
    vertices: np.ndarray
    """(V, 3): the warped template, in the scan's coordinates and unit."""
    scan_to_frame: np.ndarray
    distances: np.ndarray
    """(V,) from each vertex to the scan, in the scan's unit."""
    flag: Flag | None
    """A fault of the whole fit. `check_region` tells whether a region is observed."""
    vertex_states: np.ndarray
    """(V,) values of `VertexState`."""
    stage_controls: np.ndarray
    """(S, K, 3): TRACE's control points after its global alignment and after each deformation
    stage, in the scan's coordinates. S is 0 for a fit that used no network."""

    @property
    def observed_mask(self) -> np.ndarray:
        """(V,): whether the scan shows the subject at each vertex."""
        return self.vertex_states == VertexState.OBSERVED

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.scan_to_frame) < 0)

    def to_mesh(self, template: Template) -> Mesh:
        triangles = template.mesh_mm.triangles
        return Mesh(self.vertices, triangles[:, ::-1] if self.is_mirrored else triangles)


@dataclass(frozen=True)
class _Prediction:
    """The result of the stages before the refinement. Lengths are in the fitting frame."""

    scan_to_frame: np.ndarray
    pose_flag: Flag | None
    surface: OuterSurface
    controls_mm: np.ndarray
    stages_mm: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 3)))


class Fitter(ABC):
    """Thread-safe. `network`, if there is one, must be on `device`."""

    crop_radius_mm = np.inf
    is_pretrained = False
    """Whether `network` is a shipped one. Adapted or older weights may label a cap as skin."""

    def __init__(self, template: Template, network: Trace | None, device: torch.device) -> None:
        self.template, self.network, self.device = template, network, device

    @abstractmethod
    def estimate_pose(self, scan: Mesh, pool: PointPool) -> tuple[np.ndarray, Flag | None]:
        """Return the similarity from `scan` to the fitting frame."""

    @abstractmethod
    def sample_surface(self, pool: PointPool, to_frame: np.ndarray) -> OuterSurface:
        """Return the part of the scan that may be the subject's, in the fitting frame."""

    @abstractmethod
    def _refine_fit(
        self, scan: SurfaceLocator, prediction: _Prediction, landmarks_mm: Landmarks, is_bare: bool
    ) -> tuple[Mesh, np.ndarray]:
        """Return the fitted template and a (V,) mask of vertices that are known to be occluded."""

    def _check_shape(self, fitted_mm: Mesh) -> Flag | None:
        return None

    def fill_caches(self) -> None:
        """Compute what all fits share, which concurrent fits would otherwise each compute."""
        _ = self.template.coarse_spline, self.template.spline

    def preprocess_scan(self, scan: Mesh) -> Mesh:
        if np.count_nonzero(scan.triangle_areas) < _MIN_TRIANGLE_COUNT:
            raise InputError("has too few triangles to be fitted")
        return scan

    @torch.no_grad()
    def _predict_controls(
        self, surface: OuterSurface, to_frame: np.ndarray, pose_flag: Flag | None
    ) -> _Prediction:
        if self.network is None:
            return _Prediction(to_frame, pose_flag, surface, self.template.controls_mm)
        views = [
            surface.cloud_mm.sample_view(np.eye(4), POINT_COUNT, self.crop_radius_mm, index)
            for index in range(_VIEW_COUNT)
        ]
        (points_mm, normals), template_mm = (
            torch.tensor(array, dtype=torch.float32, device=self.device)
            for array in (np.stack(views, 1), self.template.controls_mm[:COARSE_CONTROL_COUNT])
        )
        output = self.network(points_mm, normals, template_mm)
        stages_mm = torch.stack(output.stages_mm).mean(1).double().cpu().numpy()
        controls_mm = self.template.coarse_spline(stages_mm[-1])
        step = round_similarity(fit_similarity(controls_mm, self.template.controls_mm))
        labels = SkinLabels(
            PointCloud(*np.concatenate(views, 1)).apply_transform(step),
            output.head_logits.sigmoid().flatten().cpu().numpy(),
            self.is_pretrained,
        )
        return _Prediction(
            step @ to_frame,
            pose_flag,
            replace(surface.apply_transform(step), skin_labels=labels),
            transform_points(step, controls_mm),
            transform_points(step, stages_mm),
        )

    def _correct_pose(
        self, to_frame: np.ndarray, flag: Flag | None, landmarks: Landmarks
    ) -> tuple[np.ndarray, Flag | None]:
        """Only `landmarks` that determine a pose can replace `to_frame` or clear its `flag`."""
        template_mm = self.template.frame_mesh_mm.vertices
        target_mm = self.template.interpolate_correction_targets(landmarks, template_mm)
        source_mm = transform_points(to_frame, np.array(list(landmarks.values())))
        singular_values_mm = np.linalg.svd(target_mm - target_mm.mean(0), compute_uv=False)
        determines_pose = len(landmarks) >= 3 and singular_values_mm[1] >= _MAX_LANDMARK_ERROR_MM
        if compute_norms(source_mm - target_mm).mean() < _MAX_LANDMARK_ERROR_MM:
            return to_frame, None if determines_pose else flag
        if not determines_pose:
            raise InputError("is far from its fit; place at least three landmarks, well apart")
        return fit_similarity(source_mm, target_mm) @ to_frame, None

    def _crop_scan(self, scan: Mesh, to_frame: np.ndarray) -> SurfaceLocator:
        scan_mm = scan.apply_transform(to_frame)
        is_near = compute_norms(scan_mm.vertices) < 1.2 * self.crop_radius_mm
        triangle_mask = is_near[scan.triangles[:, 0]]
        if np.count_nonzero(triangle_mask) < _MIN_TRIANGLE_COUNT:
            raise InputError("no head found")
        return SurfaceLocator(scan_mm.select_triangles(triangle_mask))

    def fit_scan(
        self,
        scan: Mesh,
        landmarks: Landmarks | None = None,
        is_bare: bool = False,
        refine: bool = True,
    ) -> Fit:
        """Fit `scan` in any pose and unit.

        Args:
            landmarks: Corrections of a poor fit, in the scan's coordinates. Each key is a
                landmark of the template or a `name_vertex` name.
            is_bare: The user declares that nothing covers the head, so no vertex is occluded.
            refine: If false, the result is the network's prediction.
        """
        scan, landmarks = self.preprocess_scan(scan), landmarks or {}
        pool = PointPool(scan)
        to_frame, pose_flag = self.estimate_pose(scan, pool)
        if landmarks:
            to_frame, pose_flag = self._correct_pose(to_frame, pose_flag, landmarks)
        prediction = self._predict_controls(
            self.sample_surface(pool, to_frame), to_frame, pose_flag
        )
        to_frame = prediction.scan_to_frame
        locator = self._crop_scan(scan, to_frame)
        landmarks_mm = {name: transform_points(to_frame, p) for name, p in landmarks.items()}
        if refine:
            fitted_mm, is_hidden = self._refine_fit(locator, prediction, landmarks_mm, is_bare)
        else:
            fitted_mm = self.template.warp_mesh(prediction.controls_mm)
            is_hidden = np.zeros(len(fitted_mm.vertices), bool)

        distances_mm = locator.find_closest(fitted_mm.vertices, candidate_count=6).distances
        max_distance_mm = MAX_OBSERVED_DISTANCE_MM if refine else _MAX_UNREFINED_DISTANCE_MM
        states = classify_by_distance(distances_mm, max_distance_mm)
        if not is_bare:
            indices = np.flatnonzero(states == VertexState.MISSING)
            unobserved = PointCloud(fitted_mm.vertices, fitted_mm.vertex_normals).select(indices)
            states[indices[prediction.surface.find_covered_points(unobserved)]] = (
                VertexState.OCCLUDED
            )
        states[is_hidden] = VertexState.OCCLUDED
        states[prediction.surface.find_cut_points(fitted_mm.vertices)] = VertexState.MISSING
        to_scan = np.linalg.inv(to_frame)
        return Fit(
            transform_points(to_scan, fitted_mm.vertices),
            to_frame,
            (distances_mm / get_scale_factor(to_frame)).astype(np.float32),
            prediction.pose_flag
            or self._check_shape(fitted_mm)
            or _check_coverage(states, self.template),
            states,
            transform_points(to_scan, prediction.stages_mm).astype(np.float32),
        )


def _check_coverage(vertex_states: np.ndarray, template: Template) -> Flag | None:
    """Flag a fit with too few observed vertices for any use. See also `check_region`."""
    fractions = compute_state_fractions(vertex_states, template, Region.WHOLE)
    if (fraction := float(fractions[VertexState.OBSERVED])) < _MIN_OBSERVED_FRACTION:
        return Flag(FlagCode.LOW_COVERAGE, fraction, _MIN_OBSERVED_FRACTION)
    return None


class HeadFitter(Fitter):
    crop_radius_mm = CROP_RADIUS_MM

    def __init__(
        self, network: Trace | None, device: torch.device, is_pretrained: bool = False
    ) -> None:
        super().__init__(load_head_template(), network, device)
        self.is_pretrained = is_pretrained

    def fill_caches(self) -> None:
        build_priors()
        super().fill_caches()
        build_sliding_model()

    def estimate_pose(self, scan: Mesh, pool: PointPool) -> tuple[np.ndarray, Flag | None]:
        return locate_patient(pool, self.device)

    def sample_surface(self, pool: PointPool, to_frame: np.ndarray) -> OuterSurface:
        return extract_outer_surface(pool, to_frame)

    def _predict_controls(
        self, surface: OuterSurface, to_frame: np.ndarray, pose_flag: Flag | None
    ) -> _Prediction:
        """For a vault alone, its shape must confirm the locator's pose, or can replace it."""
        if pose_flag and pose_flag.code == FlagCode.HEAD_NOT_RECOGNIZED:
            if pose := estimate_vault_pose(surface):
                surface = surface.apply_transform(pose.to_frame)
                return _Prediction(pose.to_frame @ to_frame, None, surface, pose.controls_mm)
        elif not pose_flag and ends_above_ears(surface):
            pose = estimate_vault_pose(surface)
            if not (pose and pose.agrees_with(np.eye(4))):
                pose_flag = Flag(FlagCode.HEAD_NOT_RECOGNIZED)
        return super()._predict_controls(surface, to_frame, pose_flag)

    def _refine_fit(
        self, scan: SurfaceLocator, prediction: _Prediction, landmarks_mm: Landmarks, is_bare: bool
    ) -> tuple[Mesh, np.ndarray]:
        surface = replace(prediction.surface, skin_labels=None) if is_bare else prediction.surface
        return refine_head(scan, surface, prediction.controls_mm, landmarks_mm, is_bare)


class CustomTemplateFitter(Fitter):
    """Each scan must hold the template's anatomy and little else."""

    def __init__(self, template: Template, network: Trace | None, device: torch.device) -> None:
        super().__init__(template, network, device)
        self._registration = CustomTemplateRegistration(template)

    def preprocess_scan(self, scan: Mesh) -> Mesh:
        return orient_outward(super().preprocess_scan(scan))

    def estimate_pose(self, scan: Mesh, pool: PointPool) -> tuple[np.ndarray, Flag | None]:
        return self._registration.estimate_pose(scan), None

    def sample_surface(self, pool: PointPool, to_frame: np.ndarray) -> OuterSurface:
        return OuterSurface(pool.cloud.apply_transform(to_frame), np.empty((0, 4)))

    def _refine_fit(
        self, scan: SurfaceLocator, prediction: _Prediction, landmarks_mm: Landmarks, is_bare: bool
    ) -> tuple[Mesh, np.ndarray]:
        fitted_mm = self._registration.deform_template(
            scan.mesh, prediction.controls_mm, landmarks_mm
        )
        return fitted_mm, np.zeros(len(fitted_mm.vertices), bool)

    def _check_shape(self, fitted_mm: Mesh) -> Flag | None:
        template_mm = self.template.frame_mesh_mm
        starts, ends = template_mm.adjacency.nonzero()
        rest_lengths_mm, lengths_mm = (
            np.linalg.norm(mesh.vertices[starts] - mesh.vertices[ends], axis=1)
            for mesh in (template_mm, fitted_mm)
        )
        strains = np.abs(np.log(lengths_mm / rest_lengths_mm))
        strain = float(np.average(strains, weights=rest_lengths_mm**2))
        if strain > _MAX_STRAIN:
            return Flag(FlagCode.EXCESSIVE_STRAIN, strain, _MAX_STRAIN)
        return None
