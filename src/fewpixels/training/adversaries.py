"""What changes the images that a model is hardened on. Nothing here is judged, or counts as a result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fewpixels.attacks import Attack, Trained, fallback_for
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.engine.engine import Engine
from fewpixels.engine.losses import loss_of
from fewpixels.engine.search import Search
from fewpixels.engine.selection import top
from fewpixels.engine.tuning import Recipe, Tuned

Adversary = Callable[[Engine, Batch], Tensor]

# A short attack is far weaker than the one that judges the model, so it gets several times the budget.
LEAST_FACTOR, MOST_FACTOR = 1.0, 4.0
NOISE_SHARE = 0.02
# Each unit's score is multiplied by a random factor from this to 1.
LEAST_LUCK = 0.3

_margin = partial(loss_of, name="cw", targeted=False)


@dataclass(frozen=True)
class Noise:
    """Random corners at random places: up to 2% of the units, or the training budget if that is more."""

    budget: Budget

    def __call__(self, engine: Engine, batch: Batch) -> Tensor:
        canvas = _Canvas(self.budget, batch)
        canvas.add_noise()
        return canvas.images


@dataclass(frozen=True)
class Greedy:
    """That noise, and then a few gradient steps, each of which adds the most promising corners."""

    budget: Budget
    steps: int = 2

    def __call__(self, engine: Engine, batch: Batch) -> Tensor:
        canvas = _Canvas(self.budget, batch)
        # Without noise and luck, a model can learn to mislead the gradient and stay as weak as before.
        canvas.add_noise()
        counts = canvas.counts(LEAST_FACTOR * canvas.k / self.steps, MOST_FACTOR * canvas.k / self.steps)
        for _ in range(self.steps):
            slope = engine.health.classifier.gradient(canvas.images, batch.labels, _margin)[1]
            slope = self.budget.by_unit(slope).nan_to_num(0, 0, 0)
            corners = torch.where(slope < 0, canvas.upper, canvas.lower)
            gains = ((canvas.values - corners) * slope).sum(1)
            canvas.add(corners, gains * torch.empty_like(gains).uniform_(LEAST_LUCK, 1), counts)
        return canvas.images


@dataclass(frozen=True)
class Searching:
    """Any attack: its first success, or else its closest try."""

    budget: Budget
    attack: Attack
    passes: int

    def __call__(self, engine: Engine, batch: Batch) -> Tensor:
        wider = self.budget.k and not isinstance(self.attack, Trained)
        budget = replace(self.budget, k=round(MOST_FACTOR * (self.budget.k or 0))) if wider else self.budget
        ledger = engine.search(
            Tuned(engine.health.classifier, Recipe()), batch, torch.ones(len(batch), dtype=torch.bool),
            budget, self.attack, fallback=fallback_for(self.attack), passes=self.passes,
            seed=int(torch.randint(2**31, ())),
        )  # fmt: skip
        found = ledger.found.to(batch.images.device).view(-1, 1, 1, 1)
        return torch.where(found, ledger.examples, ledger.nearest)


class _Canvas:
    """A batch that gains changed units, a different number in each image."""

    def __init__(self, budget: Budget, batch: Batch) -> None:
        self.images = batch.images.clone(memory_format=torch.contiguous_format)
        self.values = budget.by_unit(self.images)
        self.lower, self.upper = map(budget.by_unit, budget.box(batch.images, batch.region))
        self.units = self.values.shape[2]
        self.k = min(budget.k or self.units, self.units)

    def counts(self, least: float, most: float) -> tuple[Tensor, int]:
        """One for each image, and a bound on them that needs no look at the device."""
        bound = min(max(1, round(most)), self.units)
        drawn = torch.randint(min(round(least + 0.01), bound), bound + 1, (len(self.images), 1, 1))
        return drawn.to(self.images.device), bound

    def add_noise(self) -> None:
        """Mostly little, as in an attack, and now and then much, which teaches the first layers quickly."""
        bound = min(round(max(NOISE_SHARE * self.units, MOST_FACTOR * self.k)), self.units)
        counts = (
            (bound * torch.rand(len(self.images), 1, 1, device=self.images.device).square()).round(),
            bound,
        )
        corners = torch.where(torch.rand_like(self.values) < 0.5, self.lower, self.upper)
        self.add(corners, torch.rand_like(corners[:, 0]) * (corners != self.values).any(1), counts)

    def add(self, corners: Tensor, scores: Tensor, counts: tuple[Tensor, int]) -> None:
        units = top(scores, counts[1])[1]
        taken = torch.arange(counts[1], device=units.device) < counts[0]
        chosen = torch.where(taken, Search.at(corners, units), Search.at(self.values, units))
        self.values.scatter_(2, units.unsqueeze(1).expand_as(chosen), chosen)
