"""Sparse-RS: random search over k units at corners of the box. It needs no gradients.

Croce et al., "Sparse-RS: a versatile framework for query-efficient sparse black-box adversarial attacks",
AAAI 2022. docs/methods.md lists the departures from the paper.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import shuffled
from fewpixels.core.errors import positive_share
from fewpixels.core.losses import Loss, check_loss
from fewpixels.search.search import Search

# Once this share of the passes is spent, the swapped share is `alpha` over the next divisor.
MILESTONES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


@dataclass
class _Best:
    units: Tensor
    values: Tensor
    loss: Tensor
    pool: Tensor
    """Every unit in random order, movable ones first. From column k on, these are the unused ones."""
    spare: Tensor
    """How many unused units can move."""


@dataclass(frozen=True)
class SparseRS:
    """Swap some of the k units for fresh ones, and keep the swap unless the loss rose. One pass a step."""

    alpha: float = 0.3
    """Sets the share of the units that a step swaps, which then decays."""
    loss: Loss | None = None
    """By default the margin, or cross-entropy if targeted."""

    def __post_init__(self) -> None:
        positive_share("alpha", self.alpha)
        if self.loss is not None:
            check_loss(self.loss)

    def run(self, search: Search) -> None:
        k, device = search.k, search.clean.device
        loss_name = self.loss or ("ce" if search.targeted else "cw")
        slots = torch.arange(k, device=device)

        pool, movable = shuffled(search)
        units = pool[:, :k].clone()
        worst = torch.full((len(pool),), torch.inf, device=device)
        best = _Best(units, _corners(search, units), worst, pool, movable - k)

        for _ in search.steps(best):
            share = swapped_share(self.alpha, search.progress)
            usable = (k + best.spare).clamp(max=k)
            rank = (search.random(k) + (slots >= usable)).argsort(dim=1, stable=True).argsort(dim=1)
            chosen = rank < (share.unsqueeze(1) * usable).long().clamp(min=1)
            # Neighbours in the shuffled pool are distinct. With none to spare, a unit is only recoloured.
            swapped = chosen & (rank < best.spare)
            start = (search.random(1) * best.spare).long()
            places = torch.where(swapped, k + (start + rank) % best.spare.clamp(min=1), slots)
            drawn = best.pool.gather(1, places)
            units = torch.where(swapped, drawn, best.units)
            values = torch.where(chosen.unsqueeze(1), _corners(search, units), best.values)

            loss = search.propose(values, units, loss_name)
            accept = (loss <= best.loss).unsqueeze(1)
            best.pool.scatter_(1, places, torch.where(accept, best.units, drawn))
            best.units = torch.where(accept, units, best.units)
            best.values = torch.where(accept.unsqueeze(2), values, best.values)
            best.loss = torch.minimum(loss, best.loss)


def swapped_share(alpha: float, progress: Tensor) -> Tensor:
    divisor = torch.full_like(progress, DIVISORS[0])
    for milestone, later in zip(MILESTONES, DIVISORS[1:], strict=True):
        divisor.masked_fill_(progress > milestone, later)
    return alpha / divisor


def _corners(search: Search, units: Tensor) -> Tensor:
    """A random corner for each unit; the opposite one where that would change nothing."""
    lower, clean, upper = (search.at(part, units) for part in (search.lower, search.clean, search.upper))
    up = search.random(*clean.shape[1:]) < 0.5
    idle = (torch.where(up, upper, lower) == clean).all(1, keepdim=True)
    return torch.where(up ^ idle, upper, lower)
