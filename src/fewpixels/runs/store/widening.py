"""Giving a stored shard room for further attacks and budgets."""

from dataclasses import replace

import torch
from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.runs.store.manifest import Settings
from fewpixels.runs.store.shard import CELLS, EXAMPLES_AT_ONCE, Shard, blank


def widened(shard: Shard, old: Settings, new: Settings) -> Shard:
    """Laid out for `new`. What that adds is not searched yet, but each example counts wherever it fits."""
    attacks = torch.tensor([list(new.attacks).index(name) for name in old.attacks]).long()
    budgets = torch.tensor([new.budgets.index(budget) for budget in old.budgets])
    shape = len(shard.indices), len(new.attacks), len(new.budgets)

    def moved(values: Tensor, into: Tensor) -> Tensor:
        into[:, attacks.unsqueeze(1), budgets] = values
        return into

    seconds = shard.search_seconds().unsqueeze(0)
    notes = shard.notes.copy()
    notes["search_seconds"] = moved(seconds, seconds.new_zeros(1, *shape[1:]))[0].tolist()
    row, attack, budget = shard.miss_cells.T
    return replace(
        shard,
        **{name: moved(getattr(shard, name), blank(name, shape)) for name in CELLS},
        faults=moved(shard.faults, shard.faults.new_zeros(*shape, shard.faults.shape[3])),
        example_attack=attacks[shard.example_attack],
        example_fits=_fits(shard, new.budgets),
        miss_cells=torch.stack([row, attacks[attack].int(), budgets[budget].int()], 1),
        notes=notes,
    )


def _fits(shard: Shard, budgets: list[Budget]) -> Tensor:
    groups = torch.arange(len(shard.example_row)).split(EXAMPLES_AT_ONCE)
    return torch.cat([shard.fits(examples, budgets) for examples in groups])
