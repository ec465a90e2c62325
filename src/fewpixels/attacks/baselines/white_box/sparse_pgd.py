"""Sparse-PGD. The change is p * m, where the mask m is 1 on the k highest scores q.

Zhong et al., "Towards Efficient Training and Evaluation of Robust Models against l0 Bounded Adversarial
Perturbations", ICML 2024. docs/reference/attacks.md lists the departures.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from fewpixels.attacks.common.box import clip
from fewpixels.attacks.common.settings import CheckedSettings, Count, Positive
from fewpixels.core.errors import InputError
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

Variant = Literal["both", "projected", "unprojected"]


@dataclass(frozen=True)
class SparsePGD(CheckedSettings):
    """Signed steps on the values, and normalised steps on scores that choose k units (Zhong et al., 2024).

    Every iterate is within k. A step costs two passes.
    """

    variant: Variant = "both"
    """With "projected" only the chosen units' values move, and with "unprojected" all. "both" runs each."""
    alpha: Positive = 0.25
    """The step of the values, as a share of eps."""
    beta: Positive = 0.25
    """The step of the scores."""
    patience: Count = 3
    """The scores are drawn anew once the mask has stayed the same for so many steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variant not in get_args(Variant):
            raise InputError(f"variant must be one of {', '.join(get_args(Variant))}, not {self.variant!r}.")

    def run(self, search: Search) -> None:
        if self.variant == "both":
            search.stage(replace(self, variant="unprojected"), 0.5)
            search.stage(replace(self, variant="projected"))
            return
        state, count = _State(search), search.clean.shape[2]
        all_units = torch.arange(count, device=search.clean.device)

        for _ in search.steps(state, cost=2):
            _, units = top(state.q + state.barred, search.k)
            same_mask = (state.m.gather(1, units) > 0).all(1, keepdim=True)
            state.steps_unchanged = torch.where(same_mask, state.steps_unchanged + 1, 0)
            state.m = torch.zeros_like(state.q).scatter_(1, units, 1)
            g = search.attempt(search.at(state.values, units), units).gradient.neg_()  # The paper ascends.

            # For the gradients, the choice of the top k is taken to be a sigmoid.
            sigmoid = state.q.sigmoid()
            g_q = (g * (state.values - search.clean)).sum(1) * sigmoid * (1 - sigmoid)
            g_p = g * (state.m if self.variant == "projected" else sigmoid).unsqueeze(1)
            state.values.add_(g_p.sign_(), alpha=self.alpha * search.budget.eps)
            state.values.clamp_(search.lower, search.upper)
            norm = g_q.norm(dim=1, keepdim=True)
            scale = torch.where(norm >= 2e-10, (norm + 1e-10).reciprocal(), 0)
            state.q.addcmul_(g_q, scale, value=self.beta * math.sqrt(count))

            # The first draw, rotated by a random amount, is far cheaper than a new one.
            redrawn = state.first_q.gather(1, (all_units + (search.random(1) * count).long()) % count)
            stuck = state.steps_unchanged >= self.patience
            state.q = torch.where(stuck, redrawn, state.q)
            state.steps_unchanged = state.steps_unchanged.masked_fill(stuck, 0)


class _State:
    def __init__(self, search: Search) -> None:
        x = search.clean
        p = search.budget.eps * (2 * search.random(*x.shape[1:]) - 1)
        self.values = clip(search, x + p)
        # Standard normal.
        self.first_q = (math.sqrt(2) * (2 * search.random(x.shape[2]) - 1 + 2**-24).erfinv()).to(x.dtype)
        self.q, self.m = self.first_q.clone(), torch.zeros_like(self.first_q)
        self.steps_unchanged = torch.zeros_like(search.passes.left).unsqueeze(1)
        # Added to q, it keeps the units that cannot move out of the mask.
        self.barred = torch.zeros_like(self.q).masked_fill((search.lower == search.upper).all(1), -torch.inf)
