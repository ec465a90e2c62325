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
        self._attacks, self._classes = len(manifest.settings.attacks), manifest.model.classes
        cells = self._attacks + 1, len(self._budgets)
        # Examples, units changed and the two SSIMs.
        self._sums = torch.zeros(*cells, 4, dtype=torch.float64)
        self._predicted = torch.zeros(*cells, self._classes, dtype=torch.long)

    def add(self, shard: Shard) -> None:
        for budget_index, budget in enumerate(self._budgets):
            changed = shard.changed(budget.unit_type)
            figures = torch.column_stack([torch.ones(len(changed)), changed, shard.example_ssim]).double()
            fits = shard.example_fits[:, budget_index]
            by_attack = [fits & (shard.example_attack == attack) for attack in range(self._attacks)]
            for attack_index, among in enumerate([*by_attack, fits]):
                examples, cell = shard.sparsest(changed, among), (attack_index, budget_index)
                self._sums[cell] += figures[examples].sum(0)
                predicted = shard.clean_predicted.clone()
                predicted[shard.example_row[examples]] = shard.example_predicted[examples]
                self._predicted[cell] += predicted[predicted >= 0].bincount(minlength=self._classes)

    def means(self, attack_index: int, budget_index: int) -> Changes:
        counts = self._predicted[attack_index, budget_index].tolist()
        predicted = {number: count for number, count in enumerate(counts) if count}
        examples, *sums = self._sums[attack_index, budget_index].tolist()
        if not examples:
            return Changes(None, None, None, None, predicted)
        units = self._budgets[budget_index].unit_type.per_image(self._shape)
        changed, global_ssim, windowed_ssim = (total / examples for total in sums)
        return Changes(changed, changed / units, global_ssim, windowed_ssim, predicted)
