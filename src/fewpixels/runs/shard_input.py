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
    """Each image's place in the data."""
    images: Tensor
    """uint8 where that loses nothing."""
    labels: Tensor
    targets: Targets
    region: Tensor | None
    sources: list[str]
    """Each image's name, such as its file."""


@dataclass(frozen=True)
class ShardReader:
    images: Selection
    targets: Targets
    regions: Regions | None

    def read(self, number: int, shard_size: int) -> ShardInput:
        # Without the clone, the slice would carry all the run's indices with it to a worker.
        indices = self.images.indices[number * shard_size : (number + 1) * shard_size].clone()
        clean, labels = self.images.read(indices.tolist())
        region = None if self.regions is None else self.regions.masks(indices, clean)
        sources = [self.images.source(index) for index in indices.tolist()]
        targets = part_of(self.targets, indices)
        return ShardInput(number, indices, packed(clean), labels, targets, region, sources)
