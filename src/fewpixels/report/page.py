"""The HTML report: one file that works offline."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from fewpixels import __version__
from fewpixels.core.files import write_atomically
from fewpixels.report.answer import glossary, how_few
from fewpixels.report.charts import charts_of_run, charts_of_runs, heat_map
from fewpixels.report.class_tables import class_transitions, rates_by_class
from fewpixels.report.conditions import conditions_of
from fewpixels.report.gallery import gallery_of
from fewpixels.report.opening import opening_of
from fewpixels.report.provenance import how_to_repeat, provenance_of
from fewpixels.report.rendering import render, script_hash
from fewpixels.report.side_by_side import confounders, shared_conditions, side_by_side, transfer_matrix
from fewpixels.report.tables import run_tables
from fewpixels.runs.analysis.breakdown import break_down
from fewpixels.runs.run import StoredRun

# The runs of a page share these, which keeps it under 10 MB.
MOST_EXAMPLES = 240
GALLERY_BYTES = 7_000_000
CLASS_CELLS = 40_000
# What a run's section takes besides its gallery.
SECTION_BYTES = 120_000


def write_page(runs: list[StoredRun], path: Path, warnings: Sequence[str] = ()) -> Path:
    """`warnings` concern the comparison of the runs, and come first."""
    write_atomically(path, page_of(numbered(runs), warnings).encode(errors="backslashreplace"))
    return path


def numbered(runs: list[StoredRun]) -> dict[str, StoredRun]:
    """By their folders' names. Several are numbered, since two folders may have the same."""
    if len(runs) == 1:
        return {runs[0].path.resolve().name: runs[0]}
    return {f"{number}. {run.path.resolve().name}": run for number, run in enumerate(runs, 1)}


def page_of(runs: dict[str, StoredRun], warnings: Sequence[str] = ()) -> str:
    return render(
        "page.html",
        warnings=warnings,
        comparison=_comparison(runs) if len(runs) > 1 else None,
        transfers=transfer_matrix(runs),
        sections=[_section(name, run, len(runs)) for name, run in runs.items()],
        written=f"{datetime.now(UTC):%Y-%m-%d} by fewpixels {__version__}",
        glossary=glossary([run.figures for run in runs.values()]),
        script_hash=script_hash(),
    )


def _comparison(runs: dict[str, StoredRun]) -> dict[str, object]:
    return {
        "answers": {name: how_few(run.figures) for name, run in runs.items()},
        "table": side_by_side(runs),
        "shared": shared_conditions(runs),
        "confounders": confounders(runs),
        "charts": [chart.for_page() for chart in charts_of_runs(runs)],
    }


def _section(name: str, run: StoredRun, runs_on_page: int) -> dict[str, object]:
    summary, breakdown = run.figures, break_down(run)
    most_cards = max(1, MOST_EXAMPLES // runs_on_page)
    cards = gallery_of(run, breakdown, most_cards, GALLERY_BYTES // runs_on_page - SECTION_BYTES)
    fooled = len(breakdown.examples)
    return {
        "name": name,
        "model": run.manifest.model.name,
        "searched": summary.searched,
        "answer": opening_of(run),
        "assessment": summary.assessment,
        "conditions": conditions_of(run),
        "charts": [chart.for_page() for chart in charts_of_run(run)],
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
