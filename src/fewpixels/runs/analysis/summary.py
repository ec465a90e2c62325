"""A run's figures, added up over its shards."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from fewpixels.attacks import label
from fewpixels.checks.assess import assess
from fewpixels.checks.evidence import Evidence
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
            "robust_accuracy": self.robust and self.robust.value,
            "robust_accuracy_interval": self.robust and list(self.robust.interval),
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
    names, budgets = [*manifest.settings.attacks, WORST_CASE], manifest.settings.budgets
    images = correct = attacked = 0
    fooled, passes = (torch.zeros(len(names), len(budgets), dtype=torch.long) for _ in range(2))
    measured = []
    raw_fooled = torch.zeros(len(budgets), dtype=torch.long)
    raw_changed: list[list[int]] = [[] for _ in budgets]
    changes = ChangeTotals(manifest)
    seconds, searched = (
        torch.zeros(len(names) - 1, len(budgets), dtype=torch.float64),
        torch.zeros_like(passes),
    )
    for shard in shards:
        changes.add(shard)
        seconds += torch.tensor(shard.notes["search_seconds"])
        searched += torch.cat([shard.passes, shard.passes.sum(1, keepdim=True)], 1).count_nonzero(0)
        images += len(shard.indices)
        correct += int(shard.clean_correct.sum())
        attacked += int(shard.attacked.sum())
        each = shard.fooled()
        fooled += torch.cat([each, each.any(1, keepdim=True)], 1).sum(0)
        passes += torch.cat([shard.passes, shard.passes.sum(1, keepdim=True)], 1).sum(0)
        measured.append(shard.measured())
        if "saif" in names:
            raw = shard.relaxed_changed[:, names.index("saif")]
            # An example found at a smaller k is a point of the relaxed problem too.
            raw_fooled += ((raw >= 0) | each[:, names.index("saif")]).sum(0)
            for changed, column in zip(raw_changed, raw.T, strict=True):
                changed += column[column >= 0].tolist()

    targeted = manifest.settings.targets is not None
    relaxed = [
        Relaxed(Rate(int(count), attacked), statistics.median(changed) if changed else None)
        for count, changed in zip(raw_fooled, raw_changed, strict=True)
    ]
    each_image = torch.cat([seconds, seconds.sum(0, keepdim=True)]) / searched
    rows = [
        Row(
            attack=name,
            budget=budget,
            success=Rate(int(fooled[which, place]), attacked),
            robust=None if targeted else Rate(correct - int(fooled[which, place]), images),
            passes=int(passes[which, place]),
            relaxed=relaxed[place] if name == "saif" else None,
            changes=changes.at(which, place),
            seconds=float(each_image[which, place]) if each_image[which, place].isfinite() else None,
        )
        for which, name in enumerate(names)
        for place, budget in enumerate(budgets)
    ]
    evidence = Evidence(
        parts=measured,
        budgets=len(budgets),
        values=math.prod(manifest.data.shape),
        passes=manifest.settings.passes,
        health=frozenset(manifest.health),
        missing=manifest.data.images - images,
        effort_recorded=manifest.attack_code is not None,
        command=manifest.command,
    )
    return Summary(
        Rate(correct, images),
        attacked,
        manifest.data.images,
        manifest.data.labelled,
        targeted,
        rows,
        assess(evidence),
        manifest.data.class_names,
    )
