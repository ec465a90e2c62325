"""Reconstructions of two radar attacks that change the whole segmented target by a little.

In the style of Meng, Zhang and Ma, "A target-region-based SAR ATR adversarial deception method", ICSIP 2022,
and of Peng et al., "Target segmentation based adversarial attack for SAR images", CIE Radar 2021. Each is
built from one sentence in the FSAA paper. The algorithms and defaults are ours; see docs/baselines.md.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.common.adam import adam_step
from fewpixels.attacks.drafts import cut_after, draft_faintest
from fewpixels.core.errors import positive_number, positive_share, whole_number
from fewpixels.data.segmentation import brightest, segment, target_by
from fewpixels.search.search import Search

# An image that is not yet fooled has its penalty halved so many times over the steps.
HALVINGS = 10


@dataclass
class _Iterate:
    u: Tensor
    mean: Tensor
    square: Tensor
    weight: Tensor
    least: Tensor


@dataclass(frozen=True)
class _InTarget:
    """Adam on the margin plus a norm. The result is the success of least L2 norm."""

    minimises: ClassVar[bool] = True

    steps: int = 100
    rate: float = 0.01
    """As a share of eps. It is raised if the passes allow fewer steps."""
    weight: float = 1.0
    """Of the norm beside the margin."""

    def __post_init__(self) -> None:
        whole_number("steps", self.steps)
        positive_number("rate", self.rate)
        positive_number("weight", self.weight)

    def run(self, search: Search) -> None:
        cut_after(search, self._descend, dense=True)

    def _target(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def _change(self, u: Tensor) -> tuple[Tensor, Tensor | float]:
        """As a share of eps, and its derivative."""
        raise NotImplementedError

    def _norm_slope(self, change: Tensor) -> Tensor:
        raise NotImplementedError

    def _descend(self, search: Search) -> None:
        search.confine(self._target(search.clean.view(-1, *search.image_shape)))
        eps, steps = search.budget.eps, max(1, min(self.steps, search.most_passes // 2))
        never = torch.full_like(search.clean[:, 0, 0], torch.inf)
        u, mean, square = (torch.zeros_like(search.clean) for _ in range(3))
        it = _Iterate(u, mean, square, torch.full_like(never, self.weight), never)

        for step in search.steps(it, cost=2, most=steps):
            example, derivative = self._example(search, it)
            slope = search.attempt(example, loss="cw", offer=False).gradient * ~search.clear.view(-1, 1, 1)
            it.least = draft_faintest(search, example, it.least)
            slope = slope + it.weight.view(-1, 1, 1) * self._norm_slope(example - search.clean)
            # A value that is pressed against its end must not wander off beyond it.
            slope = slope * torch.where(slope > 0, example > search.lower, example < search.upper)
            rate = self.rate * math.sqrt(self.steps / steps)
            adam_step(it.u, eps * slope * derivative, it.mean, it.square, rate, step)
            it.weight = torch.where(it.least.isinf(), it.weight * 0.5 ** (HALVINGS / steps), it.weight)
            search.draft = self._example(search, it)[0].where(it.least.isinf().view(-1, 1, 1), search.draft)

    def _example(self, search: Search, it: _Iterate) -> tuple[Tensor, Tensor | float]:
        change, derivative = self._change(it.u)
        return (search.clean + search.budget.eps * change).clamp(search.lower, search.upper), derivative


@dataclass(frozen=True)
class TRPG(_InTarget):
    """A reconstruction: eps * tanh(u) in the Gabor region, priced by its L2 norm."""

    steps: int = 50
    rate: float = 0.02

    def _target(self, images: Tensor) -> Tensor:
        return segment(images, "gabor")

    def _change(self, u: Tensor) -> tuple[Tensor, Tensor]:
        change = u.tanh()
        return change, 1 - change.square()

    def _norm_slope(self, change: Tensor) -> Tensor:
        return F.normalize(change.flatten(1)).view_as(change)


@dataclass(frozen=True)
class TSAAPeng(_InTarget):
    """A reconstruction: a free change of the brightest pixels, priced by its squared L2 norm."""

    share: float = 0.045
    """Of the smoothed image, that is taken for the target."""

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_share("share", self.share)

    def _target(self, images: Tensor) -> Tensor:
        return target_by(partial(brightest, share=self.share), images)

    def _change(self, u: Tensor) -> tuple[Tensor, float]:
        return u, 1.0

    def _norm_slope(self, change: Tensor) -> Tensor:
        return 2 * change
