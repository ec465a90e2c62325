"""Sparse-RS.

Croce et al., "Sparse-RS: a versatile framework for query-efficient sparse black-box adversarial attacks",
AAAI 2022. docs/reference/attacks.md lists the departures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.baselines.black_box.sparse_rs_patches import search_patches
from fewpixels.attacks.common.box import box_at
from fewpixels.attacks.common.moves import shuffled_units
from fewpixels.attacks.common.settings import CheckedSettings, LossName, Share
from fewpixels.search.search import Search

# The paper's schedule: alpha is divided by 2 at first, and by these once such a share of the passes is spent.
DIVISORS = {0.005: 4, 0.02: 5, 0.05: 6, 0.1: 8, 0.2: 10, 0.4: 12, 0.6: 15, 0.8: 20}


@dataclass(frozen=True)
class SparseRS(CheckedSettings):
    """Random search over k units at corners of the box (Croce et al., 2022). It needs no gradients.

    A step costs one pass. It swaps some units for unused ones, and keeps the swap unless the loss rose.
    With patches, it moves one or recolours a part of one.
    """

    takes_patches = True

    alpha: Share = 0.3
    """Sets the share of the units that a step swaps, which falls from alpha / 2 to alpha / 20. With patches,
    it is the share of one that the first steps recolour."""
    loss: LossName | None = None
    """The loss to minimise. By default "cw" (the margin), or "ce" (cross-entropy) if targeted."""

    def run(self, search: Search) -> None:
        loss_name = self.loss or ("ce" if search.targeted else "cw")
        if search.budget.unit_type.is_patch:
            search_patches(search, self.alpha, loss_name)
            return
        k, state = search.k, _State(search)
        columns = torch.arange(k, device=search.clean.device)

        for _ in search.steps(state):
            # Choose a share of the units in use, by a random rank. Those that cannot move rank last.
            share = decayed(self.alpha, search.progress).unsqueeze(1)
            movable = (k + state.spare).clamp(max=k)
            rank = (search.random(k) + (columns >= movable)).argsort(dim=1, stable=True).argsort(dim=1)
            chosen = rank < (share * movable).long().clamp(min=1)

            # Swap them for a run of the pool, whose units are distinct. With none to spare, only recolour.
            swapped = chosen & (rank < state.spare)
            start = (search.random(1) * state.spare).long()
            in_pool = torch.where(swapped, k + (start + rank) % state.spare.clamp(min=1), columns)
            drawn = state.pool.gather(1, in_pool)
            units = torch.where(swapped, drawn, state.units)
            values = torch.where(chosen.unsqueeze(1), _random_corners(search, units), state.values)

            loss = search.propose(values, units, loss_name)
            accept = (loss <= state.loss).unsqueeze(1)
            state.pool.scatter_(1, in_pool, torch.where(accept, state.units, drawn))
            state.units = torch.where(accept, units, state.units)
            state.values = torch.where(accept.unsqueeze(2), values, state.values)
            state.loss = torch.minimum(loss, state.loss)


class _State:
    def __init__(self, search: Search) -> None:
        # From column k on, the pool holds the unused units. The first `spare` of them can move.
        self.pool, movable = shuffled_units(search)
        self.spare = movable - search.k
        self.units = self.pool[:, : search.k].clone()
        self.values = _random_corners(search, self.units)
        self.loss = torch.full_like(search.progress, torch.inf)


def decayed(alpha: float, progress: Tensor) -> Tensor:
    """Per image: the share of the units to swap, once that share of the passes is spent."""
    divisor = torch.full_like(progress, 2)
    for milestone, value in DIVISORS.items():
        divisor.masked_fill_(progress > milestone, value)
    return alpha / divisor


def _random_corners(search: Search, units: Tensor) -> Tensor:
    """A corner for each unit; the opposite one where that would change nothing."""
    lower, clean, upper = box_at(search, units)
    up = search.random(*clean.shape[1:]) < 0.5
    unchanged = (torch.where(up, upper, lower) == clean).all(1, keepdim=True)
    return torch.where(up ^ unchanged, upper, lower)
