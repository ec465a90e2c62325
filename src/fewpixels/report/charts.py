"""The report's curves and heat map. On the page, names stay out of the drawings, and go into a legend."""

import io
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle
from typing import Literal, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from fewpixels.attacks import label
from fewpixels.report.pictures import data_uri, rgb_or_grey
from fewpixels.report.tables import headline_name, headline_rate
from fewpixels.runs.analysis.breakdown import Breakdown
from fewpixels.runs.analysis.summary import WORST_CASE, Row, Summary
from fewpixels.runs.run import StoredRun


class Style(NamedTuple):
    colour: str
    marker: str
    symbol: str
    """The character that looks like the marker, for the legend."""
    dashes: Literal["-", "--", "-.", ":"] = "-"
    hollow: bool = False


SIZE = 5, 3.1
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b07800", "#56b4e9", "#6f4cb3")
_SYMBOLS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚"}
_WORST_CASE_STYLE = Style("#1c2128", "x", "✕", "--")
_CERTIFIED_STYLE = Style("", "o", "○", "-.", hollow=True)
_CLEAN_STYLE = Style("#57606a", "", "┄", ":")


@dataclass(frozen=True)
class Curve:
    name: str
    style: Style
    rows: list[Row]
    clean_accuracy: float | None


Legend = list[tuple[str, Style]]


class PageChart(NamedTuple):
    title: str
    image: str
    legend: Legend


@dataclass(frozen=True)
class Chart:
    title: str
    draw: Callable[[Axes], Legend]

    def for_page(self) -> PageChart:
        figure = Figure(figsize=SIZE, layout="constrained")
        legend = self.draw(figure.subplots())
        return PageChart(self.title, _svg(figure), legend)


def charts_of_run(run: StoredRun) -> list[Chart]:
    summary, attacks = run.figures, list(run.manifest.settings.attacks)
    curves = [(label(attack), summary, attack) for attack in attacks]
    if len(attacks) != 1:
        curves.append((WORST_CASE if attacks else "certified", summary, WORST_CASE))
    return charts_against_k(curves) + ([_against_passes(run)] if summary.weakest.success.count else [])


def charts_of_runs(runs: Mapping[str, StoredRun]) -> list[Chart]:
    names = [name if run.trust == "sound" else f"{name} ({run.trust})" for name, run in runs.items()]
    return charts_against_k(
        (name, run.figures, WORST_CASE) for name, run in zip(names, runs.values(), strict=True)
    )


def success_by_pass(run: StoredRun, budget_index: int) -> list[tuple[list[int], list[float]]]:
    """For each attack: the passes at which its success rate rose, and the rates; then its longest search."""
    attacks = range(len(run.manifest.settings.attacks))
    falls = [Counter[int]() for _ in attacks]
    for shard in run.shards():
        passes_to_fool = shard.passes_to_fool()[:, :, budget_index]
        for attack in attacks:
            falls[attack].update(filter(None, passes_to_fool[:, attack].tolist()))
            # The curve runs on to the end of the longest search.
            falls[attack][max(1, int(shard.passes[:, attack, budget_index].max()))] += 0
    return [
        (
            sorted(counts),
            [total / run.figures.attacked for total in accumulate(map(counts.__getitem__, sorted(counts)))],
        )
        for counts in falls
    ]


def _against_passes(run: StoredRun) -> Chart:
    """At the budget that fools nearest to half of the images, where attacks differ most."""
    rows = [row for row in run.figures.worst_case if row.success.count]
    budget = min(rows, key=lambda row: abs(2 * row.success.count - row.success.total)).budget
    curves = success_by_pass(run, run.manifest.settings.budgets.index(budget))

    def draw(axes: Axes) -> Legend:
        legend = list(zip(map(label, run.manifest.settings.attacks), _styles(), strict=False))
        for (passes, rates), (_, style) in zip(curves, legend, strict=True):
            axes.step(
                [1, *passes],
                [0, *rates],
                where="post",
                c=style.colour,
                marker=style.marker,
                markevery=[-1],
                clip_on=False,
            )
        axes.set(xscale="log", xlim=(1, None), xlabel="Passes for each image, at most", ylabel="Success rate")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        _finish(axes)
        return legend

    return Chart(f"Success against passes, at {budget}", draw)


def _styles() -> Iterator[Style]:
    return (
        Style(colour, marker, _SYMBOLS[marker]) for colour, marker in zip(cycle(_COLOURS), cycle(_SYMBOLS))
    )


