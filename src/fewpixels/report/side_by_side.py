"""Several runs in one table."""

from collections.abc import Callable, Mapping

from fewpixels.report.charts import rate_of
from fewpixels.report.tables import Table
from fewpixels.report.verdict import measure_of, verdict_of
from fewpixels.runs.run import StoredRun

# A gap between two runs says something about their models only where these are the same.
_CONDITIONS: dict[str, Callable[[StoredRun], object]] = {
    "input images": lambda run: run.manifest.data.sha256,
    "attacks": lambda run: run.manifest.settings.attacks,
    "passes": lambda run: run.manifest.settings.passes,
    "goal": lambda run: run.manifest.settings.targets,
    "region": lambda run: run.manifest.settings.region,
}


def side_by_side(runs: Mapping[str, StoredRun], brief: bool = False) -> Table:
    """If `brief`, without the conditions in which they differ."""
    verdicts = [verdict_of(run) for run in runs.values()]
    differing = [name for name in verdicts[0].conditions if not brief and name not in shared_conditions(runs)]
    rows = [[name, *(each.conditions[name] for each in verdicts)] for name in differing]
    summaries = [run.figures for run in runs.values()]
    rows.append(
        ["Clean accuracy", *(str(each.clean) if each.labelled else "unlabelled" for each in summaries)]
    )
    rates = [{(measure_of(each), row.budget): rate_of(row) for row in each.worst_case} for each in summaries]
    keys = sorted(
        {key for each in rates for key in each},
        key=lambda key: (key[0], key[1].eps, key[1].unit, key[1].k is None, key[1].k),
    )
    rows += [[f"{key[0]} at {key[1]}", *(str(each.get(key, "not run")) for each in rates)] for key in keys]
    trust = ["Trust", *(_trust(run) for run in runs.values())]
    return Table(
        "Side by side",
        ["", *runs],
        [trust, *rows],
        "Each run's worst case over its attacks. In brackets: the count, and the 95% interval. Where two "
        "intervals overlap, the gap may be chance.",
    )


def shared_conditions(runs: Mapping[str, StoredRun]) -> dict[str, str]:
    first, *others = (verdict_of(run).conditions for run in runs.values())
    return {name: text for name, text in first.items() if all(each[name] == text for each in others)}


def differences(runs: Mapping[str, StoredRun]) -> list[str]:
    first, *others = runs.values()
    return [name for name, of in _CONDITIONS.items() if any(of(run) != of(first) for run in others)]


def _trust(run: StoredRun) -> str:
    count = sum(not finding.mended for finding in run.figures.findings)
    warnings = {0: "no warnings", 1: "1 warning"}.get(count, f"{count} warnings")
    return f"{run.trust.capitalize()}, with {warnings}"
