"""What changes the images that a model is hardened on. Nothing here is judged, or counts as a result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fewpixels.attacks import Attack, Trained, fallback_for
from fewpixels.attacks.auto.vertex import HELD_STRENGTH, SCOUT_STRENGTH
from fewpixels.classifier.optimise.recipes import OptimisedModel, Recipe
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.losses import loss_of
from fewpixels.search.runner import search_batch
from fewpixels.training.hardening.mask_sampler import MaskSampler

Adversary = Callable[[PreparedModel, Batch], Tensor]

# A short attack is far weaker than the one that judges the model, so it gets up to this many times k.
WIDER = 4
NOISE_SHARE, NOISE_CLUSTERS = 0.02, 3
# Scouts for each unit of k, at random and by the gradient; and the share of a held move's neighbours.
SCOUTS_PER_MOVE, NEARBY_SHARE, NEARBY_REACH = 3, 0.15, 2
LEAST_SCOUTS = 12

_margin = partial(loss_of, name="cw", targeted=False)


@dataclass(frozen=True)
class Noise:
    """Random corners at random places: up to 2% of the units, or the training budget if that is more."""

    budget: Budget
    clustered: bool = False
    """Add some tight groups, which is how the strongest attacks spend their budget."""

    def __call__(self, prepared: PreparedModel, batch: Batch) -> Tensor:
        canvas = MaskSampler(self.budget, batch)
        return canvas.painted(*_noise(canvas, self.clustered))


@dataclass(frozen=True)
class Scouts:
    """A few steps in the manner of `vertex`, with clustered noise on top.

    A model soon learns to flatten the gradient at a clean image and at a finished change, and is then as weak
    as before. Half way along a change, the gradient still tells its effect.
    """

    budget: Budget
    steps: int = 2

    def __call__(self, prepared: PreparedModel, batch: Batch) -> Tensor:
        canvas = MaskSampler(self.budget, batch)
        counts = (canvas.k * (1 + (WIDER - 1) * canvas.per_image())).round()
        promised = SCOUTS_PER_MOVE * canvas.k
        held, corners, promise = canvas.nowhere(), canvas.clean, None
        for _ in range(self.steps):
            scouts = canvas.scattered(max(LEAST_SCOUTS * canvas.scale, promised))
            scouts |= canvas.clusters(canvas.usual_clusters)
            known = held
            if promise is not None:
                known = held | canvas.best(promise * canvas.per_unit(), promised, promised)
                scouts |= known | (canvas.around(held, NEARBY_REACH) & (canvas.per_unit() < NEARBY_SHARE))
            change = torch.where(known, corners, canvas.far_corners()) - canvas.clean
            point = canvas.clean + change * torch.where(held, HELD_STRENGTH, SCOUT_STRENGTH * scouts)
            gradient = prepared.health.classifier.gradient(
                point.reshape_as(batch.images), batch.labels, _margin
            )[1]
            descent = -gradient.nan_to_num(0, 0, 0).reshape_as(point)

            worth = (descent * change).clamp(min=0).sum(1, keepdim=True) * scouts
            held = canvas.best(worth, counts, WIDER * canvas.k)
            corners = torch.where(descent > 0, canvas.upper, canvas.lower)
            promise = (descent * (corners - canvas.clean)).sum(1, keepdim=True)
        specks, shades = _noise(canvas, clustered=True)
        return canvas.painted(held | specks, torch.where(held, corners, shades))


@dataclass(frozen=True)
class Searching:
    """Any attack: its first success, or else its closest try, or else clustered noise."""

    budget: Budget
    attack: Attack
    passes: int

    def __call__(self, prepared: PreparedModel, batch: Batch) -> Tensor:
        budget = self.budget
        if budget.k and not isinstance(self.attack, Trained):
            budget = replace(budget, k=WIDER * budget.k)
        ledger = search_batch(
            prepared,
            OptimisedModel(prepared.health.classifier, Recipe()),
            batch,
            torch.ones(len(batch), dtype=torch.bool),
            budget,
            self.attack,
            fallback=fallback_for(self.attack),
            passes=self.passes,
            seed=int(torch.randint(2**31, ())),
        )
        found = ledger.found.to(batch.images.device).view(-1, 1, 1, 1)
        tries = torch.where(found, ledger.examples, ledger.nearest)
        # A minimising method may never come within the budget in so few passes.
        changed = (tries != batch.images).any((1, 2, 3), keepdim=True)
        return torch.where(changed, tries, Noise(self.budget, clustered=True)(prepared, batch))


def _noise(canvas: MaskSampler, clustered: bool) -> tuple[Tensor, Tensor]:
    """Mostly little, as in an attack, and now and then much, which teaches the first layers quickly."""
    places = canvas.scattered(max(NOISE_SHARE * canvas.units, WIDER * canvas.k) * canvas.per_image().square())
    if clustered:
        places |= canvas.clusters(NOISE_CLUSTERS * canvas.usual_clusters * canvas.per_image())
    return places, canvas.far_corners()
