"""Draws samples of the missing bone, as displacements of the estimate's surface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from cranioshape.atlas.regions import CRANIUM_CENTRE_MM
from cranioshape.completion.displacement_basis import (
    COEFFICIENT_COUNT,
    DisplacementBasis,
    select_centres_mm,
)
from cranioshape.completion.displacement_flow import DisplacementFlow
from cranioshape.completion.estimate import Estimate
from cranioshape.completion.flow_matching import Solver, integrate_flow
from cranioshape.completion.point_cloud import SURFACE_POINT_COUNT, build_point_cloud
from cranioshape.completion.point_cloud_flow import PointCloudFlow
from cranioshape.completion.samples import SampleSet
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.poisson import reconstruct_surface
from cranioshape.geometry.transforms import get_scale_factor, transform_points
from cranioshape.schema.implant_settings import SamplingSettings
from cranioshape.schema.settings import DEFAULT_SAMPLES, DEFAULT_STEPS

_NEIGHBOUR_COUNT = 16
# A vertex follows points that face its way: across a thin bone, the other table is just as near.
_NORMAL_WEIGHT_MM = 8.0
_BATCH_SIZE = 4
_SMOOTHING_ITERATIONS, _STD_SMOOTHING_ITERATIONS = 4, 40
_ENSEMBLE_SIZE = 64


def _derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class Sampler(ABC):
    """Displaces the estimate's surface along its normals. A seed and an index fix a sample."""

    solver: Solver
    flow_path: str

    def __init__(self, estimate: Estimate, surface_lps: Mesh) -> None:
        self._surface, self._lps_to_atlas = surface_lps, estimate.registration.lps_to_atlas
        self._cached_offsets_mm: dict[tuple[int, int], list[np.ndarray]] = {}
        # Normals fan out at the rim's sharp edges, where displacements would fold triangles.
        self._normals = surface_lps.smooth_vertex_values(
            surface_lps.vertex_normals, 2 * _SMOOTHING_ITERATIONS
        )
        self._cosines = (self._normals * surface_lps.vertex_normals).sum(1).clip(0.05)

    @abstractmethod
    def sample_offsets_mm(
        self, sample_indices: range, seed: int, step_count: int = DEFAULT_STEPS
    ) -> np.ndarray:
        """Return (len(sample_indices), V) displacements along the normals."""

    @property
    def expected_std_mm(self) -> np.ndarray:
        """(V,): the samples' standard deviation, whatever the job's sampling settings."""
        return self.draw_samples(SamplingSettings()).std_mm

    def _sample_ensemble_mm(self, drawn_offsets_mm: np.ndarray) -> np.ndarray:
        return drawn_offsets_mm

    def _get_points_mm(self, settings: SamplingSettings) -> list[np.ndarray]:
        return []

    def draw_samples(
        self, settings: SamplingSettings, on_progress: Callable[[int], None] = lambda _: None
    ) -> SampleSet:
        """Draw the samples that are not cached from the last call with this seed and step count.

        Args:
            on_progress: Receives the number of samples so far, up to `settings.drawn_count`.
        """
        key, total_count = (settings.seed, settings.step_count), settings.drawn_count
        offsets_mm = self._cached_offsets_mm.get(key, [])
        self._cached_offsets_mm = {key: offsets_mm}
        for start in range(len(offsets_mm), total_count, DEFAULT_SAMPLES):
            indices = range(start, min(total_count, start + DEFAULT_SAMPLES))
            offsets_mm.extend(self.sample_offsets_mm(indices, *key))
            on_progress(len(offsets_mm))
        drawn_mm = np.stack(offsets_mm[:total_count])
        return SampleSet(
            self._surface,
            self._normals / self._cosines[:, None],
            drawn_mm,
            settings.sample_count,
            lambda: self._sample_ensemble_mm(drawn_mm),
            transform_points(np.linalg.inv(self._lps_to_atlas), np.array(CRANIUM_CENTRE_MM)),
            self._get_points_mm(settings),
        )


