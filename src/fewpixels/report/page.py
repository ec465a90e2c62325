"""The HTML report: one file that works offline."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from fewpixels import __version__
from fewpixels.attacks import label
from fewpixels.core.errors import InputError
from fewpixels.core.files import write_atomically
from fewpixels.report.charts import charts_against_k, heat_map
from fewpixels.report.class_tables import class_transitions, rates_by_class
from fewpixels.report.conditions import conditions_of
from fewpixels.report.gallery import gallery_of
from fewpixels.report.provenance import how_to_repeat, provenance_of
from fewpixels.report.rendering import render, script_hash
from fewpixels.report.side_by_side import confounders, shared_conditions, side_by_side
from fewpixels.report.tables import run_tables
from fewpixels.report.verdict import glossary, verdict_of
from fewpixels.runs.analysis.breakdown import break_down
from fewpixels.runs.analysis.summary import WORST_CASE
from fewpixels.runs.run import StoredRun

# The runs of a page share these, which keeps it under 10 MB.
MOST_EXAMPLES = 240
GALLERY_BYTES = 7_000_000
CLASS_CELLS = 40_000
# What a run's section takes besides its gallery.
SECTION_BYTES = 120_000
_TITLE = b"<title>fewpixels report"


def write_report(
    run: StoredRun | str | Path, *others: StoredRun | str | Path, out: str | Path | None = None
) -> Path:
    """Write a run's verdict, tables and examples as one HTML page that works offline.

    It needs only the run folders, not the model or the data.

    Args:
        run: A run, or the path of its folder.
        *others: Further runs. The page then opens with all of them side by side.
        out: The file to write. By default it is report.html in the first run's folder.

    Returns:
        The path of the page.

    Raises:
        InputError: If the file exists and is not a report. Only a report is overwritten.
    """
    runs = [given if isinstance(given, StoredRun) else StoredRun(given) for given in (run, *others)]
    path = runs[0].path / "report.html" if out is None else Path(out).expanduser()
    if path.exists() and not (path.is_file() and _TITLE in path.read_bytes()[:1000]):
        raise InputError(f"{path} exists and is not a report. Nothing is overwritten; choose another --out.")
    return write_page(runs, path)


def write_page(runs: list[StoredRun], path: Path, warnings: Sequence[str] = ()) -> Path:
    """`warnings` concern the comparison of the runs, and come first."""
    # Numbered, since two folders may have the same name.
    named = {f"{number}. {run.path.resolve().name}": run for number, run in enumerate(runs, 1)}
    page = render(
        "page.html",
        warnings=warnings,
        comparison=_comparison(named) if len(runs) > 1 else None,
        sections=[_section(name, run, len(runs)) for name, run in named.items()],
        written=f"{datetime.now(UTC):%Y-%m-%d} by fewpixels {__version__}",
        glossary=glossary([run.figures for run in runs]),
        script_hash=script_hash(),
    )
    write_atomically(path, page.encode(errors="backslashreplace"))
    return path


def _comparison(runs: dict[str, StoredRun]) -> dict[str, object]:
    return {
        "table": side_by_side(runs),
        "shared": shared_conditions(runs),
        "confounders": confounders(runs),
        "charts": charts_against_k((name, run.figures, WORST_CASE) for name, run in runs.items()),
    }


def _section(name: str, run: StoredRun, runs_on_page: int) -> dict[str, object]:
    summary, breakdown = run.figures, break_down(run)
    attacks = list(run.manifest.settings.attacks)
    curves = [(label(attack), summary, attack) for attack in attacks]
    if len(attacks) != 1:
        curves.append((WORST_CASE if attacks else "certified", summary, WORST_CASE))
    most_cards = max(1, MOST_EXAMPLES // runs_on_page)
    cards = gallery_of(run, breakdown, most_cards, GALLERY_BYTES // runs_on_page - SECTION_BYTES)
    fooled = len(breakdown.examples)
    return {
        "name": name,
        "model": run.manifest.model.name,
        "searched": summary.searched,
        "verdict": verdict_of(summary),
        "assessment": summary.assessment,
        "conditions": conditions_of(run),
        "charts": charts_against_k(curves),
        "tables": run_tables(summary),
        "by_class": rates_by_class(run, breakdown, CLASS_CELLS // runs_on_page),
        "fooled": fooled,
        "transitions": class_transitions(run, breakdown) if fooled else None,
        "heat_map": heat_map(breakdown, *run.manifest.data.shape[1:]) if fooled else None,
        "heat_map_cell": breakdown.cell,
        "cards": cards,
        "card_classes": sorted({(card.class_before, card.label) for card in cards}),
        "provenance": provenance_of(run, breakdown),
        "repeat": how_to_repeat(run),
    }
