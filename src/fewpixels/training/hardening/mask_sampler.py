"""Random units and corners for a whole batch. Units come as masks, so each image can have its own number."""

import math

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.search.top_k import top

# In an image past this side, in pixels, a loose cluster reaches 3 pixels from its middle and not 2.
LARGE_SIDE = 48
# A tight cluster is 3 x 3. A loose one is wider, and less dense.
TIGHT_SHARE, LOOSE_DENSITY = 0.4, 0.5
UNITS_PER_CLUSTER = 7


class MaskSampler:
    """Values are N x G x P x H x W: a unit is G values, and there are P planes of units. Masks have G = 1.

    A mask of patches marks their top left pixels.
    """

    def __init__(self, budget: Budget, batch: Batch) -> None:
        self._shape, self.unit = batch.images.shape, budget.unit_type
        height, width = self._shape[2:]
        self.clean, self.lower, self.upper = (
            budget.by_unit(images).unflatten(2, (-1, height, width))
            for images in (batch.images, *budget.box(batch.images, batch.region))
        )
        self.units = self.clean[0, 0].numel()
        self.k = budget.most_units(self._shape[1:])
        self.scale = math.sqrt(height * width) / 32
        """The image's side, in sides of a CIFAR image."""
        self.usual_clusters = max(self.scale, self.k / UNITS_PER_CLUSTER)

    def rand_per_image(self) -> Tensor:
        return torch.rand_like(self.clean[:, :1, :1, :1, :1])

    def rand_per_unit(self) -> Tensor:
        return torch.rand_like(self.clean[:, :1])

    def empty(self) -> Tensor:
        return torch.zeros_like(self.clean[:, :1], dtype=torch.bool)

    def scattered(self, mean_count: Tensor | float) -> Tensor:
        return self.rand_per_unit().lt(mean_count / self.units)

    def clusters(self, mean_count: Tensor | float) -> Tensor:
        """An image's clusters are all tight or all loose, and equally dense. A patch is a cluster already."""
        if self.unit.is_patch:
            return self.empty()
        tight = dilate(self.scattered(mean_count), 1)
        loose = dilate(tight, 2 if min(self._shape[2:]) > LARGE_SIDE else 1)
        density = torch.where(self.rand_per_image() < TIGHT_SHARE, tight, LOOSE_DENSITY * loose)
        return self.rand_per_unit() < density * self.rand_per_image()

    def random_corners(self) -> Tensor:
        """One end of each value's range. The farther from the clean value, the likelier."""
        up = torch.lerp(self.lower, self.upper, torch.rand_like(self.clean)) > self.clean
        return torch.where(up, self.upper, self.lower)

    def top_k(self, scores: Tensor, counts: Tensor | int, max_count: int) -> Tensor:
        """The highest scores above 0. `max_count` bounds the counts, so that the device need not be asked."""
        values, units = top(scores.flatten(1), min(max_count, self.units))
        ranks = torch.arange(units.shape[1], device=units.device).view(1, 1, 1, 1, -1)
        taken = (ranks < counts).flatten(1) & (values > 0)
        return self.empty().flatten(1).scatter_(1, units, taken).view_as(scores)

    def values_of(self, mask: Tensor) -> Tensor:
        """Where the units in the mask may change the image."""
        return self.unit.covered(mask) if self.unit.is_patch else mask

    def per_unit(self, values: Tensor) -> Tensor:
        """The sum of each unit's values."""
        summed = values.sum(1, keepdim=True)
        return self.unit.summed(summed) if self.unit.is_patch else summed

    def apply(self, mask: Tensor, values: Tensor) -> Tensor:
        """The images, N x C x H x W, with these values under the mask."""
        return torch.where(self.values_of(mask), values, self.clean).reshape(self._shape)


def dilate(mask: Tensor, radius: int) -> Tensor:
    """It wraps round the edges. Max-pooling is far slower on a CPU."""
    for _ in range(radius):
        for axis in (-1, -2):
            mask = mask | mask.roll(1, axis) | mask.roll(-1, axis)
    return mask
