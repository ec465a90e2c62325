"""Every change of one unit to a corner of its box."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from fewpixels.attacks.common.moves import AT_ONCE, count_moves, moves_by_number, propose_each
from fewpixels.core.findings import Code
from fewpixels.search.search import Search


@dataclass(frozen=True)
class Exhaustive:
    """Try every change of one unit to a corner of its box, largest first. It needs no gradients.

    That takes two passes for each value, or 2^C for each pixel. It is a yardstick at k = 1, and not a proof,
    since an example may lie inside the box.
    """

    minimises = True

    def run(self, search: Search) -> None:
        largest_change = torch.maximum(search.upper - search.clean, search.clean - search.lower).sum(1)
        state = SimpleNamespace(
            order=largest_change.argsort(dim=1, descending=True, stable=True),
            movable=largest_change.count_nonzero(1).unsqueeze(1),
        )
        moves = count_moves(search, state.movable.squeeze(1).cpu())
        # Rounded up to whole steps, so that one image's end does not cut a step of the others short.
        passes = search.passes.cap(moves + -moves % AT_ONCE)
        search.warn(Code.NOT_EXHAUSTED, passes < moves)
        if search.k > 1:
            search.warn(Code.ONE_UNIT_ONLY)

        tried = 0
        for _ in search.steps(state):
            numbers = tried + torch.arange(min(AT_ONCE, search.passes.least_left), device=search.clean.device)
            propose_each(search, *moves_by_number(search, state.order, state.movable, numbers))
            tried += len(numbers)
