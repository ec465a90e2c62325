"""Adam on tensors whose rows leave as images finish, which torch's optimiser cannot follow."""

from torch import Tensor

BETA_1, BETA_2 = 0.9, 0.999


def adam_step(
    values: Tensor, gradient: Tensor, m: Tensor, v: Tensor, rate: Tensor | float, step: int
) -> None:
    """Update `values` and the moments `m` and `v` in place. Steps count from 0."""
    m.lerp_(gradient, 1 - BETA_1)
    v.lerp_(gradient.square(), 1 - BETA_2)
    denominator = (v / (1 - BETA_2 ** (step + 1))).sqrt_().add_(1e-8)
    values.addcdiv_(m * rate, denominator, value=-1 / (1 - BETA_1 ** (step + 1)))
