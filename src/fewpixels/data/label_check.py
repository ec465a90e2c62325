"""Whether a data set's labels are the model's classes."""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from fewpixels.core.batch import as_classes
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code, Finding
from fewpixels.data.labels import check_count, class_name
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.engine.engine import Engine
from fewpixels.metrics.rates import Rate, near_chance, surely_near_chance

LEAST_CHECKED, MOST_CHECKED = 100, 500
# A class is displaced if none of its images is right, and this share of them goes to one other class.
DISPLACED_SHARE = 0.8
# Two displaced classes that point at each other are far less likely by chance than one.
LEAST_IN_A_SWAP, LEAST_ALONE = 3, 5
_OVERRIDE = "To go on anyway, pass --allow-low-accuracy."


def check_labels(
    engine: Engine, images: Selection, labels: Tensor | None, allow_low_accuracy: bool
) -> set[Code]:
    """Stop before the long work if the labels do not match the model."""
    files = images.files
    if files is not None and files.numbering == "listed":
        check_count(files.classes or (), engine.classes)
    if labels is None:
        return {Code.UNLABELLED}
    as_classes(labels, "The labels", len(labels), engine.classes)
    count = min(max(LEAST_CHECKED, LEAST_ALONE * len(labels.unique())), MOST_CHECKED, len(labels))
    sample = sample_across_classes(labels, count, 0)
    right, predicted = 0, []
    for part in images.indices[sample].split(engine.health.classifier.chunks.size):
        clean, truth = (tensor.to(engine.device) for tensor in images.read(part.tolist()))
        classes, correct = engine.judge.classify_clean(clean, truth)
        right += int(correct.sum())
        predicted.append(classes.cpu())
    accuracy = Rate(right, count)
    if surely_near_chance(accuracy, engine.classes) and not allow_low_accuracy:
        raise InputError(
            f"Clean accuracy is near chance: {right} of {count} right, with {engine.classes} classes. "
            f"{Finding(Code.NEAR_CHANCE).remedy} {_OVERRIDE}"
        )
    if near_chance(accuracy, engine.classes):
        return {Code.NEAR_CHANCE}
    if files is not None and files.numbering == "the model's names":
        return set()
    names = None if files is None else files.classes
    return _check_order(labels[sample].tolist(), torch.cat(predicted).tolist(), names, allow_low_accuracy)


def _check_order(
    labels: list[int], predicted: list[int], names: list[str] | None, allowed: bool
) -> set[Code]:
    """A few classes out of order leave accuracy well above chance."""
    guesses: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for label, guess in zip(labels, predicted, strict=True):
        guesses[label][guess] += 1
    displaced = {}
    for label, counts in sorted(guesses.items()):
        ((guess, most),) = counts.most_common(1)
        if (
            not counts[label]
            and guess >= 0
            and most >= max(LEAST_IN_A_SWAP, DISPLACED_SHARE * counts.total())
        ):
            displaced[label] = guess
    swapped = [label for label, guess in displaced.items() if guess in displaced]
    if swapped and not allowed:
        shown = list(dict.fromkeys([swapped[0], displaced[swapped[0]], *swapped]))[:4]
        moves = "; ".join(
            f"{class_name(label, names)} ({guesses[label].total()} images) is given as class {label}, but "
            f"the model says {displaced[label]}"
            for label in shown
        )
        raise InputError(
            f"The labels seem to be in another order than the model's classes: {moves}. List the classes in "
            f"the model's order with --classes. {_OVERRIDE}"
        )
    # Where the other class has images of its own that are right, the model only confuses the two.
    alone = any(
        guess not in guesses and guesses[label].total() >= LEAST_ALONE for label, guess in displaced.items()
    )
    return {Code.LABELS_DISPLACED} if swapped or alone else set()
