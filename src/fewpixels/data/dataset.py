"""Labelled images that are read one at a time, when asked for."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from fewpixels.core.errors import InputError
from fewpixels.core.images import as_images
from fewpixels.core.preprocessing import Preprocessing

NO_LABEL = -1
_SPLIT = re.compile(r"(train|test)(?:ing)?|(?<![a-z])(?:e?val(?:id|idation)?|dev)(?![a-wz])")

Kind = Literal["raw", "wide", "rendered"]
"""Radar data that needs a scale; 16-bit or float values that may take one; or pictures that take none."""
Numbering = Literal["given", "listed", "the model's names"]
"""Whether class numbers were given as such, are places in a list or in sorted order, or were looked up."""
Box = tuple[float, float, float, float]
"""x0, y0, x1, y1 in the stored image's pixels, both corners included."""


@dataclass(frozen=True)
class ChipHeader:
    """What a raw radar chip says about itself."""

    target: str
    """Its class, such as "T72"."""
    serial: str | None
    """The serial number of the vehicle."""
    depression: int | None
    """The radar's angle below the horizon, in whole degrees."""


@dataclass(frozen=True)
class Stored:
    """What a reader returns: images that can be read by their row, and labels as the format spells them."""

    count: int
    read: Callable[[int], NDArray[Any]]
    """One image, as C x H x W in the stored bit depth."""
    source: Callable[[int], str]
    """One image's name in messages and reports: its file, with `#row` if the file holds many."""
    labels: Sequence[str] | None
    """A class name or number for each image, as text; None for unlabelled data."""
    classes: Sequence[str] = ()
    """Further labels that exist, though no image has them."""
    legend: Sequence[str] | None = None
    """What the format itself says that its class numbers mean."""
    kind: Kind = "rendered"
    headers: Sequence[ChipHeader] | None = None
    """For raw radar chips."""
    boxes: Callable[[int], list[Box]] | None = None
    """One image's bounding boxes."""
    read_as: Callable[[int, int], NDArray[Any]] | None = None
    """`read` for a model of so many channels, which decides whether a last one is alpha."""

    def select(self, rows: Sequence[int]) -> Self:
        boxes = self.boxes
        return replace(
            self,
            count=len(rows),
            read=lambda row: self.read(rows[row]),
            source=lambda row: self.source(rows[row]),
            labels=self.labels and [self.labels[row] for row in rows],
            headers=self.headers and [self.headers[row] for row in rows],
            boxes=None if boxes is None else lambda row: boxes(rows[row]),
            read_as=None,
        )


@dataclass(frozen=True)
class ReadOptions:
    """What a reader is told besides the path."""

    split: str | None = None
    channels: int | None = None
    """How many channels the model takes, if that is known. It settles an unclear array or alpha channel."""
    raw: bool | None = None
    """Where raw chips lie beside pictures: True for the chips, False for the pictures, None if unsaid."""


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name such as x_test or Validation-images says, and the rest of it in lower case."""
    name = name.lower()
    match = _SPLIT.search(name)
    if match is None:
        return None, name
    return match[1] or "val", f"{name[: match.start()]} {name[match.end() :]}"


@dataclass(frozen=True)
class DataSource:
    """Enough to load the same data again."""

    path: str | None
    """None if the path does not give just these images."""
    preprocessing: Preprocessing
    """How a stored image becomes the model's input."""
    classes: list[str] | None
    """The class names, in the order of their numbers."""
    split: str | None = None
    """The split that was asked for."""
    depression: list[int] | None = None
    """The depression angles that were asked for."""
    channels: int | None = None
    """What the model turned out to need, where the preprocessing does not say."""


def for_training(data: Any) -> Any:
    """Of a data set with splits, the training images, unless the user has chosen a split."""
    return data.training_split() if isinstance(data, ImageData) and data.training_split else data


