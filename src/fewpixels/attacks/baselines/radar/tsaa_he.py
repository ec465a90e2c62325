"""TSAA: a one-step generator with a quantised mask.

He, Wang, Dong and Tan, "Transferable Sparse Adversarial Attack", CVPR 2022.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.fsaa import Rule
from fewpixels.attacks.trained import Trained
from fewpixels.core.budget import Budget
from fewpixels.models.generators import Maps


@dataclass(frozen=True)
class LargestFirst(Rule):
    """TSAA's rule: of the units above the threshold, the k of largest amplitude, which is a tanh."""

    def changes(
        self, maps: Maps, budget: Budget, box: tuple[Tensor, Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        amplitude = maps.amplitude.tanh()
        sizes = budget.by_unit(amplitude.abs()).mean(1).view(len(amplitude), -1, *amplitude.shape[2:])
        # The same units pass the threshold, but in the order of their sizes.
        scores = torch.where(maps.scores > self.least_score, self.least_score + sizes, -torch.inf)
        return super().changes(Maps(amplitude, scores), budget, box)


@dataclass(frozen=True)
class TSAAHe(Trained):
    """Make each example in one step of a generator with a quantised mask (He et al., 2022). It is untargeted.

    Args:
        file: A generator from `fp.train_generator` with `method="tsaa-he"`.
    """

    method = "tsaa-he"
    rule_kind = LargestFirst
