"""SA-MOO: evolve k units, first to fool the model and then to lower the L2 norm. It needs no gradients.

Williams and Li, "Black-Box Sparse Adversarial Attack via Multi-Objective Optimisation", CVPR 2023.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.baselines.black_box.sparse_rs import swapped_share
from fewpixels.attacks.common.moves import shuffled
from fewpixels.core.errors import InputError, positive_share, whole_number
from fewpixels.search.active import by_example
from fewpixels.search.search import Search

CHILDREN = 2


@dataclass
class _Parent:
    units: Tensor
    values: Tensor
    loss: Tensor
    size: Tensor
    """The squared L2 norm if it fools the model, and otherwise infinite."""
    refined: Tensor
    """Passes since it first did."""
    order: Tensor
    movable: Tensor


@dataclass(frozen=True)
class SAMOO:
    """In a population of two, both tournaments choose the better member, so that alone has children."""

    mutation: float | None = None
    """Sets the share of the units that a child replaces, which then decays. 0.4, or 0.2 if targeted."""
    idle: float = 0.3
    """The chance that a channel of a new unit stays as it is."""
    refine: int = 100
    """Passes after the first success that go to lowering the L2 norm."""

    def __post_init__(self) -> None:
        if self.mutation is not None:
            positive_share("mutation", self.mutation)
        if not 0 <= self.idle < 1:
            raise InputError(f"idle must be at least 0 and below 1, not {self.idle!r}.")
        whole_number("refine", self.refine, least=0)

    def run(self, search: Search) -> None:
        k, mutation = search.k, self.mutation or (0.2 if search.targeted else 0.4)
        order, movable = shuffled(search)
        never = torch.full_like(search.progress, torch.inf)
        units = order[:, :k]
        it = _Parent(
            units, search.at(search.clean, units), never, never, torch.zeros_like(never), order, movable
        )

        for step in search.steps(it):
            count = min(CHILDREN, search.passes_left)
            replaced = (k * swapped_share(mutation, search.progress)).long().clamp(min=1) if step else k
            units, values = self._children(search, it, count, torch.zeros_like(search.left) + replaced)
            # A success is held back while it is refined, and then handed in as the first child.
            ripe = (it.refined >= self.refine) | (search.left <= 2 * CHILDREN)
            parent = (ripe & it.size.isfinite()).view(-1, 1)
            units[:, 0] = torch.where(parent, it.units, units[:, 0])
            values[:, 0] = torch.where(parent.unsqueeze(2), it.values, values[:, 0])
            trials = search.propose_many(values, units, "ce" if search.targeted else "cw", offer=ripe)

            clean = by_example(search.at(search.clean, units.flatten(1)), count)
            sizes = (values - clean).square().sum((2, 3)).where(trials.clear, torch.inf)
            for child in range(count):
                loss, size = trials.loss[:, child], sizes[:, child].float()
                better = torch.where(size.isinf() & it.size.isinf(), loss <= it.loss, size < it.size)
                it.units = torch.where(better.view(-1, 1), units[:, child], it.units)
                it.values = torch.where(better.view(-1, 1, 1), values[:, child], it.values)
                it.loss, it.size = loss.where(better, it.loss), size.where(better, it.size)
            it.refined = it.refined + count * it.size.isfinite()

    def _children(self, search: Search, it: _Parent, count: int, replaced: Tensor) -> tuple[Tensor, Tensor]:
        """N x count x k units, and their N x count x G x k values."""
        k, channels = search.k, search.clean.shape[1]
        fresh = search.random(count, k).argsort(dim=2, stable=True) < replaced.view(-1, 1, 1)
        drawn = it.order.gather(1, (search.random(count * k) * it.movable).long().clamp(max=it.movable - 1))
        lower, clean, upper = (search.at(part, drawn) for part in (search.lower, search.clean, search.upper))
        draws = search.random(channels, count * k)
        new = torch.where(draws < self.idle, clean, torch.where(draws < (1 + self.idle) / 2, lower, upper))
        units = torch.where(fresh, drawn.view_as(fresh), it.units.unsqueeze(1))
        return units, torch.where(fresh.unsqueeze(2), by_example(new, count), it.values.unsqueeze(1))
