"""Muon (Jordan et al., 2024), which trains a small network from scratch in fewer steps than AdamW.

torch's takes no convolutions, and both it and timm's work in bfloat16, which many CPUs only emulate.
"""

from math import sqrt
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
# The published quintic, whose iteration takes each singular value to about 1.
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 3
# It makes a step as large as AdamW's, so that one learning rate serves both.
STEP_SIZE = 0.2
# Thinner matrices, such as the first and the last layer's, are left to AdamW.
LEAST_SIDE = 32


class Muon(torch.optim.AdamW):
    """Each large matrix steps along its orthogonalised momentum. All other weights follow AdamW."""

    def step(self, closure: Any = None) -> Any:
        self._step_matrices()
        return super().step(closure)

    @torch.no_grad()
    def _step_matrices(self) -> None:
        """It takes their gradients away, so that AdamW leaves them alone."""
        for group in self.param_groups:
            for weight in filter(_is_large_matrix, group["params"]):
                state = self.state[weight]
                if not state:
                    # AdamW expects a step count in every state that it loads.
                    state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
                momentum = state["exp_avg"].lerp_(weight.grad, 1 - MOMENTUM)
                direction = orthogonalised(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
                rate = group["lr"] * STEP_SIZE * sqrt(max(direction.shape))
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.view(weight.shape) * rate)
                weight.grad = None


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


def _is_large_matrix(weight: Tensor) -> bool:
    return weight.grad is not None and weight.ndim > 1 and min(len(weight), weight[0].numel()) >= LEAST_SIDE
