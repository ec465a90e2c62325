"""Random places and corners for a whole batch, as masks, so that each image can have its own number."""

import math

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.search.top_k import top

# Past this side, in pixels, a loose cluster reaches 3 pixels from its middle and not 2.
WIDE_FROM = 48
TIGHT_SHARE, LOOSE_DENSITY, MOVES_PER_CLUSTER = 0.4, 0.5, 7


class MaskSampler:
    """Values are N x G x P x H x W: a unit is G values, and there are P planes of units. Masks have G = 1."""

    def __init__(self, budget: Budget, batch: Batch) -> None:
        self._shape, (height, width) = batch.images.shape, batch.images.shape[2:]
        self.clean, self.lower, self.upper = (
            budget.by_unit(each).unflatten(2, (-1, height, width))
            for each in (batch.images, *budget.box(batch.images, batch.region))
        )
        self.units = self.clean[0, 0].numel()
        self.k = budget.most_units(batch.images.shape[1:])
        self.scale = math.sqrt(height * width) / 32
        """Its side, in sides of a CIFAR image."""
        self.usual_clusters = max(self.scale, self.k / MOVES_PER_CLUSTER)

    def per_image(self) -> Tensor:
        """Uniform draws, like `per_unit`."""
        return torch.rand_like(self.clean[:, :1, :1, :1, :1])

    def per_unit(self) -> Tensor:
        return torch.rand_like(self.clean[:, :1])

    def nowhere(self) -> Tensor:
        return torch.zeros_like(self.clean[:, :1], dtype=torch.bool)

    def scattered(self, count: Tensor | float) -> Tensor:
        """So many units on average."""
        return self.per_unit().lt(count / self.units)

    def clusters(self, count: Tensor | float) -> Tensor:
        """So many on average. An image's are all tight or all loose, and equally dense."""
        tight = self.around(self.scattered(count), 1)
        loose = self.around(tight, 2 if min(self._shape[2:]) > WIDE_FROM else 1)
        density = torch.where(self.per_image() < TIGHT_SHARE, tight, LOOSE_DENSITY * loose)
        return self.per_unit() < density * self.per_image()

    @staticmethod
    def around(places: Tensor, reach: int) -> Tensor:
        """A square about each, which wraps round the edges. Max-pooling is far slower on a CPU."""
        for side in (-1, -2) * reach:
            places = places | places.roll(1, side) | places.roll(-1, side)
        return places

    def far_corners(self) -> Tensor:
        """The farther an end of the box, the likelier."""
        up = torch.lerp(self.lower, self.upper, torch.rand_like(self.clean)) > self.clean
        return torch.where(up, self.upper, self.lower)

    def best(self, scores: Tensor, counts: Tensor | int, most: int) -> Tensor:
        """The highest of those above 0. `most` bounds the counts, so that the device need not be asked."""
        values, units = top(scores.flatten(1), min(most, self.units))
        ranks = torch.arange(units.shape[1], device=units.device).view(1, 1, 1, 1, -1)
        taken = (ranks < counts).flatten(1) & (values > 0)
        return self.nowhere().flatten(1).scatter_(1, units, taken).view_as(scores)

    def painted(self, places: Tensor, corners: Tensor) -> Tensor:
        """As images."""
        return torch.where(places, corners, self.clean).reshape(self._shape)
