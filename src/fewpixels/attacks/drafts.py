"""For methods with no k of their own. They build a draft, an example of any size, which is then cut to k."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.cut import cut_dense, cut_sparse
from fewpixels.attacks.common.moves import first_columns
from fewpixels.core.findings import Code
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# A method that adds units has 2k in use when this share of its passes is spent.
PACE = 0.7
# Many successes after this share of a method's passes suggest that more passes would find more.
LATE = 0.75


@dataclass(frozen=True)
class FunctionStage:
    """A function of the search, as an attack that `search.stage` can run."""

    minimises = True

    function: Callable[[Search], None]

    def run(self, search: Search) -> None:
        self.function(search)


def cut_after(search: Search, *stages: Callable[[Search], None], dense: bool = False) -> None:
    """Run a method that has no k of its own, and then cut its result down to k units.

    Args:
        search: What the attack's `run` was given.
        *stages: Functions that take the search, and leave an example of any size in `search.draft`. They run
            in turn, with equal shares of the passes, less a few that the cut needs.
        dense: Whether the changes are many and faint. Those that the cut keeps are then pushed to the ends
            of their range, and the result has a warning.
    """
    for_the_cut = max(1, min(search.passes.most_left // 8, 2 * search.k.bit_length() + 2))
    for number, stage in enumerate(stages):
        passes = max(1, search.passes.most_left)
        # The half keeps a share from rounding down to a pass less.
        share = (passes - for_the_cut + 0.5) / passes / (len(stages) - number)
        # A dense method holds its successes back, and a later stage only improves on the first one's.
        watch = {Code.STILL_RISING: LATE} if number == 0 and not dense else None
        search.stage(FunctionStage(stage), share, watch)
    search.stage(FunctionStage(cut_dense if dense else cut_sparse))


def units_due(search: Search) -> tuple[Tensor, int]:
    """The fewest units that each image should have in use by now, and a bound on that which the host knows.

    It grows geometrically, so it stays below a method's own count unless the passes are short.
    """
    units = search.clean.shape[2]
    goal = min(2 * search.k, units)
    counts = (goal ** (search.progress / PACE)).clamp(max=units).long()
    return counts, min(math.ceil(goal ** (search.passes.most_progress / PACE)), units)


def top_mask(scores: Tensor, counts: Tensor, bound: int) -> Tensor:
    """N x U: true on each image's `counts` highest scores above 0, and on `bound` at most."""
    best, units = top(scores, min(bound, scores.shape[1]))
    chosen = first_columns(counts, units.shape[1]) & (best > 0)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, units, chosen)


def draft_least_l2(search: Search, examples: Tensor, least_l2: Tensor) -> Tensor:
    """After a pass on `examples`, draft the success of least L2 norm, or the latest try if there is none.

    `least_l2` is that norm so far, which is infinite before a success. Returns its new value.
    """
    l2 = (examples - search.clean).norm(dim=(1, 2)).where(search.clear, torch.inf)
    search.draft = torch.where((l2 <= least_l2).view(-1, 1, 1), examples, search.draft)
    return torch.minimum(l2, least_l2)
