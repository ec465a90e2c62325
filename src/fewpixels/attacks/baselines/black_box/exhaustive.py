"""Every change of one unit to a corner of its box. A yardstick at k = 1, and not a proof."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import AT_ONCE, count_moves, numbered
from fewpixels.core.findings import Code
from fewpixels.search.search import Search


@dataclass
class _Plan:
    order: Tensor
    """The units, by the largest change that they allow."""
    movable: Tensor


@dataclass(frozen=True)
class Exhaustive:
    """Two passes for each value, or 2^C for each pixel. The largest changes come first."""

    minimises: ClassVar[bool] = True

    def run(self, search: Search) -> None:
        clean = search.clean
        room = torch.maximum(search.upper - clean, clean - search.lower).sum(1)
        plan = _Plan(room.argsort(dim=1, descending=True, stable=True), room.count_nonzero(1).unsqueeze(1))
        needed = count_moves(search, plan.movable.squeeze(1).cpu())
        # Whole steps, so that one image's end does not cut a step of the others short.
        search.warn(Code.NOT_EXHAUSTED, search.spend_at_most(needed + -needed % AT_ONCE) < needed)
        if search.k > 1:
            search.warn(Code.ONE_UNIT_ONLY)

        tried = 0
        for _ in search.steps(plan):
            numbers = tried + torch.arange(min(AT_ONCE, search.passes_left), device=clean.device)
            tried += len(numbers)
            search.propose_each(*numbered(search, plan.order, plan.movable, numbers))
