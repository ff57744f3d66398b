"""Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal.

Torch's own takes only 2D parameters and handles them one at a time, which costs more than a
whole step of these small networks on a GPU.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of (B, R, C) matrices towards 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    result = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    result = result.bfloat16() if result.is_cuda else result
    for _ in range(5):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        result = torch.baddbmm(result, polynomial, result, beta=3.4445)
    return result.float()


class Muon(torch.optim.Optimizer):
    """Updates have the size of Adam's, so the two share a learning rate."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = group["params"]
            gradients = torch.stack([parameter.grad for parameter in parameters]).flatten(2)
            state = self.state[parameters[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 0.07)
            updates = _orthogonalise(gradients.lerp(momentum, 0.93))
            scale = 0.2 * max(updates.shape[1:]) ** 0.5
            updates = updates.reshape(-1, *parameters[0].shape)
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(parameters, updates.unbind(), alpha=-group["lr"] * scale)
