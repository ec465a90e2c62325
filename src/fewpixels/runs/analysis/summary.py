"""A run's figures, added up over its shards."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from fewpixels.attacks import label, method_in
from fewpixels.checks.assess import assess
from fewpixels.checks.evidence import Evidence
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Assessment, Code, Finding
from fewpixels.core.units import Unit
from fewpixels.metrics.fewest import Fewest
from fewpixels.metrics.rates import Rate
from fewpixels.runs.store.manifest import Manifest
from fewpixels.runs.store.shard import Shard
from fewpixels.voting.radius import proved_at

WORST_CASE = "worst-case"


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
    searched: bool
    """False if the run only certifies."""
    success: Rate
    """Fooled, out of the attacked images."""
    robust: Rate | None
    """Right and unbroken, out of all images. None if targeted, or if the run has no attack."""
    certified: Rate | None
    """Right and proved to stay so, out of all images. None if the model has no certificate."""
    passes: int
    relaxed: Relaxed | None
    changes: Changes
    seconds: float | None = field(compare=False)
    """For each image in the search that served this budget, judging included."""

    def to_dict(self) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "attack": self.attack,
            **asdict(self.budget),
            "fooled": self.success.count,
            "success_rate": self.success.value,
            "success_rate_interval": list(self.success.interval),
            "robust_accuracy": None if self.robust is None else self.robust.value,
            "robust_accuracy_interval": None if self.robust is None else list(self.robust.interval),
            "certified_accuracy": None if self.certified is None else self.certified.value,
            "certified_accuracy_interval": None if self.certified is None else list(self.certified.interval),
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
    confined: bool
    """Whether changes had to keep to a region."""
    rows: list[Row]
    assessment: Assessment
    class_names: list[str] | None
    median_radius: int | None
    """Half of all images are certified for so many pixels or more. None if there is no such count."""
    unit: Unit
    fewest: dict[str, Fewest]
    """For each attack and the worst case, in that unit, over all budgets."""

    @property
    def complete(self) -> bool:
        return self.clean.total == self.planned

    @property
    def searched(self) -> bool:
        return self.rows[0].searched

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

    @property
    def widest(self) -> Budget:
        """The last budget. It has the largest eps, which is the one that `fewest` is for."""
        return self.worst_case[-1].budget

    @property
    def telling(self) -> Row:
        """The worst case at the smallest budget that fools as many as any; or the largest, if none fools."""
        most = self.weakest.success.count
        return next(row for row in self.worst_case if row.success.count == most) if most else self.weakest

    @property
    def least_certified(self) -> Rate | None:
        """Certified accuracy at the largest k."""
        rates = [row.certified for row in self.worst_case if row.certified is not None]
        return min(rates, key=lambda rate: rate.count, default=None)

    def to_dict(self) -> dict[str, Any]:
        fewest = self.fewest[WORST_CASE]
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
            "median_changed": fewest.median,
            "median_changed_interval": None if fewest.interval is None else list(fewest.interval),
            "nine_in_ten_changed": fewest.nine_in_ten,
            "median_radius": self.median_radius,
            "results": [row.to_dict() for row in self.rows],
        }


def summarise(manifest: Manifest, shards: Iterable[Shard]) -> Summary:
    settings = manifest.settings
    attacks = {name: [number] for number, name in enumerate(settings.attacks)}
    attacks[WORST_CASE] = list(range(len(settings.attacks)))
    row_totals = [
        _RowTotals(manifest, name, numbers, budget_index)
        for name, numbers in attacks.items()
        for budget_index in range(len(settings.budgets))
    ]
    images = correct = 0
    measured, radii = [], []
    sizes = {name: Counter[int]() for name in attacks}
    for shard in shards:
        images += len(shard.indices)
        correct += int(shard.clean_correct.sum())
        radii += shard.radius.tolist()
        if settings.attacks:
            measured.append(shard.measured(settings.budgets))
        for totals in row_totals:
            totals.add(shard)
        for name, numbers in attacks.items():
            sizes[name].update(filter(None, shard.fewest(settings.unit, numbers).tolist()))
    clean = Rate(correct, images)
    evidence = Evidence(
        parts=measured,
        budgets=len(settings.budgets),
        values=math.prod(manifest.data.shape),
        passes=settings.passes,
        health=frozenset(manifest.health),
        missing=manifest.data.images - images,
        effort_recorded=manifest.attack_code is not None,
        command=manifest.command,
        searched=bool(settings.attacks),
        details=manifest.details,
    )
    floor = min(budget.k or math.inf for budget in settings.budgets)
    median_radius = statistics.median_high(radii or [-1])
    return Summary(
        clean=clean,
        attacked=evidence.attacked,
        planned=manifest.data.images,
        labelled=manifest.data.labelled,
        targeted=settings.targets is not None,
        confined=settings.region is not None,
        rows=[totals.row(clean, evidence.attacked) for totals in row_totals],
        assessment=assess(evidence),
        class_names=manifest.data.class_names,
        median_radius=median_radius if median_radius >= 0 else None,
        unit=settings.unit,
        fewest={name: Fewest(counts, evidence.attacked, floor) for name, counts in sizes.items()},
    )


class _RowTotals:
    """One row's sums over the shards. It counts one attack, or all of them for the worst case."""

    def __init__(self, manifest: Manifest, name: str, attacks: list[int], budget_index: int) -> None:
        self._manifest, self._name, self._attacks, self._budget_index = manifest, name, attacks, budget_index
        self._budget = manifest.settings.budgets[budget_index]
        self._fooled = self._certified = self._passes = self._searched = self._relaxed_fooled = (
            self._relaxed_tried
        ) = 0
        self._seconds = 0.0
        self._is_saif = method_in(name) == "saif" and Code.TRANSFERRED not in manifest.health
        # Of the units changed and the two SSIMs.
        self._sums = torch.zeros(3, dtype=torch.float64)
        self._predicted = Counter[int]()
        self._relaxed_changed: list[int] = []

    def add(self, shard: Shard) -> None:
        attacks, budget_index = self._attacks, self._budget_index
        changed = shard.changed(self._budget.unit_type)
        examples = shard.sparsest(changed, shard.counted_for(attacks, budget_index))
        fooled = shard.example_row[examples]
        self._fooled += len(fooled)
        self._certified += int(proved_at(shard.radius, [self._budget]).sum())
        self._sums += torch.column_stack([changed, shard.example_ssim]).double()[examples].sum(0)
        predicted = shard.clean_predicted.index_put((fooled,), shard.example_predicted[examples])
        self._predicted.update(predicted[predicted >= 0].tolist())

        passes = shard.passes[:, attacks, budget_index].sum(1)
        self._passes += int(passes.sum())
        self._searched += int(passes.count_nonzero())
        self._seconds += sum(shard.search_seconds().float()[attacks, budget_index].tolist())

        if self._is_saif:
            relaxed = shard.relaxed_changed[:, attacks[0], budget_index]
            # An example found at a smaller k is a point of the relaxed problem too.
            self._relaxed_fooled += int((relaxed >= 0).index_fill(0, fooled, True).sum())
            # A certificate spares the search, but says nothing of an iterate that is not within k.
            proved = proved_at(shard.radius_with_ties, [self._budget])[:, 0]
            self._relaxed_tried += int((shard.attacked & ~proved).sum())
            self._relaxed_changed += relaxed[relaxed >= 0].tolist()

    def row(self, clean: Rate, attacked: int) -> Row:
        median = statistics.median(self._relaxed_changed) if self._relaxed_changed else None
        settings = self._manifest.settings
        bounds_accuracy = settings.targets is None and settings.attacks
        timed = self._searched > 0 and math.isfinite(self._seconds)
        return Row(
            attack=self._name,
            budget=self._budget,
            searched=bool(settings.attacks),
            success=Rate(self._fooled, attacked),
            robust=Rate(clean.count - self._fooled, clean.total) if bounds_accuracy else None,
            certified=None if self._manifest.model.views is None else Rate(self._certified, clean.total),
            passes=self._passes,
            relaxed=Relaxed(Rate(self._relaxed_fooled, self._relaxed_tried), median)
            if self._is_saif
            else None,
            changes=self._changes(),
            seconds=self._seconds / self._searched if timed else None,
        )

    def _changes(self) -> Changes:
        predicted = dict(sorted(self._predicted.items()))
        if not self._fooled:
            return Changes(None, None, None, None, predicted)
        changed, global_ssim, windowed_ssim = (self._sums / self._fooled).tolist()
        units = self._budget.unit_type.per_image(self._manifest.data.shape)
        return Changes(changed, min(1, changed / units), global_ssim, windowed_ssim, predicted)
