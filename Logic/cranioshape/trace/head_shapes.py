"""Random heads in the template's topology: any age, with or without a cranial deformity."""

import torch
from torch import Tensor

from cranioshape.geometry.torch_volumes import build_rotation_matrices, get_constant
from cranioshape.learning.random_fields import (
    sample_bernoulli,
    sample_normal,
    sample_uniform,
    sample_wave_noise,
)

# The left ear and eye, the nose, mouth and chin: centre, width, and the standard deviations of its
# shift and of its relative size.
_FACIAL_FEATURES = (
    ((68.0, 8.0, -21.0), 26.0, (1.0, 4.0, 4.5), 0.13),
    ((30.0, -68.0, -11.0), 16.0, (2.5, 1.5, 1.5), 0.1),
    ((0.0, -85.0, -32.0), 14.0, (0.0, 2.0, 2.2), 0.14),
    ((0.0, -80.0, -58.0), 16.0, (0.0, 2.0, 2.0), 0.14),
    ((0.0, -68.0, -85.0), 22.0, (0.0, 3.0, 3.0), 0.08),
)


def _evaluate_gaussian(
    points_mm: Tensor, centre_mm: tuple[float, float, float], width_mm: float
) -> Tensor:
    offsets_mm = points_mm - get_constant(centre_mm, points_mm.device)
    return (-offsets_mm.square().sum(-1, keepdim=True) / (2 * width_mm**2)).exp()


def _build_deformity_basis_mm(points_mm: Tensor) -> Tensor:
    """Return (D, K, 3) displacements of a severe case of each deformity, on both sides."""
    device = points_mm.device
    x, y, z = points_mm.split(1, -1)
    vault = ((z + 0.3 * y + 5) / 16).sigmoid()
    outwards = torch.nn.functional.normalize(points_mm, dim=-1)
    mirrored_mm = torch.cat([x.abs(), y, z], -1)
    front, back = (-y / 80).clamp(min=0), (y / 80).clamp(min=0)

    def stretch(*factors: float) -> Tensor:
        return vault * points_mm * get_constant(factors, device)

    def to_vector(*direction: float) -> Tensor:
        return get_constant(direction, device)

    sagittal = stretch(-0.14, 0.12, -0.02) * (1 + 0.5 * back) + 6 * outwards * _evaluate_gaussian(
        points_mm, (0, -70, 50), 30
    )
    metopic = stretch(-0.3, 0, 0) * front + stretch(0.1, 0, 0) * back
    metopic = metopic + vault * front**2 * to_vector(0, 1, 0) * (0.3 * (x**2 + 25).sqrt() - 7)
    deformities = [
        stretch(0.2, 0.16, 0.24),  # a large vault
        to_vector(0, 9, 2) * _evaluate_gaussian(points_mm, (0, -88, -35), 24),  # a receding midface
        sagittal,
        metopic,
        stretch(0.1, -0.14, 0.14),  # both coronal sutures
        stretch(0.02, -0.08, 0.32),  # a tower skull
        stretch(0.1, 0, 0.05) - 16 * vault * back**2 * to_vector(0, 1, 0),  # a flat occiput
        stretch(-0.1, -0.1, -0.2),  # a small vault
        to_vector(0, 13, 4) * _evaluate_gaussian(points_mm, (0, -70, -85), 24),  # a small jaw
        to_vector(7, 0, 0)
        * (x / 14).tanh()
        * _evaluate_gaussian(points_mm, (0, -75, -5), 32),  # wide-set eyes
        10 * outwards * _evaluate_gaussian(points_mm, (0, -68, 48), 30),  # a bulging forehead
        14
        * outwards
        * (
            _evaluate_gaussian(mirrored_mm, (68, -15, 18), 26)
            + _evaluate_gaussian(points_mm, (0, -20, 85), 30)
        )
        + stretch(0, -0.08, 0),  # a cloverleaf skull
    ]
    for side in (-1.0, 1.0):
        coronal = _evaluate_gaussian(points_mm, (-30 * side, -70, 40), 28) - 2 * _evaluate_gaussian(
            points_mm, (38 * side, -68, 25), 28
        )
        flattened = _evaluate_gaussian(
            points_mm, (-48 * side, 55, 25), 34
        ) - 2.2 * _evaluate_gaussian(points_mm, (42 * side, 70, 10), 36)
        deformities += [
            6 * outwards * coronal
            + to_vector(-4 * side, 0, 0) * _evaluate_gaussian(points_mm, (0, -80, -60), 35),
            6 * outwards * flattened + to_vector(0, -0.09 * side, 0) * x,  # positional
            6 * outwards * flattened + to_vector(0, 0, -0.12 * side) * x * back,  # lambdoid
            to_vector(-9 * side, 2, 7)
            * _evaluate_gaussian(points_mm, (48 * side, -35, -60), 28),  # half of the face
        ]
    return torch.stack(deformities)


