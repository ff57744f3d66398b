"""Farthest point sampling."""

import numpy as np
from scipy.spatial import KDTree

from cranioshape.geometry.mesh import Mesh

_CANDIDATES_PER_POINT = 3


def sample_farthest_indices(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` indices into `points`, of which every prefix is evenly distributed."""
    indices, tree = np.zeros(count, np.int64), KDTree(points)
    squared_distances = ((points - points[0]) ** 2).sum(1)
    for rank in range(1, count):
        indices[rank] = newest = squared_distances.argmax()
        # The newest point had the largest distance, so it affects only points within that radius.
        affected = np.array(
            tree.query_ball_point(points[newest], np.sqrt(squared_distances[newest])), int
        )
        squared_distances[affected] = np.minimum(
            squared_distances[affected], ((points[affected] - points[newest]) ** 2).sum(1)
        )
    return indices


def sample_even_points(surface: Mesh, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, 3) points on `surface`, of which every prefix is evenly distributed."""
    points = surface.sample_surface(_CANDIDATES_PER_POINT * count, rng)[0]
    return points[sample_farthest_indices(points, count)]
