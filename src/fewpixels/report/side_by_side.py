"""Several runs in one table."""

from collections.abc import Callable, Mapping

from fewpixels.core.budget import Budget
from fewpixels.metrics.rates import Rate
from fewpixels.report.conditions import conditions_of, passes_in_turn
from fewpixels.report.tables import (
    FEWEST_NOTE,
    Table,
    certified_name,
    fewest_cells,
    fewest_unit,
    headline_name,
    headline_rate,
)
from fewpixels.runs.analysis.summary import WORST_CASE
from fewpixels.runs.analysis.transfer import transfers_of
from fewpixels.runs.run import StoredRun

# A gap between two runs says something about their models only where these are the same.
_CONFOUNDERS: dict[str, Callable[[StoredRun], object]] = {
    "input images": lambda run: run.manifest.data.sha256,
    "attacks": lambda run: run.manifest.settings.attacks,
    "budgets": lambda run: run.manifest.settings.budgets,
    "passes": passes_in_turn,
    "goal": lambda run: run.manifest.settings.targets,
    "region": lambda run: run.manifest.settings.region,
}


def side_by_side(runs: Mapping[str, StoredRun], figures_only: bool = False) -> Table:
    """A column for each run. If `figures_only`, without the rows for the conditions in which they differ."""
    rows = [["Trust", *map(_trust, runs.values())]]
    if not figures_only:
        conditions, shared = [conditions_of(run) for run in runs.values()], shared_conditions(runs)
        differing = dict.fromkeys(name for column in conditions for name in column if name not in shared)
        rows += [[name, *(column.get(name, "none") for column in conditions)] for name in differing]
    summaries = [run.figures for run in runs.values()]
    clean = [str(summary.clean) if summary.labelled else "unlabelled" for summary in summaries]
    rows.append(["Clean accuracy", *clean])
    for unit in dict.fromkeys(fewest_unit(summary) for summary in summaries if summary.searched):
        cells = [
            fewest_cells(each.fewest[WORST_CASE])
            if each.searched and fewest_unit(each) == unit
            else ["not run"] * 2
            for each in summaries
        ]
        for place, name in enumerate(("Median", "Nine in ten")):
            rows.append([f"{name}, in {unit}", *(column[place] for column in cells)])
    columns = [
        {(headline_name(summary), row.budget): str(headline_rate(row)) for row in summary.worst_case}
        | {
            (certified_name(summary), row.budget): str(row.certified)
            for row in summary.worst_case
            if row.certified
        }
        for summary in summaries
    ]
    for name, budget in sorted({key for column in columns for key in column}, key=_row_order):
        rows.append([f"{name} at {budget}", *(column.get((name, budget), "not run") for column in columns)])
    note = (
        "Each run's worst case over its attacks. In brackets: the count, and the 95% interval. Where two "
        f"intervals overlap, the gap may be chance. {FEWEST_NOTE}"
    )
    return Table("Side by side", ["", *runs], rows, note)


def shared_conditions(runs: Mapping[str, StoredRun]) -> dict[str, str]:
    first, *others = map(conditions_of, runs.values())
    return {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}


def confounders(runs: Mapping[str, StoredRun]) -> str:
    """A warning, if anything but their models differs between the runs that could explain a gap."""
    first, *others = runs.values()
    names = [name for name, read in _CONFOUNDERS.items() if any(read(run) != read(first) for run in others)]
    warning = f"These runs differ in their {' and '.join(names)}"
    return f"{warning}, so a gap between them need not come from the models." if names else ""


def transfer_matrix(runs: Mapping[str, StoredRun]) -> Table | None:
    """A row for each run that has transfers, and a column for each model that they went to."""
    models: dict[str, str] = {}
    rows: dict[str, dict[str, str]] = {}
    for name, run in runs.items():
        for each in transfers_of(run):
            models.setdefault(each.key, each.model)
            budget, attacked = run.figures.weakest.budget, each.summary["attacked"]
            results = (row for row in each.summary["results"] if row["attack"] == WORST_CASE)
            fooled = next(
                row["fooled"] for row in results if Budget(row["k"], row["eps"], row["unit"]) == budget
            )
            partial = "" if each.summary["images"] == run.figures.planned else ", of the fooled images only"
            rows.setdefault(f"{name}, at {budget}", {})[each.key] = f"{Rate(fooled, attacked)}{partial}"
    note = (
        "The share of the images that the column's model gets right, on which the row's examples fool it. "
        "They only just fool their own model, so a low share does not show that the other is robust."
    )
    lines = [[name, *(cells.get(key, "not run") for key in models)] for name, cells in rows.items()]
    return (
        Table("Transfer to other models", ["Examples from", *models.values()], lines, note) if rows else None
    )


def _row_order(key: tuple[str, Budget]) -> tuple[str, float, str, float]:
    name, budget = key
    return name, budget.eps, budget.unit, budget.k or float("inf")


def _trust(run: StoredRun) -> str:
    count = sum(not finding.mended for finding in run.figures.findings)
    warnings = {0: "no warnings", 1: "1 warning"}.get(count, f"{count} warnings")
    return f"{run.trust.capitalize()}, with {warnings}"