def _finish(axes: Axes) -> None:
    axes.set(ylim=(0, 1))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def charts_against_k(series: Iterable[tuple[str, Summary, str]]) -> list[Chart]:
    """A chart for each measure, eps and unit. A curve has the same style in all of them.

    Each of `series` is a name for the legend, a run's figures, and the attack to draw.
    """
    charts = defaultdict(list)
    for (name, summary, attack), own_style in zip(series, _styles(), strict=False):
        style = _WORST_CASE_STYLE if name == WORST_CASE else own_style
        clean_accuracy = summary.clean.value if summary.labelled and not summary.targeted else None
        rows_by_limit = defaultdict(list)
        for row in summary.rows:
            if row.attack == attack and row.budget.k is not None and headline_rate(row).total:
                rows_by_limit[row.budget.eps_text, row.budget.unit_type.noun(None)].append(row)
        for (eps, units), rows in rows_by_limit.items():
            charts[headline_name(summary), eps, units].append(Curve(name, style, rows, clean_accuracy))
    return [
        Chart(
            f"{measure} against k, at eps {eps}, with 95% intervals",
            partial(_draw_against_k, measure, units, curves),
        )
        for (measure, eps, units), curves in charts.items()
    ]


def _draw_against_k(measure: str, units: str, curves: list[Curve], axes: Axes) -> Legend:
    legend, clean_colours = [], {}
    for number, curve in enumerate(curves):
        style = curve.style
        # A small step aside keeps equal points and their intervals apart.
        aside = 1.12 ** ((number - (len(curves) - 1) / 2) / len(curves))
        ks = [(row.budget.k or 0) * aside for row in curve.rows]
        rates = [headline_rate(row) for row in curve.rows]
        values = [rate.count / rate.total for rate in rates]
        axes.plot(ks, values, style.dashes, c=style.colour, marker=style.marker, markersize=5, clip_on=False)
        low, high = zip(*(rate.interval for rate in rates), strict=True)
        axes.vlines(ks, low, high, color=style.colour, alpha=0.4)
        legend.append((curve.name, style))
        # Only robust accuracy has the certified one as its lower bound.
        proved = [
            row.certified.count / row.certified.total for row in curve.rows if row.certified and row.robust
        ]
        if proved:
            lower = _CERTIFIED_STYLE._replace(colour=style.colour)
            axes.plot(
                ks,
                proved,
                lower.dashes,
                c=lower.colour,
                marker=lower.marker,
                fillstyle="none",
                markersize=9,
                clip_on=False,
            )
            axes.fill_between(ks, proved, values, color=style.colour, alpha=0.15, linewidth=0)
            legend.append(("certified" if len(curves) == 1 else f"{curve.name}, certified", lower))
        if curve.clean_accuracy is not None:
            clean_colours[curve.clean_accuracy] = style.colour
    for accuracy, curve_colour in clean_colours.items():
        colour = curve_colour if len(clean_colours) > 1 else _CLEAN_STYLE.colour
        axes.axhline(accuracy, color=colour, linestyle=_CLEAN_STYLE.dashes, clip_on=False)
    if clean_colours:
        legend.append(("clean accuracy", _CLEAN_STYLE))

    every_k = sorted({row.budget.k or 0 for curve in curves for row in curve.rows})
    axes.set(xscale="log", xlim=(every_k[0] / 1.25, every_k[-1] * 1.25))
    axes.set(xlabel=f"k: {units} changed, at most", ylabel=measure)
    ticks = _spaced_ticks(every_k)
    axes.set_xticks(ticks, map(str, ticks))
    _finish(axes)
    return legend


def _spaced_ticks(ks: list[int]) -> list[int]:
    """Those whose labels do not touch on a logarithmic axis."""
    ticks, least_gap = ks[:1], math.log(ks[-1] / ks[0]) / 11
    for k in ks[1:]:
        if math.log(k / ticks[-1]) >= least_gap:
            ticks.append(k)
    return ticks


def heat_map(breakdown: Breakdown, height: int, width: int) -> str:
    """Where the changes fall, beside the mean image, which shows what usually lies there."""
    figure = Figure(figsize=(5, 2.35), layout="constrained")
    left, right = figure.subplots(1, 2)
    mean = rgb_or_grey(breakdown.mean_image)
    # Means are grey and radar chips are dark, so the contrast is stretched.
    mean = (mean - mean.min()) / (mean.max() - mean.min()).clamp(min=1e-6)
    rows, columns = breakdown.heat.shape
    left.imshow(mean.numpy(), cmap="gray", vmin=0, vmax=1, extent=(0, width, height, 0), interpolation="none")
    extent = (0, columns * breakdown.cell, rows * breakdown.cell, 0)
    heat = right.imshow(breakdown.heat.numpy(), cmap="magma", vmin=0, extent=extent, interpolation="none")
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
