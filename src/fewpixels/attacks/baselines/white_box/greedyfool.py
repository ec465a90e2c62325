"""GreedyFool: add the units of steepest gradient until the model is fooled, then drop the needless ones.

Dong et al., "GreedyFool: Distortion-Aware Sparse Adversarial Attack", NeurIPS 2020.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.common.cut import draft_sizes
from fewpixels.attacks.common.moves import leading
from fewpixels.attacks.drafts import best_units, cut_after, pace
from fewpixels.core.errors import whole_number
from fewpixels.search.search import Search

# From this eps on, a step adds one unit. Below it, step n takes the n steepest.
ONE_AT_A_TIME = 128 / 255


@dataclass
class _Growing:
    image: Tensor
    chosen: Tensor


@dataclass
class _Pruning:
    order: Tensor
    """The changed units, smallest change first."""
    count: Tensor
    block: Tensor
    """How many units a trial drops."""
    levels: Tensor
    """How many amplitudes it tries."""
    place: Tensor
    level: Tensor


@dataclass(frozen=True)
class GreedyFool:
    """With no visibility map, as in the authors' variant for transfer."""

    minimises: ClassVar[bool] = True

    amplitudes: int = 10
    """Tried for each dropped unit, faintest first. 0 skips the pruning."""

    def __post_init__(self) -> None:
        whole_number("amplitudes", self.amplitudes, least=0)

    def run(self, search: Search) -> None:
        cut_after(search, _grow, *[self._prune] * (self.amplitudes > 0))

    def _prune(self, search: Search) -> None:
        sizes = draft_sizes(search)
        count = sizes.count_nonzero(1)
        left = search.spend_at_most(search.left * (count > 1)).to(count.device).clamp(min=1)
        order = sizes.masked_fill(sizes == 0, torch.inf).argsort(dim=1, stable=True)[:, : int(count.max())]
        levels = (left // count.clamp(min=1)).clamp(1, self.amplitudes)
        it = _Pruning(
            order, count, -(-count // left), levels, torch.zeros_like(count), torch.ones_like(count)
        )

        for _ in search.steps(it):
            dropped = leading(it.place + it.block, it.order.shape[1]) & ~leading(it.place, it.order.shape[1])
            kept = torch.ones_like(search.clean[:, 0]).scatter_(1, it.order, (~dropped).to(sizes.dtype))
            rest = (search.draft - search.clean) * kept.unsqueeze(1)
            amplitude = search.budget.eps * it.level / it.levels / _largest(rest).flatten()
            trial = search.clean.addcmul(rest, amplitude.view(-1, 1, 1)).clamp(search.lower, search.upper)
            search.probe(trial)
            search.draft = torch.where(search.clear.view(-1, 1, 1), trial, search.draft)
            onward = search.clear | (it.level == it.levels)
            it.place, it.level = it.place + onward * it.block, it.level * ~onward + 1
            search.finish(it.place >= it.count)


def _grow(search: Search) -> None:
    eps = search.budget.eps
    it = _Growing(search.clean, torch.zeros_like(search.clean[:, 0], dtype=torch.bool))
    for step in search.steps(it, cost=2, until_fooled=True):
        gradient = search.attempt(it.image, loss="cw").gradient
        steepness = gradient.abs().sum(1)
        if eps < ONE_AT_A_TIME:
            it.chosen |= best_units(steepness, torch.full_like(search.left, step + 1), step + 1)
        due, bound = pace(search)
        more = (due - it.chosen.sum(1)).clamp(min=int(eps >= ONE_AT_A_TIME))
        it.chosen |= best_units(steepness * ~it.chosen, more, bound)
        gradient = gradient * it.chosen.unsqueeze(1)
        search.draft = it.image = (it.image - eps / 2 * gradient / _largest(gradient)).clamp(
            search.lower, search.upper
        )


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
