"""What the trainings of all generators share: the model under attack, and the check on held-out images."""

from typing import Any

import torch
from torch import Tensor

from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.wrapper import Classifier
from fewpixels.metrics.similarity import global_ssim, windowed_ssim
from fewpixels.models.generators import Generator
from fewpixels.training.examples import Examples
from fewpixels.training.loop import Task


class GeneratorTask(Task):
    def __init__(self, network: Generator, classifier: Classifier, rule: Rule) -> None:
        super().__init__()
        self.network, self.classifier, self.rule = network, classifier, rule

    def measure(self, examples: Examples, rows: Tensor, device: torch.device) -> dict[str, Any]:
        budget, parts = self.rule.budget, []
        for batch in examples.batches(rows, device):
            copies = batch.images.clone(memory_format=torch.contiguous_format)
            changed = self.rule.apply(self.network(batch.images), budget, copies, batch.region)
            figures = {
                "accuracy": self.classifier.logits(changed).argmax(1) == batch.labels,
                "changed": budget.count(batch.images, changed),
                "largest_change": (changed - batch.images).abs().amax((1, 2, 3)),
                "global_ssim": global_ssim(batch.images, changed),
                "windowed_ssim": windowed_ssim(batch.images, changed),
            }
            parts.append(torch.stack([each.cpu().double() for each in figures.values()]))
        return dict(zip(figures, torch.cat(parts, 1).mean(1).tolist(), strict=True))

    def describe(self, figures: dict[str, Any]) -> str:
        return describe(figures, self.rule.budget.unit)

    def remarks(self) -> dict[str, Any]:
        """What the model file records of this method's own."""
        return {}


def describe(figures: dict[str, Any], unit: str) -> str:
    return (
        f"held-out accuracy under attack {figures['accuracy']:.1%}, {figures['changed']:.1f} "
        f"{unit}s changed, SSIM {figures['global_ssim']:.4f} global and "
        f"{figures['windowed_ssim']:.4f} windowed"
    )
