"""Raw head scans with known correspondence: bodies, hands, hair, caps, furniture, holes, CT.

Scenes are triangle soups in the template's frame, with the head's triangles first and the
hair's next.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.neighbours import gather_rows
from cranioshape.geometry.torch_volumes import build_rotation_matrices
from cranioshape.learning.random_fields import (
    sample_normal,
    sample_wave_noise,
)
from cranioshape.trace import simulated_clutter, simulated_covers, simulated_ct
from cranioshape.trace.head_shapes import sample_controls_mm
from cranioshape.trace.scene_assets import SceneAssets

_MAX_BARE_OFFSET_MM = 1.5


@dataclass(frozen=True)
class Scenes:
    controls_mm: Tensor
    """(B, K, 3): the ground-truth control points."""
    heads_mm: Tensor
    """(B, V, 3): the clean heads."""
    corners_mm: Tensor
    """(B, T, 3, 3)."""
    is_visible: Tensor
    """(B, T): whether the scanner captured each triangle."""
    cover_offsets_mm: Tensor
    """(B, V, 1): the thickness of the hair, cap or mask over each vertex of the head."""

    def to_mesh_mm(self, index: int) -> Mesh:
        corners_mm = (
            self.corners_mm[index][self.is_visible[index]].flatten(0, 1).double().cpu().numpy()
        )
        return Mesh(corners_mm, np.arange(len(corners_mm)).reshape(-1, 3)).weld_vertices()


@dataclass(frozen=True)
class Clouds:
    points_mm: Tensor
    normals: Tensor
    is_on_head: Tensor
    """(B, N): on the patient's skin, or on a cap, a mask or short hair that follows it."""
    is_on_skin: Tensor
    """(B, N): on the patient's bare skin."""
    is_on_hair: Tensor
    """(B, N): on a hair style, close to the head."""
    template_coordinates_mm: Tensor
    """(B, N, 3): where in the template's frame each point of the head or hair belongs."""