def _sample_syndrome_mm(template_mm: Tensor, batch_size: int) -> Tensor:
    """Return (B, K, 3) displacements: a few gross deformities, each of a random form."""
    device = template_mm.device
    x, y, z = template_mm.split(1, -1)
    vault = ((z + 0.3 * y + 5) / 16).sigmoid()
    outwards = torch.nn.functional.normalize(template_mm, dim=-1)
    mirrored_mm = torch.cat([x.abs(), y, z], -1)
    backwards, upwards = get_constant(((0.0, 1.0, 0.0), (0.0, 0.0, 1.0)), device)

    def sample_factor(low: float, high: float) -> Tensor:
        return sample_uniform(low, high, batch_size, 1, 1, device=device)

    def sample_bump(
        centre_mm: tuple[float, float, float], width_mm: float, jitter_mm: float = 6.0
    ) -> Tensor:
        """Return a Gaussian near `centre_mm`, with its mirror image."""
        shifts_mm = sample_normal(
            (0.3 * jitter_mm, jitter_mm, jitter_mm), batch_size, 1, device=device
        )
        points_mm = mirrored_mm if centre_mm[0] else template_mm
        return _evaluate_gaussian(points_mm + shifts_mm, centre_mm, width_mm) ** sample_factor(
            0.7, 1.5
        )

    def sample_flattening_mm(direction: tuple[float, float, float], spread: float) -> Tensor:
        """Return the displacement that presses the vault against a plane."""
        normal = torch.nn.functional.normalize(
            get_constant(direction, device)
            + sample_normal((spread, 0.1, 0.15), batch_size, 1, device=device),
            dim=-1,
        )
        heights_mm = (template_mm * normal).sum(-1, keepdim=True)
        plane_mm = (vault * heights_mm).amax(1, keepdim=True) - sample_factor(12, 32)
        return -0.75 * vault * normal * torch.nn.functional.softplus(heights_mm - plane_mm, 0.25)

    tower = vault * template_mm * get_constant((0.04, -0.16, 0.0), device) * sample_factor(0, 1.3)
    tower += (
        vault
        * z.clamp(min=0)
        * (upwards * sample_factor(0.15, 0.48) + backwards * sample_factor(-0.15, 0.1))
    )
    pointed = upwards * sample_factor(8, 24) * sample_bump((0, -25, 85), 24, 12)
    cloverleaf = outwards * (
        sample_factor(14, 32) * sample_bump((68, -5, 18), 22)
        + sample_factor(10, 32) * sample_bump((0, -30, 80), 28, 10)
        - sample_factor(4, 14) * sample_bump((52, -15, 58), 18)
    ) - vault * y * backwards * sample_factor(0, 0.18)
    bossing = outwards * (
        sample_factor(0, 14) * sample_bump((30, -66, 48), 20)
        + sample_factor(2, 14) * sample_bump((0, -70, 50), 26)
        - sample_factor(0, 7) * sample_bump((36, -72, 16), 14, 2)
    )
    midface = backwards * (
        sample_factor(6, 17) * sample_bump((0, -85, -30), 30, 3)
        + sample_factor(0, 6) * sample_bump((0, -82, -2), 11, 1)  # a low nasal bridge
        - sample_factor(0, 10) * sample_bump((28, -75, -8), 11, 1)  # proptosis
        - sample_factor(-2, 7) * sample_bump((0, -95, -30), 11, 2)  # a beaked nose
        - sample_factor(0, 6) * sample_bump((0, -75, -78), 18, 2)  # prognathism
    )
    site_mm = template_mm[torch.randint(len(template_mm), (batch_size, 1), device=device)]
    swelling = _evaluate_gaussian(template_mm - site_mm, (0, 0, 0), 20) ** sample_factor(0.4, 2.5)
    keel = (-x.square() / sample_factor(60, 300)).exp() * sample_bump((0, -40, 65), 50, 25)
    deformities_mm = torch.stack(
        [
            tower,
            pointed,
            cloverleaf,
            bossing,
            midface,
            sample_flattening_mm((0.0, 1.0, 0.2), 0.6),
            sample_flattening_mm((0.0, -1.0, 0.4), 0.3),
            vault * outwards * swelling * sample_factor(-8, 18),
            vault * outwards * keel * sample_factor(2, 8),
            vault * template_mm * sample_factor(0.1, 0.3),  # hydrocephalus
        ],
        1,
    )
    frequencies = get_constant((0.4, 0.2, 0.22, 0.35, 0.55, 0.35, 0.15, 0.3, 0.15, 0.1), device)
    weights = (torch.rand(batch_size, len(frequencies), device=device) < frequencies).float()
    weights /= (weights.sum(1, keepdim=True) / 3.2).clamp(min=1)
    return torch.einsum("bn,bnkd->bkd", weights, deformities_mm)


