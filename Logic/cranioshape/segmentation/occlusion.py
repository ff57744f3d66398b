"""Separate upper and lower teeth that are in contact.

A watershed divides bone where it is faintest, which is in the maxilla, never between two crowns.
So the crowns are divided by a minimum cut near the occlusal plane, and then seed the watershed.
All arrays are on a grid of 1 mm voxels.
"""

from itertools import product

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from cranioshape.atlas.regions import DENTAL_REGION, JAW_REGION
from cranioshape.geometry.mesh import normalize_vectors
from cranioshape.geometry.morphology import ConnectedComponents, dilate
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume

# The 28 crowns have about 8,000 mm³; their brightest half lies around the occlusal plane.
_CROWN_VOXEL_COUNT = 4000
_CROWN_HEIGHT_MM = 7.0
_SEED_HEIGHT_MM = 4.0
_MAX_ENAMEL_HU = 2500
# Slopes of the occlusal plane against the atlas: sideways, and rising towards the back.
_SLOPES = np.array(list(product(np.arange(-0.15, 0.16, 0.05), np.arange(-0.2, 0.51, 0.05))))
_TERMINAL_CAPACITY = 10**6


def _fit_occlusal_plane(crowns_mm: np.ndarray) -> np.ndarray:
    """Return (a, b, c, d) with height = a x + b y + c z + d, for (N, 3) points in the atlas."""
    normals = normalize_vectors(np.c_[-_SLOPES, np.ones(len(_SLOPES))])
    bins_mm = np.arange(-180.0, -20.0)
    counts = np.array([np.histogram(crowns_mm @ normal, bins_mm)[0] for normal in normals])
    scores = ndimage.gaussian_filter1d(counts.astype(float), _CROWN_HEIGHT_MM / 2, axis=1)
    normal_index, bin_index = np.unravel_index(scores.argmax(), scores.shape)
    return np.r_[normals[normal_index], -bins_mm[bin_index] - 0.5]


def _compute_minimum_cut(
    mask_kji: np.ndarray, costs_kji: np.ndarray, sources_kji: np.ndarray, sinks_kji: np.ndarray
) -> np.ndarray:
    """Return the part of `mask_kji` that the cheapest cut leaves connected to `sources_kji`."""
    node_count = int(mask_kji.sum())
    nodes_kji = np.full(mask_kji.shape, -1)
    nodes_kji[mask_kji] = np.arange(node_count)
    costs, source, sink = costs_kji[mask_kji], node_count, node_count + 1
    edges = []
    for axis in range(3):
        nodes = np.moveaxis(nodes_kji, axis, 0)
        is_linked = (nodes[:-1] >= 0) & (nodes[1:] >= 0)
        first, second = nodes[:-1][is_linked], nodes[1:][is_linked]
        edges.append([first, second, np.minimum(costs[first], costs[second])])
    for terminal, terminal_kji in ((source, sources_kji), (sink, sinks_kji)):
        nodes = nodes_kji[terminal_kji]
        edges.append(
            [nodes, np.full(len(nodes), terminal), np.full(len(nodes), _TERMINAL_CAPACITY)]
        )
    starts, ends, capacities = np.concatenate(edges, axis=1).astype(np.int32)
    graph = sparse.csr_array((capacities, (starts, ends)), (node_count + 2, node_count + 2))
    graph = graph + graph.T
    residual = (graph - maximum_flow(graph, source, sink).flow) > 0
    is_reached = np.zeros(node_count + 2, bool)
    is_reached[breadth_first_order(residual, source, return_predecessors=False)] = True
    return mask_kji & is_reached[nodes_kji]


def separate_teeth(
    bone: Volume, hu_kji: np.ndarray, lps_to_skull_atlas: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return masks of the upper and the lower crowns, or None if the jaws are not in contact."""
    region_kji = bone.array_kji.copy()
    region_kji[bone.array_kji] = JAW_REGION.contains(
        transform_points(lps_to_skull_atlas, bone.get_foreground_points_mm())
    )
    if region_kji.sum() < _CROWN_VOXEL_COUNT:
        return None
    box = Volume(region_kji, bone.ijk_to_mm).foreground_box
    jaws_kji, hu_kji = region_kji[box], hu_kji[box].clip(0, _MAX_ENAMEL_HU)
    atlas_kji_mm = bone.grid.crop(box).apply_transform(lps_to_skull_atlas).centres_mm

    # Crowns are solid, so they stay bright under a blur that dims the thinner cortex.
    is_dental = DENTAL_REGION.contains(atlas_kji_mm)
    blurred_hu = ndimage.gaussian_filter(hu_kji, 1.5) * is_dental
    crowns_kji = (
        blurred_hu > np.partition(blurred_hu.ravel(), -_CROWN_VOXEL_COUNT)[-_CROWN_VOXEL_COUNT]
    )
    plane = _fit_occlusal_plane(atlas_kji_mm[crowns_kji])
    heights_kji_mm = atlas_kji_mm @ plane[:3] + plane[3]
    max_height_mm = _CROWN_HEIGHT_MM + _SEED_HEIGHT_MM

    # Only a component that extends past the roots of both arches joins the jaws.
    components = ConnectedComponents(jaws_kji)
    has_upper = components.compute_fractions_in(heights_kji_mm > 2 * max_height_mm) > 0
    has_lower = components.compute_fractions_in(heights_kji_mm < -2 * max_height_mm) > 0
    teeth_kji = components.build_mask(has_upper & has_lower) & (
        np.abs(heights_kji_mm) < max_height_mm
    )
    # The anterior border of the ramus crosses the plane too, beside the last molar.
    arch_ji = (crowns_kji & (np.abs(heights_kji_mm) < _CROWN_HEIGHT_MM)).any(0, keepdims=True)
    teeth_kji &= dilate(np.asarray(arch_ji), 4)
    upper_kji = teeth_kji & (heights_kji_mm > _CROWN_HEIGHT_MM)
    lower_kji = teeth_kji & (heights_kji_mm < -_CROWN_HEIGHT_MM)
    if not upper_kji.any() or not lower_kji.any():
        return None

    # A cut is cheap in the dark line between two crowns, and near the plane.
    contrast_kji = hu_kji / ndimage.grey_closing(hu_kji, 5).clip(1)
    costs_kji = 1 + 20 * contrast_kji**4 * (1 + (heights_kji_mm / _SEED_HEIGHT_MM) ** 2)
    upper_kji = _compute_minimum_cut(teeth_kji, costs_kji, upper_kji, lower_kji)
    masks_kji = np.zeros((2, *region_kji.shape), bool)
    masks_kji[0][box] = upper_kji
    masks_kji[1][box] = (
        teeth_kji & ~upper_kji & ndimage.binary_propagation(lower_kji, mask=teeth_kji)
    )
    return masks_kji[0], masks_kji[1]
