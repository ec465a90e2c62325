"""Adam on tensors whose rows leave as images finish, which torch's optimiser cannot follow."""

from torch import Tensor

BETAS = 0.9, 0.999


def adam_step(
    values: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, rate: Tensor | float, step: int
) -> None:
    """In place. Steps count from 0."""
    mean.lerp_(gradient, 1 - BETAS[0])
    square.lerp_(gradient.square(), 1 - BETAS[1])
    spread = (square / (1 - BETAS[1] ** (step + 1))).sqrt_().add_(1e-8)
    values.addcdiv_(mean * rate, spread, value=-1 / (1 - BETAS[0] ** (step + 1)))
