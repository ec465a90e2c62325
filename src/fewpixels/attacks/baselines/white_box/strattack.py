"""StrAttack: ADMM on the margin, the L2 norm, and a penalty that leaves whole blocks unchanged.

Xu et al., "Structured Adversarial Attack: Towards General Implementation and Better Interpretability",
ICLR 2019. docs/baselines.md lists the departures.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.drafts import cut_after, draft_faintest
from fewpixels.core.errors import positive_number, whole_number
from fewpixels.search.search import Search

# Rounds of the search for c. There are fewer if they would be shorter than so many steps.
MOST_ROUNDS, LEAST_STEPS, MOST_STEPS = 6, 25, 2000
# A round of refinement freezes this share of the changed values, the smallest.
FROZEN = 0.03


@dataclass
class _Iterate:
    q: Tensor
    duals: Tensor
    """N x 3 x G x U, scaled: for the copies of q in the L2 norm, the box and the blocks."""
    free: Tensor
    c: Tensor
    too_low: Tensor
    enough: Tensor
    """The bracket on c."""
    fooled: Tensor
    """In this round."""
    least: Tensor


@dataclass(frozen=True)
class StrAttack:
    """It has no k, and changes thousands of values, so it is meant for `k=None`. Three passes a step."""

    minimises: ClassVar[bool] = True

    block: int | None = None
    """The side of a block. By default 2, rising to 13 on an image of side 299."""
    tau: float = 2.0
    gamma: float = 1.0
    """The weights of the blocks' norms and of the squared L2 norm."""
    rho: float = 1.0
    alpha: float = 5.0

    def __post_init__(self) -> None:
        if self.block is not None:
            whole_number("block", self.block)
        for name in ("tau", "gamma", "rho", "alpha"):
            positive_number(name, getattr(self, name))

    def run(self, search: Search) -> None:
        cut_after(search, self._solve, dense=True)

    def _solve(self, search: Search) -> None:
        steps, rho = search.most_passes // 3, self.rho
        rounds = min(MOST_ROUNDS, max(1, steps // LEAST_STEPS))
        # One round of refinement follows for every three of the search.
        length = min(MOST_STEPS, max(1, steps // (rounds + rounds // 3)))
        none, never = torch.zeros_like(search.clean), torch.full_like(search.clean[:, 0, 0], torch.inf)
        c = torch.full_like(never, 5 ** ((MOST_ROUNDS - rounds) / 3))
        it = _Iterate(none, none, none == 0, c, torch.zeros_like(c), never, never < 0, never)

        for step in search.steps(it, cost=3, most=length * (rounds + rounds // 3)):
            number, now = divmod(step, length)
            if now == 0:
                _next_round(search, it, number, refine=number >= rounds)
            near, boxed, blocked = (it.q.unsqueeze(1) - it.duals).unbind(1)
            copies = torch.stack(
                [
                    near * rho / (rho + 2 * self.gamma),
                    boxed.clamp(search.lower - search.clean, search.upper - search.clean),
                    blocked * (1 if number >= rounds else self._shrinkage(search, blocked)),
                ],
                1,
            )
            slope = search.gradient((search.clean + it.q).clamp(search.lower, search.upper), "cw").gradient
            # The hinge lies a little past the boundary, so that the copy in the blocks gets across too.
            slope = slope * (it.c * (search.margin < 2 * search.tolerance)).view(-1, 1, 1)
            pulls, eta = copies + it.duals, self.alpha * math.sqrt(now + 1)
            it.q = it.free * (eta * it.q + rho * (pulls.sum(1) + pulls[:, 0]) - slope) / (eta + 4 * rho)
            it.duals = pulls - it.q.unsqueeze(1)

            example = (search.clean + copies[:, 2] * it.free).clamp(search.lower, search.upper)
            search.probe(example, offer=False)
            it.fooled, it.least = it.fooled | search.clear, draft_faintest(search, example, it.least)

    def _shrinkage(self, search: Search, change: Tensor) -> Tensor:
        """For each value, the factor that the proximal map of its block's norm applies."""
        height, width = search.image_shape[1:]
        side = min(self.block or max(2, round(min(height, width) / 23)), max(height, width))
        squares = change.reshape(-1, *search.image_shape).square().sum(1, keepdim=True)
        squares = F.pad(squares, (0, -width % side, 0, -height % side))
        norms = F.avg_pool2d(squares, side).sqrt() * side
        factors = (1 - self.tau / (self.rho * norms.clamp(min=1e-12))).clamp(min=0)
        factors = F.interpolate(factors, squares.shape[2:], mode="nearest-exact")[..., :height, :width]
        return search.budget.by_unit(factors.expand(-1, *search.image_shape))


def _next_round(search: Search, it: _Iterate, number: int, *, refine: bool) -> None:
    if number:
        it.enough, it.too_low = it.c.where(it.fooled, it.enough), it.too_low.where(it.fooled, it.c)
        it.c = torch.where(it.enough.isinf(), 5 * it.c, it.enough if refine else (it.too_low + it.enough) / 2)
    if refine:
        sizes = (search.draft - search.clean).abs()
        ordered = sizes.flatten(1).sort().values
        changed = ordered.count_nonzero(1).unsqueeze(1)
        place = (ordered.shape[1] - changed + (FROZEN * changed).long()).clamp(max=ordered.shape[1] - 1)
        it.free = (sizes > ordered.gather(1, place).unsqueeze(2)) | it.least.isinf().view(-1, 1, 1)
    it.q, it.fooled = torch.zeros_like(it.q), torch.zeros_like(it.fooled)
    it.duals = it.q.unsqueeze(1).repeat(1, 3, 1, 1)
