"""The last stage of a method with no k of its own: cut its draft down to k units.

The draft's k largest changes are tried first. Bisection on their number then finds the fewest that fool
the model, so that one search serves every k.
"""

import torch
from torch import Tensor

from fewpixels.attacks.common.box import box_at
from fewpixels.attacks.common.moves import first_columns
from fewpixels.core.findings import Code
from fewpixels.core.images import to_levels
from fewpixels.search.search import Search

# A faint success on the optimised model may just miss on the user's, so it is tried at each of these scales.
SCALES = 1.0, 1.05, 1.15, 1.4
# This scale takes any change to the end of its range.
TO_THE_END = 1e9


def cut_sparse(search: Search) -> None:
    """For a draft of few, large changes, which are kept as they are."""
    bisection = _Bisection(search)
    for step in search.steps(bisection):
        # The ranking may spend passes, so it waits until the images with none have left.
        if step == 0:
            bisection.order = _by_size_then_effect(search)
        fooled = bisection.propose(search)
        search.finish(bisection.narrow(fooled, failed=~fooled))
        bisection.count = bisection.midpoint()


def cut_dense(search: Search) -> None:
    """For a draft of many faint changes. Those that are kept are pushed to the ends of their range."""
    bisection = _Bisection(search)
    search.warn(Code.DENSE_METHOD_CUT, bisection.over_k.cpu() | search.minimising)
    for step in search.steps(bisection):
        if step == 0:
            bisection.order = _by_size(search)
        # A draft within k stays faint. If its count is to be minimised, that holds only for the first try.
        faint = ~bisection.over_k
        if search.minimising and step > 0:
            faint = torch.zeros_like(faint)
        scale = torch.where(faint, SCALES[min(step, len(SCALES) - 1)], TO_THE_END)
        fooled = bisection.propose(search, scale.view(-1, 1, 1).to(search.clean.dtype))
        # If a faint draft fails, the same number of changes may still succeed at the ends of their range.
        closed = bisection.narrow(fooled, failed=~fooled & ~faint)
        if search.minimising:
            search.finish(closed)
            bisection.count = bisection.midpoint()
        else:
            search.finish(torch.where(faint, step + 1 >= len(SCALES), closed))
            bisection.count = torch.where(faint, bisection.count, bisection.midpoint())


class _Bisection:
    """For each image, on how many of the draft's changes to keep."""

    order: Tensor
    """N x k: the draft's units, in the order in which they are kept."""

    def __init__(self, search: Search) -> None:
        changed = draft_sizes(search).count_nonzero(1)
        # An image that the method left as it was has nothing to cut.
        search.passes.cap(search.passes.left.masked_fill(changed == 0, 0))
        self.over_k = changed > search.k
        self.count = changed.clamp(max=search.k)  # The number to try next.
        self.too_few = torch.zeros_like(self.count)  # The largest number that is known to fail.
        self.enough = self.count + 1  # The smallest that is known to succeed, or is not worth trying.

    def propose(self, search: Search, scale: Tensor | float = 1.0) -> Tensor:
        """Try the first `count` changes, times `scale`. Returns where they fool the model."""
        lower, clean, upper = box_at(search, self.order)
        values = clean.lerp(search.at(search.draft, self.order), scale).clamp(lower, upper)
        search.propose(values, self.order, used=first_columns(self.count, search.k))
        return search.margin > 0

    def narrow(self, fooled: Tensor, failed: Tensor) -> Tensor:
        """Returns where no number is left to try."""
        self.enough = torch.where(fooled, self.count, self.enough)
        self.too_few = torch.where(failed, self.count, self.too_few)
        return self.enough - self.too_few <= 1

    def midpoint(self) -> Tensor:
        """Geometric, since the small counts matter most."""
        middle = ((self.too_few + 1) * self.enough).sqrt().long()
        return middle.clamp(max=(self.enough - 1).clamp(min=1))


def draft_sizes(search: Search) -> Tensor:
    """N x U: by how much the draft changes each unit."""
    return (search.draft - search.clean).abs().sum(1)


def _by_size(search: Search) -> Tensor:
    return draft_sizes(search).argsort(dim=1, descending=True, stable=True)[:, : search.k]


def _by_size_then_effect(search: Search) -> Tensor:
    """Under an eps most changes are equally large, so a gradient half way along them breaks the ties."""
    keeps_all = search.k == search.clean.shape[2] and not search.minimising
    if keeps_all or search.budget.eps == 1 or search.passes.least_left < 3:
        return _by_size(search)
    gradient = search.gradient((search.clean + search.draft) / 2).gradient
    by_effect = ((search.draft - search.clean) * gradient).sum(1).argsort(dim=1, stable=True)
    # Sizes tie if they round to the same 255th of eps. Any change at all ranks above none.
    sizes = draft_sizes(search)
    levels = (to_levels(sizes / search.budget.eps) + (sizes > 0)).gather(1, by_effect)
    return by_effect.gather(1, levels.argsort(dim=1, descending=True, stable=True)[:, : search.k])
