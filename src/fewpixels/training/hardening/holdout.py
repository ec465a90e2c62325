"""Images that hardening does not train on: some choose the epoch, and others make the report."""

from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.checks.labels import check_labels
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.prepared import prepare
from fewpixels.core.errors import InputError
from fewpixels.core.files import hash_of
from fewpixels.core.progress import Bars
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.training.examples import Examples

MOST_CHECKED = 128


def divided(examples: Examples, seed: int) -> tuple[Tensor, Tensor]:
    """Held-out rows that choose the epoch, and others for the report, which that choice would flatter."""
    held = examples.split(seed)[1]
    checked = held[sample_across_classes(examples.labels[held], min(MOST_CHECKED, -(-len(held) // 2)), seed)]
    return checked, held[~torch.isin(held, checked)]


def report_images_from(
    examples: Examples, spare: Tensor, test: Any, count: int, seed: int, bars: Bars, model: object
) -> Any:
    """`test`, or else the `spare` rows; less copies of the other examples, as an oversampled class has."""
    rows = torch.arange(len(examples))
    used = rows[~torch.isin(rows, spare)] if test is None else rows
    seen = {
        hash_of([image]) for batch in examples.batches(used, torch.device("cpu")) for image in batch.images
    }

    def fresh(images: Selection, places: Tensor) -> list[int]:
        return [each for each in places.tolist() if hash_of([images.read([each])[0][0].float()]) not in seen]

    if test is None:
        pool, places = examples.selection, examples.selection.indices[spare]
        bars.say(
            "The report will use held-out training images, which the original has probably been trained on."
        )
    else:
        sample = Selection(test, count, seed, model)
        if sample.scan()[1] is None or sample.shape != examples.shape:
            raise InputError(
                f"The test images must be labelled, and of the training images' shape {examples.shape}."
            )
        if len(fresh(sample, sample.indices)) == len(sample):
            return test
        pool = Selection(test, None, seed, model)
        places = pool.indices
    if not (kept := fresh(pool, places)):
        raise InputError(
            "No image is left for the report that is not also a training image. Give other test images."
        )
    if len(kept) < len(places):
        bars.say(f"The report leaves out {len(places) - len(kept):,} images that are also training images.")
    return pool.read(kept) if pool.files is None else pool.files.select(kept)


def check_test_labels(
    model: nn.Module,
    test: Any,
    count: int,
    seed: int,
    device: str | torch.device | None,
    allow_low_accuracy: bool,
) -> None:
    """Now, and not after the training."""
    sample = Selection(test, count, seed, model)
    with prepare(model, sample.read(sample.indices[:PROBE_IMAGES].tolist())[0], seed, device) as prepared:
        try:
            check_labels(prepared, sample, sample.scan()[1], allow_low_accuracy)
        except InputError as error:
            raise InputError(f"In the test images: {error}") from None
