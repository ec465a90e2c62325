"""The images that are attacked or trained on, out of whatever data the caller holds."""

import hashlib
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor

from fewpixels.core import randomness
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.images import MAX_IMAGES, as_images
from fewpixels.data.dataset import NO_LABEL, ImageData
from fewpixels.data.in_memory import Arranger, as_items, as_label

MOST_PROBLEMS_LISTED = 10


class Selection:
    """A data set of (image, label), a pair (images, labels), or images alone; perhaps a sample of it."""

    def __init__(
        self, data: Any, limit: int | None, seed: int, model: object = None, *, nested: bool = True
    ) -> None:
        """Unless `nested`, the sample is that of `sample_across_classes`."""
        self._items = as_items(data)
        self._arranger = Arranger(model)
        self._seed, self._sample = seed, nested_sample if nested else sample_across_classes
        self.files = data if isinstance(data, ImageData) else None
        self.available = self._items.count
        if not 0 < self.available <= MAX_IMAGES:
            raise InputError(f"There are {self.available:,} images; a run takes 1 to {MAX_IMAGES:,}.")
        self.all_labels: Tensor | None = None
        """The labels of all the data, once a sample has been drawn."""
        self.indices = self._draw(limit)
        """The places of the selected images in the data."""
        self.shape = tuple(self._item(int(self.indices[0]))[0].shape)

    def with_limit(self, limit: int | None) -> Self:
        """Another sample of the same data, by the same seed."""
        indices, other = self._draw(limit), copy(self)
        other.indices = indices
        return other

    def _draw(self, limit: int | None) -> Tensor:
        if limit is None or whole_number("limit", limit) >= self.available:
            return torch.arange(self.available)
        if self.all_labels is None:
            self.all_labels = self._all_labels()
        return self._sample(self.all_labels, limit, self._seed)

    def __len__(self) -> int:
        return len(self.indices)

    def source(self, index: int) -> str:
        return f"#{index}" if self.files is None else self.files.source(index)

    def read(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Images, and labels that are -1 where there is none."""
        items = [self._item(index) for index in indices]
        for index, (image, _) in zip(indices, items, strict=True):
            self._check_shape(index, image)
        return torch.stack([image for image, _ in items]), torch.tensor([label for _, label in items])

    def scan(self, on_progress: Callable[[int], None] = lambda done: None) -> tuple[str, Tensor | None]:
        """Read everything once, so that a bad file stops the run at once. Returns a hash and the labels."""
        digest = hashlib.sha256(repr(self.shape).encode())
        labels, problems = [], []
        for done, index in enumerate(self.indices.tolist(), 1):
            try:
                image, label = self._item(index)
            except InputError as error:
                # Naming several spares the user a new start for each.
                problems.append(str(error))
                if len(problems) == MOST_PROBLEMS_LISTED:
                    problems.append("There may be more.")
                    break
                continue
            self._check_shape(index, image)
            digest.update(image.numpy().tobytes() + torch.tensor([label]).numpy().tobytes())
            labels.append(label)
            on_progress(done)
        if problems:
            raise InputError("\n".join(problems))
        if set(labels) == {NO_LABEL}:
            return digest.hexdigest(), None
        return digest.hexdigest(), torch.tensor(labels)

    def _check_shape(self, index: int, image: Tensor) -> None:
        if tuple(image.shape) != self.shape:
            fix = "--channels 1 or 3" if image.shape[1:] == self.shape[1:] else "the model's --size and --fit"
            raise InputError(
                f"{self.source(index)} is {' x '.join(map(str, image.shape))} (C x H x W), but the first "
                f"image is {' x '.join(map(str, self.shape))}. Bring them to one shape with {fix}."
            )

    def _item(self, index: int) -> tuple[Tensor, int]:
        if self.files is not None:
            return self.files[index]
        image, label = self._items.item(index)
        return as_images(self._arranger.one(image))[0], as_label(label, index)

    def _all_labels(self) -> Tensor:
        if self.files is None:
            return torch.tensor([self._item(index)[1] for index in range(self.available)])
        if self.files.labels is None:
            return torch.zeros(self.available, dtype=torch.long)
        return self.files.labels


def nested_sample(labels: Tensor, count: int, seed: int) -> Tensor:
    """Sorted indices, which a larger count contains. Classes take turns, in proportion to their sizes."""
    by_class = _shuffled_by_class(labels, _draws(seed, len(labels)))
    sizes = labels.unique(return_counts=True)[1]
    classes = torch.arange(len(sizes)).repeat_interleave(sizes)
    rank_in_class = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[classes]
    # Each class is spread evenly over [0, 1), from a random start of its own.
    starts = _draws(seed, len(labels) + len(sizes))[len(labels) :].double()
    turns = (rank_in_class + starts[classes]) / sizes[classes]
    return by_class[turns.argsort(stable=True)[:count]].sort().values


def sample_across_classes(labels: Tensor, count: int, seed: int) -> Tensor:
    """Sorted indices. Every image has the same chance, and each class gets its share to within one."""
    draws = _draws(seed, len(labels) + 1)
    by_class = _shuffled_by_class(labels, draws[1:])
    # Systematic sampling: even steps from a random start.
    offset = int(float(draws[0]) * len(labels))
    return by_class[(offset + torch.arange(count) * len(labels)) // count].sort().values


def _draws(seed: int, count: int) -> Tensor:
    return randomness.uniform(randomness.branch(torch.zeros(1, dtype=torch.long), seed), count)[0]


def _shuffled_by_class(labels: Tensor, draws: Tensor) -> Tensor:
    shuffled = draws.argsort(stable=True)
    return shuffled[labels[shuffled].argsort(stable=True)]
