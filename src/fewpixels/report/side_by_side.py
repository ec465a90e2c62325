"""Several runs in one table."""

from collections.abc import Callable, Mapping

from fewpixels.core.budget import Budget
from fewpixels.report.conditions import conditions_of, passes_in_turn
from fewpixels.report.tables import Table, certified_name, headline_name, headline_rate
from fewpixels.runs.run import StoredRun

# A gap between two runs says something about their models only where these are the same.
_CONFOUNDERS: dict[str, Callable[[StoredRun], object]] = {
    "input images": lambda run: run.manifest.data.sha256,
    "attacks": lambda run: run.manifest.settings.attacks,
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
        "intervals overlap, the gap may be chance."
    )
    return Table("Side by side", ["", *runs], rows, note)


def shared_conditions(runs: Mapping[str, StoredRun]) -> dict[str, str]:
    first, *others = map(conditions_of, runs.values())
    return {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}


def confounders(runs: Mapping[str, StoredRun]) -> list[str]:
    """What differs between the runs, besides their models, that could explain a gap."""
    first, *others = runs.values()
    return [name for name, read in _CONFOUNDERS.items() if any(read(run) != read(first) for run in others)]


def _row_order(key: tuple[str, Budget]) -> tuple[str, float, str, float]:
    name, budget = key
    return name, budget.eps, budget.unit, budget.k or float("inf")


def _trust(run: StoredRun) -> str:
    count = sum(not finding.mended for finding in run.figures.findings)
    warnings = {0: "no warnings", 1: "1 warning"}.get(count, f"{count} warnings")
    return f"{run.trust.capitalize()}, with {warnings}"
