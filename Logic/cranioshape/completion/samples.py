"""A set of samples of the missing bone: their surfaces, standard deviation and leading modes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cranioshape.geometry.mesh import Mesh


def compute_std_mm(offsets_mm: np.ndarray) -> np.ndarray:
    """Return each vertex's standard deviation over (S, V) displacements."""
    return offsets_mm.std(0, ddof=1)


@dataclass(frozen=True)
class SampleSet:
    surface: Mesh
    """The estimate, in LPS. Each sample displaces its vertices and keeps its triangles."""
    directions: np.ndarray
    """(V, 3): each vertex's displacement for an offset of 1 mm along its normal."""
    drawn_offsets_mm: np.ndarray
    """(D, V): at least `sample_count` samples, and enough for a standard deviation."""
    sample_count: int
    sample_ensemble_mm: Callable[[], np.ndarray]
    """Returns (E, V) offsets with the samples' covariance, of which there may be more."""
    interior_point_mm: np.ndarray
    """Inside the cranium or the dental arch."""
    points_mm: list[np.ndarray] = field(default_factory=list)
    """Each sample's (N, 3) generated points, if the flow starts from pure noise."""

    @property
    def offsets_mm(self) -> np.ndarray:
        return self.drawn_offsets_mm[: self.sample_count]

    @cached_property
    def std_mm(self) -> np.ndarray:
        return compute_std_mm(self.drawn_offsets_mm)

    def displace_surface(self, offsets_mm: np.ndarray) -> Mesh:
        displacements_mm = offsets_mm[:, None] * self.directions
        return self.surface.with_vertices(self.surface.vertices + displacements_mm)

    def iterate_surfaces(self, start: int = 0, stop: int | None = None) -> Iterator[Mesh]:
        return map(self.displace_surface, self.offsets_mm[start:stop])

    def compute_modes_mm(self, mode_count: int = 3) -> np.ndarray:
        """Return the leading principal components, as (mode_count, V, 3) displacements.

        Each is one standard deviation, with the sign that moves the surface outwards on average.
        """
        ensemble_mm = self.sample_ensemble_mm()
        ensemble_mm = (ensemble_mm - ensemble_mm.mean(0)) / np.sqrt(len(ensemble_mm) - 1)
        areas = self.surface.vertex_areas
        weights = np.linalg.eigh((ensemble_mm * areas) @ ensemble_mm.T)[1][:, ::-1]
        modes_mm = weights[:, :mode_count].T @ ensemble_mm
        outwardness = (self.directions * (self.surface.vertices - self.interior_point_mm)).sum(1)
        modes_mm *= np.where(modes_mm @ (outwardness * areas) < 0, -1, 1)[:, None]
        return modes_mm[..., None] * self.directions

    def pin_vertices(
        self, surface: Mesh, vertex_indices: np.ndarray, responses: np.ndarray
    ) -> "SampleSet":
        """Return samples around `surface`, which all meet it at the (P,) `vertex_indices`.

        Args:
            responses: (P, V) smooth offsets, each 1 at one of those vertices and 0 at the others.
        """

        def pin(offsets_mm: np.ndarray) -> np.ndarray:
            return offsets_mm - offsets_mm[:, vertex_indices] @ responses

        return replace(
            self,
            surface=surface,
            drawn_offsets_mm=pin(self.drawn_offsets_mm),
            sample_ensemble_mm=lambda: pin(self.sample_ensemble_mm()),
        )
