"""Whether a data set's labels are the model's classes."""

from collections import Counter, defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from fewpixels.checks.preprocessing import better_options
from fewpixels.checks.table import TABLE
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.batch import as_classes
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code
from fewpixels.data.labels import check_count, class_name
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.metrics.rates import Rate, near_chance, surely_near_chance

# Enough to tell chance from a working model, and quick.
CLEAN_CHECK_IMAGES = 100
# A class is displaced if none of its images is right, and this share of them goes to one other class.
DISPLACED_SHARE = 0.8
# One displaced class alone is reported only if it has so many images.
LEAST_ALONE = 5
# Displaced classes that point at each other are far less likely by chance, and stop a run. Either row will:
# the least images of each such class, the least number of such classes, and their least share of all classes.
SWAP_RULES = ((3, 2, 0.02), (2, 4, 0.3))
_OVERRIDE = "To go on anyway, pass --allow-low-accuracy."

Confusion = dict[int, Counter[int]]
"""For each label, how often its images are given each class."""


def check_labels(
    prepared: PreparedModel, images: Selection, labels: Tensor | None, allow_low_accuracy: bool
) -> set[Code]:
    """Stop before the long work if the labels, or the preprocessing, do not match the model."""
    files = images.files
    if files is not None and files.numbering == "listed":
        check_count(files.classes or (), prepared.classes)
    if labels is None:
        return {Code.UNLABELLED}
    as_classes(labels, "The labels", len(labels), prepared.classes)
    sample = images.indices[sample_across_classes(labels, min(CLEAN_CHECK_IMAGES, len(labels)), 0)]
    _, _, right = _classified(prepared, images, sample)
    accuracy = Rate(int(right.sum()), len(sample))
    score = f"{accuracy.count} of {accuracy.total} right"
    by_chance = surely_near_chance(accuracy, prepared.classes)
    if not allow_low_accuracy and (better := better_options(prepared, images, sample, right)):
        options, right_with_them = better
        raise InputError(
            f"Clean accuracy is {'near chance' if by_chance else 'low'}: {score}, but {right_with_them} with "
            f"{options}. Give those, or the ones that the model was trained with. {_OVERRIDE}"
        )
    if by_chance and not allow_low_accuracy:
        raise InputError(
            f"Clean accuracy is near chance: {score}, with {prepared.classes} classes. "
            f"{TABLE[Code.NEAR_CHANCE].remedy} {_OVERRIDE}"
        )
    if near_chance(accuracy, prepared.classes):
        return {Code.NEAR_CHANCE}
    if files is not None and files.numbering == "the model's names":
        return set()
    names = None if files is None else files.classes
    return _check_order(_confusion(prepared, images, labels), names, allow_low_accuracy)


def _classified(prepared: PreparedModel, images: Selection, indices: Tensor) -> tuple[Tensor, ...]:
    """Labels, predictions, and which are right."""
    results = []
    for chunk in indices.split(prepared.health.classifier.chunks.size):
        clean, labels = (tensor.to(prepared.device) for tensor in images.read(chunk.tolist()))
        results.append((labels, *prepared.judge.classify_clean(clean, labels)))
    return tuple(torch.cat(column).cpu() for column in zip(*results, strict=True))


def _confusion(prepared: PreparedModel, images: Selection, labels: Tensor) -> Confusion:
    """From one image of each class in the run; where that is wrong, from more of the data, past any limit."""
    confusion: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def add(truth: Tensor, predicted: Tensor) -> None:
        for label, guess in zip(truth.tolist(), predicted.tolist(), strict=True):
            confusion[label][guess] += 1

    truth, predicted, right = _classified(prepared, images, images.indices[_some_of_each_class(labels, 1)])
    add(truth[right], predicted[right])
    # The classes that the wrong ones are taken for matter too, to tell a swap from a weak model.
    suspects = torch.cat([truth[~right], predicted[~right]])
    all_labels = labels if images.all_labels is None else images.all_labels
    more = _some_of_each_class(all_labels, LEAST_ALONE)
    more = more[torch.isin(all_labels[more], suspects)]
    if len(more):
        for chunk in more.split(prepared.health.classifier.chunks.size):
            # A bad file outside the run's sample is not this run's concern.
            with suppress(InputError):
                add(*_classified(prepared, images, chunk)[:2])
    return dict(confusion)


def _some_of_each_class(labels: Tensor, most: int) -> Tensor:
    """The indices of up to `most` images of each class, spread over it since neighbours are often alike."""
    sizes = labels.unique(return_counts=True)[1].unsqueeze(1)
    starts = sizes.cumsum(0) - sizes
    return labels.argsort(stable=True)[(starts + torch.arange(most) * sizes // most).unique()]


def _displaced(confusion: Confusion, least_images: int) -> dict[int, int]:
    """Each displaced label, with the class that its images are given."""
    displaced = {}
    for label, guesses in sorted(confusion.items()):
        guess, count = guesses.most_common(1)[0]
        enough = max(least_images, DISPLACED_SHARE * guesses.total())
        if guesses[label] == 0 and guess >= 0 and count >= enough:
            displaced[label] = guess
    return displaced


def _check_order(confusion: Confusion, names: list[str] | None, allow_low_accuracy: bool) -> set[Code]:
    """Look for a few classes out of order, which leave accuracy well above chance."""
    for least_images, least_classes, least_share in SWAP_RULES:
        displaced = _displaced(confusion, least_images)
        # Classes that are all taken for the same one show a weak model, not another order, and count once.
        swapped = list({guess: label for label, guess in displaced.items() if guess in displaced}.values())
        if len(swapped) >= max(least_classes, least_share * len(confusion)):
            if allow_low_accuracy:
                return {Code.LABELS_DISPLACED}
            moves = "; ".join(
                f"{class_name(label, names)} ({confusion[label].total()} images) is given as class {label}, "
                f"but the model says {displaced[label]}"
                for label in swapped[:4]
            )
            raise InputError(
                f"The labels seem to be in another order than the model's classes: {moves}. List the classes "
                f"in the model's order with --classes. {_OVERRIDE}"
            )
    # Where the other class has images of its own that are right, the model only confuses the two.
    displaced = _displaced(confusion, LEAST_ALONE)
    if any(guess in displaced or guess not in confusion for guess in displaced.values()):
        return {Code.LABELS_DISPLACED}
    return set()
