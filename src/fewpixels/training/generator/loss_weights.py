"""The weights of FSAA's loss terms. They adapt as the training goes, so that nobody has to tune them."""

import math
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.core.errors import InputError

# The target entropy of the scores, as a share of the way from log(k) to log(all units).
FIRST_ENTROPY, LAST_ENTROPY = 0.65, 0.13
# lambda_3 / lambda_2 under a k, and with no k, when thousands of units may change.
SPARSITY_RATIO, SPARSITY_RATIO_WITHOUT_K = 0.1, 0.01
# As a share of eps.
COLLAPSED_CHANGE = 0.05


@dataclass(frozen=True)
class Weights:
    """The three lambdas of the paper's equation 2. One that is None adapts to hold `fooling_rate`."""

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

    def __init__(self, weights: Weights, has_k: bool, clean_accuracy: float) -> None:
        super().__init__()
        self.weights = weights
        self.sparsity_ratio = SPARSITY_RATIO if has_k else SPARSITY_RATIO_WITHOUT_K
        self.clean_accuracy = max(clean_accuracy, 0.01)
        # lambda_2 / lambda_1. It rises while enough images are fooled, and falls to 0 while too few are.
        self.penalty = nn.Buffer(torch.tensor(0.0))
        self.entropy_weight = nn.Buffer(torch.tensor(0.05))
        self.unit_loss_rms = nn.Buffer(torch.tensor(0.0))
        # Running means of the fooling rate, and of the largest change as a share of eps.
        self.recent = nn.Buffer(torch.tensor([0.0, 1.0]))
        self.collapses = nn.Buffer(torch.tensor(0))

    def fooling_rate(self, error_rate: Any) -> Any:
        """Among the images that are right when clean, from the error rate under attack among all."""
        return error_rate - (1 - error_rate) * (1 / self.clean_accuracy - 1)

    def lambdas(self, progress: float) -> tuple[float, Tensor, Tensor]:
        """A penalty that the user has fixed is ramped in, and each collapse cuts it to a quarter."""
        ramp = min(1, 3 * progress) * 0.25**self.collapses
        adaptive = self.penalty * self.weights.attack_weight
        amplitude, sparsity = self.weights.amplitude_weight, self.weights.sparsity_weight
        return (
            self.weights.attack_weight,
            adaptive if amplitude is None else ramp * amplitude,
            self.sparsity_ratio * adaptive if sparsity is None else ramp * sparsity,
        )

    @torch.no_grad()
    def update(self, error_rate: Tensor, largest_change: Tensor, unit_loss: Tensor) -> None:
        rate = self.fooling_rate(error_rate)
        self.penalty.add_(0.2 * (rate - self.weights.fooling_rate) * (self.penalty + 0.3)).clamp_(0, 100)
        self.recent.lerp_(torch.stack([rate, largest_change]), 0.2)
        rms = unit_loss.square().mean().sqrt()
        self.unit_loss_rms.copy_(torch.where(self.unit_loss_rms > 0, self.unit_loss_rms.lerp(rms, 0.05), rms))

    @torch.no_grad()
    def update_entropy_weight(self, scores: Tensor, allowed_units: Tensor, k: int, progress: float) -> None:
        """Raise it while the scores' entropy is under its target, and lower it otherwise."""
        lowest, highest = math.log(k), allowed_units.clamp(min=1).log().mean()
        target = lowest + (highest - lowest) * (FIRST_ENTROPY + (LAST_ENTROPY - FIRST_ENTROPY) * progress)
        log_p = scores.log_softmax(1).clamp(min=-60)
        entropy = -(log_p.exp() * log_p).sum(1).mean()
        self.entropy_weight.mul_((0.1 * (target - entropy).clamp(-1, 1)).exp()).clamp_(1e-3, 0.3)

    def restart(self) -> None:
        """After a collapse."""
        self.collapses.add_(1)
        self.penalty.zero_()
        self.recent[1] = 1


def has_collapsed(fooling_rate: float, largest_change: float) -> bool:
    return largest_change < COLLAPSED_CHANGE and fooling_rate < 0.5
