"""The inner maximisation of adversarial training. Nothing here is judged, or counts as a result."""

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
from fewpixels.search.runner import Runner
from fewpixels.training.hardening.mask_sampler import MaskSampler, dilate

Adversary = Callable[[PreparedModel, Batch], Tensor]
"""Returns the changed images."""

# A short attack is far weaker than the one that judges the model, so it gets up to this many times k.
K_FACTOR = 4
NOISE_SHARE = 0.02
NOISE_CLUSTERS = 3
# In a step, so many candidates for each unit of k are random, and as many again come from the gradient.
CANDIDATES_PER_UNIT = 3
MIN_RANDOM_CANDIDATES = 12
# This share of the units within that radius of a selected one are candidates too.
NEIGHBOUR_SHARE, NEIGHBOUR_RADIUS = 0.15, 2

_margin = partial(loss_of, name="cw", targeted=False)


@dataclass(frozen=True)
class NoiseAdversary:
    """Random corners at random places: up to 2% of the units, or the training budget if that is more."""

    budget: Budget
    clustered: bool = False
    """Add some tight groups, which is how the strongest attacks spend their budget."""

    def __call__(self, prepared: PreparedModel, batch: Batch) -> Tensor:
        sampler = MaskSampler(self.budget, batch)
        return sampler.apply(_noise_mask(sampler, self.clustered), sampler.random_corners())


@dataclass(frozen=True)
class ScoutsAdversary:
    """The method "scouts": a few steps in the manner of `vertex`, with clustered noise on top.

    A step moves many candidate units part of the way to a corner, takes one gradient there, and selects those
    that lower the margin most. A model soon learns to flatten the gradient at a clean image and at a finished
    change, and is then as weak as before. Half way along a change, the gradient still tells its effect.
    """

    budget: Budget
    steps: int = 2

    def __call__(self, prepared: PreparedModel, batch: Batch) -> Tensor:
        sampler, classifier = MaskSampler(self.budget, batch), prepared.health.classifier
        ks = (sampler.k * (1 + (K_FACTOR - 1) * sampler.rand_per_image())).round()
        count = CANDIDATES_PER_UNIT * sampler.k
        selected, corners = sampler.empty(), sampler.clean
        predicted_gain: Tensor | None = None
        for _ in range(self.steps):
            candidates = sampler.scattered(max(MIN_RANDOM_CANDIDATES * sampler.scale, count))
            candidates |= sampler.clusters(sampler.usual_clusters)
            # These go to the corner that the last gradient chose, and the others to a random one.
            guided = selected
            if predicted_gain is not None:
                guided = selected | sampler.top_k(predicted_gain * sampler.rand_per_unit(), count, count)
                neighbours = dilate(selected, NEIGHBOUR_RADIUS) & (sampler.rand_per_unit() < NEIGHBOUR_SHARE)
                candidates |= guided | neighbours
            delta = torch.where(sampler.values_of(guided), corners, sampler.random_corners()) - sampler.clean
            held, scouts = sampler.values_of(selected), sampler.values_of(candidates)
            point = sampler.clean + delta * torch.where(held, HELD_STRENGTH, SCOUT_STRENGTH * scouts)
            _, gradient = classifier.gradient(point.reshape_as(batch.images), batch.labels, _margin)
            descent = -gradient.nan_to_num(0, 0, 0).reshape_as(point)

            gain = sampler.per_unit((descent * delta).clamp(min=0)) * candidates
            selected = sampler.top_k(gain, ks, K_FACTOR * sampler.k)
            corners = torch.where(descent > 0, sampler.upper, sampler.lower)
            predicted_gain = sampler.per_unit(descent * (corners - sampler.clean))
        mask = selected | _noise_mask(sampler, clustered=True)
        return sampler.apply(
            mask, torch.where(sampler.values_of(selected), corners, sampler.random_corners())
        )


@dataclass(frozen=True)
class AttackAdversary:
    """Any attack: its first success, or else its closest try, or else clustered noise."""

    budget: Budget
    attack: Attack
    passes: int

    def __call__(self, prepared: PreparedModel, batch: Batch) -> Tensor:
        budget = self.budget
        if budget.k and not isinstance(self.attack, Trained):
            budget = replace(budget, k=K_FACTOR * budget.k)
        plain, seed = OptimisedModel(prepared.health.classifier, Recipe()), int(torch.randint(2**31, ()))
        fallback = fallback_for(self.attack, budget)
        runner = Runner(batch, budget, plain, prepared.judge, self.attack, fallback, self.passes, seed)
        ledger = runner.run(torch.ones(len(batch), dtype=torch.bool))
        found = ledger.found.to(batch.images.device).view(-1, 1, 1, 1)
        nearest = runner.handover.nearest(torch.arange(len(batch))).view_as(batch.images)
        tries = torch.where(found, ledger.examples, nearest)
        # A minimising method may never come within the budget in so few passes.
        changed = (tries != batch.images).any((1, 2, 3), keepdim=True)
        return torch.where(changed, tries, NoiseAdversary(self.budget, clustered=True)(prepared, batch))


def _noise_mask(sampler: MaskSampler, clustered: bool) -> Tensor:
    """Mostly few units, as in an attack, and now and then many, which teaches the first layers quickly."""
    max_count = max(NOISE_SHARE * sampler.units / sampler.unit.area, K_FACTOR * sampler.k)
    mask = sampler.scattered(max_count * sampler.rand_per_image().square())
    if clustered:
        mask |= sampler.clusters(NOISE_CLUSTERS * sampler.usual_clusters * sampler.rand_per_image())
    return mask
