"""The loss of He et al.'s TSAA: the margin, the size of a randomly quantised mask, and its rounding error.

docs/reference/baselines.md lists the departures.
"""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.wrapper import Classifier
from fewpixels.core.batch import Batch
from fewpixels.core.losses import loss_of
from fewpixels.models.generators import Generator
from fewpixels.training.generator.loss_weights import Weights
from fewpixels.training.generator.task import GeneratorTask
from fewpixels.training.loop import Metrics

# The authors' weight of both penalties, on ImageNet.
PAPER_WEIGHT = 1e-4
# The rounding error's weight beside the mask's. At equal weights, a unit that is on settles at 0.75 for good.
ROUNDING_RATIO = 0.25
# The mask's target size comes down from all units to k over this share of the steps.
SHRINKING_SHARE = 0.5
# The adaptive weight changes by this factor at most in a step.
MAX_WEIGHT_FACTOR = 1.1
MIN_WEIGHT, MAX_WEIGHT = 1e-6, 10.0

_margin = partial(loss_of, name="cw", targeted=False)


class TSAATask(GeneratorTask):
    def __init__(self, network: Generator, classifier: Classifier, rule: Rule, weights: Weights) -> None:
        super().__init__(network, classifier, rule)
        self.weights = weights
        start = PAPER_WEIGHT if weights.sparsity_weight is None else float(weights.sparsity_weight)
        self.sparsity_weight = nn.Buffer(torch.tensor(start))

    def forward(self, batch: Batch, progress: float) -> Tensor:
        maps, budget = self.network(batch.images, batch.labels), self.rule.budget
        rho = maps.scores.sigmoid() if batch.region is None else maps.scores.sigmoid() * batch.region
        rounded = ((maps.scores > self.rule.least_score) & (rho > 0)).to(rho.dtype)
        mask = torch.where(torch.rand_like(rho) < 0.5, rho, rounded)
        changed = (batch.images + budget.eps * maps.amplitude.tanh() * mask).clamp(0, 1)

        # The classifier is not in the graph, so max(margin, 0) is linearised.
        logits, gradient = self.classifier.gradient(changed.detach(), batch.labels, _margin)
        linearised = (gradient.float().nan_to_num(0, 0, 0) * changed).sum((1, 2, 3))
        attack_loss = torch.where(_margin(logits, batch.labels) > 0, linearised, 0)
        penalties = (mask + ROUNDING_RATIO * (rho - rounded).square()).sum((1, 2, 3))
        # A clone, since the weight changes in place before the backward pass.
        loss: Tensor = self.weights.attack_weight * attack_loss + self.sparsity_weight.clone() * penalties

        if self.weights.sparsity_weight is None and budget.k is not None:
            units = rho[0].numel()
            target_size = units * (min(budget.k, units) / units) ** min(1, progress / SHRINKING_SHARE)
            excess = (rounded.sum() / len(rounded) / target_size).log().clamp(-1, 1)
            factor = (math.log(MAX_WEIGHT_FACTOR) * excess).exp()
            self.sparsity_weight.mul_(factor).clamp_(MIN_WEIGHT, MAX_WEIGHT)
        return loss.mean() + self.class_loss(maps, batch)

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        metrics = self.measure(batches)
        return metrics | {"steered_weight": float(self.sparsity_weight), "merit": int(metrics["changed"] > 0)}
