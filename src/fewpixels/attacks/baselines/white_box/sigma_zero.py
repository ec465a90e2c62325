"""Sigma-zero.

Cinà et al., "σ-zero: Gradient-based Optimization of ℓ0-norm Adversarial Examples", ICLR 2025.
docs/reference/attacks.md lists the departures.
"""  # noqa: RUF002

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.adam import adam_step
from fewpixels.attacks.common.settings import CheckedSettings, Positive
from fewpixels.core.errors import InputError
from fewpixels.search.search import Search


@dataclass(frozen=True)
class SigmaZero(CheckedSettings):
    """Adam on the margin plus a smooth count of the changes, with an adaptive threshold (Cinà et al., 2025).

    It minimises the count, so under a k it runs until an iterate gets there. A step costs two passes.
    """

    minimises = True

    rate: Positive = 1.0
    """Adam's first rate, as a share of eps. It anneals to a tenth of that."""
    sigma: Positive = 1e-3
    """A change d counts as d^2 / (d^2 + sigma). The smaller it is, the closer that is to the true count."""
    threshold: float = 0.3
    """The first value of the paper's tau: changes below this share of eps are dropped."""
    threshold_rate: Positive = 0.01
    """The paper's t: tau rises by this share of the rate after a success, and falls by it after a failure."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.threshold <= 1:
            raise InputError(f"threshold must lie between 0 and 1, not {self.threshold!r}.")

    def run(self, search: Search) -> None:
        eps, units = search.budget.eps, search.clean.shape[2]
        state = _State(search, self.threshold)

        for step in search.steps(state, cost=2):
            eta = self._annealed_rate(search)
            _, gradient, fooled = search.attempt(search.clean.add(state.delta, alpha=eps), loss="cw")
            fooled = fooled.view(-1, 1, 1)

            # The margin counts until the model is fooled. A unit is counted by its largest change.
            size = state.delta.abs()
            largest = size.amax(1, keepdim=True)
            count_gradient = state.delta * (size == largest) / (largest.square() + self.sigma).square()
            gradient = gradient.mul_(eps * ~fooled).add_(count_gradient, alpha=2 * self.sigma / units)
            gradient /= gradient.abs().amax((1, 2), keepdim=True).clamp(min=1e-12)

            adam_step(state.delta, gradient, state.m, state.v, eta, step)
            state.delta.clamp_((search.lower - search.clean) / eps, (search.upper - search.clean) / eps)

            tau_step = self.threshold_rate * self._annealed_rate(search)
            state.tau = (state.tau + torch.where(fooled, tau_step, -tau_step)).clamp(0, 1)
            state.delta.mul_(state.delta.abs().amax(1, keepdim=True) >= state.tau)

    def _annealed_rate(self, search: Search) -> Tensor:
        return self.rate * (0.1 + 0.45 * (1 + (math.pi * search.progress.view(-1, 1, 1)).cos()))


class _State:
    def __init__(self, search: Search, tau: float) -> None:
        # The change, as a share of eps, and Adam's moments.
        self.delta, self.m, self.v = (torch.zeros_like(search.clean) for _ in range(3))
        self.tau = torch.full_like(search.clean[:, :1, :1], tau)
