"""Sigma-zero: Adam on the margin plus a smooth count of the changes, with a threshold that adapts.

Cinà et al., "σ-zero: Gradient-based Optimization of ℓ0-norm Adversarial Examples", ICLR 2025.
docs/methods.md lists the departures from the paper.
"""  # noqa: RUF002

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.common.adam import adam_step
from fewpixels.core.errors import InputError, positive_number
from fewpixels.search.search import Search


@dataclass
class _Iterate:
    delta: Tensor
    """The change, in multiples of eps."""
    mean: Tensor
    square: Tensor
    tau: Tensor


@dataclass(frozen=True)
class SigmaZero:
    """It minimises the count. Iterates over k are not finds, so under a k it runs until it gets there."""

    minimises: ClassVar[bool] = True

    rate: float = 1.0
    sigma: float = 1e-3
    """The smaller, the closer the smooth count is to the true one."""
    threshold: float = 0.3
    """Changes below this share of eps are dropped, at first."""
    threshold_rate: float = 0.01

    def __post_init__(self) -> None:
        for name in ("rate", "sigma", "threshold_rate"):
            positive_number(name, getattr(self, name))
        if not 0 <= self.threshold <= 1:
            raise InputError(f"threshold must lie between 0 and 1, not {self.threshold!r}.")

    def run(self, search: Search) -> None:
        eps, units = search.budget.eps, search.clean.shape[2]
        delta, mean, square = (torch.zeros_like(search.clean) for _ in range(3))
        it = _Iterate(delta, mean, square, torch.full_like(delta[:, :1, :1], self.threshold))

        for step in search.steps(it, cost=2):
            rate = self._annealed(search)
            _, gradient, fooled = search.attempt(search.clean.add(it.delta, alpha=eps), loss="cw")
            fooled = fooled.view(-1, 1, 1)

            size = it.delta.abs()
            largest = size.amax(1, keepdim=True)
            count_slope = it.delta * (size == largest) / (largest.square() + self.sigma).square()
            gradient = gradient.mul_(eps * ~fooled).add_(count_slope, alpha=2 * self.sigma / units)
            gradient /= gradient.abs().amax((1, 2), keepdim=True).clamp(min=1e-12)

            adam_step(it.delta, gradient, it.mean, it.square, rate, step)
            it.delta.clamp_((search.lower - search.clean) / eps, (search.upper - search.clean) / eps)

            it.tau = (it.tau + self.threshold_rate * self._annealed(search) * (2 * fooled - 1)).clamp(0, 1)
            it.delta.mul_(it.delta.abs().amax(1, keepdim=True) >= it.tau)

    def _annealed(self, search: Search) -> Tensor:
        return self.rate * (0.1 + 0.45 * (1 + (math.pi * search.progress.view(-1, 1, 1)).cos()))