class ImageData(Dataset[tuple[Tensor, int]]):
    """A data set from `fp.load_data`.

    An item is a float C x H x W image in [0, 1], and its class number, or -1 if it has none. Each image is
    read and preprocessed when it is asked for, and a damaged file then raises `InputError`.

    Attributes:
        labels: The class number of every image, or None for unlabelled data.
        classes: The class names in the order of their numbers, if they are known.
        origin: The path, preprocessing and split, which a run records.
        raw: Whether the images are radar magnitudes that are scaled as they are read.
        headers: The class, serial and depression of each raw radar chip; None for other data.
    """

    def __init__(
        self, stored: Stored, labels: Tensor | None, origin: DataSource, numbering: Numbering = "given"
    ) -> None:
        self._stored = stored
        self.labels = labels
        self.classes = origin.classes
        self.origin = origin
        self.raw = stored.kind == "raw"
        self.headers = stored.headers
        self.numbering = numbering
        self.fit_is_default = False
        """Whether it comes straight from `load_data`, and the caller left the fit to the default."""
        self.training_split: Callable[[], ImageData] | None = None
        """Loads the training images, if these are the test images only because no split was chosen."""

    def __len__(self) -> int:
        return self._stored.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        # This checks the bounds, and counts a negative index from the end.
        index = range(len(self))[index]
        pixels = self._stored.read(index)
        steps = self.origin.preprocessing
        steps = steps if steps.channels else replace(steps, channels=self.origin.channels)
        if steps.scale is None and pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() > 1.01:
            raise InputError(
                f"{self.source(index)} reaches {pixels.max():.7g}, but images must lie in [0, 1]. If these "
                "are radar magnitudes, choose a --scale; if they are 0-255 values, divide by 255."
            )
        try:
            image = as_images(steps.apply(pixels)[None])[0]
        except InputError as error:
            raise InputError(f"{self.source(index)}: {error}") from None
        return image.to(torch.float32), NO_LABEL if self.labels is None else int(self.labels[index])

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        return (self[index] for index in range(len(self)))

    def source(self, index: int) -> str:
        """Where an image comes from: its file, followed by `#row` if the file holds many.

        Args:
            index: The image's place in the data set.
        """
        return self._stored.source(index)

    def stored_shape(self, index: int) -> tuple[int, ...]:
        """An image's C x H x W before preprocessing.

        Args:
            index: The image's place in the data set.
        """
        return self._stored.read(index).shape

    def with_preprocessing(self, steps: Preprocessing) -> Self:
        """The same images and labels, prepared in another way.

        Args:
            steps: The preprocessing to use in place of `origin.preprocessing`.
        """
        origin = replace(self.origin, preprocessing=steps)
        changed = type(self)(self._stored, self.labels, origin, self.numbering)
        if load := self.training_split:
            changed.training_split = lambda: load().with_preprocessing(steps)
        return changed

    def select(self, rows: Sequence[int]) -> Self:
        """A data set of some of these images.

        Args:
            rows: Their places in this data set, in the order to keep.
        """
        labels = None if self.labels is None else self.labels[list(rows)]
        # The path no longer gives these images.
        origin = self.origin if list(rows) == list(range(len(self))) else replace(self.origin, path=None)
        return type(self)(self._stored.select(rows), labels, origin, self.numbering)

    @property
    def has_boxes(self) -> bool:
        """Whether any image has a bounding box."""
        return self._stored.boxes is not None

    def has_box(self, index: int) -> bool:
        """Whether an image has a bounding box.

        Args:
            index: The image's place in the data set.
        """
        return self._stored.boxes is not None and bool(self._stored.boxes(index))

    def box_mask(self, index: int) -> NDArray[Any]:
        """An image's bounding boxes as a bool H x W mask, carried through its resize and crop.

        Args:
            index: The image's place in the data set.
        """
        if self._stored.boxes is None:
            raise InputError("The data has no boxes. They come from a CSV with the columns x0, y0, x1, y1.")
        if not self.has_box(index):
            raise InputError(f"{self.origin.path} gives no box for {self.source(index)}.")
        _, height, width = self.stored_shape(index)
        mask = np.zeros((height, width), bool)
        for box in self._stored.boxes(index):
            left, top, right, bottom = map(round, box)
            # One past the edge is how other tools write a box that touches it.
            if not (0 <= left <= right <= width and 0 <= top <= bottom <= height):
                raise InputError(
                    f"{self.source(index)} is {width} wide and {height} high, so ({left}, {top}) to "
                    f"({right}, {bottom}) is not a box in it. Give both corners, in the stored file's pixels."
                )
            mask[top : bottom + 1, left : right + 1] = True
        return self.origin.preprocessing.apply_to_mask(mask)
