"""What one shard is computed from. The driver reads it, so that a worker needs no access to the data."""

from dataclasses import dataclass

from torch import Tensor

from fewpixels.core.images import packed
from fewpixels.data.regions import Regions
from fewpixels.data.selection import Selection
from fewpixels.runs.goals import Targets, part_of


@dataclass(frozen=True)
class ShardInput:
    number: int
    indices: Tensor
    images: Tensor
    """uint8 where that loses nothing."""
    labels: Tensor
    targets: Targets
    region: Tensor | None
    sources: list[str]


def read_shard_input(
    number: int, size: int, images: Selection, targets: Targets, regions: Regions | None
) -> ShardInput:
    # A slice would carry all the run's indices with it when it is sent.
    indices = images.indices[number * size : (number + 1) * size].clone()
    clean, labels = images.read(indices.tolist())
    region = None if regions is None else regions.masks(indices, clean)
    sources = [images.source(index) for index in indices.tolist()]
    return ShardInput(number, indices, packed(clean), labels, part_of(targets, indices), region, sources)
