"""StrAttack: ADMM on c * margin + gamma * the squared L2 norm + tau * the sum of the blocks' norms.

The change q has three copies: a for the L2 norm, w for the box and b for the blocks. Their duals are u.

Xu et al., "Structured Adversarial Attack: Towards General Implementation and Better Interpretability",
ICLR 2019. docs/reference/baselines.md lists the departures.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.common.box import clip, clip_delta
from fewpixels.attacks.common.settings import CheckedSettings, Count, Positive
from fewpixels.attacks.drafts import cut_after, draft_least_l2
from fewpixels.search.search import Search

# Of the search for c.
MOST_ROUNDS = 6
# In a round. There are fewer rounds if they would be shorter.
LEAST_STEPS, MOST_STEPS = 25, 2000
# A round of refinement freezes this share of the changed values, the smallest.
FROZEN = 0.03


@dataclass(frozen=True)
class StrAttack(CheckedSettings):
    """ADMM for a faint change that leaves whole blocks of the image as they were (Xu et al., 2019).

    It has no k, and changes thousands of values, so it is meant for `k=None`. A step costs three passes.
    """

    minimises = True

    block: Count | None = None
    """The side of a block, in pixels. By default 2, rising to 13 on an image of side 299."""
    tau: Positive = 2.0
    """The weight of the blocks' norms. More leaves more blocks unchanged."""
    gamma: Positive = 1.0
    """The weight of the squared L2 norm."""
    rho: Positive = 1.0
    """ADMM's penalty on the difference between the change and its copies."""
    alpha: Positive = 5.0
    """Damps the steps: step n is held to the last iterate with a weight of alpha * sqrt(n)."""

    def run(self, search: Search) -> None:
        cut_after(search, self._solve, dense=True)

    def _solve(self, search: Search) -> None:
        steps = search.passes.most_left // 3
        search_rounds = min(MOST_ROUNDS, max(1, steps // LEAST_STEPS))
        # One round of refinement follows for every three of the search.
        rounds = search_rounds + search_rounds // 3
        steps_per_round = min(MOST_STEPS, max(1, steps // rounds))
        # With fewer rounds to raise it, c starts higher.
        state = _State(search, c=5 ** ((MOST_ROUNDS - search_rounds) / 3))

        for step in search.steps(state, cost=3, most=steps_per_round * rounds):
            round_number, n = divmod(step, steps_per_round)
            refining = round_number >= search_rounds
            if n == 0 and round_number > 0:
                state.next_round(search, refining)
            b = self._admm_step(search, state, n, refining)
            example = clip(search, search.clean + b * state.free)
            search.probe(example, offer=False)
            state.fooled = state.fooled | search.clear
            state.least_l2 = draft_least_l2(search, example, state.least_l2)

    def _admm_step(self, search: Search, state: "_State", n: int, refining: bool) -> Tensor:
        """Update the copies, q and the duals. Returns the copy b."""
        rho = self.rho
        a, w, b = (state.q.unsqueeze(1) - state.u).unbind(1)
        a = a * rho / (rho + 2 * self.gamma)
        w = clip_delta(search, w)
        if not refining:
            b = b * self._block_shrinkage(search, b)

        g = search.gradient(clip(search, search.clean + state.q), "cw").gradient
        # The hinge lies a little past the boundary, so that b gets across too.
        g = g * state.c.where(search.margin < 2 * search.tolerance, 0).view(-1, 1, 1)
        eta = self.alpha * math.sqrt(n + 1)
        shifted = torch.stack([a, w, b], 1) + state.u
        # The copy a counts twice.
        state.q = state.free * (eta * state.q + rho * (shifted.sum(1) + shifted[:, 0]) - g) / (eta + 4 * rho)
        state.u = shifted - state.q.unsqueeze(1)
        return b

    def _block_shrinkage(self, search: Search, delta: Tensor) -> Tensor:
        """For each value, the factor that the proximal map of its block's norm applies."""
        height, width = search.image_shape[1:]
        side = min(self.block or max(2, round(min(height, width) / 23)), max(height, width))
        squares = delta.reshape(-1, *search.image_shape).square().sum(1, keepdim=True)
        squares = F.pad(squares, (0, -width % side, 0, -height % side))
        norms = F.avg_pool2d(squares, side).sqrt() * side
        factors = (1 - self.tau / (self.rho * norms.clamp(min=1e-12))).clamp(min=0)
        factors = F.interpolate(factors, squares.shape[2:], mode="nearest-exact")[..., :height, :width]
        return search.budget.by_unit(factors.expand(-1, *search.image_shape))


class _State:
    def __init__(self, search: Search, c: float) -> None:
        self.q = torch.zeros_like(search.clean)
        self.u = torch.stack([self.q] * 3, 1)
        self.free = torch.ones_like(self.q, dtype=torch.bool)  # The values that are not frozen.
        self.c = torch.full_like(self.q[:, 0, 0], c)
        self.c_too_low = torch.zeros_like(self.c)
        self.c_enough = self.least_l2 = torch.full_like(self.c, torch.inf)
        self.fooled = torch.zeros_like(self.c, dtype=torch.bool)  # In this round.

    def next_round(self, search: Search, refining: bool) -> None:
        """c grows fivefold until a round succeeds, and is then bisected. Refinement takes the best c."""
        self.c_enough = torch.where(self.fooled, self.c, self.c_enough)
        self.c_too_low = torch.where(self.fooled, self.c_too_low, self.c)
        bracketed = self.c_enough if refining else (self.c_too_low + self.c_enough) / 2
        self.c = torch.where(self.c_enough.isinf(), 5 * self.c, bracketed)
        if refining:
            self.free = _all_but_the_smallest_changes(search) | self.least_l2.isinf().view(-1, 1, 1)
        self.q, self.u, self.fooled = map(torch.zeros_like, (self.q, self.u, self.fooled))


def _all_but_the_smallest_changes(search: Search) -> Tensor:
    sizes = (search.draft - search.clean).abs()
    ascending = sizes.flatten(1).sort().values
    values, changed = ascending.shape[1], ascending.count_nonzero(1).unsqueeze(1)
    last_frozen = (values - changed + (FROZEN * changed).long()).clamp(max=values - 1)
    return sizes > ascending.gather(1, last_frozen).unsqueeze(2)
