"""PGD0: gradient steps, each followed by the exact projection on k units within the box.

Croce and Hein, "Sparse and Imperceivable Adversarial Attacks", ICCV 2019.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.drafts import projection
from fewpixels.core.errors import positive_number, whole_number
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# A start is shortened to leave so many of them, down to so many steps.
LEAST_STARTS, LEAST_STEPS = 5, 20


@dataclass
class _Iterate:
    change: Tensor
    """Before the projection."""


@dataclass(frozen=True)
class PGD0:
    """The L0 attack, which under an eps is the L0 + L-infinity one."""

    rate: float = 0.153
    """The mean step of a value, as a share of eps. It gives the authors' step on CIFAR-10."""
    restart_after: int = 100

    def __post_init__(self) -> None:
        positive_number("rate", self.rate)
        whole_number("restart_after", self.restart_after)

    def run(self, search: Search) -> None:
        length = min(self.restart_after, max(LEAST_STEPS, search.most_passes // 2 // LEAST_STARTS))
        it = _Iterate(torch.zeros_like(search.clean))
        for step in search.steps(it, cost=2):
            if step % length == 0:
                draws = search.random(*search.clean.shape[1:]).to(search.clean.dtype)
                it.change = search.lower.lerp(search.upper, draws) - search.clean
            clipped, gain = projection(it.change, search)
            units = top(gain, search.k)[1]
            kept = search.at(clipped, units)
            gradient = search.attempt(search.at(search.clean, units) + kept, units).gradient
            size = gradient.abs().mean((1, 2), keepdim=True).clamp(min=1e-30)
            it.change = gradient / size * (-self.rate * search.budget.eps)
            it.change.scatter_add_(2, units.unsqueeze(1).expand_as(kept), kept)
