"""A run's worst case, by class and by place in the image."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.core.images import unpacked
from fewpixels.runs.run import StoredRun
from fewpixels.runs.store.shard import Shard
from fewpixels.voting.radius import proved_at

# The most cells along each side of the heat map.
MAP_SIDE = 64


@dataclass(frozen=True)
class Breakdown:
    """Where examples are described, each fooled image counts once, by its sparsest."""

    images: Tensor
    correct: Tensor
    attacked: Tensor
    """One count for each class."""
    fooled: Tensor
    certified: Tensor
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
    cell = math.ceil(max(height, width) / MAP_SIDE)
    map_height, map_width = math.ceil(height / cell), math.ceil(width / cell)
    # For each class: its images, those that are right, those attacked, and at each budget those fooled
    # and those certified.
    budgets = manifest.settings.budgets
    counts = torch.zeros(manifest.model.classes, 3 + 2 * len(budgets), dtype=torch.long)
    heat = torch.zeros(map_height * map_width, dtype=torch.long)
    image_sum = torch.zeros(channels, map_height, map_width)
    turns: Counter[tuple[int, int]] = Counter()
    example_rows = [torch.zeros(0, 3, dtype=torch.long)]
    passes, seconds = 0, 0.0
    threads = set()
    for shard in run.shards():
        marks = [torch.ones_like(shard.attacked), shard.clean_correct, shard.attacked, shard.fooled().any(1)]
        marks.append(proved_at(shard.radius, budgets))
        # An unlabelled image on which the model returns NaN has no class.
        has_class = shard.labels >= 0
        counts.index_add_(0, shard.labels[has_class], torch.column_stack(marks).long()[has_class])
        passes += int(shard.total_passes.sum())
        seconds += shard.notes["seconds"]
        threads.add(shard.notes["threads"])
        changed = shard.changed(run.unit)
        sparsest = shard.sparsest(changed)
        fooled = shard.example_row[sparsest]
        labels = shard.labels[fooled]
        turns.update(zip(labels.tolist(), shard.example_predicted[sparsest].tolist(), strict=True))
        example_rows.append(torch.column_stack([shard.indices[fooled], labels, changed[sparsest]]))
        y, x = _changed_pixels(shard, sparsest, height, width)
        heat += ((y // cell) * map_width + x // cell).bincount(minlength=len(heat))
        image_sum += F.adaptive_avg_pool2d(
            unpacked(shard.clean_images).sum(0).float(), (map_height, map_width)
        )
    examples = torch.cat(example_rows)
    return Breakdown(
        images=counts[:, 0],
        correct=counts[:, 1],
        attacked=counts[:, 2],
        fooled=counts[:, 3 : 3 + len(budgets)],
        certified=counts[:, 3 + len(budgets) :],
        turns=turns,
        examples=examples,
        cell=cell,
        heat=heat.view(map_height, map_width),
        mean_image=image_sum / max(1, len(examples)),
        passes=passes,
        seconds=seconds,
        threads=sorted(threads),
    )


def _changed_pixels(shard: Shard, examples: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The y and x of each pixel that each example changes, once however many of its channels change."""
    owners, edits = shard.edits(examples)
    area = height * width
    pixels = (owners * area + shard.edit_places[edits] % area).unique() % area
    return pixels // width, pixels % width
