"""Reconstructions of two radar attacks that change the whole segmented target by a little.

In the style of Meng, Zhang and Ma, "A target-region-based SAR ATR adversarial deception method", ICSIP 2022,
and of Peng et al., "Target segmentation based adversarial attack for SAR images", CIE Radar 2021. Each is
built from one sentence in the FSAA paper. The algorithms and defaults are ours; see
docs/reference/baselines.md.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.common.adam import adam_step
from fewpixels.attacks.common.box import clip, unblocked
from fewpixels.attacks.common.settings import CheckedSettings, Count, Positive, Share
from fewpixels.attacks.drafts import cut_after, draft_least_l2
from fewpixels.data.segmentation import brightest, segment, target_by
from fewpixels.search.search import Search

# An image that is not yet fooled has the weight of its norm halved so many times over the steps.
HALVINGS = 10


@dataclass(frozen=True)
class _InTarget(CheckedSettings, ABC):
    """Adam on a variable u, for the margin plus a norm. The result is the success of least L2 norm."""

    minimises = True

    steps: Count
    rate: Positive
    weight: Positive

    def run(self, search: Search) -> None:
        cut_after(search, self._descend, dense=True)

    def _descend(self, search: Search) -> None:
        search.confine(self._segment(search.clean.view(-1, *search.image_shape)))
        eps, steps = search.budget.eps, max(1, min(self.steps, search.passes.most_left // 2))
        rate = self.rate * math.sqrt(self.steps / steps)
        state = _State(search, self.weight)

        for step in search.steps(state, cost=2, most=steps):
            delta, derivative = self._delta(state.u)
            example = clip(search, search.clean + eps * delta)
            gradient = search.attempt(example, loss="cw", offer=False).gradient
            state.least_l2 = draft_least_l2(search, example, state.least_l2)

            # The margin counts only until the model is fooled.
            gradient = gradient.masked_fill(search.clear.view(-1, 1, 1), 0)
            gradient = gradient + state.weight * self._norm_gradient(example - search.clean)
            gradient = eps * unblocked(search, example, gradient) * derivative
            adam_step(state.u, gradient, state.m, state.v, rate, step)

            unbroken = state.least_l2.isinf().view(-1, 1, 1)
            state.weight = torch.where(unbroken, state.weight * 0.5 ** (HALVINGS / steps), state.weight)
            latest = clip(search, search.clean + eps * self._delta(state.u)[0])
            search.draft = torch.where(unbroken, latest, search.draft)

    @abstractmethod
    def _segment(self, images: Tensor) -> Tensor:
        """The mask of the target."""

    @abstractmethod
    def _delta(self, u: Tensor) -> tuple[Tensor, Tensor | float]:
        """The change as a share of eps, and its derivative by u."""

    @abstractmethod
    def _norm_gradient(self, delta: Tensor) -> Tensor:
        """The gradient of the norm that prices a change."""


class _State:
    def __init__(self, search: Search, weight: float) -> None:
        self.u, self.m, self.v = (torch.zeros_like(search.clean) for _ in range(3))
        self.weight = torch.full_like(search.clean[:, :1, :1], weight)
        self.least_l2 = torch.full_like(search.clean[:, 0, 0], torch.inf)


@dataclass(frozen=True)
class TRPG(_InTarget):
    """Adam on eps * tanh(u) in a radar chip's Gabor region, for the margin plus the L2 norm.

    This is a reconstruction in the style of Meng et al. (2022), and not their algorithm. It is meant for
    `k=None`.
    """

    steps: Count = 50
    """The most steps to take, of two passes each."""
    rate: Positive = 0.02
    """Adam's rate, as a share of eps. It is raised if the passes allow fewer steps."""
    weight: Positive = 1.0
    """The weight of the norm beside the margin. It falls until the model is fooled."""

    def _segment(self, images: Tensor) -> Tensor:
        return segment(images, "gabor")

    def _delta(self, u: Tensor) -> tuple[Tensor, Tensor]:
        delta = u.tanh()
        return delta, 1 - delta.square()

    def _norm_gradient(self, delta: Tensor) -> Tensor:
        return F.normalize(delta.flatten(1)).view_as(delta)


@dataclass(frozen=True)
class TSAAPeng(_InTarget):
    """Adam on a change of a radar chip's brightest pixels, for the margin plus the squared L2 norm.

    This is a reconstruction in the style of Peng et al. (2021), and not their algorithm. It is meant for
    `k=None`.
    """

    steps: Count = 100
    """The most steps to take, of two passes each."""
    rate: Positive = 0.01
    """Adam's rate, as a share of eps. It is raised if the passes allow fewer steps."""
    weight: Positive = 1.0
    """The weight of the norm beside the margin. It falls until the model is fooled."""
    share: Share = 0.045
    """The share of the smoothed image that is taken for the target."""

    def _segment(self, images: Tensor) -> Tensor:
        return target_by(partial(brightest, share=self.share), images)

    def _delta(self, u: Tensor) -> tuple[Tensor, float]:
        return u, 1.0

    def _norm_gradient(self, delta: Tensor) -> Tensor:
        return 2 * delta
