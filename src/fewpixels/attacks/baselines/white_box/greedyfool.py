"""GreedyFool, with no visibility map, as in the authors' variant for transfer.

Dong et al., "GreedyFool: Distortion-Aware Sparse Adversarial Attack", NeurIPS 2020.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from fewpixels.attacks.common.box import clip
from fewpixels.attacks.common.cut import draft_sizes
from fewpixels.attacks.common.moves import first_columns
from fewpixels.attacks.common.settings import CheckedSettings, CountOrZero
from fewpixels.attacks.drafts import cut_after, top_mask, units_due
from fewpixels.search.search import Search

# From this eps on, a step adds one unit. Below it, step n takes the n steepest.
ONE_AT_A_TIME = 128 / 255


@dataclass(frozen=True)
class GreedyFool(CheckedSettings):
    """Add the steepest units until the model is fooled, then drop the needless ones (Dong et al., 2020).

    A step that adds costs two passes, and a trial that drops costs one.
    """

    minimises = True

    amplitudes: CountOrZero = 10
    """How many amplitudes of the other units are tried, faintest first, when one is dropped. 0 drops none."""

    def run(self, search: Search) -> None:
        stages = [_grow, self._prune] if self.amplitudes else [_grow]
        cut_after(search, *stages)

    def _prune(self, search: Search) -> None:
        """The paper's second stage: drop each change if the rest fool the model at some amplitude."""
        state = _Pruning(search, self.amplitudes)
        for _ in search.steps(state):
            width = state.order.shape[1]
            dropped = first_columns(state.position + state.block, width) & ~first_columns(
                state.position, width
            )
            kept = torch.ones_like(search.clean[:, 0], dtype=torch.bool).scatter_(1, state.order, ~dropped)
            rest = (search.draft - search.clean) * kept.unsqueeze(1)
            scale = search.budget.eps * state.level / state.levels / _largest(rest).flatten()
            trial = clip(search, search.clean.addcmul(rest, scale.view(-1, 1, 1)))
            search.probe(trial)
            search.draft = torch.where(search.clear.view(-1, 1, 1), trial, search.draft)

            move_on = search.clear | (state.level == state.levels)
            state.position = torch.where(move_on, state.position + state.block, state.position)
            state.level = (state.level + 1).masked_fill(move_on, 1)
            search.finish(state.position >= state.count)


class _Pruning:
    def __init__(self, search: Search, amplitudes: int) -> None:
        sizes = draft_sizes(search)
        self.count = sizes.count_nonzero(1)
        # The changed units, smallest change first, and the position among them of the next to be dropped.
        order = sizes.masked_fill(sizes == 0, torch.inf).argsort(dim=1, stable=True)
        self.order = order[:, : int(self.count.max())]
        self.position = torch.zeros_like(self.count)
        # A single change cannot be pruned.
        passes = search.passes.cap(search.passes.left.masked_fill(self.count <= 1, 0))
        passes = passes.to(sizes.device).clamp(min=1)
        # If the passes are short, it tries fewer levels of amplitude, and then drops a block at a time.
        self.levels = (passes // self.count.clamp(min=1)).clamp(1, amplitudes)
        self.level = torch.ones_like(self.count)
        self.block = (self.count + passes - 1) // passes


def _grow(search: Search) -> None:
    """The paper's first stage: choose more units, and move all the chosen ones by up to eps / 2."""
    eps = search.budget.eps
    state = SimpleNamespace(image=search.clean, chosen=torch.zeros_like(search.clean[:, 0], dtype=torch.bool))
    for step in search.steps(state, cost=2, until_fooled=True):
        g = search.attempt(state.image, loss="cw").gradient
        steepness = g.abs().sum(1)
        if eps < ONE_AT_A_TIME:
            state.chosen |= top_mask(steepness, torch.full_like(search.passes.left, step + 1), step + 1)
        due, bound = units_due(search)
        missing = (due - state.chosen.sum(1)).clamp(min=0 if eps < ONE_AT_A_TIME else 1)
        state.chosen |= top_mask(steepness.masked_fill(state.chosen, 0), missing, bound)
        g = g * state.chosen.unsqueeze(1)
        search.draft = state.image = clip(search, state.image - eps / 2 * g / _largest(g))


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
