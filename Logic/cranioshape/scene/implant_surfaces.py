"""The estimate and its samples, as the scene stores them: point arrays of one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.scene import nodes
from cranioshape.scene.nodes import Node
from cranioshape.schema.implant_requests import SamplesResult


@dataclass(frozen=True)
class SampledSurfaces:
    centre: Mesh
    """The estimate, bent through the user's points. Samples and modes displace it."""
    arrays: dict[str, np.ndarray]

    @cached_property
    def estimate(self) -> Mesh:
        return self.centre.with_vertices(self.centre.vertices - self.arrays.get("bend_mm", 0))

    def _list_numbered_arrays(self, prefix: str) -> list[np.ndarray]:
        count = sum(name.startswith(prefix) for name in self.arrays)
        return [self.arrays[f"{prefix}{number}"] for number in range(1, count + 1)]

    @cached_property
    def displacements_mm(self) -> list[np.ndarray]:
        """(V, 3) in LPS for each sample."""
        return self._list_numbered_arrays("sample_")

    @cached_property
    def modes_mm(self) -> list[np.ndarray]:
        """(V, 3) in LPS for each mode. A scene of 0.4.0 has none."""
        return self._list_numbered_arrays("mode_")

    @cached_property
    def _free_areas_mm2(self) -> np.ndarray:
        """(V,) without the contact with bone, as in the report."""
        weights = self.arrays.get("displacement_weight", self.arrays["std_mm"] > 0)
        return self.centre.vertex_areas * weights + 1e-12

    def combine_modes_mm(self, scores: Sequence[float]) -> np.ndarray:
        """Return the (V, 3) displacements at `scores`, in standard deviations."""
        displacements_mm = np.zeros_like(self.modes_mm[0])
        for score, mode_mm in zip(scores, self.modes_mm, strict=False):
            displacements_mm += np.float32(score) * mode_mm
        return displacements_mm

    def displace_centre(self, displacements_mm: np.ndarray) -> Mesh:
        return self.centre.with_vertices(self.centre.vertices + displacements_mm)

    def describe_uncertainty(self, tolerance_mm: float) -> str:
        std_mm, areas_mm2 = self.arrays["std_mm"], self._free_areas_mm2
        beyond_mm2 = areas_mm2 @ (std_mm > tolerance_mm)
        return (
            f"SD {areas_mm2 @ std_mm / areas_mm2.sum():.2f} mm on average, {std_mm.max():.2f} mm "
            f"at most; over the tolerance on {beyond_mm2 / 100:.1f} cm² "
            f"({beyond_mm2 / areas_mm2.sum():.0%} of the free surface)."
        )


@lru_cache(1)
def _read_surfaces_version(model: Node, *_modified_times: int) -> SampledSurfaces:
    arrays = {name: values.copy() for name, values in nodes.get_model_arrays(model).items()}
    return SampledSurfaces(nodes.get_local_mesh(model), arrays)


def read_surfaces(model: Node) -> SampledSurfaces:
    """Cached, because every step of a slider needs them."""
    return _read_surfaces_version(model, model.GetPolyData().GetPoints().GetMTime())


def store_samples(model: Node, samples: SamplesResult, reused_count: int) -> None:
    """Replace the samples of `model`, but for the first `reused_count`."""
    stored = read_surfaces(model)
    displacements_mm = stored.displacements_mm[:reused_count] + samples.displacements_mm
    arrays = {
        "std_mm": samples.std_mm,
        "displacement_weight": samples.displacement_weights,
        "bend_mm": samples.bend_mm,
        **{f"sample_{number}": values for number, values in enumerate(displacements_mm, 1)},
        **{f"mode_{number}": values for number, values in enumerate(samples.modes_mm, 1)},
    }
    estimate = stored.estimate
    nodes.set_mesh(model, estimate.with_vertices(estimate.vertices + samples.bend_mm), arrays)
