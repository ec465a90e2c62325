"""From images, labels and the caller's wishes to a batch that is ready for attack."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from torch import Tensor

from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core import randomness
from fewpixels.core.batch import Batch, as_classes
from fewpixels.core.errors import InputError

Targets = Tensor | Literal["random"] | None


@dataclass(frozen=True)
class Goals:
    """The batch is on the model's device, and the rest on the CPU."""

    batch: Batch
    predicted: Tensor
    correct: Tensor
    """Of the clean images."""
    attacked: Tensor
    """Right when clean, and not of the target class already."""


def as_targets(targets: Any, count: int, classes: int) -> Targets:
    """Accepts None, "random", one class for all, or a class for each image."""
    if targets is None:
        return None
    if isinstance(targets, str):
        if targets != "random":
            raise InputError(f"targets must be 'random' or class numbers, not {targets!r}.")
        return "random"
    one_for_all = isinstance(targets, Integral) or getattr(targets, "ndim", None) == 0
    return as_classes([float(targets)] * count if one_for_all else targets, "targets", count, classes)


def set_goals(
    prepared: PreparedModel,
    images: Tensor,
    labels: Tensor | None,
    targets: Targets,
    region: Tensor | None,
    seed: int,
) -> Goals:
    """Classify the clean images. Unlabelled ones take the model's prediction as their label."""
    images = images.to(prepared.device)
    labels, region = (None if part is None else part.to(prepared.device) for part in (labels, region))
    predicted, correct = prepared.judge.classify_clean(images, labels)
    labels = predicted.clamp(min=0) if labels is None else labels
    if isinstance(targets, str):
        # Any class but the label, by a stream of draws that no search uses.
        draws = randomness.uniform(randomness.branch(randomness.image_keys(images, seed), -2))
        offsets = (draws * (prepared.classes - 1)).long().clamp(max=prepared.classes - 2)
        targets = (labels + 1 + offsets) % prepared.classes
    attacked = correct
    if targets is not None:
        targets = targets.to(prepared.device)
        attacked = correct & (targets != labels)
    return Goals(Batch(images, labels, targets, region), predicted.cpu(), correct.cpu(), attacked.cpu())


def part_of(values: Any, rows: Any) -> Any:
    """Index what is given per image, and pass on None and "random"."""
    return values[rows] if isinstance(values, Tensor) else values
