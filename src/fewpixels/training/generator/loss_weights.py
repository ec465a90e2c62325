"""The settings of a generator's training that follow its progress, so that nobody has to tune them."""

import math
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.core.errors import InputError

# The entropy of the scores is led from the first to the last share of the way from k units to all.
FIRST_SPREAD, LAST_SPREAD = 0.65, 0.13
# What a changed unit costs beside the L2 norm: with a cap on their number, and with thousands of them.
UNIT_PRICE, FREE_UNIT_PRICE = 0.1, 0.01
# Collapsed: the largest change of an image is under this share of eps, and most images stay right.
COLLAPSED_BELOW = 0.05


@dataclass(frozen=True)
class Weights:
    """The three lambdas of the paper's equation 2. One that is None is steered to hold `fooling_rate`."""

    attack_weight: float
    amplitude_weight: float | None
    sparsity_weight: float | None
    fooling_rate: float

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
        if not self.attack_weight or not 0 < (self.fooling_rate or 0) < 1:
            raise InputError("attack_weight must be above 0, and fooling_rate between 0 and 1.")


class LossWeightScheduler(nn.Module):
    """All its state is in buffers, so it resumes, and a step never waits for the device."""

    pressure: Tensor
    """The steered weight. It rises while enough images are fooled, and falls to 0 while too few are."""
    temperature: Tensor
    """The weight of the entropy bonus."""
    credit_size: Tensor
    recent: Tensor
    """Running means of the share fooled, and of the largest change as a share of eps."""
    collapses: Tensor

    def __init__(self, weights: Weights, capped: bool, clean_accuracy: float) -> None:
        super().__init__()
        self.clean_accuracy = max(clean_accuracy, 0.01)
        self.weights, self.unit_price = weights, UNIT_PRICE if capped else FREE_UNIT_PRICE
        starts = {
            "pressure": 0.0,
            "temperature": 0.05,
            "credit_size": 0.0,
            "recent": [0.0, 1.0],
            "collapses": 0,
        }
        for name, start in starts.items():
            self.register_buffer(name, torch.tensor(start))

    def fooled(self, wrong: Any) -> Any:
        """From the share of all images that is wrong under attack to the share of those right when clean."""
        return wrong - (1 - wrong) * (1 / self.clean_accuracy - 1)

    def penalties(self, progress: float) -> tuple[Tensor, Tensor]:
        """For amplitude and sparsity. A given weight is eased in, and a collapse cuts it to a quarter."""
        eased = min(1, 3 * progress) * 0.25**self.collapses
        steered = self.pressure * self.weights.attack_weight
        amplitude, sparsity = self.weights.amplitude_weight, self.weights.sparsity_weight
        return (
            steered if amplitude is None else eased * amplitude,
            self.unit_price * steered if sparsity is None else eased * sparsity,
        )

    @torch.no_grad()
    def follow_attack(self, wrong: Tensor, largest_change: Tensor, credit: Tensor) -> None:
        fooled = self.fooled(wrong)
        self.pressure.add_(0.2 * (fooled - self.weights.fooling_rate) * (self.pressure + 0.3)).clamp_(0, 100)
        self.recent.lerp_(torch.stack([fooled, largest_change]), 0.2)
        size = credit.square().mean().sqrt()
        self.credit_size.copy_(torch.where(self.credit_size > 0, self.credit_size.lerp(size, 0.05), size))

    @torch.no_grad()
    def follow_scores(self, scores: Tensor, choices: Tensor, k: int, progress: float) -> None:
        """`choices` is how many units each image may change."""
        least, most = math.log(k), choices.clamp(min=1).log().mean()
        wanted = least + (most - least) * (FIRST_SPREAD + (LAST_SPREAD - FIRST_SPREAD) * progress)
        logs = scores.log_softmax(1)
        entropy = -(logs.clamp(min=-60).exp() * logs.clamp(min=-60)).sum(1).mean()
        self.temperature.mul_((0.1 * (wanted - entropy).clamp(-1, 1)).exp()).clamp_(1e-3, 0.3)

    def start_over(self) -> None:
        self.collapses += 1
        self.pressure.zero_()
        self.recent[1] = 1


def collapsed(fooled: float, largest_change: float) -> bool:
    return largest_change < COLLAPSED_BELOW and fooled < 0.5
