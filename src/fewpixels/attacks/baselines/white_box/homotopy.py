"""The homotopy attack: accelerated proximal gradient on the loss plus a falling price for each unit.

Zhu, Chen and Wang, "Sparse and Imperceptible Adversarial Attack via a Homotopy Algorithm", ICML 2021.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.drafts import best_units, cut_after, pace, projection
from fewpixels.core.errors import positive_number, positive_share, whole_number
from fewpixels.core.losses import Loss
from fewpixels.search.search import Search

# A run at one price has so many steps, or fewer, to leave so many runs.
RUN_STEPS, LEAST_RUNS = 100, 40
FIRST_STEP = 1e-3
# By the end of the passes, the price has fallen to this share at least.
LAST_PRICE = 1e-6
DESCENT, MEMORY, SHRINK, LEAST_TRUST = 0.3, 0.9, 0.5, 1e-3


@dataclass
class _Iterate:
    change: Tensor
    before: Tensor
    """The change before that, for the momentum."""
    point: Tensor
    gradient: Tensor
    """The last extrapolated point, and the gradient there."""
    price: Tensor
    """The paper's lambda."""
    most: Tensor
    """Units that this run may use."""
    allowed: Tensor
    average: Tensor
    """Of the objective over this run."""
    trust: Tensor
    """The share of the step size that is left after the refused steps."""
    streak: Tensor


@dataclass(frozen=True)
class Homotopy:
    """A step takes the gradient at an extrapolated point (two passes), and tries one proximal step (one)."""

    minimises: ClassVar[bool] = True

    first_price: float = 3.0
    """As a multiple of the price at which a first small step changes nothing."""
    decay: float = 0.98
    growth: int = 1
    """Units that a run may add, or more if the passes are short."""
    faint: float = 0.8
    """If the mean change is under this share of eps, the next run only refines the units in use."""

    def __post_init__(self) -> None:
        positive_number("first_price", self.first_price)
        positive_share("decay", self.decay)
        positive_share("faint", self.faint)
        whole_number("growth", self.growth)

    def run(self, search: Search) -> None:
        cut_after(search, self._follow)

    def _follow(self, search: Search) -> None:
        length, eps = min(RUN_STEPS, max(1, search.most_passes // 3 // LEAST_RUNS)), search.budget.eps
        loss: Loss = "ce" if search.targeted else "cw"
        none, zero = torch.zeros_like(search.clean), torch.zeros_like(search.clean[:, 0, 0])
        it = _Iterate(none, none, none, none, zero, zero.long(), none[:, 0] == 0, zero, zero + 1, zero)
        bound, decay = 0, min(self.decay, LAST_PRICE ** (3 * length / max(3, search.most_passes)))

        for step in search.steps(it, cost=3, until_fooled=True):
            momentum = (it.streak / (it.streak + 3)).view(-1, 1, 1)
            point = projection(it.change + momentum * (it.change - it.before), search)[0]
            value, gradient, _ = search.gradient(search.clean + point, loss)
            if step == 0:
                gain = projection(-FIRST_STEP * gradient, search)[1].amax(1)
                it.price = self.first_price * gain / (2 * FIRST_STEP)
            if step % length == 0:
                bound = max(bound + self.growth, self._next_run(search, it, decay))
                it.trust = (it.trust / SHRINK ** min(length - 1, 20)).clamp(max=1)
            here = value + it.price * _used(point).sum(1)
            it.average = torch.where(it.average.isinf(), here, it.average)

            # Barzilai and Borwein's step, but at first long enough for a value to move by eps.
            moved, turned = point - it.point, gradient - it.gradient
            secant = (moved * turned).sum((1, 2)).abs() / turned.square().sum((1, 2)).clamp(min=1e-30)
            usable = gradient * torch.where(
                gradient > 0, search.clean + point > search.lower, search.clean + point < search.upper
            )
            steepest = (usable.abs().amax(1) * it.allowed).amax(1).clamp(min=1e-12)
            size = it.trust * torch.maximum(secant, eps / steepest)
            trial, gain = projection(point - size.view(-1, 1, 1) * gradient, search)
            worth = (gain - 2 * (size * it.price).unsqueeze(1)) * it.allowed
            trial = trial * best_units(worth, it.most, bound).unsqueeze(1)

            # If it succeeds, the image leaves with this draft.
            search.draft = search.clean + trial
            there = search.probe(search.clean + trial, loss) + it.price * _used(trial).sum(1)
            stride = (trial - point).square().sum((1, 2)) / size.clamp(min=1)
            accept = search.clear | (there <= torch.maximum(here, it.average) - DESCENT * stride)
            it.before, it.change = it.change, torch.where(accept.view(-1, 1, 1), trial, it.change)
            it.point, it.gradient = point, gradient
            it.average = torch.where(accept, there.lerp(it.average, MEMORY), it.average)
            it.trust = torch.where(accept, it.trust / SHRINK**0.5, it.trust * SHRINK).clamp(LEAST_TRUST, 1)
            it.streak = (it.streak + 1) * accept
            search.draft = search.clean + it.change

    def _next_run(self, search: Search, it: _Iterate, decay: float) -> int:
        """Returns a bound on the units that the pace asks for."""
        used = _used(it.change)
        mean = it.change.abs().sum((1, 2)) / it.change.count_nonzero((1, 2))
        refine = (mean <= self.faint * search.budget.eps) & it.allowed.all(1)
        it.allowed = used | ~refine.unsqueeze(1)
        due, bound = pace(search)
        it.most = torch.maximum(used.sum(1) + self.growth, due)
        it.price = it.price * decay
        it.average = torch.full_like(it.average, torch.inf)
        return bound


def _used(change: Tensor) -> Tensor:
    return (change != 0).any(1)
