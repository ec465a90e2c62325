"""FSAA: a trained generator makes each example in one step.

Wan, Liu, Niu, Lu and Li, "Fast sparse adversarial attack for synthetic aperture radar target recognition",
Journal of Applied Remote Sensing 19(1), 2024. docs/reference/training.md lists the departures from the paper.

    a, rho = generator(x)      Table 1, in models/generators.py
    R = rho > gamma            equation 1, in `Rule` below
    example = x + a * R

The loss of equation 2 is in training/generator, and `FSAA`, in attacks/trained.py, runs a generator's file.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.core.images import on_grid, rounded
from fewpixels.models.generators import Maps
from fewpixels.search.search import Search
from fewpixels.search.top_k import top


@dataclass(frozen=True)
class Rule:
    """How a generator's maps become an example: equation 1, kept to the k units of highest rho."""

    budget: Budget
    """The budget that the generator was trained for."""
    threshold: float | None
    """The paper's gamma. With None, the k units of highest rho change, however low it is."""

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(f"The threshold must lie between 0 and 1, not {self.threshold!r}.")

    @property
    def least_score(self) -> float:
        """The logit of gamma, since a generator's scores are the logits of rho."""
        return -math.inf if self.threshold is None else math.log(self.threshold / (1 - self.threshold))

    def changes(
        self, maps: Maps, budget: Budget, box: tuple[Tensor, Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Choose the units to change, and their new values.

        Args:
            maps: The generator's output.
            budget: The attack's budget, which need not be the one that the generator was trained for.
            box: The clean images, and the lowest and highest values allowed, each N x G x U.

        Returns:
            The new values, N x G x k, and their units, N x k. Where R is 0, a unit keeps its clean value.
        """
        _, lower, upper = box
        scores = maps.scores
        if budget.unit != self.budget.unit:
            # The channels of a pixel may share one score, so their amplitudes break the tie.
            scores = scores + 1e-3 * maps.amplitude.abs().clamp(max=1)
        immovable = (lower == upper).all(1)
        scores = budget.by_unit(scores).amax(1).masked_fill(immovable, -torch.inf)

        k = budget.k
        if k is None and self.threshold is None:
            k = self.budget.k
        scores, units = top(scores, min(k or scores.shape[1], scores.shape[1]))

        x, lower, upper = (Search.at(image, units) for image in box)
        a = self.budget.eps * Search.at(budget.by_unit(maps.amplitude), units).nan_to_num().clamp(-1, 1)
        R = (scores > self.least_score).unsqueeze(1)
        return (x + a * R).clamp(lower, upper), units

    def apply(self, maps: Maps, budget: Budget, images: Tensor, region: Tensor | None) -> Tensor:
        """Make the changes in place, and return the images. An 8-bit image stays on its grid.

        Args:
            maps: The generator's output for these images.
            budget: What may change.
            images: The clean images, N x C x H x W.
            region: A mask of the pixels that may change, or None for all of them.
        """
        x, lower, upper = map(budget.by_unit, (images, *budget.box(images, region)))
        values, units = self.changes(maps, budget, (x, lower, upper))
        values = rounded(values, Search.at(x, units), on_grid(images).view(-1, 1, 1))
        x.scatter_(2, units.unsqueeze(1).expand_as(values), values)
        return images
