"""How many changed pixels a vote is sure to survive. docs/concepts/certificate.md has the proof."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.errors import whole_number
from fewpixels.core.judge import own_and_others
from fewpixels.voting.model import count_votes

# Scores move in their last digits with the batch and the device. A view whose top two are within this share
# of its largest score, or within so many of its type's rounding steps, might then vote otherwise. Scores
# under 1 count as 1, since they may be all that is left of larger terms.
ROUNDING = 1e-3
ROUNDING_STEPS = 16


@dataclass(frozen=True, eq=False)
class Certificate:
    """What `fp.certify` proves. Each tensor has one entry per image."""

    predicted: Tensor
    """The class that the model gives the clean image."""
    radius: Tensor
    """So many pixels may take any values, and the class stays. -1 where the clean image is wrong."""

    def certified_accuracy(self, k: int) -> float:
        """The share of the images that are right, and stay so under any change of k pixels.

        Args:
            k: With 0 it is the clean accuracy.
        """
        return int((self.radius >= whole_number("k", k, 0)).sum()) / len(self.radius)


def rounding_of(scores: Tensor) -> Tensor:
    """For each view of N x views x classes scores: the least lead that is sure to repeat."""
    return max(ROUNDING, ROUNDING_STEPS * torch.finfo(scores.dtype).eps) * scores.abs().amax(2).clamp(min=1)


def radius_of(scores: Tensor, classes: Tensor, allow_for_rounding: bool = True, ties: bool = False) -> Tensor:
    """For each image, the most views that may vote as they like while its class still leads alone.

    With `ties`, it need only be level with the classes above it, since `argmax` takes the lowest. The radius
    is 0, which claims nothing, where even the clean vote is not sure.
    """
    first, second = scores.topk(2).values.unbind(2)
    sure = scores.isfinite().all(2) & (first - second > allow_for_rounding * rounding_of(scores))
    own, others = own_and_others(count_votes(scores.where(sure.unsqueeze(2), torch.nan)), classes)
    wins_a_tie = ties & (torch.arange(scores.shape[2], device=scores.device) > classes.unsqueeze(1))
    needed = (others + ~wins_a_tie).amax(1)
    # Every unsure view is given to the strongest rival.
    spare = (own - needed).long() - (~sure).sum(1)
    # A changed view narrows a lead by two at most.
    return (spare // 2).clamp(min=0)


def proved_at(radius: Tensor, budgets: Sequence[Budget]) -> Tensor:
    """Images x budgets: where no example exists, since the radius covers all that it may change."""
    pixels = [(budget.k or torch.inf) * budget.unit_type.area for budget in budgets]
    return radius.unsqueeze(1) >= torch.tensor(pixels, dtype=torch.float64)
