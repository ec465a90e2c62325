"""Images that hardening does not train on: some choose the epoch, and others make the report."""

import math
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
from fewpixels.training.data import TrainingData

MAX_VALIDATION_IMAGES = 128


def split_holdout(data: TrainingData) -> tuple[Tensor, Tensor]:
    """Rows that choose the epoch, and spare ones for the report, which that choice would flatter."""
    holdout = data.split()[1]
    count = min(MAX_VALIDATION_IMAGES, math.ceil(len(holdout) / 2))
    validation = holdout[sample_across_classes(data.labels[holdout], count, data.seed)]
    return validation, holdout[~torch.isin(holdout, validation)]


def data_for_report(
    data: TrainingData, spare_rows: Tensor, test: Any, count: int, model: object, bars: Bars
) -> Any:
    """`test`, or else the spare rows. Copies of images that hardening uses are left out of either."""
    used_rows = torch.arange(len(data))
    if test is None:
        used_rows = used_rows[~torch.isin(used_rows, spare_rows)]
    used = {hash_of([image]) for batch in data.batches(used_rows, "cpu") for image in batch.images}

    def unused(images: Selection, indices: Tensor) -> list[int]:
        return [row for row in indices.tolist() if hash_of([images.read([row])[0][0].float()]) not in used]

    if test is None:
        pool, indices = data.selection, data.selection.indices[spare_rows]
        bars.say(
            "The report will use held-out training images, which the original has probably been trained on."
        )
    else:
        sample = Selection(test, count, data.seed, model)
        if sample.scan()[1] is None or sample.shape != data.shape:
            raise InputError(
                f"The test images must be labelled, and of the training images' shape {data.shape}."
            )
        if len(unused(sample, sample.indices)) == len(sample):
            return test
        pool = Selection(test, None, data.seed, model)
        indices = pool.indices
    if not (kept := unused(pool, indices)):
        raise InputError(
            "No image is left for the report that is not also a training image. Give other test images."
        )
    if len(kept) < len(indices):
        bars.say(f"The report leaves out {len(indices) - len(kept):,} images that are also training images.")
    return pool.read(kept) if pool.files is None else pool.files.select(kept)


def check_test_labels(
    model: nn.Module, test: Selection, seed: int, device: str | torch.device | None, allow_low_accuracy: bool
) -> None:
    """So that wrong labels are refused before the training, and not after it."""
    with prepare(model, test.read(test.indices[:PROBE_IMAGES].tolist())[0], seed, device) as prepared:
        try:
            check_labels(prepared, test, test.scan()[1], allow_low_accuracy)
        except InputError as error:
            raise InputError(f"In the test images: {error}") from None
