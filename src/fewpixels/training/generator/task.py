"""What the trainings of all generators share: the model under attack, and the validation metrics."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.wrapper import Classifier
from fewpixels.core.batch import Batch
from fewpixels.metrics.similarity import global_ssim, windowed_ssim
from fewpixels.models.generators import Generator, Maps
from fewpixels.training.loop import Metrics, Task


class GeneratorTask(Task):
    network: Generator

    def __init__(self, network: Generator, classifier: Classifier, rule: Rule) -> None:
        super().__init__()
        self.network, self.classifier, self.rule = network, classifier, rule

    def class_loss(self, maps: Maps, batch: Batch) -> Tensor | float:
        """For a generator that also predicts the image's class."""
        return 0.0 if maps.class_logits is None else F.cross_entropy(maps.class_logits, batch.labels)

    def measure(self, batches: Iterable[Batch]) -> Metrics:
        budget, columns = self.rule.budget, []
        for batch in batches:
            copies = batch.images.clone(memory_format=torch.contiguous_format)
            changed = self.rule.apply(self.network(batch.images), budget, copies, batch.region)
            per_image = {
                "accuracy": self.classifier.logits(changed).argmax(1) == batch.labels,
                "changed": budget.count(batch.images, changed),
                "largest_change": (changed - batch.images).abs().amax((1, 2, 3)),
                "global_ssim": global_ssim(batch.images, changed),
                "windowed_ssim": windowed_ssim(batch.images, changed),
            }
            columns.append(torch.stack([values.cpu().double() for values in per_image.values()]))
        return dict(zip(per_image, torch.cat(columns, 1).mean(1).tolist(), strict=True))

    def describe(self, metrics: Metrics) -> str:
        return describe_metrics(metrics, self.rule.budget.unit)


def describe_metrics(metrics: Metrics, unit: str) -> str:
    return (
        f"held-out accuracy under attack {metrics['accuracy']:.1%}, {metrics['changed']:.1f} "
        f"{unit}s changed, SSIM {metrics['global_ssim']:.4f} global and "
        f"{metrics['windowed_ssim']:.4f} windowed"
    )