class ScanSimulator:
    def __init__(self, warp: np.ndarray, device: torch.device) -> None:
        """`warp` is the template's spline, from its control points to its vertices."""
        self.device, self._assets = device, SceneAssets(device)
        self._warp = torch.from_numpy(warp).to(device)

    def _convert_to_ct(self, scenes: Scenes, body_mm: Tensor, probability: float) -> Scenes:
        """Replace some photographs with the skin from a CT: bald, stepped, and cut by a plane."""
        assets, batch_size, heads_mm = self._assets, len(body_mm), scenes.heads_mm

        def sample_part(corners_mm: Tensor, part_probability: float) -> tuple[Tensor, Tensor]:
            is_present = assets.sample_bernoulli(part_probability, batch_size, 1)
            return corners_mm, is_present.expand(corners_mm.shape[:2])

        hair_shape = (batch_size, assets.arrays["hair_triangles"].shape[1], 3, 3)
        holder_mm, is_holder = simulated_ct.sample_head_holder_mm(assets.sphere, heads_mm)
        parts = [
            sample_part(heads_mm[:, assets.triangles], 1),
            sample_part(heads_mm.new_zeros(hair_shape), 0),
            sample_part(body_mm, 1),
            sample_part(simulated_ct.sample_inner_surface_mm(heads_mm)[:, assets.triangles], 0.3),
            *(
                sample_part(simulated_ct.sample_air_space_mm(assets.sphere, batch_size), 0.5)
                for _ in range(2)
            ),
            (holder_mm, is_holder & assets.sample_bernoulli(0.3, batch_size, 1)),
        ]
        corners_mm, is_visible = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        axes, height_mm = simulated_ct.sample_cut_planes(batch_size, self.device)
        corners_mm = (corners_mm.flatten(1, 2) @ axes.mT).unflatten(1, (-1, 3))
        corners_mm = simulated_ct.add_stair_steps(corners_mm)
        is_visible &= corners_mm[..., 2].amax(2) > height_mm
        is_visible &= corners_mm.mean(2).norm(dim=-1) < 190
        corners_mm[..., 2] = corners_mm[..., 2].maximum(height_mm[..., None])
        outline_mm = torch.cat([heads_mm, body_mm.mean(2)], 1) @ axes.mT
        face_mm, has_face = sample_part(simulated_ct.build_cut_face_mm(outline_mm, height_mm), 0.75)
        corners_mm = torch.cat([corners_mm, face_mm], 1).flatten(1, 2) @ axes
        is_visible = torch.cat([is_visible, has_face], 1)

        padding = scenes.is_visible.shape[1] - is_visible.shape[1]
        corners_mm = functional.pad(corners_mm, (0, 0, 0, 3 * padding)).unflatten(1, (-1, 3))
        is_ct = assets.sample_bernoulli(probability, batch_size, 1)
        return replace(
            scenes,
            corners_mm=corners_mm.where(is_ct[..., None, None], scenes.corners_mm),
            is_visible=functional.pad(is_visible, (0, padding)).where(is_ct, scenes.is_visible),
            cover_offsets_mm=scenes.cover_offsets_mm * ~is_ct[..., None],
        )

    def sample_scenes(self, batch_size: int, augmentation_strength: float = 1.0) -> Scenes:
        """Sample `batch_size` scenes.

        At an `augmentation_strength` of 0, deformities are milder, every scan is a photograph of
        one person, and no head has hair, a cap, a mask or a missing side.
        """
        assets, arrays = self._assets, self._assets.arrays
        template_mm = assets.template_mm[arrays["controls"]]
        controls_mm = sample_controls_mm(
            batch_size,
            template_mm,
            arrays["mean_mm"],
            arrays["modes_mm"],
            0.35 * min(1, augmentation_strength),
        )
        controls_mm = template_mm.lerp(controls_mm, min(1, 0.4 + 0.6 * augmentation_strength))
        heads_mm = torch.einsum("vk,bkd->bvd", self._warp, controls_mm).contiguous()

        style, hair_mm, hair_triangles = assets.sample_prop("hair", batch_size)
        has_hair = assets.sample_bernoulli(0.12 * augmentation_strength, batch_size, 1)
        hair_mm = hair_mm * heads_mm.amax(1, keepdim=True) / assets.template_mm.amax(0)
        hair_mm += 2.5 * sample_wave_noise(hair_mm, 18.0, 3)
        hands = [
            simulated_clutter.sample_hand(assets, heads_mm, probability)
            for probability in (0.35, 0.12)
        ]
        is_hidden = arrays["hair_covers"][style] & has_hair
        for *_, palm_mm in hands:
            is_hidden |= (heads_mm - palm_mm).norm(dim=-1) < assets.sample_uniform(
                -15, 35, batch_size, 1
            )
        is_hidden |= sample_wave_noise(heads_mm, 14.0, 1)[..., 0] > assets.sample_uniform(
            1.3, 3.2, batch_size, 1
        )
        is_hidden |= augmentation_strength * sample_wave_noise(heads_mm, 50.0, 1)[
            ..., 0
        ] > assets.sample_uniform(1.0, 6.0, batch_size, 1)
        offsets_mm = simulated_covers.sample_cover_offsets_mm(
            assets, heads_mm, augmentation_strength
        )
        if augmentation_strength:
            offsets_mm += simulated_covers.sample_patch_offsets_mm(
                assets, batch_size, 0.15 * augmentation_strength
            )
            is_hidden |= simulated_covers.sample_facial_holes(assets, batch_size, 0.3)
        covered_mm = heads_mm * (1 + offsets_mm / heads_mm.norm(dim=-1, keepdim=True))
        body_mm, has_body = simulated_clutter.sample_body(assets, heads_mm)
        person = [
            (covered_mm[:, assets.triangles], ~is_hidden[:, assets.triangles].any(-1)),
            (gather_rows(hair_mm, hair_triangles), has_hair.expand(hair_triangles.shape[:2])),
            (body_mm, has_body),
        ]
        parts = [
            *person,
            *((corners_mm, is_visible) for corners_mm, is_visible, _ in hands),
            simulated_clutter.sample_headwear(assets, heads_mm, 0.15 * augmentation_strength),
            simulated_clutter.sample_carer(assets, batch_size, 0.12 * augmentation_strength),
            simulated_clutter.sample_object(
                assets, batch_size, 0.1 * augmentation_strength, (350, 650)
            ),
            simulated_clutter.sample_object(assets, batch_size, 0.2, (150, 450)),
            simulated_clutter.sample_object(assets, batch_size, 0.2, (50, 160)),
            simulated_clutter.sample_object(assets, batch_size, 0.4, (5, 35)),
            simulated_clutter.sample_object(assets, batch_size, 0.4, (5, 35)),
        ]
        corners_mm, is_visible = (torch.cat(part, 1) for part in zip(*parts, strict=True))

        centres_mm = corners_mm.mean(2)
        tilt = build_rotation_matrices(
            sample_normal((0.22, 0.15, 0.3), batch_size, device=self.device)
        )
        _, depth_mm, height_mm = (centres_mm @ tilt).unbind(-1)
        is_visible &= height_mm > -75 - 650 * assets.sample_uniform(0, 1, batch_size, 1) ** 3
        is_visible &= (
            depth_mm < assets.sample_uniform(0, 60, batch_size, 1)
        ) | ~assets.sample_bernoulli(0.08 * augmentation_strength, batch_size, 1)
        is_visible &= simulated_covers.sample_field_of_view(
            assets, centres_mm, 0.035 * augmentation_strength
        )

        person_count = sum(mask.shape[1] for _, mask in person)
        second_mm, is_second_visible = simulated_clutter.sample_second_person(
            assets,
            corners_mm[:, :person_count],
            is_visible[:, :person_count],
            0.06 * augmentation_strength,
        )
        scenes = Scenes(
            controls_mm,
            heads_mm,
            torch.cat([corners_mm, second_mm], 1),
            torch.cat([is_visible, is_second_visible], 1),
            offsets_mm,
        )
        return self._convert_to_ct(scenes, body_mm, 0.2 * min(1, augmentation_strength))

    def sample_clouds(
        self, scenes: Scenes, point_count: int, centre_mm: Tensor, radius_mm: Tensor
    ) -> Clouds:
        """Sample each scene by area, with noise, within (B, 1) radii of (B, 1, 3) centres."""
        assets, batch_size = self._assets, len(scenes.is_visible)
        a, b, c = scenes.corners_mm.unbind(2)
        area_vectors = (b - a).cross(c - a, -1)
        is_inside = ((a + b + c) / 3 - centre_mm).norm(dim=-1) < radius_mm
        # An empty crop falls back to the whole scene.
        cumulative_areas = (
            area_vectors.norm(dim=-1) * scenes.is_visible * (is_inside + 1e-7)
        ).cumsum(1)
        triangle_indices = torch.searchsorted(
            cumulative_areas,
            assets.sample_uniform(1e-6, 1, batch_size, point_count) * cumulative_areas[:, -1:],
        )
        triangle_indices = triangle_indices.clamp(max=cumulative_areas.shape[1] - 1)
        weights = functional.normalize(
            torch.empty(batch_size, point_count, 3, 1, device=self.device).exponential_(), 1, 2
        )
        points_mm = (
            weights
            * gather_rows(scenes.corners_mm.flatten(2), triangle_indices).unflatten(2, (3, 3))
        ).sum(2)
        head_corners = assets.triangles[triangle_indices.clamp(max=len(assets.triangles) - 1)]
        normals = functional.normalize(gather_rows(area_vectors, triangle_indices), dim=-1)
        noise = assets.sample_uniform(0, 1, batch_size, 1, 1) ** 2
        is_on_head = triangle_indices < len(assets.triangles)
        is_on_hair = (
            triangle_indices < len(assets.triangles) + assets.arrays["hair_triangles"].shape[1]
        )
        template_coordinates_mm = (weights * assets.template_mm[head_corners]).sum(2)
        offsets_mm = (weights * gather_rows(scenes.cover_offsets_mm, head_corners)).sum((2, 3))
        return Clouds(
            points_mm + 0.5 * noise * torch.randn_like(points_mm),
            functional.normalize(normals + 0.3 * noise * torch.randn_like(normals), dim=-1),
            is_on_head,
            is_on_head & (offsets_mm < _MAX_BARE_OFFSET_MM),
            is_on_hair & ~is_on_head & (points_mm.norm(dim=-1) < 135),
            torch.where(is_on_head[..., None], template_coordinates_mm, points_mm),
        )
