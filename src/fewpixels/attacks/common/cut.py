"""The last stage of a method with no k of its own: its draft, cut to k."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import leading
from fewpixels.core.findings import Code
from fewpixels.core.images import to_levels
from fewpixels.search.search import Search

# A faint success on the search's copy may just miss on the model itself, so it is tried a little larger.
GAINS = 1.0, 1.05, 1.15, 1.4
# This gain takes any change to the end of its range.
STRETCH = 1e9


@dataclass
class _Bracket:
    order: Tensor
    """The draft's units, largest change first."""
    count: Tensor
    """How many of them are tried next."""
    failed: Tensor
    fooled: Tensor
    """The most that are known to fail, and the fewest that are known to fool or not worth trying."""
    over: Tensor
    """Whether the draft changes more than k units."""


@dataclass(frozen=True)
class Cut:
    """Try the draft's k largest changes, and then bisect on their number, so that every k gets its cut."""

    minimises: ClassVar[bool] = True

    dense: bool
    """The changes are many and faint, so a few of them are pushed to the ends of their range."""

    def run(self, search: Search) -> None:
        changed = draft_sizes(search).count_nonzero(1)
        count, over = changed.clamp(max=search.k), changed > search.k
        # An image that the method left as it was has nothing to cut.
        search.spend_at_most(search.left * (changed > 0))
        if self.dense:
            search.warn(Code.DENSE_METHOD_CUT, over.cpu() | search.minimising)
        it = _Bracket(count, count, torch.zeros_like(count), count + 1, over)

        for step in search.steps(it):
            if step == 0:
                it.order = self._ranked(search)
            whole = ~it.over & (self.dense and not search.minimising)
            stretched = (it.over | (step > 0)) & ~whole & self.dense
            gain = torch.where(stretched, STRETCH, torch.where(whole, GAINS[min(step, len(GAINS) - 1)], 1.0))
            lower, clean, upper, draft = (
                search.at(part, it.order) for part in (search.lower, search.clean, search.upper, search.draft)
            )
            values = clean.lerp(draft, gain.view(-1, 1, 1).to(clean.dtype)).clamp(lower, upper)
            search.propose(values, it.order, used=leading(it.count, search.k))

            fooled = search.margin > 0
            it.fooled = torch.where(fooled, it.count, it.fooled)
            # Stretched, the same number may still succeed.
            it.failed = torch.where(fooled | (~stretched & self.dense), it.failed, it.count)
            search.finish(torch.where(whole, step + 1 >= len(GAINS), it.fooled - it.failed <= 1))
            middle = ((it.failed + 1) * it.fooled).sqrt().long().clamp(max=(it.fooled - 1).clamp(min=1))
            it.count = torch.where(whole, it.count, middle)

    def _ranked(self, search: Search) -> Tensor:
        """Under an eps most changes are equally large, so a gradient half way along them breaks the ties."""
        sizes = draft_sizes(search)
        cuts = search.minimising or search.k < sizes.shape[1]
        if self.dense or not cuts or search.budget.eps == 1 or search.passes_left < 3:
            return sizes.argsort(dim=1, descending=True, stable=True)[:, : search.k]
        slope = search.gradient((search.clean + search.draft) / 2).gradient
        by_worth = ((search.draft - search.clean) * slope).sum(1).argsort(dim=1, stable=True)
        levels = (to_levels(sizes / search.budget.eps) + (sizes > 0)).gather(1, by_worth)
        return by_worth.gather(1, levels.argsort(dim=1, descending=True, stable=True)[:, : search.k])


def draft_sizes(search: Search) -> Tensor:
    return (search.draft - search.clean).abs().sum(1)
