"""For methods with no k of their own: a pace that fits the passes, and the draft that is cut to k."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.common.cut import Cut
from fewpixels.attacks.common.moves import leading
from fewpixels.core.findings import Code
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# A method that adds units has added twice k when this share of its passes is spent.
PACE = 0.7
# A success after this share of a method's passes counts as late.
LATE = 0.75


@dataclass(frozen=True)
class Part:
    """One function of a method, as a stage."""

    minimises: ClassVar[bool] = True

    function: Callable[[Search], None]

    def run(self, search: Search) -> None:
        self.function(search)


def cut_after(search: Search, *parts: Callable[[Search], None], dense: bool = False) -> None:
    """Run the parts, which share the passes and leave a `search.draft`, and then cut that to k."""
    reserve = max(1, min(search.most_passes // 8, 2 * search.k.bit_length() + 2))
    for number, part in enumerate(parts):
        passes = max(1, search.most_passes)
        # The half keeps a share from rounding down to a pass less.
        share = (passes - reserve + 0.5) / passes / (len(parts) - number)
        search.stage(Part(part), share, None if number or dense else {Code.STILL_RISING: LATE})
    search.stage(Cut(dense))


def pace(search: Search) -> tuple[Tensor, int]:
    """The fewest units that each image should have in use by now, and a bound on that which the host knows.

    It grows geometrically, so it stays below a method's own count unless the passes are short.
    """
    units = search.clean.shape[2]
    reach = min(2 * search.k, units)
    counts = (reach ** (search.progress / PACE)).clamp(max=units).long()
    return counts, min(math.ceil(reach ** (search.most_progress / PACE)), units)


def best_units(scores: Tensor, counts: Tensor, bound: int) -> Tensor:
    """N x U: true on each image's `counts` highest scores above 0, and on `bound` at most."""
    best, units = top(scores, min(bound, scores.shape[1]))
    chosen = leading(counts, units.shape[1]) & (best > 0)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, units, chosen)


def draft_faintest(search: Search, examples: Tensor, least: Tensor) -> Tensor:
    """After a pass on `examples`: draft the success of least L2 norm, or the latest if there is none.

    `least` is that norm so far, or infinite, and the new one is returned.
    """
    size = (examples - search.clean).norm(dim=(1, 2)).where(search.clear, torch.inf)
    search.draft = torch.where((size <= least).view(-1, 1, 1), examples, search.draft)
    return torch.minimum(size, least)


def projection(change: Tensor, search: Search) -> tuple[Tensor, Tensor]:
    """The change clipped to the box, and how much nearer than no change at all each of its units comes."""
    clipped = change.clamp(search.lower - search.clean, search.upper - search.clean)
    return clipped, (clipped * (2 * change - clipped)).sum(1)
