"""FSAA's loss (Wan et al., 2024, section 2), and the gradient through its choice of pixels.

    R    = 1 where rho > gamma, else 0                      (1)  the mask
    L_G  = lambda_1 L_G1 + lambda_2 L_G2 + lambda_3 L_G3    (2)
    L_G1 = -log(1 - p(true class | x + delta))              (3)  attack
    L_G2 = ||delta||_2                                      (4)  amplitude
    L_G3 = ||R||_1                                          (5)  sparsity

As printed, (1) gives the position decoder no gradient. So each step samples two sets of k units, computes
(2) on both, and raises the scores of the units that lowered it most.
docs/reference/training.md gives the reasons.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.wrapper import Classifier
from fewpixels.core.batch import Batch
from fewpixels.core.errors import notes
from fewpixels.core.losses import loss_of
from fewpixels.metrics.similarity import C2, SIGMA
from fewpixels.models.generators import Generator, Maps
from fewpixels.search.search import Search
from fewpixels.search.top_k import top
from fewpixels.training.generator.loss_weights import LossWeightScheduler, has_collapsed
from fewpixels.training.generator.task import GeneratorTask
from fewpixels.training.loop import Metrics

FINAL_GUMBEL_SCALE = 0.3
# At first, this share of the images also tries the units with the best gradient, one for every 8 of k.
HINTED_SHARE, UNITS_PER_HINT = 0.3, 8
# The weight of the normalised L_G beside the cross-entropy of the generator's own class prediction.
LOSS_SCALE = 0.1
# The weight of a disturbed SSIM window beside the L2 norm.
SSIM_WINDOW_WEIGHT = 0.02
STEPS_BETWEEN_COLLAPSE_CHECKS = 25
NEVER_CHOSEN = -1e9

_log_odds = partial(loss_of, name="ce", targeted=False)


class _Sample(NamedTuple):
    """One choice of k units for each image, and its effect. Each field broadcasts to N x G x k."""

    units: Tensor
    scores: Tensor
    amplitude: Tensor
    unmasked_delta: Tensor
    mask: Tensor
    log_odds: Tensor
    """Of the true class at x + delta. L_G1 is their softplus."""
    gradient: Tensor
    """Of `log_odds`, with respect to delta."""
    fooled: Tensor


class FSAATask(GeneratorTask):
    def __init__(
        self,
        network: Generator,
        classifier: Classifier,
        rule: Rule,
        scheduler: LossWeightScheduler,
        ssim_term: bool,
    ) -> None:
        super().__init__(network, classifier, rule)
        self.scheduler = scheduler
        self.ssim_term = ssim_term and rule.budget.k is not None

    def forward(self, batch: Batch, progress: float) -> Tensor:
        maps = self.network(batch.images, batch.labels)
        samples = self._sample_units(batch, maps, progress)
        # From here on, tensors are N x samples x G x k.
        stacked = _Sample(*(torch.stack(field, 1) for field in zip(*samples, strict=True)))
        delta = stacked.unmasked_delta * stacked.mask
        lambda_1, lambda_2, lambda_3 = self.scheduler.lambdas(progress)

        distortion = (delta.square().sum((2, 3)) + 1e-4).sqrt()  # (4)
        if self.ssim_term:
            windows = _disturbed_windows(delta, stacked.units[:, :, 0], batch.images.shape[2:])
            distortion = distortion + SSIM_WINDOW_WEIGHT * windows
        amplitude_loss = lambda_2 * distortion
        # The classifier is not in the graph, so (3) is linearised. The sigmoid is the softplus's derivative.
        attack_scale = lambda_1 * stacked.log_odds.sigmoid()
        attack_loss = (attack_scale * stacked.gradient * delta).sum((2, 3))  # (3)
        sparsity_loss = lambda_3 * stacked.mask.sum((2, 3))  # (5)
        loss = attack_loss + amplitude_loss + sparsity_loss  # (2)

        # What each unit adds to (2), to first order. The samples share their scale here, or the one that has
        # fooled the model would get no credit for it.
        (amplitude_gradient,) = torch.autograd.grad(amplitude_loss.sum(), delta, retain_graph=True)
        loss_gradient = attack_scale.mean(1, keepdim=True) * stacked.gradient + amplitude_gradient
        unit_loss = (loss_gradient * stacked.unmasked_delta.detach()).sum(2, keepdim=True)
        largest_change = delta.detach().abs().amax((2, 3)).mean() / self.rule.budget.eps
        self.scheduler.update(samples[0].fooled.float().mean(), largest_change, unit_loss)
        rms = self.scheduler.unit_loss_rms.clamp(min=1e-12)

        # The second term keeps clamped amplitudes near enough to come back.
        loss = loss / rms + 0.1 * F.relu(stacked.amplitude.abs() - 1).square().sum((2, 3))
        if len(samples) > 1:
            # A policy gradient for the scores, with the mean as its baseline and with an entropy bonus.
            # A hinted unit is far less likely than any that was sampled, which must earn it no bonus.
            lowest_sampled = samples[0].scores.detach().amin(2)[..., None, None]
            log_likelihood = stacked.scores.detach().clamp(min=lowest_sampled)
            regret = (_centred(unit_loss) / rms).clamp(-4, 4)
            regret = regret + self.scheduler.entropy_weight * _centred(log_likelihood)
            loss = loss + (regret * stacked.scores).sum((2, 3))
        return LOSS_SCALE * loss.mean() + self.class_loss(maps, batch)

    def _sample_units(self, batch: Batch, maps: Maps, progress: float) -> list[_Sample]:
        """Two Gumbel top-k samples from the scores; or one of all units, if k leaves no choice."""
        budget, scores = self.rule.budget, maps.scores.detach().flatten(1)
        allowed = torch.ones_like(scores, dtype=torch.bool)
        if batch.region is not None:
            allowed = batch.region.expand_as(maps.scores).flatten(1)
            scores = scores.masked_fill(~allowed, NEVER_CHOSEN)
        evaluate = partial(self._evaluate, batch, maps, allowed)
        count, units = scores.shape
        k = budget.k or units
        if k >= units:
            return [evaluate(torch.arange(units, device=scores.device).expand(count, -1))[0]]
        self.scheduler.update_entropy_weight(scores, allowed.sum(1), k, progress)
        gumbel_scale = max(FINAL_GUMBEL_SCALE, min(1, 2 * (1 - progress)))
        uniform = scores.new_empty(2, count, units).uniform_(1e-9, 1 - 1e-7)
        noisy_scores = uniform.log_().neg_().log_().mul_(-gumbel_scale).add_(scores)
        first, gradient = evaluate(top(noisy_scores[0], k)[1])

        # Chance alone may never reach the few units that matter, so the gradient hints at some.
        delta = self._clipped_delta(budget.by_unit(batch.images), budget.by_unit(maps.amplitude.detach()))
        gains = -(gradient * delta).sum(1)
        gains.masked_fill_(~allowed, NEVER_CHOSEN).scatter_(1, first.units[:, 0], NEVER_CHOSEN)
        hints = top(gains, math.ceil(k / UNITS_PER_HINT))[1]
        hinted = torch.rand(count, 1, device=scores.device) < HINTED_SHARE * (1 - progress)
        noisy_scores[1].scatter_add_(1, hints, torch.where(hinted, 1e4, 0.0).expand_as(hints))
        second, _ = evaluate(top(noisy_scores[1], k)[1])
        return [first, second]

    def _evaluate(self, batch: Batch, maps: Maps, allowed: Tensor, units: Tensor) -> tuple[_Sample, Tensor]:
        """Change these units and run the classifier. Also returns the gradient at every unit."""
        budget, threshold = self.rule.budget, self.rule.least_score
        clean = budget.by_unit(batch.images)
        scores = maps.scores.flatten(1).gather(1, units).unsqueeze(1)
        amplitude = Search.at(budget.by_unit(maps.amplitude), units)
        delta = self._clipped_delta(Search.at(clean, units), amplitude)
        delta = _straight_through(delta, budget.eps * amplitude) * allowed.gather(1, units).unsqueeze(1)
        mask = (scores > threshold).float()  # (1)
        if self.rule.threshold is not None:
            mask = _straight_through(mask, (scores - threshold).sigmoid())

        changed = clean.scatter_add(2, units.unsqueeze(1).expand_as(delta), (delta * mask).detach())
        logits, gradient = self.classifier.gradient(changed.view_as(batch.images), batch.labels, _log_odds)
        gradient = gradient.view_as(clean).float().nan_to_num(0, 0, 0)
        log_odds = _log_odds(logits, batch.labels).float().nan_to_num(0).view(-1, 1, 1)
        fooled = batch.is_goal(logits.argmax(1))
        at_units = Search.at(gradient, units)
        sample = _Sample(units.unsqueeze(1), scores, amplitude, delta, mask, log_odds, at_units, fooled)
        return sample, gradient

    def _clipped_delta(self, clean: Tensor, amplitude: Tensor) -> Tensor:
        return (clean + self.rule.budget.eps * amplitude.clamp(-1, 1)).clamp(0, 1) - clean

    def after_step(self, step: int) -> None:
        if step % STEPS_BETWEEN_COLLAPSE_CHECKS == 0 and has_collapsed(*self.scheduler.recent.tolist()):
            notes.warning(
                "fewpixels: The generator collapsed to no change. It goes on with lighter penalties."
            )
            self.network.reset_heads()
            self.scheduler.restart()

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        metrics = self.measure(batches)
        fooling_rate = self.scheduler.fooling_rate(1 - metrics["accuracy"])
        collapsed = has_collapsed(fooling_rate, metrics["largest_change"] / self.rule.budget.eps)
        return metrics | {"steered_weight": float(self.scheduler.penalty), "merit": int(not collapsed)}


def _centred(values: Tensor) -> Tensor:
    return values - values.mean((1, 2, 3), keepdim=True)


def _straight_through(values: Tensor, gradient_of: Tensor) -> Tensor:
    return values.detach() + (gradient_of - gradient_of.detach())


def _disturbed_windows(delta: Tensor, units: Tensor, size: torch.Size) -> Tensor:
    """About how many of SSIM's windows the changes would ruin on a flat image. Close changes share them."""
    height, width = size

    def gaussian(centres: Tensor, length: int) -> Tensor:
        distance = torch.arange(length, device=centres.device) - centres.unsqueeze(3)
        return (-distance.square() / (2 * SIGMA**2)).clamp(min=-30).exp() / (SIGMA * math.sqrt(2 * math.pi))

    rows, columns = gaussian(units // width % height, height), gaussian(units % width, width)
    variance = (rows * delta.square().mean(2).unsqueeze(3)).mT @ columns
    return (variance / (variance + C2)).sum((2, 3))
