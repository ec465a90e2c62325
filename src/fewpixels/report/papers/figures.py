"""The kinds of picture that the papers show: examples side by side, and confusion matrices."""

import io
import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from fewpixels.report.pictures import change_map
from fewpixels.runs.run import StoredRun


def example_figure(title: str, runs: Mapping[str, StoredRun], images: int = 3) -> bytes | None:
    """A column for each run, on the images that most of them fooled. Under each example are its changes."""
    fooled = Counter(
        index
        for run in runs.values()
        for shard in run.shards()
        for index in shard.indices[shard.example_row.unique()].tolist()
    )
    if not fooled:
        return None
    ranked = [index for index, count in fooled.most_common() if count == max(fooled.values())]
    # Spread over the data, which is often sorted by class.
    chosen = ranked[:: max(1, len(ranked) // images)][:images]
    chosen += [index for index, _ in fooled.most_common(2 * images) if index not in chosen][
        : images - len(chosen)
    ]
    shown = {name: {each.index: each for each in run.examples(chosen)} for name, run in runs.items()}

    size = max(6.0, 1.9 * (len(runs) + 1)), 4.4 * len(chosen) + 0.5
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(textwrap.fill(title, round(11 * size[0])), parse_math=False, fontsize=10)
    axes = figure.subplots(2 * len(chosen), len(runs) + 1, squeeze=False)
    for panel in axes.flat:
        panel.set_axis_off()
    for above, below, index in zip(axes[::2], axes[1::2], chosen, strict=True):
        for place, (name, run) in enumerate(runs.items(), 1):
            if (example := shown[name].get(index)) is None:
                _caption(above[place], f"{name}\nno example")
                continue
            _draw(above[0], example.clean, f"clean\n{run.class_name(example.label)}", "#00701a")
            _draw(
                above[place], example.adversarial, f"{name}\n{run.class_name(example.predicted)}", "#b00020"
            )
            _draw(
                below[place],
                change_map(example.clean, example.adversarial),
                f"{example.changed:,} {run.unit.noun(example.changed)}",
            )
    return _png(figure)


def confusion_figure(runs: Mapping[str, StoredRun]) -> bytes | None:
    """Of the clean images of each run."""
    if not runs:
        return None
    across = min(3, len(runs))
    down = -(-len(runs) // across)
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
            panel.text(
                column, row, str(int(counts[row, column])), ha="center", va="center", color=colour, size=8
            )
    return _png(figure)


def _draw(panel: Any, image: Tensor, caption: str, colour: str = "black") -> None:
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    panel.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    _caption(panel, caption, colour)


def _caption(panel: Any, text: str, colour: str = "black") -> None:
    lines = (textwrap.shorten(line, 30, placeholder="...") for line in text.splitlines())
    panel.set_title("\n".join(lines), fontsize=8, color=colour, parse_math=False)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()
