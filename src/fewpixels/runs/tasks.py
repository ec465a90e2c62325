"""Which searches a shard still needs, and where each starts. A new shard needs them all, from the start.

A *cell* is one image under one attack and one budget. A *family* is the budgets that one search can serve.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks import Attack
from fewpixels.core.budget import Budget
from fewpixels.runs.misses import Misses, last_true
from fewpixels.runs.store.shard import OWN_LIMIT, Shard
from fewpixels.search.ledger import Earlier
from fewpixels.search.protocol import default_passes, is_anytime


@dataclass(frozen=True)
class Task:
    """One search by one attack."""

    attack: int
    limit: int
    """As in `Shard.limits`."""
    family: slice
    cells: Tensor
    """Bool, images x all budgets: what it is for."""
    widest: int
    """The budget that it keeps to."""
    continues: bool
    """Whether it starts from what an earlier search left."""

    @property
    def wanted(self) -> Tensor:
        return self.cells.any(1)

    @property
    def served(self) -> list[int]:
        return self.cells.any(0).nonzero().squeeze(1).tolist()


def limit_for(attack: Attack, passes: int | None) -> int:
    """As in `Shard.limits`."""
    return passes or (OWN_LIMIT if is_anytime(attack) else default_passes(attack))


def tasks_for(
    attack: Attack,
    number: int,
    passes: int | None,
    family: slice,
    wanted: Tensor,
    proved: Tensor,
    earlier: Shard | None,
) -> list[Task]:
    """What one attack has left to do in one family.

    The masks are images x budgets: `wanted` where it has not fooled an image, and `proved` where nothing can.
    """
    limit, anytime = limit_for(attack, passes), is_anytime(attack)
    due = torch.zeros_like(wanted)
    due[:, family] = ~proved[:, family]
    continues, has_example = torch.zeros(2, len(wanted), dtype=torch.bool)
    if earlier is not None:
        known = slice(len(earlier.indices))
        limits, fooled = earlier.limits[:, number], earlier.fooled()[:, number]
        if anytime:
            due[known] &= (limits != limit) & (earlier.passes[:, number] < (passes or torch.inf))
            has_example[known] = fooled[:, family].any(1)
            continues[known] = has_example[known] | (limits[:, family] != 0).any(1)
        else:
            due[known] &= limits < limit
        due[known] &= ~fooled
    due &= (due & wanted).any(1, keepdim=True)

    # A search has one range of k, and must not take an image over ground that it has covered before.
    # An example is only of use to it within its budget, which may then be wider than any that is due.
    widest = last_true(due).masked_fill(has_example, family.stop - 1)
    kinds = torch.stack([due.long().argmax(1), widest, continues.long()], 1)
    return [
        Task(number, limit, family, due & (kinds == kind).all(1, keepdim=True), int(kind[1]), bool(kind[2]))
        for kind in kinds[due.any(1)].unique(dim=0)
    ]


def start_of(task: Task, earlier: Shard, budget: Budget, images: Tensor) -> Earlier:
    """What a task that continues starts from. `budget` is its widest."""
    clean = images.cpu()
    among = earlier.counted_for([task.attack], task.widest) & task.wanted[earlier.example_row]
    sparsest = earlier.sparsest(earlier.changed(budget.unit_type), among)
    examples = clean.index_put((earlier.example_row[sparsest],), earlier.rebuild(sparsest)[1])
    no_squares = torch.zeros_like(clean[:, 0], dtype=torch.bool)
    squares = no_squares.index_put((earlier.example_row[sparsest],), earlier.squares(sparsest))

    # A miss at a smaller k is a start for a larger one too.
    budgets = torch.arange(task.cells.shape[1])
    up_to_due = (budgets >= task.family.start) & (budgets <= last_true(task.cells).unsqueeze(1))
    misses = Misses(earlier.miss_cells, earlier.miss_places, earlier.miss_values)
    nearest = misses.images(task.attack, up_to_due & task.wanted.unsqueeze(1), clean)
    # A miss has no squares on record, so a search for patches starts afresh.
    usable = (nearest != clean).flatten(1).any(1) & budget.allows(clean, nearest, squares=no_squares)
    nearest = nearest.where(usable.view(-1, 1, 1, 1), examples)

    # The budget that has had the fewest passes decides how many are left, so a new one gets them all.
    known = len(earlier.indices)
    spent = earlier.passes[:, task.attack].double().masked_fill(~task.cells[:known], torch.inf)
    cells = torch.arange(known), task.attack, spent.argmin(1)

    def of_least_searched(column: Tensor) -> Tensor:
        return torch.cat([column[cells], column.new_zeros(len(clean) - known)]) * task.wanted

    effort = map(of_least_searched, (earlier.passes, earlier.gradient_passes, earlier.score_passes))
    return Earlier(*(each.to(images.device) for each in (examples, squares, nearest)), *effort)
