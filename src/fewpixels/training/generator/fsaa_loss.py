"""FSAA's loss, and the gradient through its choice of pixels that the paper leaves out.

docs/fsaa.md gives the reasons for each part.
"""

import logging
import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.wrapper import Classifier
from fewpixels.core.batch import Batch
from fewpixels.core.losses import loss_of
from fewpixels.metrics.similarity import C2, SIGMA
from fewpixels.models.generators import Generator, Maps
from fewpixels.search.search import Search
from fewpixels.search.top_k import top
from fewpixels.training.examples import Examples
from fewpixels.training.generator.loss_weights import LossWeightScheduler, collapsed
from fewpixels.training.generator.task import GeneratorTask

LAST_NOISE = 0.3
# At first, this share of the images tries the units that the gradient points to, one for every 8 of k.
HINTED, UNITS_PER_HINT = 0.3, 8
# The attack's gradient is brought to this size, beside the class guess's cross-entropy.
CREDIT_SIZE = 0.1
# What a disturbed SSIM window costs beside the L2 norm.
WINDOW_PRICE = 0.02
STEPS_BETWEEN_CHECKS = 25
BARRED = -1e9

logger = logging.getLogger("fewpixels.training")


class _Draw(NamedTuple):
    """One choice of k units for each image, and what it did. Each is N x G x k, or can be stretched to it."""

    units: Tensor
    scores: Tensor
    amplitude: Tensor
    moves: Tensor
    mask: Tensor
    """The paper's R."""
    slope: Tensor
    """Of `odds`, with the changes made."""
    odds: Tensor
    """The true class's log-odds. The paper's attack loss is their softplus."""
    fooled: Tensor


