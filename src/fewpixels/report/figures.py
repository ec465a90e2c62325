"""Charts and example pictures, as data URIs for a page that needs no other file."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter
from PIL import Image
from torch import Tensor

from fewpixels.attacks import label
from fewpixels.core.images import to_uint8
from fewpixels.runs.summary import WORST_CASE, Row

LARGEST_PICTURE = 320
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vP"


def success_chart(curves: Mapping[str, Sequence[Row]]) -> str | None:
    """Success against k, with 95% intervals: a line for each name, eps and unit. None if no row has a k."""
    lines: dict[tuple[str, str, str], list[Row]] = {}
    for name, rows in curves.items():
        for row in rows:
            if row.budget.k is not None and row.success.total:
                lines.setdefault((name, row.budget.eps_text, row.budget.unit), []).append(row)
    if not lines:
        return None
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    units = sorted({unit for _, _, unit in lines})
    handles, labels = [], []
    for number, ((name, eps, unit), rows) in enumerate(lines.items()):
        ks = [row.budget.k or 0 for row in rows]
        colour = "black" if name == WORST_CASE else _COLOURS[number % len(_COLOURS)]
        style: dict[str, Any] = {
            "marker": _MARKERS[number % len(_MARKERS)],
            "linestyle": "--" if name == WORST_CASE else "-",
        }
        handles += axes.plot(
            ks, [row.success.value or 0 for row in rows], color=colour, clip_on=False, **style
        )
        low, high = zip(*(row.success.interval for row in rows), strict=True)
        axes.vlines(ks, low, high, color=colour, alpha=0.35)
        labels.append(f"{label(name)}, eps {eps}" + f", {unit}s" * (len(units) > 1))
    ticks = sorted({row.budget.k or 0 for rows in lines.values() for row in rows})
    ticks = ticks[:: math.ceil(len(ticks) / 12)]
    axes.set(
        xscale="log",
        ylim=(0, 1),
        ylabel="Success rate",
        xlabel=f"k ({' or '.join(f'{unit}s' for unit in units)} changed, at most)",
    )
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(handles, labels, frameon=False).get_texts():
        text.set_parse_math(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return _data_uri(buffer)


def picture(image: Tensor) -> str:
    """C x H x W in [0, 1]. Other than three channels are shown as their mean."""
    shown = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    pixels = Image.fromarray(to_uint8(shown).numpy())
    pixels.thumbnail((LARGEST_PICTURE, LARGEST_PICTURE))
    buffer = io.BytesIO()
    pixels.save(buffer, format="png")
    return _data_uri(buffer)


def _data_uri(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
