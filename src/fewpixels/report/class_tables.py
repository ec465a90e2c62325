"""The report's tables by class."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fewpixels.metrics.rates import Rate
from fewpixels.report.tables import certified_name
from fewpixels.runs.analysis.breakdown import Breakdown
from fewpixels.runs.run import StoredRun

LARGEST_MATRIX = 16
MOST_PAIRS = 20
_WORST_CASE = ", in the worst case over the attacks"


class Cell(NamedTuple):
    text: str
    shade: int = 0
    """From 0, which is white, to 5."""


@dataclass(frozen=True)
class ShadedTable:
    header: list[str]
    rows: list[tuple[str, list[Cell]]]
    """Each begins with a class's name."""
    note: str


def rates_by_class(run: StoredRun, breakdown: Breakdown, most_cells: int) -> ShadedTable:
    """A column for each budget, and a row for each class, the weakest first."""
    summary, budgets = run.figures, run.manifest.settings.budgets
    if not summary.searched:
        measure, counts, totals = certified_name(summary), breakdown.certified, breakdown.images
    elif summary.targeted:
        measure = f"The share of each class's attacked images that reached the target{_WORST_CASE}"
        counts, totals = breakdown.fooled, breakdown.attacked
    else:
        measure = ("Robust accuracy" if summary.labelled else "The share of predictions kept") + _WORST_CASE
        counts, totals = breakdown.correct[:, None] - breakdown.fooled, breakdown.images
    shares = counts / totals[:, None].clamp(min=1)
    harms = shares if summary.targeted else 1 - shares
    present = breakdown.images.nonzero().squeeze(1)
    weakest_first = present[torch.argsort(-harms[present].mean(1), stable=True)]

    rows = []
    for label in weakest_first[: max(1, most_cells // (len(budgets) + 3))].tolist():
        clean = Rate(int(breakdown.correct[label]), int(breakdown.images[label]))
        cells = [Cell(f"{clean.total:,}")]
        if summary.labelled:
            cells.append(Cell(_percent(clean), _shade(1 - clean.count / clean.total)))
        for count, harm in zip(counts[label].tolist(), harms[label].tolist(), strict=True):
            cells.append(Cell(_percent(Rate(count, int(totals[label]))), _shade(harm)))
        rows.append((run.class_name(label), cells))

    header = ["Class", "Images", "Clean"] if summary.labelled else ["Class", "Images"]
    one_eps = len({budget.eps for budget in budgets}) == 1
    header += [budget.k_text if one_eps else str(budget) for budget in budgets]
    note = (
        f"{measure}. The weakest classes come first, and darker is worse. "
        "A class with few images gives a rough figure."
    )
    if len(rows) < len(present):
        note += f" These are the {len(rows):,} weakest of {len(present):,} classes."
    return ShadedTable(header, rows, note)


def class_transitions(run: StoredRun, breakdown: Breakdown) -> ShadedTable:
    """Which classes turn into which: a matrix, or the commonest pairs where there are many classes."""
    pairs = breakdown.turns
    labels = sorted({label for label, _ in pairs})
    predictions = sorted({predicted for _, predicted in pairs})
    fooled = breakdown.examples[:, 1].bincount().tolist()
    note = "Each fooled image counts once, by its sparsest example."
    rows = []
    if max(len(labels), len(predictions)) <= LARGEST_MATRIX:
        for label in labels:
            counts = [pairs[label, predicted] for predicted in predictions]
            cells = [Cell(str(count or ""), _shade(count / fooled[label])) for count in counts]
            rows.append((run.class_name(label), cells))
        note = (
            f"A row is the class before, and a column the class after. {note} Shades are shares of the row."
        )
        return ShadedTable(["", *map(run.class_name, predictions)], rows, note)
    for (label, predicted), count in pairs.most_common(MOST_PAIRS):
        cells = [Cell(run.class_name(predicted)), Cell(f"{count:,} of {fooled[label]:,}")]
        rows.append((run.class_name(label), cells))
    if len(rows) < len(pairs):
        note = f"The {len(rows)} commonest of {len(pairs):,} pairs. {note}"
    return ShadedTable(["Class", "Becomes", "Fooled images"], rows, note)


def _shade(share: float) -> int:
    return 0 if share <= 0 else 1 + min(4, int(5 * share))


def _percent(rate: Rate) -> str:
    if rate.value is None:
        return ""
    # Rounding must not turn a few images into none or all.
    percent = round(100 * rate.value)
    if percent == 0 and rate.count > 0:
        return "<1%"
    if percent == 100 and rate.count < rate.total:
        return ">99%"
    return f"{percent}%"
