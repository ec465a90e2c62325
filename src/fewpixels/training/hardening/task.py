"""The losses of sparse adversarial training, and its check on held-out images."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.attacks import Auto, fallback_for
from fewpixels.classifier.isolation import depends_on_mode
from fewpixels.classifier.optimise.recipes import optimise, recipes_for
from fewpixels.classifier.outputs import two_sided
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.batch import Batch
from fewpixels.search.runner import search_batch
from fewpixels.training.examples import Examples
from fewpixels.training.hardening.config import HardeningConfig
from fewpixels.training.hardening.fast_forward import quick_calls
from fewpixels.training.loop import Task

CLEAN_SHARE, LABEL_SMOOTHING = 0.25, 0.1
# A shorter attack favours hidden gradients, so the passes go to the last epochs, whose rate is low.
CHECK_PASSES, CHECKED_EPOCHS = 250, 3


class Hardening(Task):
    """`engine` calls the network that is trained, so it follows the weights as they change."""

    def __init__(self, prepared: PreparedModel, regimen: HardeningConfig, epochs: int) -> None:
        super().__init__()
        network: Any = prepared.health.classifier.model
        self.network, self.prepared, self.regimen = network, prepared, regimen
        self.adversary, self.epochs, self.progress = regimen.adversary(), epochs, 0.0
        self.quick, self.precision = quick_calls(prepared.health)
        self.switched = _layers_that_switch(network)

    def forward(self, batch: Batch, progress: float) -> Tensor:
        self.progress = progress
        if self.regimen.objective == "sat":
            # The batch is shuffled, so its first images are a random share.
            clean = round(CLEAN_SHARE * len(batch))
            changed = self._changed(batch.select(torch.arange(clean, len(batch))))
            return _entropy(self._logits(batch.images[:clean], changed), batch.labels)
        before, after = self._logits(batch.images, self._changed(batch)).chunk(2)
        if self.regimen.objective == "trades":
            loss = _entropy(before, batch.labels)
            drift = F.kl_div(
                after.log_softmax(1), before.log_softmax(1), reduction="batchmean", log_target=True
            )
        else:
            loss = torch.lerp(_entropy(after, batch.labels), _entropy(before, batch.labels), CLEAN_SHARE)
            drift = F.mse_loss(after, before)
        return loss + self.regimen.weight * drift

    @torch.no_grad()
    def _changed(self, batch: Batch) -> Tensor:
        self.network.eval()
        return self.adversary(
            replace(self.prepared, health=replace(self.prepared.health, classifier=self.quick)), batch
        )

    def _logits(self, clean: Tensor, changed: Tensor) -> Tensor:
        """In one batch, so that batch norm cannot tell the two kinds apart by their statistics."""
        for layer in self.switched:
            layer.training = True
        return two_sided(self.quick.read_logits(self.network, self.quick.feed(torch.cat([clean, changed]))))

    def validate(self, examples: Examples, rows: Tensor, device: torch.device) -> dict[str, Any]:
        """With `auto`, whose gradient-free stage sees through a model that has only hidden its gradients."""
        prepared, attack, batches = self.prepared.refreshed(), Auto(), list(examples.batches(rows, device))
        correct = rightly_classified(prepared, batches)
        right = int(correct.sum())
        if (1 - self.progress) * self.epochs > CHECKED_EPOCHS:
            return {"accuracy": right / len(rows), "robust_accuracy": None, "merit": -1}
        optimised, unbroken = optimise(prepared.health, recipes_for(prepared.health, "auto")), right
        for batch, wanted in zip(batches, correct.split([len(each) for each in batches]), strict=True):
            ledger = search_batch(
                prepared,
                optimised,
                batch,
                wanted,
                self.regimen.budget,
                attack,
                fallback=fallback_for(attack),
                passes=CHECK_PASSES,
                seed=0,
            )
            unbroken -= int(ledger.found.sum())
        return {"accuracy": right / len(rows), "robust_accuracy": unbroken / len(rows), "merit": unbroken}

    def describe(self, figures: dict[str, Any]) -> str:
        robust = figures["robust_accuracy"]
        attacked = "" if robust is None else f", and {robust:.1%} under a short attack"
        return f"held-out accuracy {figures['accuracy']:.1%}{attacked}"


def rightly_classified(prepared: PreparedModel, batches: Iterable[Batch]) -> Tensor:
    return torch.cat(
        [prepared.judge.classify_clean(batch.images, batch.labels)[1].cpu() for batch in batches]
    )


def _layers_that_switch(network: nn.Module) -> list[nn.Module]:
    """Only these leave evaluation mode: the user's own layers may return something else while they train."""
    layers: list[nn.Module] = [
        each for each in network.train().modules() if each.training and depends_on_mode(each)
    ]
    network.eval()
    return layers


def _entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)
