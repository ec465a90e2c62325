"""The report's charts as a PDF or an SVG file, for a paper."""

import io
from collections.abc import Mapping
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fewpixels.core.errors import InputError, printable
from fewpixels.report.charts import SIZE, Chart, charts_of_run, charts_of_runs
from fewpixels.runs.run import StoredRun

# A name with dollar signs is no formula. And publishers refuse Type 3 fonts.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "fewpixels",
}


def pdf_of(runs: Mapping[str, StoredRun], creator: str) -> bytes:
    """A page for each chart."""
    charts, buffer = _charts(runs), io.BytesIO()
    with rc_context(_STYLE), PdfPages(buffer, metadata={"Creator": creator, "CreationDate": None}) as pages:
        for chart in charts:
            figure = Figure(figsize=SIZE, layout="constrained")
            _draw(chart, figure.subplots())
            pages.savefig(figure)
    return buffer.getvalue()


def svg_of(runs: Mapping[str, StoredRun], creator: str) -> bytes:
    """One chart under another."""
    charts, buffer = _charts(runs), io.BytesIO()
    with rc_context(_STYLE):
        figure = Figure(figsize=(SIZE[0], SIZE[1] * len(charts)), layout="constrained")
        for number, chart in enumerate(charts, 1):
            _draw(chart, figure.add_subplot(len(charts), 1, number))
        figure.savefig(buffer, format="svg", metadata={"Creator": creator, "Date": None})
    return buffer.getvalue()


def _charts(runs: Mapping[str, StoredRun]) -> list[Chart]:
    charts = charts_of_runs(runs) if len(runs) > 1 else []
    for name, run in runs.items():
        prefix = f"{name}: " if len(runs) > 1 else ""
        # A figure travels without the page's verdict.
        trust = "" if run.trust == "sound" else f" ({run.trust})"
        charts += [Chart(f"{prefix}{chart.title}{trust}", chart.draw) for chart in charts_of_run(run)]
    if not charts:
        raise InputError("There is nothing to draw: no budget has a k, and no image was fooled.")
    return charts


def _draw(chart: Chart, axes: Axes) -> None:
    legend = chart.draw(axes)
    lines = [
        Line2D(
            [],
            [],
            color=style.colour,
            marker=style.marker,
            linestyle=style.dashes,
            fillstyle="none" if style.hollow else "full",
        )
        for _, style in legend
    ]
    axes.legend(lines, [printable(name) for name, _ in legend], fontsize=8, framealpha=0.7)
    axes.set_title(printable(chart.title), fontsize=8)
