"""The HTML report: one file that works offline."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PureWindowsPath

from jinja2 import Environment, PackageLoader, StrictUndefined

from fewpixels.attacks import label
from fewpixels.core.files import write_atomically
from fewpixels.report.figures import picture, success_chart
from fewpixels.report.tables import clean_line, tables
from fewpixels.runs.run import Example, Run
from fewpixels.runs.summary import WORST_CASE

EXAMPLES = 12
# More rings than this would hide the picture.
MOST_RINGS = 100


@dataclass(frozen=True)
class _Shown:
    example: Example
    name: str
    clean: str
    adversarial: str
    rings: list[list[int]]
    """Row and column of each changed pixel."""


def write_report(run: Run | str | Path, *others: Run | str | Path) -> Path:
    """Write report.html in the first run's folder. Several runs are compared."""
    runs = [each if isinstance(each, Run) else Run(each) for each in (run, *others)]
    environment = Environment(
        loader=PackageLoader("fewpixels.report", "."), autoescape=True, undefined=StrictUndefined
    )
    names = [
        f"{number}. " * (len(runs) > 1) + each.path.resolve().name for number, each in enumerate(runs, 1)
    ]
    worst = {name: each.figures.worst_case for name, each in zip(names, runs, strict=True)}
    page = environment.get_template("report.html.jinja").render(
        label=label,
        comparison=success_chart(worst) if others else None,
        sections=[_section(name, each) for name, each in zip(names, runs, strict=True)],
    )
    path = runs[0].path / "report.html"
    write_atomically(path, page.encode(errors="backslashreplace"))
    return path


def _section(name: str, run: Run) -> dict[str, object]:
    summary, attacks = run.figures, list(run.manifest.settings.attacks)
    curves = {
        attack: [row for row in summary.rows if row.attack == attack]
        for attack in attacks + [WORST_CASE] * (len(attacks) > 1)
    }
    fooled = max(row.success.count for row in summary.worst_case)
    # Spread over the data, which is often sorted by class.
    spread = islice(run.examples(), 0, None, max(1, fooled // EXAMPLES))
    source = run.manifest.data.source
    return {
        "name": name,
        "run": run,
        "data_name": PureWindowsPath(source.path).name if source and source.path else "held in Python",
        "clean_line": clean_line(summary),
        "tables": tables(summary),
        "chart": success_chart(curves),
        "examples": [_shown(example) for example in islice(spread, EXAMPLES)],
    }


def _shown(example: Example) -> _Shown:
    changed = (example.clean != example.adversarial).any(0).nonzero()
    return _Shown(
        example,
        PureWindowsPath(example.source).name,
        picture(example.clean),
        picture(example.adversarial),
        changed.tolist() if len(changed) <= MOST_RINGS else [],
    )
