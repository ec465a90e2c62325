"""SA-MOO.

Williams and Li, "Black-Box Sparse Adversarial Attack via Multi-Objective Optimisation", CVPR 2023.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.baselines.black_box.sparse_rs import decayed
from fewpixels.attacks.common.box import box_at
from fewpixels.attacks.common.moves import shuffled_units
from fewpixels.attacks.common.settings import CheckedSettings, CountOrZero, Share
from fewpixels.core.errors import InputError
from fewpixels.search.box import by_example
from fewpixels.search.search import Search

CHILDREN = 2


@dataclass(frozen=True)
class SAMOO(CheckedSettings):
    """Evolve k units, first to fool the model and then to lower the L2 norm (Williams and Li, 2023).

    It needs no gradients. A generation is two children, and costs two passes.
    """

    mutation: Share | None = None
    """Sets the share of the units that a child replaces, which then decays. 0.4, or 0.2 if targeted."""
    idle: float = 0.3
    """The chance that a channel of a new unit stays as it is."""
    refine: CountOrZero = 100
    """The passes after the first success that go to lowering the L2 norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.idle < 1:
            raise InputError(f"idle must be at least 0 and below 1, not {self.idle!r}.")

    def run(self, search: Search) -> None:
        mutation = self.mutation or (0.2 if search.targeted else 0.4)
        parent = _Parent(search)
        for step in search.steps(parent):
            count = min(CHILDREN, search.passes.least_left)
            if step == 0:
                replaced = torch.full_like(search.passes.left, search.k)
            else:
                replaced = (search.k * decayed(mutation, search.progress)).long().clamp(min=1)
            units, values = self._mutate(search, parent, count, replaced)

            # A success is held back while it is refined, and then proposed in place of the first child.
            due = (parent.passes_refined >= self.refine) | (search.passes.left <= 2 * CHILDREN)
            hand_in = (due & parent.l2.isfinite()).view(-1, 1)
            units[:, 0] = torch.where(hand_in, parent.units, units[:, 0])
            values[:, 0] = torch.where(hand_in.unsqueeze(2), parent.values, values[:, 0])
            trials = search.propose_many(values, units, "ce" if search.targeted else "cw", offer=due)

            clean = by_example(search.at(search.clean, units.flatten(1)), count)
            l2 = (values - clean).square().sum((2, 3)).where(trials.clear, torch.inf).float()
            for child in range(count):
                parent.select(units[:, child], values[:, child], trials.loss[:, child], l2[:, child])
            parent.passes_refined = torch.where(parent.l2.isfinite(), parent.passes_refined + count, 0)

    def _mutate(
        self, search: Search, parent: "_Parent", count: int, replaced: Tensor
    ) -> tuple[Tensor, Tensor]:
        """N x count x k units, of which `replaced` are new, and their N x count x G x k values."""
        k, channels = search.k, search.clean.shape[1]
        is_new = search.random(count, k).argsort(dim=2, stable=True) < replaced.view(-1, 1, 1)
        columns = (search.random(count * k) * parent.movable).long().clamp(max=parent.movable - 1)
        new_units = parent.pool.gather(1, columns)
        lower, clean, upper = box_at(search, new_units)
        draws = search.random(channels, count * k)
        ends = torch.where(draws < (1 + self.idle) / 2, lower, upper)
        new_values = by_example(torch.where(draws < self.idle, clean, ends), count)
        units = torch.where(is_new, new_units.view_as(is_new), parent.units.unsqueeze(1))
        return units, torch.where(is_new.unsqueeze(2), new_values, parent.values.unsqueeze(1))


class _Parent:
    """In the paper's population of two, both tournaments choose the better member, so only that is kept."""

    def __init__(self, search: Search) -> None:
        self.pool, self.movable = shuffled_units(search)
        self.units = self.pool[:, : search.k]
        self.values = search.at(search.clean, self.units)
        self.loss = torch.full_like(search.progress, torch.inf)
        self.l2 = self.loss  # Squared, and infinite unless it fools the model.
        self.passes_refined = torch.zeros_like(search.passes.left)

    def select(self, units: Tensor, values: Tensor, loss: Tensor, l2: Tensor) -> None:
        """Keep the better of parent and child: by the L2 norm if either fools the model, or by the loss."""
        better = torch.where(l2.isinf() & self.l2.isinf(), loss <= self.loss, l2 < self.l2)
        self.units = torch.where(better.view(-1, 1), units, self.units)
        self.values = torch.where(better.view(-1, 1, 1), values, self.values)
        self.loss = torch.where(better, loss, self.loss)
        self.l2 = torch.where(better, l2, self.l2)
