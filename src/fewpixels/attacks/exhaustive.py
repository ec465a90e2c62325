"""Every change of one unit to a corner of its box. A yardstick at k = 1, and not a proof."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.moves import corners
from fewpixels.core.findings import Code
from fewpixels.engine.search import Search

# Changes tried for each image in a step, so that even one image fills a call of the model.
STEP = 32
# No search gets through more corners than these channels have, and their number must fit an integer.
MOST_CHANNELS = 30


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
        needed = plan.movable.squeeze(1).cpu() * 2 ** min(clean.shape[1], MOST_CHANNELS)
        # Whole steps, so that one image's end does not cut a step of the others short.
        search.warn(Code.NOT_EXHAUSTED, search.spend_at_most(needed + -needed % STEP) < needed)
        if search.k > 1:
            search.warn(Code.ONE_UNIT_ONLY)
        bits = (torch.arange(clean.shape[1], device=clean.device) % MOST_CHANNELS).view(1, -1, 1)

        tried = 0
        for _ in search.steps(plan):
            numbers = tried + torch.arange(min(STEP, search.passes_left), device=clean.device)
            tried += len(numbers)
            units = plan.order.gather(1, numbers % plan.movable)
            lower, middle, upper = (
                search.at(part, units) for part in (search.lower, search.clean, search.upper)
            )
            near_end = (((numbers // plan.movable).unsqueeze(1) >> bits) & 1).bool()
            search.propose_each(corners(search, units, (upper - middle > middle - lower) ^ near_end), units)