class Fooling(GeneratorTask):
    def __init__(
        self,
        network: Generator,
        classifier: Classifier,
        rule: Rule,
        steering: LossWeightScheduler,
        footprint: bool,
    ) -> None:
        super().__init__(network, classifier, rule)
        self.steering = steering
        self.footprint = footprint and rule.budget.k is not None

    def forward(self, batch: Batch, progress: float) -> Tensor:
        maps, steering = self.network(batch.images, batch.labels), self.steering
        draws = self._draws(batch, maps, progress)
        # From here on, N x draws x G x k.
        drawn = _Draw(*(torch.stack(parts, 1) for parts in zip(*draws, strict=True)))
        changes = drawn.moves * drawn.mask
        distortion = (changes.square().sum((2, 3)) + 1e-4).sqrt()
        if self.footprint:
            distortion = distortion + WINDOW_PRICE * _disturbed_windows(
                changes, drawn.units[:, :, 0], batch.images.shape[2:]
            )
        amplitude_weight, sparsity_weight = steering.penalties(progress)
        penalty = amplitude_weight * distortion
        urgency = steering.weights.attack_weight * drawn.odds.sigmoid()
        # This has the gradient of equation 2.
        cost = (
            (urgency * drawn.slope * changes).sum((2, 3)) + penalty + sparsity_weight * drawn.mask.sum((2, 3))
        )

        # What each unit adds to the loss. The draws share their urgency here, or the one that has fooled
        # the model would get no credit for it.
        (pull,) = torch.autograd.grad(penalty.sum(), changes, retain_graph=True)
        credit = ((urgency.mean(1, keepdim=True) * drawn.slope + pull) * drawn.moves.detach()).sum(
            2, keepdim=True
        )
        largest = changes.detach().abs().amax((2, 3)).mean() / self.rule.budget.eps
        steering.follow_attack(draws[0].fooled.float().mean(), largest, credit)
        size = steering.credit_size.clamp(min=1e-12)
        # The second term keeps clamped amplitudes near enough to come back.
        loss = cost / size + 0.1 * F.relu(drawn.amplitude.abs() - 1).square().sum((2, 3))
        if len(draws) > 1:
            # Raise the scores of the units that did better than the others, and of the less likely ones.
            # A hinted unit is far less likely than any that was drawn, which earns it nothing.
            likely = drawn.scores.detach().clamp(min=draws[0].scores.detach().amin(2)[..., None, None])
            regret = (_centred(credit) / size).clamp(-4, 4) + steering.temperature * _centred(likely)
            loss = loss + (regret * drawn.scores).sum((2, 3))
        guessing = 0 if maps.guess is None else F.cross_entropy(maps.guess, batch.labels)
        total: Tensor = CREDIT_SIZE * loss.mean() + guessing
        return total

    def _draws(self, batch: Batch, maps: Maps, progress: float) -> list[_Draw]:
        """Two choices of the k highest scores under Gumbel noise; or all units, if k leaves no choice."""
        budget, scores = self.rule.budget, maps.scores.detach().flatten(1)
        allowed = torch.ones_like(scores, dtype=torch.bool)
        if batch.region is not None:
            allowed = batch.region.expand_as(maps.scores).flatten(1)
            scores = scores.masked_fill(~allowed, BARRED)
        (count, total), k = scores.shape, budget.k or scores.shape[1]
        if k >= total:
            return [
                self._try(batch, maps, allowed, torch.arange(total, device=scores.device).expand(count, -1))[
                    0
                ]
            ]
        self.steering.follow_scores(scores, allowed.sum(1), k, progress)
        noise = scores.new_empty(2, count, total).uniform_(1e-9, 1 - 1e-7).log_().neg_().log_()
        noisy = noise.mul_(-max(LAST_NOISE, min(1, 2 * (1 - progress)))).add_(scores)
        first, slope = self._try(batch, maps, allowed, top(noisy[0], k)[1])

        # Chance alone may never meet the few units that matter.
        gains = -(
            slope * self._moves(budget.by_unit(batch.images), budget.by_unit(maps.amplitude.detach()))
        ).sum(1)
        gains = gains.masked_fill_(~allowed, BARRED).scatter_(1, first.units[:, 0], BARRED)
        hints = top(gains, -(-k // UNITS_PER_HINT))[1]
        hinted = torch.rand(count, 1, device=scores.device) < HINTED * (1 - progress)
        noisy[1].scatter_add_(1, hints, (1e4 * hinted).expand_as(hints))
        return [first, self._try(batch, maps, allowed, top(noisy[1], k)[1])[0]]

    def _try(self, batch: Batch, maps: Maps, allowed: Tensor, units: Tensor) -> tuple[_Draw, Tensor]:
        """Also returns the slope at every unit."""
        images, least = self.rule.budget.by_unit(batch.images), self.rule.least_score
        scores, inside = (each.flatten(1).gather(1, units).unsqueeze(1) for each in (maps.scores, allowed))
        amplitude = Search.at(self.rule.budget.by_unit(maps.amplitude), units)
        # Both the clamp and the threshold pass gradients straight through.
        moves = _passing(self._moves(Search.at(images, units), amplitude), self.rule.budget.eps * amplitude)
        moves, mask = moves * inside, (scores > least).float()
        if self.rule.threshold is not None:
            mask = _passing(mask, (scores - least).sigmoid())
        changed = images.scatter_add(2, units.unsqueeze(1).expand_as(moves), (moves * mask).detach())
        logits, slope = self.classifier.gradient(changed.view_as(batch.images), batch.labels, _odds)
        slope = slope.view_as(images).float().nan_to_num(0, 0, 0)
        odds = _odds(logits, batch.labels).float().nan_to_num(0).view(-1, 1, 1)
        fooled = batch.is_goal(logits.argmax(1))
        return _Draw(
            units.unsqueeze(1), scores, amplitude, moves, mask, Search.at(slope, units), odds, fooled
        ), slope

    def _moves(self, clean: Tensor, amplitude: Tensor) -> Tensor:
        return (clean + self.rule.budget.eps * amplitude.clamp(-1, 1)).clamp(0, 1) - clean

    def after_step(self, step: int) -> None:
        if step % STEPS_BETWEEN_CHECKS == 0 and collapsed(*self.steering.recent.tolist()):
            logger.warning(
                "fewpixels: The generator collapsed to no change. It goes on with lighter penalties."
            )
            assert isinstance(self.network, Generator)
            self.network.revive()
            self.steering.start_over()

    def validate(self, examples: Examples, rows: Tensor, device: torch.device) -> dict[str, Any]:
        means, budget = self.measure(examples, rows, device), self.rule.budget
        alive = not collapsed(
            self.steering.fooled(1 - means["accuracy"]), means["largest_change"] / budget.eps
        )
        return means | {"steered_weight": float(self.steering.pressure), "merit": int(alive)}

    def remarks(self) -> dict[str, Any]:
        return {"collapses": int(self.steering.collapses)}


_odds = partial(loss_of, name="ce", targeted=False)


def _centred(values: Tensor) -> Tensor:
    return values - values.mean((1, 2, 3), keepdim=True)


def _passing(values: Tensor, gradient_of: Tensor) -> Tensor:
    return values.detach() + (gradient_of - gradient_of.detach())


def _disturbed_windows(changes: Tensor, units: Tensor, size: torch.Size) -> Tensor:
    """About how many of SSIM's windows the changes would ruin on a flat image. Close changes share them."""
    height, width = size

    def window(places: Tensor, length: int) -> Tensor:
        distance = torch.arange(length, device=places.device) - places.unsqueeze(3)
        return (-distance.square() / (2 * SIGMA**2)).clamp(min=-30).exp() / (SIGMA * math.sqrt(2 * math.pi))

    rows, columns = window(units // width % height, height), window(units % width, width)
    variance = (rows * changes.square().mean(2).unsqueeze(3)).mT @ columns
    return (variance / (variance + C2)).sum((2, 3))
