"""The loss of He et al.'s TSAA: the margin, the size of a randomly quantised mask, and its rounding error.

docs/baselines.md lists the departures.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.wrapper import Classifier
from fewpixels.core.batch import Batch
from fewpixels.core.losses import loss_of
from fewpixels.models.generators import Generator
from fewpixels.training.examples import Examples
from fewpixels.training.generator.task import GeneratorTask

# The authors' weight of both penalties, on ImageNet.
PAPER_WEIGHT = 1e-4
# The rounding error's weight beside the mask's. At equal weights, a unit that is on settles at 0.75 for good.
ROUNDING_SHARE = 0.25
# Under a k, the count that the weight is steered to comes down from all units over this share of the steps.
NARROWING = 0.5
# In one step, the steered weight changes by this factor at most, and it stays within these bounds.
STEERING, LEAST_WEIGHT, MOST_WEIGHT = 1.1, 1e-6, 10.0


class Quantising(GeneratorTask):
    weight: Tensor

    def __init__(
        self,
        network: Generator,
        classifier: Classifier,
        rule: Rule,
        attack_weight: float,
        weight: float | None,
    ) -> None:
        super().__init__(network, classifier, rule)
        self.attack_weight, self.steered = attack_weight, weight is None and rule.budget.k is not None
        self.register_buffer("weight", torch.tensor(PAPER_WEIGHT if weight is None else float(weight)))

    def forward(self, batch: Batch, progress: float) -> Tensor:
        maps, budget = self.network(batch.images, batch.labels), self.rule.budget
        rho = maps.scores.sigmoid() if batch.region is None else maps.scores.sigmoid() * batch.region
        hard = ((maps.scores > self.rule.least_score) & (rho > 0)).to(rho.dtype)
        mask = torch.where(torch.rand_like(rho) < 0.5, rho, hard)
        changed = (batch.images + budget.eps * maps.amplitude.tanh() * mask).clamp(0, 1)

        logits, slope = self.classifier.gradient(changed.detach(), batch.labels, _margin)
        unfooled = _margin(logits, batch.labels) > 0
        # This has the gradient of the margin, with its floor at 0.
        attack = unfooled * (slope.float().nan_to_num(0, 0, 0) * changed).sum((1, 2, 3))
        penalties = (mask + ROUNDING_SHARE * (rho - hard).square()).sum((1, 2, 3))
        loss: Tensor = (self.attack_weight * attack + self.weight.clone() * penalties).mean()
        if self.steered and budget.k is not None:
            units = rho[0].numel()
            wanted = units * (min(budget.k, units) / units) ** min(1, progress / NARROWING)
            excess = (hard.sum() / len(hard) / wanted).log().clamp(-1, 1)
            self.weight.mul_((math.log(STEERING) * excess).exp()).clamp_(LEAST_WEIGHT, MOST_WEIGHT)
        return loss if maps.guess is None else loss + F.cross_entropy(maps.guess, batch.labels)

    def validate(self, examples: Examples, rows: Tensor, device: torch.device) -> dict[str, Any]:
        means = self.measure(examples, rows, device)
        return means | {"steered_weight": float(self.weight), "merit": int(means["changed"] > 0)}


_margin = partial(loss_of, name="cw", targeted=False)
