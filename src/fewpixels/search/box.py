"""The values that each image may take. Every proposal is checked against them before the model sees it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import BudgetError
from fewpixels.core.images import LEVELS, on_grid, rounded

# How far outside the box a value may lie and still be taken for a rounding error.
SLACK_ON_GRID = 0.99 / LEVELS
SLACK_OFF_GRID = 1e-6


def at(images: Tensor, units: Tensor) -> Tensor:
    """Read some units of each image.

    Args:
        images: N x G x U, such as `search.clean` or `search.upper`.
        units: N x m indices.

    Returns:
        Their values, N x G x m.
    """
    return images.gather(2, units.unsqueeze(1).expand(-1, images.shape[1], -1))


def by_example(values: Tensor, count: int) -> Tensor:
    """From the N x G x (count m) values of `count` examples in a row to N x count x G x m."""
    return torch.unflatten(values, 2, (count, -1)).transpose(1, 2)


def edited(images: Tensor, units: Tensor, values: Tensor) -> Tensor:
    """A copy of N x G x U images, with N x G x m new values at N x m units."""
    return images.scatter(2, units.unsqueeze(1).expand_as(values), values)


class Proposal(NamedTuple):
    """One whole image for each of a stage's, within the box."""

    images: Tensor
    changed: Tensor
    """How many units each changes."""
    squares: Tensor | None = None
    """N x H x W, if those are patches."""


class Box:
    """One row for each image of a stage, on the device."""

    def __init__(self, batch: Batch, budget: Budget, k: int) -> None:
        self._k, self._unit, self._image_size = k, budget.unit_type, batch.images.shape[2:]
        self._on_grid = on_grid(batch.images).view(-1, 1, 1)
        self._has_region = batch.region is not None
        self.clean = budget.by_unit(batch.images)
        self.lower, self.upper = map(budget.by_unit, budget.box(batch.images, batch.region))
        self.low, self.high = self.lower, self.upper
        """The part of the box that is worth trying: `Search.ends`."""
        self.breached = torch.zeros(len(batch), dtype=torch.bool, device=batch.images.device)
        """Where a proposal broke the budget. It is raised at the next sync, so that no step waits."""

    def narrow(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high = low.clamp(self.lower, self.upper), high.clamp(self.lower, self.upper)

    def confine(self, inside: Tensor) -> None:
        """Allow changes only in the N x G x U mask, on the images where that leaves room for one."""
        has_room = (inside & (self.lower < self.upper)).any((1, 2), keepdim=True)
        self.lower = self.lower.where(inside | ~has_room, self.clean)
        self.upper = self.upper.where(inside | ~has_room, self.clean)
        self.narrow(self.low, self.high)
        self._has_region = True

    def mask_gradients(self, gradients: Tensor) -> Tensor:
        """Zero them outside the region."""
        gradients = gradients.to(self.clean.dtype)
        return gradients.masked_fill(self.lower == self.upper, 0) if self._has_region else gradients

    def admit(self, values: Tensor, units: Tensor | None = None) -> Tensor:
        """Round values to the grid, and mend rounding errors. Anything further outside is a breach."""
        clean, lower, upper = self.clean, self.lower, self.upper
        if units is not None:
            clean, lower, upper = at(clean, units), at(lower, units), at(upper, units)
        if values.shape != clean.shape:
            raise BudgetError(
                f"The attack proposed a shape of {tuple(values.shape)}, not {tuple(clean.shape)}."
            )
        values = values.detach().to(clean.dtype)
        inside = values.clamp(lower, upper)
        slack = torch.where(self._on_grid, SLACK_ON_GRID, SLACK_OFF_GRID)
        self.breached |= ~((values - inside).abs() <= slack).flatten(1).all(1)
        return rounded(inside, clean, self._on_grid)

    def check_count(self, changed: Tensor | int) -> None:
        self.breached |= changed > self._k

    def examples(
        self,
        values: Tensor,
        units: Tensor | None = None,
        used: Tensor | None = None,
        squares: Tensor | None = None,
    ) -> Proposal:
        """The arguments are those of `Search.propose`."""
        images, changed = self._whole_images(values, units, used)
        if not self._unit.is_patch:
            return Proposal(images, changed)
        pixels = (images != self.clean).any(1).view(-1, *self._image_size)
        squares = pixels if squares is None else squares
        self.breached |= (pixels & ~self._unit.covered(squares)).flatten(1).any(1)
        return Proposal(images, self._unit.count(self.clean, images, squares), squares)

    def _whole_images(
        self, values: Tensor, units: Tensor | None, used: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if units is None:
            examples = self.admit(values)
            return examples, (examples != self.clean).any(1).sum(1)
        clean = at(self.clean, units)
        if used is not None:
            values = torch.where(used.unsqueeze(1), values, clean)
        values = self.admit(values, units)
        changed = (values != clean).any(1).sum(1)
        if used is not None:
            # A spare column may name a used unit, so each repeats a used column and cannot overwrite it.
            columns = torch.arange(units.shape[1], device=units.device)
            columns = torch.where(used, columns, used.byte().argmax(1, keepdim=True))
            values, units = at(values, columns), units.gather(1, columns)
        return edited(self.clean, units, values), changed

    def population(self, values: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Admit P examples for each image, as N x P x G x m values of N x P x m units. Returns N P rows."""
        self.check_count(units.shape[2])
        values = self.admit(values.transpose(1, 2).flatten(2), units.flatten(1))
        values, units = by_example(values, units.shape[1]).flatten(0, 1), units.flatten(0, 1)
        if units.shape[1] > 1:
            # A unit that repeats takes its first value, since `scatter` would pick one by chance.
            ordered, columns = units.sort(stable=True)
            values = at(values, columns.gather(1, torch.searchsorted(ordered, units.contiguous())))
        return values, units
