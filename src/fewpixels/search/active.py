"""The images still under attack: what each allows, and what its passes have shown."""

from functools import partial

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import BudgetError
from fewpixels.core.images import LEVELS, on_grid, rounded
from fewpixels.core.judge import margin_of


def at(images: Tensor, units: Tensor) -> Tensor:
    """The N x G x m values of N x m units."""
    return images.gather(2, units.unsqueeze(1).expand(-1, images.shape[1], -1))


def by_example(values: Tensor, count: int) -> Tensor:
    """From the N x G x (count m) values of `count` examples in a row to N x count x G x m."""
    return torch.unflatten(values, 2, (count, -1)).transpose(1, 2)


def with_repeats_alike(values: Tensor, units: Tensor) -> Tensor:
    """The N x G x m values, where a unit that repeats has its first value each time."""
    if units.shape[1] == 1:
        return values
    ordered, columns = units.sort(stable=True)
    return at(values, columns.gather(1, torch.searchsorted(ordered, units.contiguous())))


class Active:
    """One row for each image, on the device. Faults are noted here, and read when the host next waits."""

    def __init__(self, batch: Batch, budget: Budget, keys: Tensor, limit: Tensor) -> None:
        device = batch.images.device
        self.clean = budget.by_unit(batch.images)
        self.lower, self.upper = map(budget.by_unit, budget.box(batch.images, batch.region))
        self.low, self.high = self.lower, self.upper
        self.grid = on_grid(batch.images).view(-1, 1, 1)
        self.classes, self._targeted = batch.goal_classes, batch.targets is not None
        self.keys, self.limit = keys.to(device), limit.to(device)
        self.last_margin = torch.full((len(batch),), -torch.inf, device=device)
        self.last_logits = self.last_margin.unsqueeze(1)
        no = partial(torch.zeros_like, self.last_margin, dtype=torch.bool)
        self.moved, self.over_budget, self.nan_output = no(), no(), no()
        self.zero_gradient, self.nan_gradient, self.done = no(), no(), no()
        self.draft: Tensor | None = None

    def examples(self, values: Tensor, units: Tensor | None, used: Tensor | None) -> tuple[Tensor, Tensor]:
        """The whole images that a proposal stands for, and the units that each changes."""
        if units is None:
            examples = self.admit(values, None)
            return examples, (examples != self.clean).any(1).sum(1)
        clean = at(self.clean, units)
        values = self.admit(values if used is None else torch.where(used.unsqueeze(1), values, clean), units)
        changed = (values != clean).any(1).sum(1)
        if used is not None:
            # A spare column may name a used unit, so each repeats a used column and cannot overwrite it.
            columns = torch.arange(units.shape[1], device=units.device)
            columns = torch.where(used, columns, used.byte().argmax(1, keepdim=True))
            values, units = at(values, columns), units.gather(1, columns)
        return self.clean.scatter(2, units.unsqueeze(1).expand_as(values), values), changed

    def admit(self, values: Tensor, units: Tensor | None) -> Tensor:
        """Round to the grid and mend rounding errors. Anything larger is over budget."""
        box = self.clean, self.lower, self.upper
        clean, lower, upper = box if units is None else (at(part, units) for part in box)
        if values.shape != clean.shape:
            raise BudgetError(
                f"The attack proposed a shape of {tuple(values.shape)}, not {tuple(clean.shape)}."
            )
        values = values.detach().to(clean.dtype)
        inside = values.clamp(lower, upper)
        slack = torch.where(self.grid, 0.99 / LEVELS, 1e-6)
        self.over_budget |= ~((values - inside).abs() <= slack).flatten(1).all(1)
        return rounded(inside, clean, self.grid)

    def note_logits(self, logits: Tensor) -> Tensor:
        """Returns where they hold NaN. There the lead is at its worst."""
        nan = logits.isnan().any(1)
        ahead = margin_of(logits, self.classes, self._targeted).float().masked_fill(nan, -torch.inf)
        self.nan_output |= nan
        self.moved |= (ahead != self.last_margin) & (self.last_margin > -torch.inf)
        self.last_logits, self.last_margin = logits, ahead
        return nan

    def note_gradients(self, gradients: Tensor) -> None:
        """Any number x N x G x U."""
        low, high = gradients.flatten(2).amin(2).amin(0), gradients.flatten(2).amax(2).amax(0)
        self.nan_gradient |= ~(low.isfinite() & high.isfinite())
        self.zero_gradient |= (low == 0) & (high == 0)
