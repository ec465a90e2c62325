"""SparseFool: find the nearest boundary with DeepFool, and cross its tangent plane with few values.

Modas, Moosavi-Dezfooli and Frossard, "SparseFool: a few pixels make a big difference", CVPR 2019.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.drafts import cut_after
from fewpixels.core.errors import positive_number, whole_number
from fewpixels.core.judge import own_and_others
from fewpixels.search.search import Search

OVERSHOOT = 1.02
MOST_ROUNDS = 50
# Under a short limit, rivals are dropped to leave about so many steps, and DeepFool is cut short to
# leave so many planes.
LEAST_STEPS, LEAST_PLANES = 30, 8
# Over the second half of the passes lambda doubles so many times, or a hard image would never get across.
DOUBLINGS = 6


@dataclass
class _Iterate:
    base: Tensor
    """The sparse image so far."""
    r: Tensor
    """DeepFool's dense way from there towards the boundary."""
    rounds: Tensor


@dataclass(frozen=True)
class SparseFool:
    """A step is one round of DeepFool. The images that have crossed the boundary then solve for its plane."""

    minimises: ClassVar[bool] = True

    lam: float = 3.0
    """How far beyond the boundary the plane lies. More is faster, and less sparse."""
    rivals: int = 9

    def __post_init__(self) -> None:
        positive_number("lam", self.lam)
        whole_number("rivals", self.rivals)

    def run(self, search: Search) -> None:
        cut_after(search, self._cross)

    def _cross(self, search: Search) -> None:
        affordable = max(1, min(self.rivals, search.most_passes // LEAST_STEPS - 2))
        rivals = 1 if search.targeted or affordable == 1 else search.runners_up(affordable).shape[1]
        most_rounds = min(MOST_ROUNDS, search.most_passes // (rivals + 2) // LEAST_PLANES)
        objective = partial(_gaps, count=rivals, targeted=search.targeted)
        it = _Iterate(search.clean, torch.zeros_like(search.clean), torch.zeros_like(search.left))

        for _ in search.steps(it, cost=rivals + 2, until_fooled=True):
            point = it.base.add(it.r, alpha=OVERSHOOT).clamp(0, 1)
            gaps, slopes = search.slopes(point, objective, rivals)
            free = slopes * torch.where(slopes > 0, point.unsqueeze(1) > 0, point.unsqueeze(1) < 1)
            lengths = free.norm(dim=(2, 3)).clamp(min=1e-12)
            distance, nearest = ((gaps + search.tolerance) / lengths).min(1)
            which = torch.arange(len(point), device=point.device), nearest
            crossed = (distance < 0) & (it.rounds > 0)
            stride = ~crossed * distance.clamp(min=1e-4) / lengths[which]
            it.r, it.rounds = it.r - stride.view(-1, 1, 1) * free[which], it.rounds + 1

            solve = crossed | (it.rounds >= most_rounds)
            lam = self.lam * 2 ** (DOUBLINGS * (2 * search.progress - 1).clamp(min=0))
            beyond = lam.view(-1, 1, 1) * ((it.base + it.r).clamp(0, 1) - it.base)
            solved = _across_plane(search, it.base, -slopes[which], beyond)
            it.base = torch.where(solve.view(-1, 1, 1), solved, it.base)
            it.r, it.rounds = it.r * ~solve.view(-1, 1, 1), it.rounds * ~solve
            search.draft = search.clean.lerp(it.base, OVERSHOOT).clamp(search.lower, search.upper)
            search.probe(search.draft)


def _gaps(logits: Tensor, classes: Tensor, *, count: int, targeted: bool) -> Tensor:
    """To the nearest classes; each is below 0 beyond that boundary."""
    own, others = own_and_others(logits, classes)
    behind = own.unsqueeze(1) - others.topk(count).values
    return -behind if targeted else behind


def _across_plane(search: Search, base: Tensor, normal: Tensor, beyond: Tensor) -> Tensor:
    """Move values to their ends, steepest first, until the plane through base + beyond is passed."""
    normal = normal / normal.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    needed = (normal * beyond).sum((1, 2)).clamp(min=0).unsqueeze(1) + 1e-3
    steepness, order = normal.abs().flatten(1).sort(descending=True, stable=True)
    way = (torch.where(normal > 0, search.upper, search.lower) - base).flatten(1)
    gain = steepness * way.abs().gather(1, order)
    share = ((needed - gain.cumsum(1) + gain) / gain.clamp(min=1e-30)).clamp(0, 1) * (gain > 0)
    return base + (way * torch.zeros_like(way).scatter_(1, order, share)).view_as(base)
