"""SAPF. The change is e * G: magnitudes times a binary mask.

A binary mask is a point of the unit box that lies on the sphere through its corners. So ADMM gives G three
copies y: for the box, for the sphere and for the penalty on groups. Their duals are u.

Fan et al., "Sparse Adversarial Attack via Perturbation Factorization", ECCV 2020.
docs/reference/baselines.md lists the departures.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from skimage.segmentation import slic
from torch import Tensor

from fewpixels.attacks.common.box import clip, clip_delta
from fewpixels.attacks.common.rivals import target_or_runner_up
from fewpixels.attacks.common.settings import CheckedSettings, Count, Positive
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# The authors' schedule has up to six solves, each of three phases.
MOST_SOLVES = 6
# Their first two phases have so many steps, and the third has half as many.
PHASE_STEPS = 2000
# A shorter schedule keeps that shape, and drops the first solves to leave the others so many steps.
LEAST_STEPS = 250
# ADMM's first and last penalties: for the box, the sphere, the groups, and the constraint that G sums to k.
RHOS = (5e-3, 20), (5e-3, 20), (5e-3, 100), (1e-4, 0.01)


@dataclass(frozen=True)
class SAPF(CheckedSettings):
    """Fit dense magnitudes, find a mask of k units by ADMM, and fit them again (Fan et al., 2020).

    That is one solve, and it makes up to six. Untargeted, it aims at the runner-up class. A step costs two
    passes.
    """

    last_weight: Positive = 100.0
    """The weight of the margin beside the squared L2 norm, in the last solve. It grows tenfold with each."""
    group_weight: Positive = 1e-3
    """The weight of the penalty that keeps the mask to few superpixels."""
    groups: Count = 150
    """About how many superpixels an image is cut into."""

    def run(self, search: Search) -> None:
        state = _State(search, self.groups)
        steps = search.passes.most_left // 2
        solves = min(MOST_SOLVES, max(1, steps // LEAST_STEPS))
        steps_per_solve = max(1, steps // solves)
        phase_steps = min(PHASE_STEPS, max(1, 2 * (steps_per_solve - 2) // 5))
        any_count = search.k == search.clean.shape[2]

        for step in search.steps(state, cost=2, most=solves * steps_per_solve):
            solve, n = divmod(step, steps_per_solve)
            if n == 0:
                state.start_solve(search)
            if n == 2 * phase_steps:
                state.round_mask(search)
            phase, authors_step = _place_in_schedule(n, phase_steps, steps_per_solve)
            rate = max(0.1 * 0.9 ** (authors_step / 50), 1e-3)

            image = clip(search, search.clean + state.e * state.G)
            offer = phase == "refit" or any_count
            g = search.attempt(image, loss="cw", rival=state.target, offer=offer).gradient
            # The margin counts only until the model is fooled.
            weight = torch.where(search.clear, 0, self.last_weight / 10 ** (solves - 1 - solve)).view(
                -1, 1, 1
            )
            if phase == "fit":
                # A short phase has no time to come back, so a step goes at most twice as far as the boundary.
                gap = (search.tolerance - search.margin).view(-1, 1, 1).clamp(min=0)
                weight = weight.minimum(
                    2 * gap / rate / g.square().sum((1, 2), keepdim=True).clamp(min=1e-12)
                )
            g = 2 * state.e * state.G + weight * g

            if phase == "mask":
                g_mask = (g * state.e).sum(1, keepdim=True)
                self._admm_step(state, g_mask, search.k, rate * PHASE_STEPS / phase_steps, authors_step)
            else:
                state.e = clip_delta(search, state.e - rate * g * state.G)

    def _admm_step(self, state: "_State", g: Tensor, k: int, rate: float, authors_step: float) -> None:
        *rhos, rho_k = (min(first * 1.01**authors_step, last) for first, last in RHOS)
        rho = torch.cat([state.G.new_full((1, 1, 1), value) for value in rhos], 1)
        units = state.G.shape[2]

        y_box, y_sphere, y_groups = (state.G + state.u / rho).unbind(1)
        radius = (y_sphere - 0.5).norm(dim=1, keepdim=True).clamp(min=1e-12)
        y_sphere = 0.5 + (y_sphere - 0.5) * math.sqrt(units) / 2 / radius
        squares = g.new_zeros(len(g), state.group_count).scatter_add_(1, state.groups, y_groups.square())
        shrinkage = (1 - self.group_weight / (rhos[2] * squares.sqrt().clamp(min=1e-12))).clamp(min=0)
        y = torch.stack([y_box.clamp(0, 1), y_sphere, y_groups * shrinkage.gather(1, state.groups)], 1)

        # A gradient step on the penalties diverges on large images, so the new G solves
        # diagonal * G + rho_k * sum(G) = right_side.
        diagonal = 1 / rate + sum(rhos)
        right_side = state.G / rate - g + (rho * y - state.u).sum(1, keepdim=True) - state.u_k + rho_k * k
        total = right_side.sum(2, keepdim=True) / (diagonal + rho_k * units)
        state.G = (right_side - rho_k * total) / diagonal
        state.u = state.u + rho * (state.G - y)
        state.u_k = state.u_k + rho_k * (total - k)


class _State:
    def __init__(self, search: Search, groups: int) -> None:
        self.target = target_or_runner_up(search)
        self.groups = _superpixels(search, groups)
        self.group_count = int(self.groups.max()) + 1

    def start_solve(self, search: Search) -> None:
        self.e = torch.zeros_like(search.clean)
        self.G = torch.ones_like(search.clean[:, :1])
        self.u = torch.zeros_like(self.G.expand(-1, 3, -1))
        self.u_k = torch.zeros_like(self.G[:, :, :1])

    def round_mask(self, search: Search) -> None:
        immovable = (search.lower == search.upper).all(1)
        _, units = top(self.G[:, 0].masked_fill(immovable, -torch.inf), search.k)
        self.G = torch.zeros_like(self.G).scatter_(2, units.unsqueeze(1), 1)


def _place_in_schedule(n: int, phase_steps: int, steps_per_solve: int) -> tuple[str, float]:
    """The phase of a solve's step n, and the number that the step would have in the authors' longer phase."""
    if n < 2 * phase_steps:
        return "fit" if n < phase_steps else "mask", PHASE_STEPS * (n % phase_steps / phase_steps)
    return "refit", PHASE_STEPS / 2 * ((n - 2 * phase_steps) / (steps_per_solve - 2 * phase_steps))


def _superpixels(search: Search, groups: int) -> Tensor:
    """N x U group numbers. SLIC takes one image at a time."""
    images = search.clean.view(-1, *search.image_shape).cpu().numpy()
    labels = torch.from_numpy(np.stack([slic(image, groups, channel_axis=0) for image in images]))
    labels = search.budget.by_unit(labels.unsqueeze(1).expand(images.shape))[:, 0]
    return labels.long().to(search.clean.device)
