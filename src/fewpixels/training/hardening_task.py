"""Sparse adversarial training, and its TRADES form."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.attacks import Auto, fallback_for
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.engine.engine import Engine
from fewpixels.engine.outputs import two_sided
from fewpixels.engine.tuning import recipes_for, tune
from fewpixels.training.adversaries import Adversary, Noise
from fewpixels.training.examples import Examples
from fewpixels.training.loop import Task

CLEAN_SHARE, LABEL_SMOOTHING = 0.25, 0.1
CHECK_PASSES = 100
# For this share of the steps, noise alone: it costs half as much, and a weak model needs no more.
NOISE_FIRST = 1 / 3


class Hardening(Task):
    """`engine` calls `network` itself, so it follows the weights as they change."""

    def __init__(
        self, network: nn.Module, engine: Engine, adversary: Adversary, budget: Budget, beta: float | None
    ) -> None:
        super().__init__()
        self.network, self.engine, self.adversary, self.budget, self.beta = (
            network,
            engine,
            adversary,
            budget,
            beta,
        )

    def forward(self, batch: Batch, progress: float) -> Tensor:
        # The batch is shuffled, so its first images are a random share.
        clean = round(CLEAN_SHARE * len(batch)) if self.beta is None else 0
        self.network.eval()
        with torch.no_grad():
            adversary = Noise(self.budget) if progress < NOISE_FIRST else self.adversary
            changed = adversary(self.engine, batch.select(torch.arange(clean, len(batch))))
        self.network.train()
        if self.beta is None:
            logits = self._logits(torch.cat([batch.images[:clean], changed]))
            return F.cross_entropy(logits, batch.labels, label_smoothing=LABEL_SMOOTHING)
        # In one batch, so that batch norm cannot tell the two kinds apart by their statistics.
        before, after = self._logits(torch.cat([batch.images, changed])).log_softmax(1).chunk(2)
        drift = F.kl_div(after, before, reduction="batchmean", log_target=True)
        return F.cross_entropy(before, batch.labels, label_smoothing=LABEL_SMOOTHING) + self.beta * drift

    def _logits(self, images: Tensor) -> Tensor:
        classifier = self.engine.health.classifier
        return two_sided(classifier.read_logits(self.network, classifier.feed(images)))

    def validate(self, examples: Examples, rows: Tensor, device: torch.device) -> dict[str, Any]:
        """With `auto`, whose gradient-free stage sees through a model that has only hidden its gradients."""
        engine, attack = self.engine.refreshed(), Auto()
        tuned, right, fooled = tune(engine.health, recipes_for(engine.health, "auto")), 0, 0
        for batch in examples.batches(rows, device):
            correct = engine.judge.classify_clean(batch.images, batch.labels)[1].cpu()
            ledger = engine.search(
                tuned,
                batch,
                correct,
                self.budget,
                attack,
                fallback=fallback_for(attack),
                passes=CHECK_PASSES,
                seed=0,
            )
            right, fooled = right + int(correct.sum()), fooled + int(ledger.found.sum())
        return {
            "accuracy": right / len(rows),
            "robust_accuracy": (right - fooled) / len(rows),
            "merit": right - fooled,
        }

    def describe(self, figures: dict[str, Any]) -> str:
        return "held-out accuracy {accuracy:.1%}, and {robust_accuracy:.1%} under a short attack".format(
            **figures
        )
