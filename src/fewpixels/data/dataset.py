"""Labelled images that are read one at a time, when asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from fewpixels.core.errors import InputError
from fewpixels.core.images import as_images
from fewpixels.core.preprocessing import Preprocessing

NO_LABEL = -1


@dataclass(frozen=True)
class Stored:
    """What a reader finds, before labels become class numbers."""

    count: int
    read: Callable[[int], NDArray[Any]]
    """C x H x W, in the stored bit depth."""
    source: Callable[[int], str]
    labels: Sequence[str] | None
    classes: Sequence[str] = ()
    """Further labels that exist, though no image has them."""
    legend: Sequence[str] | None = None
    """What the format itself says that its class numbers mean."""


@dataclass(frozen=True)
class DataSource:
    """Enough to load the same data again."""

    path: str | None
    preprocessing: Preprocessing
    classes: list[str] | None


class ImageData(Dataset[tuple[Tensor, int]]):
    """Items are (float C x H x W image in [0, 1], class number). The label is -1 if there is none."""

    def __init__(
        self, stored: Stored, labels: Tensor | None, origin: DataSource, lists_all_classes: bool = False
    ) -> None:
        self._stored = stored
        self.labels = labels
        self.classes = origin.classes
        self.origin = origin
        self.lists_all_classes = lists_all_classes
        """Class numbers are places in `classes`, so they are right only if that lacks none of the model's."""

    def __len__(self) -> int:
        return self._stored.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index = range(len(self))[index]
        pixels = self._stored.read(index)
        try:
            image = as_images(self.origin.preprocessing.apply(pixels)[None])[0]
        except InputError as error:
            raise InputError(f"{self.source(index)}: {error}") from None
        return image.to(torch.float32), NO_LABEL if self.labels is None else int(self.labels[index])

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        return (self[index] for index in range(len(self)))

    def source(self, index: int) -> str:
        """The image's file, followed by `#row` if the file holds many."""
        return self._stored.source(index)
