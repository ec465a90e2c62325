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

CLEAN_CHECK_IMAGES = 100
# A class is displaced if none of its images is right, and this share of them goes to one other class.
DISPLACED_SHARE = 0.8
# Displaced classes that point at each other are far less likely by chance than one alone. Each entry is the
# least images of a class, and the least number and share of the classes, that stop a run.
STOPS = ((3, 2, 0.02), (2, 4, 0.3))
LEAST_ALONE = 5
_OVERRIDE = "To go on anyway, pass --allow-low-accuracy."

Guesses = dict[int, Counter[int]]
"""For each label, the classes that its images are given."""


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
    right = _classified(prepared, images, sample)[2]
    accuracy = Rate(int(right.sum()), len(sample))
    found = f"{accuracy.count} of {accuracy.total} right"
    by_chance = surely_near_chance(accuracy, prepared.classes)
    if not allow_low_accuracy and (better := better_options(prepared, images, sample, right)):
        raise InputError(
            f"Clean accuracy is {'near chance' if by_chance else 'low'}: {found}, but {better[1]} with "
            f"{better[0]}. Give those, or the ones that the model was trained with. {_OVERRIDE}"
        )
    if by_chance and not allow_low_accuracy:
        raise InputError(
            f"Clean accuracy is near chance: {found}, with {prepared.classes} classes. "
            f"{TABLE[Code.NEAR_CHANCE].remedy} {_OVERRIDE}"
        )
    if near_chance(accuracy, prepared.classes):
        return {Code.NEAR_CHANCE}
    if files is not None and files.numbering == "the model's names":
        return set()
    names = None if files is None else files.classes
    return _check_order(_guesses(prepared, images, labels), names, allow_low_accuracy)


def _classified(prepared: PreparedModel, images: Selection, indices: Tensor) -> tuple[Tensor, ...]:
    """Labels, predictions, and which are right."""
    parts = []
    for part in indices.split(prepared.health.classifier.chunks.size):
        clean, labels = (each.to(prepared.device) for each in images.read(part.tolist()))
        parts.append((labels, *prepared.judge.classify_clean(clean, labels)))
    return tuple(torch.cat(column).cpu() for column in zip(*parts, strict=True))


def _guesses(prepared: PreparedModel, images: Selection, labels: Tensor) -> Guesses:
    """One image of each class in the run; and where it is wrong, more from all the data, past any limit."""
    guesses: defaultdict[int, Counter[int]] = defaultdict(Counter)
    every = labels if images.all_labels is None else images.all_labels
    firsts = images.indices[_some_of_each_class(labels, 1)]
    truth, predicted, right = _classified(prepared, images, firsts)
    pairs = list(zip(truth[right].tolist(), predicted[right].tolist(), strict=True))
    more = _some_of_each_class(every, LEAST_ALONE)
    # The classes that they are taken for matter too, to tell a swap from a confusion.
    more = more[torch.isin(every[more], torch.cat([truth[~right], predicted[~right]]))]
    for part in more.split(prepared.health.classifier.chunks.size) if len(more) else ():
        # A bad file outside the run's sample is not this run's concern.
        with suppress(InputError):
            pairs += zip(*(each.tolist() for each in _classified(prepared, images, part)[:2]), strict=True)
    for label, guess in pairs:
        guesses[label][guess] += 1
    return dict(guesses)


def _some_of_each_class(labels: Tensor, most: int) -> Tensor:
    """Spread over the class, since neighbours are often alike."""
    order, counts = labels.argsort(stable=True), labels.unique(return_counts=True)[1].unsqueeze(1)
    return order[(counts.cumsum(0) - counts + torch.arange(most) * counts // most).unique()]


def _displaced(guesses: Guesses, least: int) -> dict[int, int]:
    commonest = {label: counts.most_common(1)[0] for label, counts in sorted(guesses.items())}
    return {
        label: guess
        for label, (guess, most) in commonest.items()
        if not guesses[label][label]
        and guess >= 0
        and most >= max(least, DISPLACED_SHARE * guesses[label].total())
    }


def _check_order(guesses: Guesses, names: list[str] | None, allowed: bool) -> set[Code]:
    """A few classes out of order leave accuracy well above chance."""
    for least, classes, share in STOPS:
        displaced = _displaced(guesses, least)
        # Classes that are all taken for the same one show a weak model, not another order.
        swapped = list({guess: label for label, guess in displaced.items() if guess in displaced}.values())
        if len(swapped) >= max(classes, share * len(guesses)):
            if allowed:
                return {Code.LABELS_DISPLACED}
            moves = "; ".join(
                f"{class_name(label, names)} ({guesses[label].total()} images) is given as class {label}, "
                f"but the model says {displaced[label]}"
                for label in swapped[:4]
            )
            raise InputError(
                f"The labels seem to be in another order than the model's classes: {moves}. List the classes "
                f"in the model's order with --classes. {_OVERRIDE}"
            )
    # Where the other class has images of its own that are right, the model only confuses the two.
    alone = _displaced(guesses, LEAST_ALONE)
    return {Code.LABELS_DISPLACED for guess in alone.values() if guess in alone or guess not in guesses}
