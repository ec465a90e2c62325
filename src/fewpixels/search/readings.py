"""What the model's outputs have shown of each image: the latest scores, and any sign of a failing attack."""

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.judge import margin_of


class Readings:
    """One row for each image of a stage, on the device."""

    def __init__(self, batch: Batch) -> None:
        self.classes = batch.goal_classes
        self._targeted = batch.targets is not None
        self.margin = torch.full((len(batch),), -torch.inf, device=batch.images.device)
        self.logits = self.margin.unsqueeze(1)
        self.scores_moved = torch.zeros_like(self.margin, dtype=torch.bool)
        """Among the misses. A bare label moves too, but only once it is too late to guide a search."""
        self._last_miss = self.margin
        self.nan_output = torch.zeros_like(self.scores_moved)
        self.zero_gradient = torch.zeros_like(self.scores_moved)
        self.nan_gradient = torch.zeros_like(self.scores_moved)

    def note_logits(self, logits: Tensor) -> Tensor:
        """Returns where they hold NaN. There the margin is at its worst."""
        nan = logits.isnan().any(1)
        margin = margin_of(logits, self.classes, self._targeted).float().masked_fill(nan, -torch.inf)
        self.nan_output |= nan
        miss = margin.where(margin <= 0, self._last_miss)
        self.scores_moved |= (miss != self._last_miss) & (self._last_miss > -torch.inf)
        self._last_miss = miss
        self.logits, self.margin = logits, margin
        return nan

    def note_population(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Of P rows for each image: their N x P margins, and the row of each image's highest."""
        count = len(self.classes)
        size = len(logits) // count
        classes = self.classes.unsqueeze(1).expand(-1, size).flatten()
        margins = margin_of(logits, classes, self._targeted).view(count, size)
        self.nan_output |= margins.isnan().any(1)
        self.scores_moved |= margins.amin(1) < margins.where(margins <= 0, -torch.inf).amax(1)
        margins = margins.nan_to_num(-torch.inf)
        best = torch.arange(count, device=logits.device) * size + margins.argmax(1)
        self.note_logits(logits[best])
        return margins, best

    def note_gradients(self, gradients: Tensor) -> None:
        """Any number x N x G x U."""
        low, high = gradients.flatten(2).amin(2).amin(0), gradients.flatten(2).amax(2).amax(0)
        self.nan_gradient |= ~(low.isfinite() & high.isfinite())
        self.zero_gradient |= (low == 0) & (high == 0)
