"""A run's worst case, by class and by place in the image."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.core.images import unpacked
from fewpixels.runs.run import StoredRun

MAP_SIDE = 64


@dataclass(frozen=True)
class Breakdown:
    """Where examples are described, each fooled image counts once, by its sparsest."""

    images: Tensor
    correct: Tensor
    attacked: Tensor
    """One count for each class."""
    fooled: Tensor
    """Classes x budgets."""
    turns: Counter[tuple[int, int]]
    """From the label to the class of the example."""
    examples: Tensor
    """One row each: place in the data, label and units changed."""
    cell: int
    """The side of a map's cell, in pixels."""
    heat: Tensor
    """The changed pixels in each cell."""
    mean_image: Tensor
    """Of the fooled images when clean, with a value for each cell and channel."""
    passes: int
    seconds: float
    threads: list[int]


def break_down(run: StoredRun) -> Breakdown:
    manifest = run.manifest
    channels, height, width = manifest.data.shape
    cell = -(-max(height, width) // MAP_SIDE)
    rows, columns = -(-height // cell), -(-width // cell)
    counts = torch.zeros(manifest.model.classes, 3 + len(manifest.settings.budgets), dtype=torch.long)
    heat, total = torch.zeros(rows * columns, dtype=torch.long), torch.zeros(channels, rows, columns)
    turns: Counter[tuple[int, int]] = Counter()
    examples, seconds, threads, passes = [torch.zeros(0, 3, dtype=torch.long)], 0.0, set(), 0
    for shard in run.shards():
        each = [torch.ones_like(shard.attacked), shard.clean_correct, shard.attacked, shard.fooled().any(1)]
        # An unlabelled image on which the model returns NaN has no class.
        known = shard.labels >= 0
        counts.index_add_(0, shard.labels[known], torch.column_stack(each).long()[known])
        seconds += shard.notes["seconds"]
        threads.add(shard.notes["threads"])
        passes += shard.passes_spent()
        changed = shard.changed(run.unit)
        if not len(chosen := shard.sparsest(changed)):
            continue
        fooled = shard.example_row[chosen]
        labels = shard.labels[fooled]
        turns.update(zip(labels.tolist(), shard.example_predicted[chosen].tolist(), strict=True))
        examples.append(torch.column_stack([shard.indices[fooled], labels, changed[chosen]]))
        owners, edits = shard.edits(chosen)
        area = height * width
        pixels = (owners * area + shard.edit_places[edits] % area).unique() % area
        heat += (pixels // width // cell * columns + pixels % width // cell).bincount(minlength=len(heat))
        total += F.adaptive_avg_pool2d(unpacked(shard.clean_images).sum(0).float(), (rows, columns))
    every = torch.cat(examples)
    return Breakdown(
        counts[:, 0], counts[:, 1], counts[:, 2], counts[:, 3:], turns, every, cell, heat.view(rows, columns),
        total / max(1, len(every)), passes, seconds, sorted(threads),
    )  # fmt: skip
