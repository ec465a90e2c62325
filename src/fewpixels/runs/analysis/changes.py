"""What the examples of each attack and budget look like, added up over a run's shards."""

from dataclasses import dataclass

import torch

from fewpixels.runs.store.manifest import Manifest
from fewpixels.runs.store.shard import Shard


@dataclass(frozen=True)
class Changes:
    """Means over the fooled images, each by its sparsest example within the budget. None if there is none."""

    mean_changed: float | None
    sparsity: float | None
    """The share of the image's units that changed."""
    global_ssim: float | None
    windowed_ssim: float | None
    predicted: dict[int, int]
    """How many images end in each class: the example's if fooled, or else the clean image's."""


class ChangeTotals:
    """By attack, with the worst case last, and by budget."""

    def __init__(self, manifest: Manifest) -> None:
        self._budgets, self._shape = manifest.settings.budgets, manifest.data.shape
        self._attacks = len(manifest.settings.attacks)
        rows = self._attacks + 1, len(self._budgets)
        # Examples, units changed and the two SSIMs.
        self._sums = torch.zeros(*rows, 4, dtype=torch.float64)
        self._predicted = torch.zeros(*rows, manifest.model.classes, dtype=torch.long)

    def add(self, shard: Shard) -> None:
        for place, budget in enumerate(self._budgets):
            changed = shard.changed(budget.unit_type)
            figures = torch.column_stack([torch.ones(len(changed)), changed, shard.example_ssim]).double()
            for which in range(self._attacks + 1):
                own = (shard.example_attack == which) | (which == self._attacks)
                chosen = shard.sparsest(changed, own & shard.example_fits[:, place])
                self._sums[which, place] += figures[chosen].sum(0)
                ends = shard.clean_predicted.index_put(
                    (shard.example_row[chosen],), shard.example_predicted[chosen]
                )
                self._predicted[which, place] += ends[ends >= 0].bincount(minlength=self._predicted.shape[2])

    def at(self, which: int, place: int) -> Changes:
        counts = self._predicted[which, place].tolist()
        predicted = {number: count for number, count in enumerate(counts) if count}
        examples, *sums = self._sums[which, place].tolist()
        if not examples:
            return Changes(None, None, None, None, predicted)
        units = self._budgets[place].unit_type.per_image(self._shape)
        changed, whole, windowed = (total / examples for total in sums)
        return Changes(changed, changed / units, whole, windowed, predicted)
