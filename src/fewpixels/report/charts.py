"""The report's curves and heat map. Names stay out of the drawings, and go into a legend of plain text."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from fewpixels.metrics.rates import Rate
from fewpixels.report.pictures import data_uri
from fewpixels.runs.analysis.breakdown import Breakdown
from fewpixels.runs.analysis.summary import WORST_CASE, Row

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b07800", "#56b4e9", "#6f4cb3")
# Matplotlib's marker, and the character that looks like it.
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("P", "✚"))


@dataclass(frozen=True)
class Line:
    name: str
    rows: Sequence[Row]
    measure: str
    """What `rate_of` means for these rows."""
    clean: Rate | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    image: str
    legend: list[tuple[str, str, str]]
    """Colour, marker and name."""


def rate_of(row: Row) -> Rate:
    """Robust accuracy, or success where the run is targeted."""
    return row.robust or row.success


def curves(lines: Iterable[Line]) -> list[Chart]:
    """A chart against k for each measure, eps and unit."""
    groups: dict[tuple[str, str, str], list[tuple[Line, list[Row], str, tuple[str, str]]]] = {}
    for line, colour, marker in zip(lines, cycle(_COLOURS), cycle(_MARKERS)):
        parts: dict[tuple[str, str, str], list[Row]] = {}
        for row in line.rows:
            if row.budget.k is not None and rate_of(row).total:
                parts.setdefault((line.measure, row.budget.eps_text, row.budget.unit), []).append(row)
        for key, rows in parts.items():
            style = ("#1c2128", ("x", "✕")) if line.name == WORST_CASE else (colour, marker)
            groups.setdefault(key, []).append((line, rows, *style))
    return [_chart(*key, drawn) for key, drawn in groups.items()]


def _chart(
    measure: str, eps: str, unit: str, drawn: list[tuple[Line, list[Row], str, tuple[str, str]]]
) -> Chart:
    figure = Figure(figsize=(5, 3.1), layout="constrained")
    axes = figure.subplots()
    legend = []
    for number, (line, rows, colour, (marker, sign)) in enumerate(drawn):
        # A small step aside keeps equal points and their intervals apart.
        aside = 1.12 ** ((number - (len(drawn) - 1) / 2) / len(drawn))
        ks, rates = [(row.budget.k or 0) * aside for row in rows], [rate_of(row) for row in rows]
        dashes = "--" if line.name == WORST_CASE else "-"
        values = [rate.value or 0 for rate in rates]
        axes.plot(ks, values, dashes, color=colour, marker=marker, markersize=5, clip_on=False)
        low, high = zip(*(rate.interval for rate in rates), strict=True)
        axes.vlines(ks, low, high, color=colour, alpha=0.4)
        legend.append((colour, sign, line.name))
    cleans = {line.clean.value: colour for line, _, colour, _ in drawn if line.clean and line.clean.total}
    for value, colour in cleans.items():
        axes.axhline(value or 0, color=colour if len(cleans) > 1 else "#57606a", linestyle=":", clip_on=False)
    legend += [("#57606a", "┄", "clean accuracy")] * bool(cleans)
    ticks = sorted({row.budget.k or 0 for _, rows, _, _ in drawn for row in rows})
    axes.set(
        xscale="log", xlim=(ticks[0] / 1.25, ticks[-1] * 1.25), ylim=(0, 1), ylabel=measure,
        xlabel=f"k: {unit}s changed, at most",
    )  # fmt: skip
    ticks = _spaced(ticks)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return Chart(f"{measure} against k, at eps {eps}", _svg(figure), legend)


def _spaced(ticks: list[int]) -> list[int]:
    """Those whose labels do not touch on a logarithmic axis."""
    kept, least = ticks[:1], math.log(ticks[-1] / ticks[0]) / 11
    for tick in ticks[1:]:
        if math.log(tick / kept[-1]) >= least:
            kept.append(tick)
    return kept


def heat_map(parts: Breakdown, height: int, width: int) -> str:
    """Beside the mean image, which shows what usually lies there."""
    figure = Figure(figsize=(5, 2.35), layout="constrained")
    left, right = figure.subplots(1, 2)
    mean = parts.mean_image.permute(1, 2, 0) if len(parts.mean_image) == 3 else parts.mean_image.mean(0)
    # Means are grey and radar chips are dark, so the contrast is stretched.
    mean = (mean - mean.min()) / (mean.max() - mean.min()).clamp(min=1e-6)
    rows, columns = parts.heat.shape
    left.imshow(mean.numpy(), cmap="gray", vmin=0, vmax=1, extent=(0, width, height, 0), interpolation="none")
    extent = (0, columns * parts.cell, rows * parts.cell, 0)
    heat = right.imshow(parts.heat.numpy(), cmap="magma", vmin=0, extent=extent, interpolation="none")
    figure.colorbar(heat, ax=right, ticks=MaxNLocator(4, integer=True), shrink=0.85)
    for axes, title in ((left, "Mean fooled image"), (right, "Changed pixels")):
        axes.set(xlim=(0, width), ylim=(height, 0), xticks=(0, width), yticks=(0, height))
        axes.set_title(title, fontsize=10)
    return _svg(figure)


def _svg(figure: Figure) -> str:
    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "fewpixels", "svg.image_inline": True, "svg.fonttype": "path"}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_uri(buffer, "image/svg+xml")
