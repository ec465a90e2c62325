"""A run's figures, added up over its shards."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from fewpixels.attacks import label
from fewpixels.checks.assess import assess
from fewpixels.checks.evidence import Evidence, Measured
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Assessment, Finding
from fewpixels.metrics.rates import Rate
from fewpixels.runs.analysis.changes import Changes, ChangeTotals
from fewpixels.runs.store.manifest import Manifest
from fewpixels.runs.store.shard import Shard

WORST_CASE = "worst-case"


@dataclass(frozen=True)
class Relaxed:
    """SAIF's raw iterate, which is not within k and which the judge has not seen."""

    success: Rate
    median_changed: float | None


@dataclass(frozen=True)
class Row:
    """The figures of one attack, or of the worst case over all, at one budget."""

    attack: str
    budget: Budget
    success: Rate
    """Fooled, out of the attacked images."""
    robust: Rate | None
    """Right and unbroken, out of all images. None if targeted."""
    passes: int
    relaxed: Relaxed | None
    changes: Changes
    seconds: float | None = field(compare=False)
    """For each image in the search that served this budget, judging included."""

    def to_dict(self) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "attack": self.attack,
            "k": self.budget.k,
            "eps": self.budget.eps,
            "unit": self.budget.unit,
            "fooled": self.success.count,
            "success_rate": self.success.value,
            "success_rate_interval": list(self.success.interval),
            "robust_accuracy": None if self.robust is None else self.robust.value,
            "robust_accuracy_interval": None if self.robust is None else list(self.robust.interval),
            "passes": self.passes,
            **asdict(self.changes),
            "predicted": {str(number): count for number, count in self.changes.predicted.items()},
        }
        if label(self.attack) != self.attack:
            entry["reconstruction"] = True
        if self.relaxed is not None:
            entry["diagnostic_not_within_k"] = {
                "raw_iterate_fooled": self.relaxed.success.count,
                "median_changed": self.relaxed.median_changed,
            }
        return entry


@dataclass(frozen=True)
class Summary:
    clean: Rate
    """Right when clean, out of the images of the finished shards."""
    attacked: int
    planned: int
    """How many images the run will cover once it is complete."""
    labelled: bool
    targeted: bool
    rows: list[Row]
    assessment: Assessment
    class_names: list[str] | None

    @property
    def complete(self) -> bool:
        return self.clean.total == self.planned

    @property
    def findings(self) -> list[Finding]:
        return self.assessment.findings

    @property
    def worst_case(self) -> list[Row]:
        return [row for row in self.rows if row.attack == WORST_CASE]

    @property
    def weakest(self) -> Row:
        """The worst case at the budget that fools the most, which is the largest if there is one."""
        return max(reversed(self.worst_case), key=lambda row: row.success.count)

    def to_dict(self) -> dict[str, Any]:
        return {
            "trust": self.assessment.trust.value,
            "warnings": self.assessment.warnings,
            "images": self.clean.total,
            "clean_correct": self.clean.count,
            "clean_accuracy": self.clean.value if self.labelled else None,
            "clean_accuracy_interval": list(self.clean.interval) if self.labelled else None,
            "attacked": self.attacked,
            "labelled": self.labelled,
            "targeted": self.targeted,
            "complete": self.complete,
            "results": [row.to_dict() for row in self.rows],
        }


def summarise(manifest: Manifest, shards: Iterable[Shard]) -> Summary:
    settings, totals = manifest.settings, _Totals(manifest)
    for shard in shards:
        totals.add(shard)
    evidence = Evidence(
        parts=totals.measured,
        budgets=len(settings.budgets),
        values=math.prod(manifest.data.shape),
        passes=settings.passes,
        health=frozenset(manifest.health),
        missing=manifest.data.images - totals.images,
        effort_recorded=manifest.attack_code is not None,
        command=manifest.command,
    )
    return Summary(
        clean=Rate(totals.correct, totals.images),
        attacked=totals.attacked,
        planned=manifest.data.images,
        labelled=manifest.data.labelled,
        targeted=settings.targets is not None,
        rows=totals.rows(),
        assessment=assess(evidence),
        class_names=manifest.data.class_names,
    )


class _Totals:
    """Sums over shards. The tensors are attacks x budgets, with the worst case as one more attack."""

    def __init__(self, manifest: Manifest) -> None:
        self._settings = settings = manifest.settings
        self._names = [*settings.attacks, WORST_CASE]
        self.images = self.correct = self.attacked = 0
        self.measured: list[Measured] = []
        self._fooled = torch.zeros(len(self._names), len(settings.budgets), dtype=torch.long)
        self._passes = torch.zeros_like(self._fooled)
        self._searched = torch.zeros_like(self._fooled)
        self._seconds = torch.zeros_like(self._fooled, dtype=torch.float64)
        self._changes = ChangeTotals(manifest)
        # By budget alone, since they concern only SAIF.
        self._relaxed_fooled = torch.zeros(len(settings.budgets), dtype=torch.long)
        self._relaxed_changed: list[list[int]] = [[] for _ in settings.budgets]

    def add(self, shard: Shard) -> None:
        self.images += len(shard.indices)
        self.correct += int(shard.clean_correct.sum())
        self.attacked += int(shard.attacked.sum())
        self.measured.append(shard.measured())
        fooled, passes = shard.fooled(), _with_sum_over_attacks(shard.passes)
        self._fooled += _with_sum_over_attacks(fooled).count_nonzero(0)
        self._passes += passes.sum(0)
        self._searched += passes.count_nonzero(0)
        self._seconds += _with_sum_over_attacks(torch.tensor(shard.notes["search_seconds"]).double())
        self._changes.add(shard)
        if "saif" in self._names:
            saif = self._names.index("saif")
            relaxed = shard.relaxed_changed[:, saif]
            # An example found at a smaller k is a point of the relaxed problem too.
            self._relaxed_fooled += ((relaxed >= 0) | fooled[:, saif]).sum(0)
            for changed, column in zip(self._relaxed_changed, relaxed.T, strict=True):
                changed.extend(column[column >= 0].tolist())

    def rows(self) -> list[Row]:
        budgets = range(len(self._settings.budgets))
        return [self._row(attack, budget) for attack in range(len(self._names)) for budget in budgets]

    def _row(self, attack_index: int, budget_index: int) -> Row:
        name, cell = self._names[attack_index], (attack_index, budget_index)
        fooled, seconds = int(self._fooled[cell]), float(self._seconds[cell] / self._searched[cell])
        return Row(
            attack=name,
            budget=self._settings.budgets[budget_index],
            success=Rate(fooled, self.attacked),
            robust=Rate(self.correct - fooled, self.images) if self._settings.targets is None else None,
            passes=int(self._passes[cell]),
            relaxed=self._relaxed(budget_index) if name == "saif" else None,
            changes=self._changes.means(*cell),
            seconds=seconds if math.isfinite(seconds) else None,
        )

    def _relaxed(self, budget_index: int) -> Relaxed:
        fooled, changed = int(self._relaxed_fooled[budget_index]), self._relaxed_changed[budget_index]
        return Relaxed(Rate(fooled, self.attacked), statistics.median(changed) if changed else None)


def _with_sum_over_attacks(values: Tensor) -> Tensor:
    """From ... x attacks x budgets, to one more attack, which is the sum of the others."""
    return torch.cat([values, values.sum(-2, keepdim=True)], -2)
