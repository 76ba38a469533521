"""Muon (Jordan 2024): orthogonalised momentum, so that all singular values of a layer's update are equal.

`torch.optim.Muon` accepts only matrices and computes in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from opengf_lib.training.devices import is_gpu


class Muon(torch.optim.Optimizer):
    """An update's RMS is about 0.2 x the learning rate, like Adam's. A bias is treated as a one-column matrix."""

    def __init__(self, parameters: Iterable[nn.Parameter], momentum: float = 0.9, decay: float = 0.05) -> None:
        super().__init__(parameters, {"lr": 0.0, "momentum": momentum, "decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
            directions = torch._foreach_lerp(gradients, velocities, group["momentum"])
            matrices = [direction.reshape(len(direction), -1) for direction in directions]
            torch._foreach_mul_(weights, 1 - group["lr"] * group["decay"])
            for weight, update in zip(weights, orthogonalise_all(matrices), strict=True):
                weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5)


def orthogonalise_all(matrices: list[Tensor]) -> list[Tensor]:
    """Bring each matrix's singular values near 1. A GPU runs one zero-padded batch, with the same result."""
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    wide = list(torch._foreach_div(wide, torch._foreach_add(torch._foreach_norm(wide), 1e-12)))
    if is_gpu(wide[0].device):
        padded = wide[0].new_zeros(len(wide), max(map(len, wide)), max(matrix.shape[1] for matrix in wide))
        views = [padded[index, : len(matrix), : matrix.shape[1]] for index, matrix in enumerate(wide)]
        torch._foreach_copy_(views, wide)
        padded.copy_(_iterate_newton_schulz(padded))
    else:
        views = [_iterate_newton_schulz(matrix) for matrix in wide]
    return [view if view.shape == matrix.shape else view.T for view, matrix in zip(views, matrices, strict=True)]


def _iterate_newton_schulz(matrix: Tensor) -> Tensor:
    """Apply five Newton-Schulz iterations to a matrix of norm at most 1, or on a batch of them."""
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    for _ in range(5):
        gram = matrix @ matrix.mT
        matrix = add_product(matrix, add_product(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
