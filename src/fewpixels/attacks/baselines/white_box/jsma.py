"""JSMA. a is the gradient of the target's logit, and b that of the sum of the others.

Papernot et al., "The Limitations of Deep Learning in Adversarial Settings", EuroS&P 2016.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace

import torch
from torch import Tensor

from fewpixels.attacks.common.box import clip
from fewpixels.attacks.common.rivals import target_or_runner_up
from fewpixels.attacks.drafts import cut_after, top_mask, units_due
from fewpixels.core.errors import InputError
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# Pairs are formed among so many units. A table of all pairs would take 84 GiB at 3 x 224 x 224.
SHORTLIST = 128
# A value with less room than this share of theta is at its end already.
LEAST_ROOM = 0.01


@dataclass(frozen=True)
class JSMA:
    """Change the pairs of units that most favour the target's logit over the rest (Papernot et al., 2016).

    Untargeted, it aims at the runner-up class. A step costs four passes: three for two gradients, and one to
    try the result.
    """

    minimises = True

    theta: float = 1.0
    """The change of every value, as a share of eps. Below 0, values are lowered."""

    def __post_init__(self) -> None:
        if not isinstance(self.theta, Real) or not 0 < abs(self.theta) <= 1:
            raise InputError(f"theta must lie between -1 and 1 and not be 0, but it is {self.theta!r}.")

    def run(self, search: Search) -> None:
        cut_after(search, self._add_pairs)

    def _add_pairs(self, search: Search) -> None:
        eps, used = search.budget.eps, torch.zeros_like(search.clean[:, 0], dtype=torch.bool)
        state = SimpleNamespace(target=target_or_runner_up(search), image=search.clean, used=used)
        for _ in search.steps(state, cost=4, until_fooled=True):
            moved = clip(search, search.clean + self.theta * eps)
            delta = moved - search.clean
            free = (delta.abs() >= LEAST_ROOM * abs(self.theta) * eps) & ~state.used.unsqueeze(1)
            _, gradients = search.slopes(state.image, _target_and_rest, 2, state.target)
            a, b = (gradients * (delta.sign() * free).unsqueeze(1)).sum(2).unbind(1)

            new = _most_salient_pair(a, b, free.any(1))
            # If no pair qualifies, or the passes are short, add the units that most favour the target.
            due, bound = units_due(search)
            missing = (due - state.used.sum(1)).clamp(min=2) - new.sum(1)
            new |= top_mask((a - b).masked_fill(new, 0), missing, max(bound, 2))

            state.used |= new
            search.draft = state.image = torch.where(new.unsqueeze(1), moved, state.image)
            search.probe(state.image)
            search.finish(~new.any(1))


def _target_and_rest(logits: Tensor, targets: Tensor) -> Tensor:
    target = logits.gather(1, targets.unsqueeze(1))
    return torch.cat([target, logits.sum(1, keepdim=True) - target], 1)


def _most_salient_pair(a: Tensor, b: Tensor, free: Tensor) -> Tensor:
    """N x U: true on the pair with the highest (a_i + a_j) * -(b_i + b_j), if both factors are positive."""
    scores, units = top((a - b).masked_fill(~free, -torch.inf), min(SHORTLIST, a.shape[1]))
    # NaN keeps a unit that is not free out of every pair.
    a, b = (gradient.gather(1, units).masked_fill(scores.isinf(), torch.nan) for gradient in (a, b))
    raised, lowered = a.unsqueeze(1) + a.unsqueeze(2), -(b.unsqueeze(1) + b.unsqueeze(2))
    saliency, pair = (raised * lowered).where((raised > 0) & (lowered > 0), 0).triu(1).flatten(1).max(1)
    columns = torch.stack([pair // units.shape[1], pair % units.shape[1]], 1)
    qualifies = (saliency > 0).view(-1, 1).expand(-1, 2)
    return torch.zeros_like(free).scatter_(1, units.gather(1, columns), qualifies)
