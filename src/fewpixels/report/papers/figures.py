"""The kinds of picture that the papers show: examples side by side, and confusion matrices."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from fewpixels.report.pictures import change_map, rgb_or_grey
from fewpixels.runs.run import StoredRun

MOST_IMAGES = 3
_GREEN = "#00701a"
_RED = "#b00020"


def example_figure(title: str, runs: Mapping[str, StoredRun]) -> bytes | None:
    """A PNG with the clean images and a column for each run. Under each example are its changes."""
    indices = _most_often_fooled(runs.values())
    if not indices:
        return None
    width, height = max(6.0, 1.9 * (len(runs) + 1)), 4.4 * len(indices) + 0.5
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, round(11 * width)), parse_math=False, fontsize=10)
    axes = figure.subplots(2 * len(indices), len(runs) + 1, squeeze=False)
    for panel in axes.flat:
        panel.set_axis_off()
    for column, (name, run) in enumerate(runs.items(), 1):
        examples = {example.index: example for example in run.examples(indices)}
        for above, below, index in zip(axes[::2], axes[1::2], indices, strict=True):
            if (example := examples.get(index)) is None:
                _caption(above[column], f"{name}\nno example")
                continue
            changes = change_map(example.clean, example.adversarial)
            _draw(above[0], example.clean, f"clean\n{run.class_name(example.label)}", _GREEN)
            _draw(above[column], example.adversarial, f"{name}\n{run.class_name(example.predicted)}", _RED)
            _draw(below[column], changes, f"{example.changed:,} {run.unit.noun(example.changed)}")
    return _png(figure)


def _most_often_fooled(runs: Iterable[StoredRun]) -> list[int]:
    """The indices of the few images that the most runs have an example for."""
    times_fooled: Counter[int] = Counter()
    for run in runs:
        for shard in run.shards():
            times_fooled.update(shard.indices[shard.example_row.unique()].tolist())
    most = max(times_fooled.values(), default=0)
    tied = [index for index, count in times_fooled.items() if count == most]
    if len(tied) < MOST_IMAGES:
        return [index for index, _ in times_fooled.most_common(MOST_IMAGES)]
    # Spread over the data, which is often sorted by class.
    return tied[:: len(tied) // MOST_IMAGES][:MOST_IMAGES]


def confusion_figure(runs: Mapping[str, StoredRun]) -> bytes | None:
    """A PNG with the confusion matrix of each run's clean images."""
    if not runs:
        return None
    across = min(3, len(runs))
    down = math.ceil(len(runs) / across)
    figure = Figure(figsize=(5 * across, 5 * down), layout="constrained")
    for place, (name, run) in enumerate(runs.items(), 1):
        counts, classes = run.confusion(), range(run.manifest.model.classes)
        panel = figure.add_subplot(down, across, place, xlabel="Predicted", ylabel="True")
        shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
        panel.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
        names = [run.class_name(number) for number in classes]
        panel.set_xticks(classes, names, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        panel.set_yticks(classes, names, parse_math=False)
        panel.set_title(f"{name}: {run.figures.clean}", fontsize=10, parse_math=False)
        for row, column in counts.nonzero().tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            text = str(int(counts[row, column]))
            panel.text(column, row, text, ha="center", va="center", color=colour, size=8)
    return _png(figure)


def _draw(panel: Axes, image: Tensor, caption: str, colour: str = "black") -> None:
    panel.imshow(rgb_or_grey(image).numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    _caption(panel, caption, colour)


def _caption(panel: Axes, text: str, colour: str = "black") -> None:
    lines = (textwrap.shorten(line, 30, placeholder="...") for line in text.splitlines())
    panel.set_title("\n".join(lines), fontsize=8, color=colour, parse_math=False)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()
