"""JSMA: change the pair of units that most raises the target's logit while it lowers all the others'.

Papernot et al., "The Limitations of Deep Learning in Adversarial Settings", EuroS&P 2016.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.drafts import best_units, cut_after, pace
from fewpixels.core.errors import InputError
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# Pairs are formed among so many units. A table of all pairs would take 84 GiB at 3 x 224 x 224.
SHORTLIST = 128
# A value with less room than this share of eps is at its end already.
LEAST_ROOM = 0.01


@dataclass
class _Iterate:
    image: Tensor
    used: Tensor
    aim: Tensor


@dataclass(frozen=True)
class JSMA:
    """A step takes two gradients from one forward pass, and tries the result: four passes."""

    minimises: ClassVar[bool] = True

    theta: float = 1.0
    """The change of every value, as a share of eps. Below 0, values are lowered."""

    def __post_init__(self) -> None:
        if not isinstance(self.theta, Real) or not 0 < abs(self.theta) <= 1:
            raise InputError(f"theta must lie between -1 and 1 and not be 0, but it is {self.theta!r}.")

    def run(self, search: Search) -> None:
        cut_after(search, self._add_pairs)

    def _add_pairs(self, search: Search) -> None:
        aim = search.aim()
        it = _Iterate(search.clean, torch.zeros_like(search.clean[:, 0], dtype=torch.bool), aim)
        for _ in search.steps(it, cost=4, until_fooled=True):
            moved = (search.clean + self.theta * search.budget.eps).clamp(search.lower, search.upper)
            way = moved - search.clean
            free = (way.abs() >= LEAST_ROOM * abs(self.theta) * search.budget.eps) & ~it.used.unsqueeze(1)
            slopes = search.slopes(it.image, _target_and_rest, 2, it.aim)[1]
            a, b = (slopes * (way.sign() * free).unsqueeze(1)).sum(2).unbind(1)

            new = _best_pair(a, b, free.any(1))
            due, bound = pace(search)
            # Where no pair qualifies, the two units that most favour the target over the rest stand in.
            more = (due - it.used.sum(1)).clamp(min=2) - new.sum(1)
            new |= best_units((a - b) * ~new, more, max(bound, 2))
            it.used |= new
            search.draft = it.image = torch.where(new.unsqueeze(1), moved, it.image)
            search.probe(it.image)
            search.finish(~new.any(1))


def _target_and_rest(logits: Tensor, aim: Tensor) -> Tensor:
    target = logits.gather(1, aim.unsqueeze(1))
    return torch.cat([target, logits.sum(1, keepdim=True) - target], 1)


def _best_pair(a: Tensor, b: Tensor, free: Tensor) -> Tensor:
    """N x U: true on the pair of highest saliency, if there is one."""
    promise, units = top((a - b).masked_fill(~free, -torch.inf), min(SHORTLIST, a.shape[1]))
    a, b = (each.gather(1, units).masked_fill(promise.isinf(), torch.nan) for each in (a, b))
    raised, lowered = a.unsqueeze(1) + a.unsqueeze(2), -(b.unsqueeze(1) + b.unsqueeze(2))
    saliency, pair = (raised * lowered).where((raised > 0) & (lowered > 0), 0).triu(1).flatten(1).max(1)
    places = torch.stack([pair // units.shape[1], pair % units.shape[1]], 1)
    return torch.zeros_like(free).scatter_(
        1, units.gather(1, places), (saliency > 0).view(-1, 1).expand(-1, 2)
    )
