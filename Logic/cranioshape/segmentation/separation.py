"""Separation of a CT's dense voxels into skull, mandible, spine and other objects.

Everything here works on a grid of 1 mm voxels along an atlas's axes.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from cranioshape.atlas import regions
from cranioshape.atlas.anatomy import MANDIBLE, SKULL, Anatomy
from cranioshape.atlas.regions import is_in_regions
from cranioshape.geometry.morphology import ConnectedComponents, dilate
from cranioshape.geometry.transforms import transform_points
from cranioshape.geometry.volume import Volume
from cranioshape.schema.bone_annotations import (
    BoneChange,
    ChangeCode,
)
from cranioshape.segmentation.changes import list_changes_by_component, list_changes_by_label
from cranioshape.segmentation.localization import AIR_HU, AtlasPose, register_mandible
from cranioshape.segmentation.occlusion import separate_teeth

_SKULL, _MANDIBLE, _SPINE, _OTHER = 1, 2, 3, 4
_CHANGE_CODES = {
    _SKULL: ChangeCode.SKULL,
    _MANDIBLE: ChangeCode.MANDIBLE,
    _SPINE: ChangeCode.SPINE,
    _OTHER: ChangeCode.OTHER_BONE,
}
_MIN_COMPONENT_MM3 = 50


def _create_head_seeds(atlas_mm: np.ndarray, is_in_prior: np.ndarray) -> np.ndarray:
    """Label the (N, 3) points `atlas_mm` that can belong to only one bone, and the others 0."""
    seeds = np.zeros(len(atlas_mm), np.uint8)
    seeds[is_in_prior & is_in_regions(regions.CRANIUM_SEED_REGIONS, atlas_mm)] = _SKULL
    seeds[is_in_regions(regions.MIDFACE_SEED_REGIONS, atlas_mm)] = _SKULL
    seeds[is_in_regions(regions.MANDIBLE_SEED_REGIONS, atlas_mm)] = _MANDIBLE
    seeds[is_in_regions(regions.SPINE_SEED_REGIONS, atlas_mm)] = _SPINE
    return seeds


def compute_watershed(bone_kji: np.ndarray, hu_kji: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Propagate `seeds`, one label or 0 for each voxel of `bone_kji`, to meet at low `hu_kji`.

    A minimum spanning forest visits only the mask's voxels. SimpleITK's watershed takes no mask.
    """
    flat_indices = np.flatnonzero(bone_kji)
    hu, root = hu_kji.ravel()[flat_indices], len(flat_indices)
    seed_indices = np.flatnonzero(seeds)
    edges = []
    for stride in (1, bone_kji.shape[2], bone_kji.shape[2] * bone_kji.shape[1]):
        neighbours = np.searchsorted(flat_indices, flat_indices + stride).clip(max=root - 1)
        linked = np.flatnonzero(
            (flat_indices[neighbours] == flat_indices + stride)
            & ((seeds == 0) | (seeds[neighbours] == 0))
        )
        edges.append((linked, neighbours[linked]))
    starts, ends = np.concatenate(edges, axis=1)
    # The cheapest edges tie all seeds to one root, so that no tree joins two of them.
    costs = np.r_[2 + hu.max() - np.minimum(hu[starts], hu[ends]), np.ones(len(seed_indices))]
    edge_nodes = np.array(
        [np.r_[starts, seed_indices], np.r_[ends, np.full(len(seed_indices), root)]], np.int32
    )
    forest = minimum_spanning_tree(
        sparse.csr_array((costs, tuple(edge_nodes)), (root + 1, root + 1))
    )
    trees = connected_components(forest[:root, :root], directed=False)[1]
    tree_labels = np.zeros(trees.max() + 1, np.uint8)
    tree_labels[trees[seed_indices]] = seeds[seed_indices]
    labels_kji = np.zeros(bone_kji.shape, np.uint8)
    labels_kji.flat[flat_indices] = tree_labels[trees]
    return labels_kji


def label_bones(bone: Volume, hu_kji: np.ndarray, pose: AtlasPose) -> np.ndarray:
    """Assign each voxel of the mask `bone` to a bone, for `select_target_bone`."""
    if pose.anatomy is SKULL:
        is_in_prior = pose.compute_prior_mask(bone.grid, 0.3)[bone.array_kji]
        seeds = _create_head_seeds(
            transform_points(pose.lps_to_atlas, bone.get_foreground_points_mm()), is_in_prior
        )
    else:
        seeds = np.where(pose.compute_prior_mask(bone.grid, 0.02, 3)[bone.array_kji], 0, _OTHER)
        seeds[pose.compute_prior_mask(bone.grid, 0.6)[bone.array_kji]] = _MANDIBLE
    if teeth := separate_teeth(bone, hu_kji, pose.lps_to_skull_atlas):
        upper_kji, lower_kji = teeth
        seeds[upper_kji[bone.array_kji]] = _SKULL
        seeds[lower_kji[bone.array_kji]] = _MANDIBLE
    return compute_watershed(bone.array_kji, hu_kji, seeds)


def select_target_bone(
    bone: Volume, labels_kji: np.ndarray, hu_kji: np.ndarray, pose: AtlasPose, anatomy: Anatomy
) -> tuple[np.ndarray, np.ndarray, list[BoneChange]]:
    """Return the masks of `anatomy` and of the other jaw, and a change for each dropped object."""
    target_label = {SKULL: _SKULL, MANDIBLE: _MANDIBLE}[anatomy]
    is_target_kji = labels_kji == target_label
    if anatomy is MANDIBLE:
        pose = register_mandible(Volume(is_target_kji, bone.ijk_to_mm))

    components = ConnectedComponents(is_target_kji | bone.array_kji & (labels_kji == 0))
    # A headrest may press close to the skull, but no bone has air on most of its surface.
    is_in_air = components.compute_fractions_in(dilate(hu_kji < AIR_HU, 2)) > 0.4
    largest = (components.sizes * components.compute_fractions_in(is_target_kji)).argmax()
    is_in_air &= ~is_in_air[largest]  # unless it is a dry specimen
    is_kept = (
        components.compute_fractions_in(pose.compute_prior_mask(bone.grid, 0.1, 2)) > 0.5
    ) & ~is_in_air
    is_small = components.sizes < _MIN_COMPONENT_MM3
    is_kept &= ~is_small
    is_kept[largest] = True
    kept_kji = components.build_mask(is_kept)

    def to_volume(mask_kji: np.ndarray) -> Volume:
        return Volume(mask_kji, bone.ijk_to_mm)

    changes = []
    for label, code in _CHANGE_CODES.items():
        if label != target_label:
            changes += list_changes_by_label(to_volume(labels_kji == label), code)
    is_large = ~is_kept & ~is_small
    changes += list_changes_by_component(
        to_volume(components.build_mask(is_large & is_in_air)),
        ChangeCode.SUPPORT,
    )
    changes += list_changes_by_component(
        to_volume(components.build_mask(is_large & ~is_in_air)), ChangeCode.UNIDENTIFIED_OBJECT
    )
    changes += list_changes_by_label(
        to_volume(components.build_mask(is_small)),
        ChangeCode.SMALL_COMPONENTS,
        int(np.count_nonzero(is_small[1:])),
        _MIN_COMPONENT_MM3,
    )
    other_jaw_kji = (labels_kji != 0) & ~np.isin(labels_kji, (target_label, _SPINE))
    return kept_kji, other_jaw_kji, changes
