"""Sparse-PGD: signed steps on the magnitudes, and normalised steps on the scores that choose the k units.

Zhong et al., "Towards Efficient Training and Evaluation of Robust Models against l0 Bounded Adversarial
Perturbations", ICML 2024. docs/methods.md lists the departures from the paper.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from fewpixels.core.errors import InputError, positive_number, whole_number
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

Variant = Literal["both", "projected", "unprojected"]


@dataclass
class _Iterate:
    values: Tensor
    """The clean image plus the paper's p."""
    q: Tensor
    mask: Tensor
    unchanged: Tensor
    """For how many steps the mask has stayed the same."""
    normal: Tensor
    barred: Tensor
    """Minus infinity for the units that cannot move, and 0 for the rest."""


@dataclass(frozen=True)
class SparsePGD:
    """Every iterate is within k. Two passes a step."""

    variant: Variant = "both"
    """`projected` moves only the chosen units' values, and `unprojected` all. `both` gives each half."""
    alpha: float = 0.25
    """The step of the values, as a share of eps."""
    beta: float = 0.25
    """The step of the scores."""
    patience: int = 3
    """The scores are drawn anew once the mask has stayed the same for so many steps."""

    def __post_init__(self) -> None:
        if self.variant not in get_args(Variant):
            raise InputError(f"variant must be one of {', '.join(get_args(Variant))}, not {self.variant!r}.")
        positive_number("alpha", self.alpha)
        positive_number("beta", self.beta)
        whole_number("patience", self.patience)

    def run(self, search: Search) -> None:
        if self.variant == "both":
            search.stage(replace(self, variant="unprojected"), 0.5)
            search.stage(replace(self, variant="projected"))
            return
        it, eps, count = _start(search), search.budget.eps, search.clean.shape[2]
        places = torch.arange(count, device=it.q.device)

        for _ in search.steps(it, cost=2):
            _, units = top(it.q + it.barred, search.k)
            mask = torch.zeros_like(it.q).scatter_(1, units, 1)
            it.unchanged = (it.unchanged + 1) * (it.mask.gather(1, units) > 0).all(1, keepdim=True)
            it.mask = mask
            ascent = search.attempt(search.at(it.values, units), units).gradient.neg_()

            soft = it.q.sigmoid()
            towards = (ascent * (it.values - search.clean)).sum(1) * soft * (1 - soft)
            weights = mask if self.variant == "projected" else soft
            it.values.add_((ascent * weights.unsqueeze(1)).sign_(), alpha=self.alpha * eps)
            it.values.clamp_(search.lower, search.upper)
            norm = towards.norm(dim=1, keepdim=True)
            it.q.addcmul_(towards, (norm >= 2e-10) / (norm + 1e-10), value=self.beta * math.sqrt(count))

            # The first draw, rotated by a random amount, is far cheaper than a new one.
            redrawn = it.normal.gather(1, (places + (search.random(1) * count).long()) % count)
            stuck = it.unchanged >= self.patience
            it.q, it.unchanged = torch.where(stuck, redrawn, it.q), it.unchanged * ~stuck


def _start(search: Search) -> _Iterate:
    clean = search.clean
    p = search.budget.eps * (2 * search.random(*clean.shape[1:]) - 1)
    normal = (math.sqrt(2) * (2 * search.random(clean.shape[2]) - 1 + 2**-24).erfinv()).to(clean.dtype)
    return _Iterate(
        values=(clean + p).clamp(search.lower, search.upper),
        q=normal.clone(),
        mask=torch.zeros_like(normal),
        unchanged=torch.zeros_like(normal[:, :1], dtype=torch.long),
        normal=normal,
        barred=torch.zeros_like(normal).masked_fill((search.lower == search.upper).all(1), -torch.inf),
    )