class PointCloudSampler(Sampler):
    """Meshes points that flow from pure noise, and projects the estimate onto that mesh.

    As in MedPCFM, the rim is free.
    """

    def __init__(self, flow: PointCloudFlow, estimate: Estimate, surface_lps: Mesh) -> None:
        super().__init__(estimate, surface_lps)
        self._flow, self.solver, self.flow_path = flow, "heun", flow.path
        self._bone_mm = extract_isosurface(estimate.occupancy.apply_transform(self._lps_to_atlas))
        self._points_lps_mm: dict[tuple[int, int, int], np.ndarray] = {}

    def _get_points_mm(self, settings: SamplingSettings) -> list[np.ndarray]:
        return [
            self._points_lps_mm[settings.seed, settings.step_count, index]
            for index in range(settings.sample_count)
        ]

    def sample_offsets_mm(
        self, sample_indices: range, seed: int, step_count: int = DEFAULT_STEPS
    ) -> np.ndarray:
        offsets_mm, time_points = [], max(step_count, self._flow.time_points)
        atlas_to_lps = np.linalg.inv(self._lps_to_atlas)
        for index in sample_indices:
            points_mm = self._flow.sample_missing_points_mm(
                self._bone_mm, _derive_seed(seed, index), time_points
            )
            self._points_lps_mm[seed, step_count, index] = transform_points(atlas_to_lps, points_mm)
            sample_mm = reconstruct_surface(points_mm, self._flow.device)
            sample = SurfaceLocator(sample_mm.apply_transform(atlas_to_lps))
            offsets_mm.append(sample.compute_signed_distances(self._surface.vertices))
        smoothed_mm = self._surface.smooth_vertex_values(
            np.transpose(offsets_mm), _SMOOTHING_ITERATIONS
        )
        return smoothed_mm.T * self._cosines


