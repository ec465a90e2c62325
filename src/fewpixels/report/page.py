"""The HTML report: one file that works offline."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from fewpixels import __version__
from fewpixels.attacks import label
from fewpixels.core.errors import InputError
from fewpixels.core.files import write_atomically
from fewpixels.report import classes
from fewpixels.report.charts import Line, curves, heat_map
from fewpixels.report.gallery import cards_of
from fewpixels.report.rendering import render, script_hash
from fewpixels.report.side_by_side import differences, shared_conditions, side_by_side
from fewpixels.report.tables import tables
from fewpixels.report.verdict import measure_of, record_of, repeat_of, terms_for, verdict_of
from fewpixels.runs.analysis.breakdown import break_down
from fewpixels.runs.analysis.summary import WORST_CASE
from fewpixels.runs.run import StoredRun

# The runs of a page share these, which keeps it under 10 MB.
MOST_EXAMPLES = 240
GALLERY_BYTES = 7_000_000
SECTION_BYTES = 120_000
CLASS_CELLS = 40_000
_TITLE = b"<title>fewpixels report"


def write_report(
    run: StoredRun | str | Path, *others: StoredRun | str | Path, out: str | Path | None = None
) -> Path:
    """Write report.html in the first run's folder, or the file `out`. Several runs are compared."""
    runs = [each if isinstance(each, StoredRun) else StoredRun(each) for each in (run, *others)]
    path = runs[0].path / "report.html" if out is None else Path(out).expanduser()
    if path.exists() and not (path.is_file() and _TITLE in path.read_bytes()[:1000]):
        raise InputError(f"{path} exists and is not a report. Nothing is overwritten; choose another --out.")
    return write_page(runs, path)


def write_page(runs: list[StoredRun], path: Path, warnings: Sequence[str] = ()) -> Path:
    """`warnings` concern the comparison of the runs, and come first."""
    others = runs[1:]
    named = {
        f"{number}. " * bool(others) + each.path.resolve().name: each for number, each in enumerate(runs, 1)
    }
    comparison = others and {
        "table": side_by_side(named),
        "shared": shared_conditions(named),
        "differences": differences(named),
        "charts": curves(_line(name, each, WORST_CASE) for name, each in named.items()),
    }
    page = render(
        "page.html",
        warnings=warnings,
        comparison=comparison,
        sections=[_section(name, each, len(runs)) for name, each in named.items()],
        written=f"{datetime.now(UTC):%Y-%m-%d} by fewpixels {__version__}",
        terms=terms_for([each.figures for each in runs]),
        script_hash=script_hash(),
    )
    write_atomically(path, page.encode(errors="backslashreplace"))
    return path


def _line(name: str, run: StoredRun, attack: str) -> Line:
    summary = run.figures
    rows = [row for row in summary.rows if row.attack == attack]
    return Line(
        name, rows, measure_of(summary), summary.clean if summary.labelled and not summary.targeted else None
    )


def _section(name: str, run: StoredRun, sharing: int) -> dict[str, object]:
    attacks, parts = list(run.manifest.settings.attacks), break_down(run)
    cards = cards_of(
        run, parts.examples, max(1, MOST_EXAMPLES // sharing), GALLERY_BYTES // sharing - SECTION_BYTES
    )
    fooled = len(parts.examples)
    return {
        "name": name,
        "model": run.manifest.model.name,
        "verdict": verdict_of(run),
        "assessment": run.figures.assessment,
        "charts": curves(
            _line(label(each), run, each) for each in attacks + [WORST_CASE] * (len(attacks) > 1)
        ),
        "tables": tables(run.figures),
        "by_class": classes.by_class(run, parts, CLASS_CELLS // sharing),
        "fooled": fooled,
        "turns": fooled and classes.turns(run, parts),
        "heat_map": fooled and heat_map(parts, *run.manifest.data.shape[1:]),
        "cell": parts.cell,
        "cards": cards,
        "card_classes": sorted({(each.before, each.label) for each in cards}),
        "record": record_of(run, parts),
        "repeat": repeat_of(run),
    }
