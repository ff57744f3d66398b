"""The shape of the missing bone, blended into the host bone. No design setting changes it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from cranioshape.atlas.regions import CRANIUM_CENTRE_MM, TEMPLE_CENTRES_MM
from cranioshape.completion.reconstruction import Reconstruction
from cranioshape.geometry.closest_points import build_kd_tree
from cranioshape.geometry.mesh import (
    Mesh,
    build_orthonormal_frames,
    compute_smooth_step,
    normalize_vectors,
)
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.resampling_cache import CachedResampler
from cranioshape.geometry.signed_distance import (
    compute_signed_distance,
    interpolate_volume,
    mask_near_points,
)
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.implant.contour import Contour, build_contour
from cranioshape.implant.dental_arch import ArchProfile
from cranioshape.implant.envelope import ENVELOPE_SPACING_MM, Envelope, Rim
from cranioshape.implant.guides.site import MandibleSite, Site, SkullSite
from cranioshape.implant.host_bone import HostBone
from cranioshape.implant.insertion import find_insertion_axis
from cranioshape.implant.obstacles import ObstacleField
from cranioshape.implant.reshaping_fields import Dome, Temple
from cranioshape.segmentation.planned_cut import PlannedCut

DISTANCE_BAND_MM = 1.2
CONTACT_MM = 1.0
_SEAM_BLUR_MM, _MAX_SEAM_VOXEL_MM = 0.8, 1.3
_MIN_FACING = 0.35
_FACE_GRID_SPACING_MM, _MAX_DEPTH_MM = 1.5, 14.0
# An envelope is kept for each of these distances from the defect, up to the longest tab.
_ENVELOPE_EXTENTS_MM = (0.0, 10.0, 26.0)
# Relative to the voxel size, and at most.
_CORNER_PROTRUSION, _MAX_CORNER_PROTRUSION_MM = 0.4, 0.2
_MAX_CUT_POINT_COUNT = 1000
# Parts end this far before the middle of a bridge of bone between their defects.
_BRIDGE_GAP_MM = 0.8


def _round_extent_mm(min_extent_mm: float) -> float:
    larger_mm = (extent_mm for extent_mm in _ENVELOPE_EXTENTS_MM if extent_mm >= min_extent_mm)
    return next(larger_mm, _ENVELOPE_EXTENTS_MM[-1])


@dataclass(frozen=True, eq=False)
class ImplantPreform:
    surface: Mesh
    """The closed surface of one defect's missing bone."""
    bone_occupancy: Volume
    interior_point_mm: np.ndarray
    """Inside the cranium or the dental arch. The outer face points away from it."""
    obstacles_mm: tuple[np.ndarray, ...] = ()
    """(N, 3) points of metal and of the other jaw, which the default direction avoids."""
    cut: PlannedCut | None = None
    temple_centres_mm: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """The middle of each temporal fossa of a skull."""
    slice_spacings_mm: Volume | None = None
    """See `Bone.slice_spacings_mm`."""
    site: Site | None = None
    """Where the anatomy lets an edge rest, and a screw go."""
    other_defects: tuple[Mesh, ...] = ()
    """The surfaces of the bone's other defects, whose parts share the bone between them."""
    _envelopes: dict[float, Envelope] = field(default_factory=dict, init=False, repr=False)
    _contours: dict[float, Contour] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def host_bone(self) -> HostBone:
        return HostBone(self.bone_occupancy, self.surface.vertices, self.cut)

    @property
    def voxel_size_mm(self) -> float:
        """The longest edge of the bone's voxels."""
        return float(self.bone_occupancy.grid.spacing_kji_mm.max())

    @cached_property
    def scan_spacing_mm(self) -> float:
        """That, or the widest step between the defect's slices if they were unevenly spaced."""
        if (spacings_mm := self.slice_spacings_mm) is None:
            return self.voxel_size_mm
        k = spacings_mm.grid.to_indices_kji(self.surface.vertices)[:, 0].round().astype(int)
        return max(self.voxel_size_mm, float(spacings_mm.array_kji.take(k, mode="clip").max()))

    @cached_property
    def wall_spacing_mm(self) -> float:
        """The mean spacing across the wall. It is 0 on a planned cut, which no voxels locate."""
        grid = self.bone_occupancy.grid
        steps_mm = grid.ijk_to_mm[:3, :3].copy()
        if self.scan_spacing_mm > self.voxel_size_mm:
            steps_mm[:, 2] *= self.scan_spacing_mm / grid.spacing_kji_mm[0]
        # The surface itself has the steps of the voxels.
        normals = normalize_vectors(
            self.surface.smooth_vertex_values(
                self.surface.vertex_normals * self._is_rim[:, None], 12
            )
        )
        extents_mm = np.abs(normals[self._is_rim] @ steps_mm).max(1)
        return float(np.mean(extents_mm * ~self._rim.is_planned))

    def compute_corner_gap_mm(self, clearance_mm: float) -> float:
        """Return the gap to keep from the envelope, which touches the corners of the voxels.

        A label map's corners protrude from the surface that they sample, so they may come nearer.
        """
        if self.bone_occupancy.array_kji.dtype != bool:
            return clearance_mm
        protrusion_mm = _CORNER_PROTRUSION * self.bone_occupancy.grid.spacing_kji_mm.min()
        allowance_mm = min(protrusion_mm, _MAX_CORNER_PROTRUSION_MM, 2 / 3 * clearance_mm)
        return float(clearance_mm - allowance_mm * (1 - self._rim.is_planned.mean()))

    def get_envelope(self, min_extent_mm: float = 0.0) -> Envelope:
        """Return the envelope of the bone within at least `min_extent_mm` of the defect."""
        extent_mm = _round_extent_mm(min_extent_mm)
        if extent_mm not in self._envelopes:
            points_mm, host_bone = self.surface.vertices, self.host_bone
            if extent_mm:
                corners_mm = extent_mm * normalize_vectors(
                    np.indices((3, 3, 3)).reshape(3, -1).T - 1.0
                )
                around_rim_mm = self.rim.data[:: self.rim.n // 200 + 1, None] + corners_mm
                points_mm = np.r_[points_mm, around_rim_mm.reshape(-1, 3)]
                host_bone = HostBone(self.bone_occupancy, points_mm, self.cut)
            grid = self.create_aligned_grid(
                self.outward_normal, points_mm, 5 + self.voxel_size_mm, ENVELOPE_SPACING_MM
            )
            self._envelopes[extent_mm] = Envelope(host_bone, self.surface, self._rim, grid)
        return self._envelopes[extent_mm]

    def measure_room_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the distances of (N, 3) points from the bone that belongs to another part."""
        if not self.other_defects:
            return np.full(len(points_mm), np.inf)
        others_mm = np.concatenate([surface.vertices for surface in self.other_defects])
        own_mm, other_mm = (
            build_kd_tree(vertices_mm[::2]).query(points_mm, eps=0.02)[0]
            for vertices_mm in (self.surface.vertices, others_mm)
        )
        return (other_mm - own_mm) / 2 - _BRIDGE_GAP_MM

    def get_contour(self, min_extent_mm: float) -> Contour:
        extent_mm = _round_extent_mm(max(min_extent_mm, 1.0))
        if extent_mm not in self._contours:
            contour = build_contour(
                self.get_envelope(extent_mm),
                self.face[0],
                self.interior_point_mm,
                extent_mm + 8,
                self.site,
            )
            margins_mm = np.minimum(contour.margins_mm, self.measure_room_mm(contour.mesh.vertices))
            self._contours[extent_mm] = replace(contour, margins_mm=margins_mm)
        return self._contours[extent_mm]

    @cached_property
    def dome(self) -> Dome:
        return Dome(self.face[0], self.rim, self.outward_normal)

    @cached_property
    def temple(self) -> Temple:
        return Temple(*self.face, self.rim, self.temple_centres_mm)

    @cached_property
    def spacing_mm(self) -> float:
        """Finer for a small part; coarser for a large one, so that it updates interactively."""
        return float(np.clip(np.sqrt(self.surface.triangle_areas.sum()) / 280, 0.4, 0.7))

    @property
    def margin_mm(self) -> float:
        """A part without lips or tabs ends within this distance of `surface`."""
        return 3.0 + (self.voxel_size_mm / 2 if self.cut else 0)

    def compute_facing(self, mesh: Mesh) -> np.ndarray:
        """Return the cosine between each vertex normal and the radial direction."""
        return (
            mesh.vertex_normals * normalize_vectors(mesh.vertices - self.interior_point_mm)
        ).sum(1)

    @cached_property
    def _cut_depths_mm(self) -> np.ndarray:
        """(V,) at the vertices that lie on the voxelised face of a planned cut, and else NaN."""
        surface, depths_mm = self.surface, np.full(len(self.surface.vertices), np.nan)
        if self.cut:
            ahead_mm = surface.vertices + CONTACT_MM / 2 * surface.vertex_normals
            is_contact = interpolate_volume(self.bone_occupancy, ahead_mm) > 0.5
            depths_mm[is_contact] = self.cut.compute_depths_mm(surface.vertices[is_contact])
            depths_mm[depths_mm < -CONTACT_MM - self.voxel_size_mm / 2] = np.nan
        return depths_mm

    @cached_property
    def _bone_distances_mm(self) -> np.ndarray:
        distances_mm = self.host_bone.measure_distances_mm(self.surface.vertices, 2 * CONTACT_MM)
        return np.where(np.isnan(self._cut_depths_mm), distances_mm, 0)

    @cached_property
    def _is_rim(self) -> np.ndarray:
        return self._bone_distances_mm <= max(CONTACT_MM / 2, self._bone_distances_mm.min())

    @cached_property
    def _rim(self) -> Rim:
        points_mm, normals = self.surface.vertices[self._is_rim], np.zeros((0, 3))
        is_planned = np.zeros(len(points_mm), bool)
        if self.cut:
            depths_mm = self.cut.compute_depths_mm(points_mm)
            is_planned = depths_mm > -CONTACT_MM - self.voxel_size_mm / 2
            normals = self.cut.compute_normals(points_mm[is_planned])
            points_mm[is_planned] -= depths_mm[is_planned, None] * normals
        step = len(normals) // _MAX_CUT_POINT_COUNT + 1
        return Rim(points_mm, is_planned, points_mm[is_planned][::step], normals[::step])

    @cached_property
    def rim(self) -> KDTree:
        """The vertices that are in contact with bone, moved onto a planned cut."""
        return build_kd_tree(self._rim.points_mm)

    @cached_property
    def face(self) -> tuple[KDTree, np.ndarray]:
        """The vertices of the outer face, and their normals."""
        facing = self.compute_facing(self.surface) - (self._bone_distances_mm < CONTACT_MM)
        is_face = facing >= min(_MIN_FACING, np.quantile(facing, 0.95))
        # Edges of inner walls may face outwards too, but they are small patches of their own.
        labels = connected_components(self.surface.adjacency[is_face][:, is_face])[1]
        sizes = np.bincount(labels)
        is_face[is_face] = sizes[labels] > 0.15 * sizes.max()
        normals = self.surface.vertex_normals * is_face[:, None]
        for _ in range(8):
            normals = (self.surface.neighbour_mean @ normals + normals) * is_face[:, None]
        return build_kd_tree(self.surface.vertices[is_face]), normalize_vectors(normals[is_face])

    @cached_property
    def outward_normal(self) -> np.ndarray:
        return normalize_vectors(self.face[1].mean(0))

    @cached_property
    def insertion_axis(self) -> np.ndarray:
        """The outward axis with the fewest undercuts, from points behind the rim and elsewhere."""
        surface, rng = self.surface, np.random.default_rng(0)
        rim_indices = rng.choice(np.flatnonzero(self._is_rim), 1400)
        indices = np.r_[rim_indices, rng.choice(len(surface.vertices), 400)]
        depths_mm = 0.4 + np.r_[rng.uniform(0, 1, 1400) ** 1.3 * 7, np.zeros(400)]
        inside_mm = surface.vertices[indices] - depths_mm[:, None] * surface.vertex_normals[indices]
        return find_insertion_axis(
            self.host_bone, inside_mm, self.outward_normal, self._obstacles, self._rim.cut_normals
        )

    @cached_property
    def _obstacles(self) -> ObstacleField | None:
        return ObstacleField.create(self.surface, self.obstacles_mm)

    @cached_property
    def onlay_axis(self) -> np.ndarray:
        """The same for a sheet over the outer face, which the defect's wall does not constrain."""
        tree, normals = self.face
        points_mm = (tree.data + 2 * normals)[:: tree.n // 600 + 1]
        return find_insertion_axis(self.host_bone, points_mm, self.outward_normal, self._obstacles)

    def create_aligned_grid(
        self,
        direction: np.ndarray,
        points_mm: np.ndarray,
        margin_mm: float,
        spacing_mm: float | None = None,
    ) -> Grid:
        """Return a grid around `points_mm` whose k axis is `direction`, on a fixed lattice."""
        axes, spacing_mm = build_orthonormal_frames(direction), spacing_mm or self.spacing_mm
        indices = points_mm @ axes.T / spacing_mm
        start = np.floor(indices.min(0) - margin_mm / spacing_mm)
        counts = np.ceil(indices.max(0) + margin_mm / spacing_mm - start).astype(int) + 1
        ijk_to_mm = build_affine(axes.T * spacing_mm) @ build_affine(np.eye(3), start)
        return Grid(tuple(counts[::-1].tolist()), ijk_to_mm)

    @cached_property
    def signed_distance_mm(self) -> Volume:
        """Positive inside `surface`. At the rim it continues into the bone, flush with it."""
        grid = self.create_aligned_grid(
            self.insertion_axis, self.surface.vertices, self.margin_mm + 0.5
        )
        depths_mm = compute_signed_distance(self.surface, grid, DISTANCE_BAND_MM).array_kji
        bone = resample_volume(self.bone_occupancy, grid).array_kji
        union = np.minimum((0.5 + depths_mm / self.spacing_mm).clip(0, 1) + bone, 1)
        bone, union = (
            ndimage.gaussian_filter(occupancy, _SEAM_BLUR_MM / self.spacing_mm, truncate=3)
            for occupancy in (bone, union)
        )
        # A blurred step rises by 1 over 2.5 times the blur.
        union_mm = (union - 0.5) * (2.5 * _SEAM_BLUR_MM)
        is_near = mask_near_points(self.surface.vertices, grid, self.margin_mm - 1)
        depths_mm += (10 * bone).clip(max=1) * is_near * (union_mm - depths_mm)
        if self.voxel_size_mm > _MAX_SEAM_VOXEL_MM:
            envelope = self.get_envelope()
            # Beside the rim, both faces would continue the steps of thick slices.
            wall_mm, outside_mm = (
                resample_volume(field_mm, grid, 99).array_kji
                for field_mm in (envelope.wall_mm, envelope.mean_surface_mm)
            )
            weights = is_near * compute_smooth_step(2 - wall_mm / (1.5 * envelope.blur_mm))
            depths_mm += weights * (
                -outside_mm.clip(-DISTANCE_BAND_MM, DISTANCE_BAND_MM) - depths_mm
            )
        return Volume(depths_mm, grid.ijk_to_mm)

    @cached_property
    def face_distance_fields_mm(self) -> tuple[Volume, Volume]:
        """Smooth fields of the depth under the outer face, and the lateral distance from it."""
        tree, normals = self.face
        grid = Grid.from_points(tree.data, _FACE_GRID_SPACING_MM, _MAX_DEPTH_MM)
        band = Volume(
            mask_near_points(np.r_[tree.data - 2 * normals, tree.data - 9 * normals], grid, 5.0),
            grid.ijk_to_mm,
        )
        points_mm = band.get_foreground_points_mm()
        nearest = tree.query(points_mm, eps=0.01, workers=-1)[1]
        offsets_mm = tree.data[nearest] - points_mm
        face_depths_mm = (offsets_mm * normals[nearest]).sum(1)
        lateral_mm = np.linalg.norm(offsets_mm - face_depths_mm[:, None] * normals[nearest], axis=1)
        # Added thickness extends laterally to meet bone, but must not protrude from a free edge.
        lateral_mm += 1.2 * np.isinf(self.rim.query(tree.data, distance_upper_bound=4)[0])[nearest]
        fields_mm = np.full((2, *grid.shape_kji), _MAX_DEPTH_MM, np.float32)
        fields_mm[:, band.array_kji] = face_depths_mm, lateral_mm
        return Volume(fields_mm[0], grid.ijk_to_mm), Volume(fields_mm[1], grid.ijk_to_mm)

    @cached_property
    def shape_resampler(self) -> CachedResampler:
        return CachedResampler(self.signed_distance_mm, -DISTANCE_BAND_MM)

    @cached_property
    def face_distance_resamplers(self) -> list[CachedResampler]:
        return [CachedResampler(field_mm, 99) for field_mm in self.face_distance_fields_mm]


def _create_site(reconstruction: Reconstruction) -> Site:
    estimate, occupancy = reconstruction.estimate, reconstruction.estimate.occupancy
    lps_to_atlas = estimate.registration.lps_to_atlas
    if estimate.anatomy.has_cranial_cavity:
        return SkullSite(lps_to_atlas)
    bone_mm = Volume(occupancy.array_kji > 0.5, occupancy.ijk_to_mm).get_foreground_points_mm()
    points_mm = np.r_[bone_mm, reconstruction.surface.vertices]
    return MandibleSite(ArchProfile.fit(lps_to_atlas, points_mm, is_upper=False))


def create_preforms(reconstruction: Reconstruction, surfaces: list[Mesh]) -> list[ImplantPreform]:
    """Return a preform for each of `surfaces`: the estimate's, a sample's or edited ones."""
    atlas_to_lps = np.linalg.inv(reconstruction.estimate.registration.lps_to_atlas)
    interior_point_mm = transform_points(atlas_to_lps, np.array(CRANIUM_CENTRE_MM))
    bone, has_temples = reconstruction.bone, reconstruction.estimate.anatomy.has_cranial_cavity
    temples_mm = transform_points(atlas_to_lps, np.array(TEMPLE_CENTRES_MM))[: 2 * has_temples]
    site = _create_site(reconstruction)
    return [
        ImplantPreform(
            surface,
            reconstruction.bone_occupancy,
            interior_point_mm,
            bone.findings.obstacles_mm,
            bone.planned_cut,
            temples_mm,
            bone.slice_spacings_mm,
            site,
            tuple(other for other in surfaces if other is not surface),
        )
        for surface in surfaces
    ]
