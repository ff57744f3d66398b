"""TRACE's per-point labels, as evidence of the patient's skin against hands, hair and furniture."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.trace.point_pool import PointCloud

# A label can be wrong on an unusual head, so it weakens a match but never removes one.
_PROBABILITIES, _WEIGHTS = (0.05, 0.4), (0.05, 1.0)


@dataclass(frozen=True)
class SkinLabels:
    cloud_mm: PointCloud
    probabilities: np.ndarray
    """(N,): that each point of `cloud_mm` lies on the patient's head."""
    excludes_covers: bool
    """Whether the network is known to give a cap or short hair a low probability."""

    @cached_property
    def _tree(self) -> KDTree:
        return build_kd_tree(self.cloud_mm.features)

    def get_probabilities(self, cloud_mm: PointCloud) -> np.ndarray:
        return self.probabilities[self._tree.query(cloud_mm.features)[1]]

    def compute_weights(self, cloud_mm: PointCloud) -> np.ndarray:
        """Return the factor on the weight of a match to each of the scan's points `cloud_mm`."""
        return np.interp(self.get_probabilities(cloud_mm), _PROBABILITIES, _WEIGHTS)
