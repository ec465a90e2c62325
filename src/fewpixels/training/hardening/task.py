"""The losses of sparse adversarial training, and its validation under attack."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.attacks import Auto, fallback_for
from fewpixels.classifier.isolation import depends_on_mode
from fewpixels.classifier.optimise.recipes import optimise, recipes_for
from fewpixels.classifier.outputs import two_sided
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.batch import Batch
from fewpixels.search.runner import Runner
from fewpixels.training.hardening.config import HardeningConfig
from fewpixels.training.hardening.layout_and_precision import choose_layout_and_precision
from fewpixels.training.loop import Metrics, Task

CLEAN_SHARE = 0.25
LABEL_SMOOTHING = 0.1
# A shorter attack favours hidden gradients, so the passes go to the last epochs, whose rate is low.
CHECK_PASSES, CHECKED_EPOCHS = 250, 3


class HardeningTask(Task):
    """Trains the very network that `prepared` calls, so attacks follow the weights as they change."""

    def __init__(self, prepared: PreparedModel, config: HardeningConfig, epochs: int) -> None:
        super().__init__()
        self.network = cast(nn.Module, prepared.health.classifier.model)
        self.prepared, self.config, self.epochs = prepared, config, epochs
        self.adversary = config.adversary()
        self.progress = 0.0
        self.classifier, self.precision = choose_layout_and_precision(prepared.health)
        # Only these leave evaluation mode: the user's own layers may return something else while they train.
        self.norm_and_dropout_layers = [
            layer for layer in self.network.train().modules() if layer.training and depends_on_mode(layer)
        ]
        self.network.eval()

    def forward(self, batch: Batch, progress: float) -> Tensor:
        self.progress = progress
        labels = batch.labels
        if self.config.objective == "sat":
            # The batch is shuffled, so its first images are a random share.
            left_clean = round(CLEAN_SHARE * len(batch))
            changed = self._perturb(batch.select(torch.arange(left_clean, len(batch))))
            return _cross_entropy(self._logits(batch.images[:left_clean], changed), labels)
        clean, attacked = self._logits(batch.images, self._perturb(batch)).chunk(2)
        if self.config.objective == "trades":
            loss = _cross_entropy(clean, labels)
            distance = F.kl_div(
                attacked.log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True
            )
        else:
            loss = torch.lerp(_cross_entropy(attacked, labels), _cross_entropy(clean, labels), CLEAN_SHARE)
            distance = F.mse_loss(attacked, clean)
        return loss + self.config.effective_beta * distance

    @torch.no_grad()
    def _perturb(self, batch: Batch) -> Tensor:
        self.network.eval()
        health = replace(self.prepared.health, classifier=self.classifier)
        return self.adversary(replace(self.prepared, health=health), batch)

    def _logits(self, clean: Tensor, changed: Tensor) -> Tensor:
        """In one batch, so that batch norm cannot tell the two kinds apart by their statistics."""
        for layer in self.norm_and_dropout_layers:
            layer.training = True
        images = self.classifier.feed(torch.cat([clean, changed]))
        return two_sided(self.classifier.read_logits(self.network, images))

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """With `auto`, whose gradient-free stage sees through a model that has only hidden its gradients."""
        prepared, attack, batches = self.prepared.refreshed(), Auto(), list(batches)
        correct = is_correct(prepared, batches)
        unbroken, total = int(correct.sum()), len(correct)
        accuracy = unbroken / total
        if (1 - self.progress) * self.epochs > CHECKED_EPOCHS:
            return {"accuracy": accuracy, "robust_accuracy": None, "merit": -1}
        optimised = optimise(prepared.health, recipes_for(prepared.health, "auto"))
        budget, fallback = self.config.budget, fallback_for(attack, self.config.budget)
        for batch, to_attack in zip(batches, correct.split(list(map(len, batches))), strict=True):
            runner = Runner(batch, budget, optimised, prepared.judge, attack, fallback, CHECK_PASSES, seed=0)
            unbroken -= int(runner.run(to_attack).found.sum())
        return {"accuracy": accuracy, "robust_accuracy": unbroken / total, "merit": unbroken}

    def describe(self, metrics: Metrics) -> str:
        robust = metrics["robust_accuracy"]
        attacked = "" if robust is None else f", and {robust:.1%} under a short attack"
        return f"held-out accuracy {metrics['accuracy']:.1%}{attacked}"


def is_correct(prepared: PreparedModel, batches: Iterable[Batch]) -> Tensor:
    """For each image, whether the model is right on it when clean."""
    return torch.cat(
        [prepared.judge.classify_clean(batch.images, batch.labels)[1].cpu() for batch in batches]
    )


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)
