"""The images that a network is trained on, and those held out to validate it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fewpixels.checks.labels import check_labels
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.core.files import hash_of
from fewpixels.core.images import packed, unpacked
from fewpixels.core.progress import Bars
from fewpixels.data.dataset import NO_LABEL, for_training
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.models.model_file import check_dimensions

HOLDOUT_SHARE = 0.1
MAX_CACHE_BYTES = 2**31
_VALUES_PER_CHUNK = 2**20


class TrainingData:
    """Reads every image once, so that a bad file stops the work at once, and caches what fits in memory."""

    def __init__(
        self, data: Any, limit: int | None, seed: int, bars: Bars, region: Any = None, model: object = None
    ) -> None:
        # A stored model is known by its training images, so their sample must not change.
        self.selection = Selection(for_training(data), limit, seed, model, nested=False)
        self.seed = seed
        self.shape = self.selection.shape
        self.regions = as_regions(region, self.selection, model)
        self._cached_images: list[Tensor] = []
        self._cached_masks: list[Tensor] = []

        show_progress = bars.add("Reading images", len(self))
        free_bytes = MAX_CACHE_BYTES
        all_labels, hashes = [], []
        moments = torch.zeros(2, self.shape[0], dtype=torch.float64)
        for rows in self._chunks(torch.arange(len(self))):
            images, labels, masks = self._read(rows)
            all_labels.append(labels)
            hashes.append(hash_of([images, labels]))
            moments += torch.stack([images.double().pow(power).mean((2, 3)).sum(0) for power in (1, 2)])
            packed_images = packed(images)
            free_bytes -= packed_images.nbytes + (0 if masks is None else masks.nbytes)
            if free_bytes >= 0:
                self._cached_images.extend(packed_images)
                self._cached_masks.extend([] if masks is None else masks)
            show_progress(int(rows[-1]) + 1)
        self.labels = torch.cat(all_labels)
        self.labelled = bool((self.labels != NO_LABEL).any())
        self.region_identity = self.regions.identity if self.regions else None
        self.identity = [*hashes, self.region_identity]
        self.mean = moments[0] / len(self)
        self.std = (moments[1] / len(self) - self.mean.square()).clamp(min=0).sqrt()

    def __len__(self) -> int:
        return len(self.selection)

    def require_labels(self) -> None:
        if not self.labelled:
            raise InputError("The images have no labels. Put them in class folders, or list them in a CSV.")

    def check_attackable(self, prepared: PreparedModel, budget: Budget, allow_low_accuracy: bool) -> None:
        """Refuse images that do not suit the model, or that the budget leaves no way to change."""
        check_dimensions(self.shape, prepared.classes)
        check_labels(prepared, self.selection, self.labels if self.labelled else None, allow_low_accuracy)
        batches = self.batches(torch.arange(len(self)), "cpu")
        boxes = (budget.box(batch.images, batch.region) for batch in batches)
        if not any((lower < upper).any() for lower, upper in boxes):
            raise InputError(
                "The budget allows no change at all. Check any region, and that eps is at least 1/255."
            )

    def split(self) -> tuple[Tensor, Tensor]:
        """The rows to train on, and a stratified holdout."""
        if len(self) < 3:
            raise InputError(f"Training needs at least 3 images, and there are {len(self)}.")
        holdout = sample_across_classes(self.labels, max(1, round(HOLDOUT_SHARE * len(self))), self.seed)
        rows = torch.arange(len(self))
        return rows[~torch.isin(rows, holdout)], holdout

    def probe(self) -> Tensor:
        """The first few images, on which a model is checked before training."""
        return self.batch(torch.arange(min(PROBE_IMAGES, len(self))), "cpu").images

    def batch(self, rows: Tensor, device: torch.device | str) -> Batch:
        if int(rows.max()) < len(self._cached_images):
            indices = rows.tolist()
            images = torch.stack([unpacked(self._cached_images[row]) for row in indices])
            masks = torch.stack([self._cached_masks[row] for row in indices]) if self._cached_masks else None
        else:
            images, _, masks = self._read(rows)
        labels = self.labels[rows].to(device)
        return Batch(images.to(device), labels, region=None if masks is None else masks.to(device))

    def batches(self, rows: Tensor, device: torch.device | str) -> Iterator[Batch]:
        return (self.batch(chunk, device) for chunk in self._chunks(rows))

    def _chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return torch.split(rows, min(256, max(1, _VALUES_PER_CHUNK // torch.Size(self.shape).numel())))

    def _read(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        indices = self.selection.indices[rows]
        images, labels = self.selection.read(indices.tolist())
        return images.float(), labels, None if self.regions is None else self.regions.masks(indices, images)