class DisplacementSampler(Sampler):
    """Integrates smooth noise on a point cloud of the estimate, and fits smooth fields to that."""

    def __init__(
        self,
        flow: DisplacementFlow,
        estimate: Estimate,
        surface_lps: Mesh,
        displacement_weights: np.ndarray,
    ) -> None:
        """`displacement_weights` is 0 for the vertices on bone, and 1 for those that are free."""
        super().__init__(estimate, surface_lps)
        self._network, self.solver, self.flow_path = flow, "euler", flow.path
        self.displacement_weights = displacement_weights * self._cosines
        bone = torch.from_numpy(estimate.occupancy.array_kji)[None, None].to(estimate.logits.device)
        self._cloud = build_point_cloud(estimate.logits, bone, torch.Generator().manual_seed(0))
        with torch.no_grad():
            self._prepared = flow.prepare_inputs(self._cloud)
        self._noise_groups: dict[tuple[int, int], Tensor] = {}

        # The fields are small, and on the CPU a seed means the same for every device.
        self._cloud_mm, self._cloud_normals = (
            tensor[:, :SURFACE_POINT_COUNT].cpu()
            for tensor in (self._cloud.points_mm, self._cloud.normals)
        )
        self._vertices_mm, self._vertex_normals = (
            torch.from_numpy(array).float()[None]
            for array in (
                transform_points(self._lps_to_atlas, surface_lps.vertices),
                normalize_vectors(self._normals @ self._lps_to_atlas[:3, :3].T),
            )
        )
        centres_mm = select_centres_mm(self._cloud_mm)
        self._cloud_basis, self._vertex_basis = (
            DisplacementBasis.from_points(centres_mm, self._cloud_mm, self._cloud_normals),
            DisplacementBasis.from_points(centres_mm, self._vertices_mm, self._vertex_normals),
        )
        self._projection = self._cloud_basis.compute_projection()

    @cached_property
    def expected_std_mm(self) -> np.ndarray:
        with torch.no_grad():
            std_mm = self._network.predict_std_mm(self._cloud)[0].cpu().numpy()
        sources, queries = (
            torch.cat([points_mm, _NORMAL_WEIGHT_MM * normals], -1)[0].numpy()
            for points_mm, normals in (
                (self._cloud_mm, self._cloud_normals),
                (self._vertices_mm, self._vertex_normals),
            )
        )
        distances_mm, nearest = KDTree(sources).query(queries, _NEIGHBOUR_COUNT, workers=-1)
        # Weights reach zero at the farthest neighbour, so that the result has no seams.
        weights = (1 - (distances_mm / (distances_mm[:, -1:] + 1e-3)) ** 2) ** 2
        std_mm = np.average(std_mm[nearest], 1, weights) / get_scale_factor(self._lps_to_atlas)
        std_mm = self._surface.smooth_vertex_values(std_mm, _STD_SMOOTHING_ITERATIONS)
        return std_mm * self.displacement_weights

    def _sample_noise(self, field_count: int, seed: int) -> Tensor:
        """Return (1, SURFACE_POINT_COUNT + V, field_count) noise: on the cloud, then the mesh."""
        generator = torch.Generator().manual_seed(seed)
        coefficients = torch.randn(1, COEFFICIENT_COUNT, field_count, generator=generator)
        bases = (self._cloud_basis, self._vertex_basis)
        return torch.cat([basis.evaluate_fields(coefficients) for basis in bases], 1)

    def _sample_ensemble_mm(self, drawn_offsets_mm: np.ndarray) -> np.ndarray:
        """The modes of a few samples are arbitrary mixtures, so use many of the flow's start."""
        noise = self._sample_noise(_ENSEMBLE_SIZE, 0)[0, SURFACE_POINT_COUNT:]
        return noise.numpy().T * self.expected_std_mm

    def _get_initial_noise(self, seed: int, sample_index: int) -> Tensor:
        """Each group of eight is standardized at every point.

        Otherwise the standard deviation of so few samples would be off by a quarter, and would
        blur the variance map.
        """
        group, member = divmod(sample_index, DEFAULT_SAMPLES)
        if (seed, group) not in self._noise_groups:
            noise = self._sample_noise(DEFAULT_SAMPLES, _derive_seed(seed, group))
            noise = (noise - noise.mean(2, True)) / noise.std(2, keepdim=True)
            self._noise_groups = {(seed, group): noise}
        return self._noise_groups[seed, group][..., member]

    @torch.no_grad()
    def _predict_velocity(self, states: Tensor, time: float) -> Tensor:
        return self._network(self._prepared, states, states.new_full((1,), time))

    def sample_normalized_offsets(
        self, sample_indices: range, seed: int, step_count: int
    ) -> np.ndarray:
        """Return (S, V) offsets in units of `expected_std_mm`; the initial noise for 0 steps."""
        noise = torch.stack([self._get_initial_noise(seed, index) for index in sample_indices], -1)
        cloud_noise, fields = noise[:, :SURFACE_POINT_COUNT], noise[:, SURFACE_POINT_COUNT:]
        if step_count:
            states = [
                integrate_flow(self._predict_velocity, batch, step_count, self.solver).cpu()
                for batch in cloud_noise.to(self._cloud.points_mm.device).split(_BATCH_SIZE, -1)
            ]
            coefficients = self._projection @ (torch.cat(states, -1) - cloud_noise)
            # The spread is calibrated, so the flow changes a sample's shape but not its size.
            cloud_fields = cloud_noise + self._cloud_basis.evaluate_fields(coefficients)
            gains = cloud_noise.norm(dim=1, keepdim=True) / cloud_fields.norm(dim=1, keepdim=True)
            fields = gains * (fields + self._vertex_basis.evaluate_fields(coefficients))
        return fields[0].numpy().T

    def sample_offsets_mm(
        self, sample_indices: range, seed: int, step_count: int = DEFAULT_STEPS
    ) -> np.ndarray:
        offsets = self.sample_normalized_offsets(sample_indices, seed, step_count)
        return offsets * self.expected_std_mm
