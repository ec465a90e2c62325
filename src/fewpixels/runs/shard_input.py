"""What one shard is computed from. The driver reads it, so that a worker needs no access to the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from torch import Tensor

from fewpixels.core.batch import as_classes
from fewpixels.core.errors import InputError
from fewpixels.core.images import packed
from fewpixels.data.regions import Regions
from fewpixels.data.selection import Selection
from fewpixels.runs.store.shard import Shard

Targets = Tensor | Literal["random"] | None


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
    earlier: Shard | None = None
    """In an extension: what is known of the first images, laid out for all the attacks and budgets."""


def read_shard_input(
    images: Selection, targets: Targets, regions: Regions | None, by_shard: Sequence[Tensor], number: int
) -> ShardInput:
    """`by_shard` has the places in the data of each shard's images."""
    # Without the clone, the slice would carry all the run's indices with it to a worker.
    indices = by_shard[number].clone()
    clean, labels = images.read(indices.tolist())
    region = None if regions is None else regions.masks(indices, clean)
    sources = [images.source(index) for index in indices.tolist()]
    return ShardInput(number, indices, packed(clean), labels, part_of(targets, indices), region, sources)


def as_targets(targets: Any, count: int, classes: int) -> Targets:
    """Accepts None, "random", one class for all, or a class for each image."""
    if targets is None:
        return None
    if isinstance(targets, str):
        if targets != "random":
            raise InputError(f"targets must be 'random' or class numbers, not {targets!r}.")
        return "random"
    one_for_all = isinstance(targets, Integral) or getattr(targets, "ndim", None) == 0
    return as_classes([float(targets)] * count if one_for_all else targets, "targets", count, classes)


def part_of(values: Any, rows: Any) -> Any:
    """Index what is given per image, and pass on None and "random"."""
    return values[rows] if isinstance(values, Tensor) else values