def _sample_feature_displacements_mm(template_mm: Tensor, batch_size: int) -> Tensor:
    """Return (B, K, 3) displacements that move and resize each facial feature, and open jaws."""
    device = template_mm.device
    x, y, z = template_mm.split(1, -1)
    mirrored_mm = torch.cat([x.abs(), y, z], -1)
    displacements_mm = torch.zeros(batch_size, *template_mm.shape, device=device)
    for centre_mm, width_mm, shift_stds_mm, scale_std in _FACIAL_FEATURES:
        offsets_mm = mirrored_mm - get_constant(centre_mm, device)
        scales = sample_normal((scale_std,) * 3, batch_size, 1, device=device)
        shifts_mm = sample_normal(shift_stds_mm, batch_size, 1, device=device)
        weights = _evaluate_gaussian(mirrored_mm, centre_mm, width_mm)
        displacements_mm += weights * (shifts_mm + scales * offsets_mm)
    displacements_mm[..., :1] *= (x / 4).tanh()
    displacements_mm *= sample_uniform(0.2, 1.0, batch_size, 1, 1, device=device)

    # The jaw rotates about the line between the ears. The seam is sharp at the lips only.
    seam_heights_mm = z + 58 - (y + 74) / 2
    jaw_weights = (-seam_heights_mm / (1.5 + x.square() / 200)).sigmoid() * (-y / 15).sigmoid()
    angles_rad = sample_uniform(-0.25, 0.17, batch_size, 1, 1, device=device).clamp(min=0)
    return displacements_mm + angles_rad * jaw_weights * torch.cat([0 * x, -25 - z, y], -1)


def sample_controls_mm(
    batch_size: int,
    template_mm: Tensor,
    mean_mm: Tensor,
    modes_mm: Tensor,
    syndrome_probability: float = 0.0,
) -> Tensor:
    """Return (B, K, 3) control points, in the pose and size that best match the template.

    At a `syndrome_probability` of 0, faces vary along `modes_mm` only and mouths are closed.
    """
    device = template_mm.device
    scores = torch.randn(batch_size, len(modes_mm), device=device).clamp(-2.5, 2.5)
    scores *= sample_uniform(0.5, 1.3, batch_size, 1, device=device)
    heads_mm = mean_mm + torch.einsum("bm,mkd->bkd", scores, modes_mm)

    basis_mm = _build_deformity_basis_mm(template_mm)
    severity = sample_bernoulli(0.07, batch_size, len(basis_mm), device=device) * sample_uniform(
        0.2, 1.15, batch_size, len(basis_mm), device=device
    )
    severity = severity / (severity.sum(1, keepdim=True) / 1.7).clamp(min=1)
    severity += 0.12 * torch.randn_like(severity)
    # Real infants have larger vaults and flatter faces than the modelled ones behind the mean.
    severity[:, :2] += sample_uniform(-0.1, 0.5, batch_size, 2, device=device)
    if syndrome_probability:
        is_syndromic = sample_bernoulli(syndrome_probability, batch_size, 1, device=device)
        heads_mm += is_syndromic[..., None] * _sample_syndrome_mm(template_mm, batch_size)
        heads_mm += _sample_feature_displacements_mm(template_mm, batch_size)
        severity *= 1 - 0.5 * is_syndromic
    heads_mm += torch.einsum("bn,nkd->bkd", severity, basis_mm)

    template_batch_mm = template_mm.expand(batch_size, -1, -1)
    mirrored_mm = torch.cat(
        [(template_batch_mm[..., :1] ** 2 + 100).sqrt(), template_batch_mm[..., 1:]], -1
    )
    symmetric = sample_wave_noise(mirrored_mm, 62.0, 3)
    symmetric[..., 0] *= (template_batch_mm[..., 0] / 30).tanh()
    displacements_mm = (
        2.7 * symmetric
        + 1.4 * sample_wave_noise(template_batch_mm, 65.0, 3)
        + 0.35 * sample_wave_noise(template_batch_mm, 24.0, 3)
    )
    heads_mm += displacements_mm * sample_uniform(0.2, 1.1, batch_size, 1, 1, device=device)
    heads_mm *= 1 + sample_normal((0.035,) * 3, batch_size, 1, device=device)

    centre_mm = template_mm.mean(0)
    heads_mm, target_mm = heads_mm - heads_mm.mean(1, keepdim=True), template_batch_mm - centre_mm
    # One linearised step suffices for such a small rotation, and needs no SVD.
    rotation_vectors = heads_mm.cross(target_mm, -1).mean(1) / (
        2 / 3 * target_mm.square().sum(-1).mean()
    )
    heads_mm = heads_mm @ build_rotation_matrices(rotation_vectors).mT
    return heads_mm * target_mm[0].norm() / heads_mm.norm(dim=(1, 2), keepdim=True) + centre_mm
