"""The images that a network is trained on, and those held out to check it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.errors import InputError
from fewpixels.core.files import hash_of
from fewpixels.core.images import from_levels, packed
from fewpixels.core.progress import Bars
from fewpixels.data.dataset import NO_LABEL, for_training
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection, sample_across_classes

HELD_OUT = 0.1
MOST_BYTES_IN_MEMORY = 2**31
_VALUES_AT_ONCE = 2**20


class Examples:
    """Reads everything once, so that a bad file stops the work at once, and keeps what fits in memory."""

    def __init__(
        self, data: Any, limit: int | None, seed: int, bars: Bars, region: Any = None, model: object = None
    ) -> None:
        self.selection = Selection(for_training(data), limit, seed, model)
        self.shape = self.selection.shape
        self.regions = as_regions(region, self.selection, model)
        self._images: list[Tensor] = []
        self._masks: list[Tensor] = []
        show, room, done = bars.add("Reading images", len(self)), MOST_BYTES_IN_MEMORY, 0
        labels, hashes, moments = [], [], torch.zeros(2, self.shape[0], dtype=torch.float64)
        for rows in self._parts(torch.arange(len(self))):
            images, part, masks = self._from_source(rows)
            labels.append(part)
            hashes.append(hash_of([images, part]))
            moments += torch.stack([images.double().pow(power).mean((2, 3)).sum(0) for power in (1, 2)])
            small = packed(images)
            room -= small.nbytes + (0 if masks is None else masks.nbytes)
            if room >= 0:
                self._images.extend(small)
                self._masks.extend([] if masks is None else masks)
            show(done := done + len(rows))
        self.labels = torch.cat(labels)
        self.labelled = bool((self.labels != NO_LABEL).any())
        self.identity = [*hashes, self.regions and self.regions.identity]
        self.mean = moments[0] / len(self)
        self.std = (moments[1] / len(self) - self.mean.square()).clamp(min=0).sqrt()

    def __len__(self) -> int:
        return len(self.selection)

    def split(self, seed: int) -> tuple[Tensor, Tensor]:
        """Rows to train on, and a tenth held out, in which each class has its share."""
        if len(self) < 3:
            raise InputError(f"Training needs at least 3 images, and there are {len(self)}.")
        held = sample_across_classes(self.labels, max(1, round(HELD_OUT * len(self))), seed)
        rows = torch.arange(len(self))
        return rows[~torch.isin(rows, held)], held

    def batch(self, rows: Tensor, device: torch.device) -> Batch:
        if int(rows.max()) < len(self._images):
            places = rows.tolist()
            kept = [self._images[row] for row in places]
            images = torch.stack(
                [each if each.is_floating_point() else from_levels(each.float()) for each in kept]
            )
            masks = torch.stack([self._masks[row] for row in places]) if self._masks else None
        else:
            images, _, masks = self._from_source(rows)
        labels = self.labels[rows].to(device)
        return Batch(images.to(device), labels, region=None if masks is None else masks.to(device))

    def batches(self, rows: Tensor, device: torch.device) -> Iterator[Batch]:
        return (self.batch(part, device) for part in self._parts(rows))

    def _parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        return torch.split(rows, min(256, max(1, _VALUES_AT_ONCE // torch.Size(self.shape).numel())))

    def _from_source(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        places = self.selection.indices[rows]
        images, labels = self.selection.read(places.tolist())
        return images.float(), labels, None if self.regions is None else self.regions.masks(places, images)
