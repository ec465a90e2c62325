"""The report's tables by class."""

from dataclasses import dataclass

import torch

from fewpixels.metrics.rates import Rate
from fewpixels.runs.analysis.breakdown import Breakdown
from fewpixels.runs.run import StoredRun

LARGEST_MATRIX = 16
MOST_PAIRS = 20


@dataclass(frozen=True)
class Grid:
    """A table whose cells are shaded."""

    header: list[str]
    rows: list[tuple[str, list[tuple[str, int]]]]
    """A name, and cells of text and a shade from 0 to 5."""
    note: str


def _shade(share: float) -> int:
    return 0 if share <= 0 else 1 + min(4, int(5 * share))


def by_class(run: StoredRun, parts: Breakdown, most_cells: int) -> Grid:
    """The weakest classes come first."""
    summary, budgets = run.figures, run.manifest.settings.budgets
    present = parts.images.nonzero().squeeze(1)
    bases = (parts.attacked if summary.targeted else parts.images)[present, None]
    counts = (
        parts.fooled[present] if summary.targeted else parts.correct[present, None] - parts.fooled[present]
    )
    shares = counts / bases.clamp(min=1)
    harms = shares if summary.targeted else 1 - shares
    order = torch.argsort(-harms.mean(1), stable=True)[: max(1, most_cells // (len(budgets) + 3))].tolist()
    rows = []
    for place in order:
        number, base = int(present[place]), int(bases[place])
        clean = Rate(int(parts.correct[number]), int(parts.images[number]))
        cells = [
            (f"{clean.total:,}", 0),
            *[(_percent(clean), _shade(1 - (clean.value or 0)))] * summary.labelled,
        ]
        cells += [
            (_percent(Rate(count, base)), _shade(harm))
            for count, harm in zip(counts[place].tolist(), harms[place].tolist(), strict=True)
        ]
        rows.append((run.class_name(number), cells))
    several = len({budget.eps for budget in budgets}) > 1
    columns = [str(budget) if several else budget.k_text for budget in budgets]
    what = (
        "The share of each class's attacked images that reached the target"
        if summary.targeted
        else "Robust accuracy" if summary.labelled else "The share of predictions kept"
    )  # fmt: skip
    cut = f" These are the {len(rows):,} weakest of {len(present):,} classes." * (len(rows) < len(present))
    return Grid(
        ["Class", "Images", *["Clean"] * summary.labelled, *columns],
        rows,
        f"{what}, in the worst case over the attacks. The weakest classes come first, and darker is worse. "
        f"A class with few images gives a rough figure.{cut}",
    )


def _percent(rate: Rate) -> str:
    if rate.value is None:
        return ""
    # Rounding must not turn a few images into none or all.
    whole = round(100 * rate.value)
    return "<1%" if whole == 0 < rate.count else ">99%" if whole == 100 and rate.value < 1 else f"{whole}%"


def turns(run: StoredRun, parts: Breakdown) -> Grid:
    """Which classes turn into which: a matrix, or the commonest pairs where there are many classes."""
    starts, ends = (sorted({pair[side] for pair in parts.turns}) for side in (0, 1))
    totals = parts.examples[:, 1].bincount().tolist()
    note = "Each fooled image counts once, by its sparsest example."
    if max(len(starts), len(ends)) <= LARGEST_MATRIX:
        rows = [
            (
                run.class_name(start),
                [
                    (f"{(count := parts.turns[start, end]) or ''}", _shade(count / totals[start]))
                    for end in ends
                ],
            )
            for start in starts
        ]
        note = (
            f"A row is the class before, and a column the class after. {note} Shades are shares of the row."
        )
        return Grid(["", *map(run.class_name, ends)], rows, note)
    rows = [
        (run.class_name(start), [(run.class_name(end), 0), (f"{count:,} of {totals[start]:,}", 0)])
        for (start, end), count in parts.turns.most_common(MOST_PAIRS)
    ]
    return Grid(
        ["Class", "Becomes", "Fooled images"],
        rows,
        f"The {len(rows)} commonest of {len(parts.turns):,} pairs. " * (len(rows) < len(parts.turns)) + note,
    )
