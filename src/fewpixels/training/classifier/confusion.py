"""Which classes a classifier takes for which, on images that it was not trained on."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare
from fewpixels.core.batch import as_classes
from fewpixels.core.errors import InputError, notes
from fewpixels.data.dataset import ImageData
from fewpixels.data.loading import load_data
from fewpixels.data.selection import Selection


def count_pairs(labels: Tensor, predicted: Tensor) -> list[list[int]]:
    """Label, predicted class and count, for each pair that occurs."""
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    return [[*pair, count] for pair, count in sorted(pairs.items())]


def load_test_images(path: Path, trained_on: ImageData) -> ImageData:
    """Load test images, numbered and scaled like the training images, and leave out any of those."""
    origin = trained_on.origin
    load = partial(load_data, path, preprocessing=origin.preprocessing)
    # Only raw chips have headers, and they alone do not mean their test split by default.
    split = "test" if origin.split and load().headers else None
    data = load(classes=origin.classes, split=split, channels=origin.channels)
    if data.labels is None or trained_on.labels is None:
        raise InputError(f"The images in {path if data.labels is None else origin.path} have no labels.")
    classes = len(origin.classes) if origin.classes else int(trained_on.labels.max()) + 1
    as_classes(data.labels, "The test labels", len(data), classes)
    training_files = {Path(trained_on.source(row)).resolve() for row in range(len(trained_on))}
    rows = [row for row in range(len(data)) if Path(data.source(row)).resolve() not in training_files]
    if not rows:
        raise InputError(f"Every image in {path} is a training image, so it cannot serve as a test.")
    if len(rows) < len(data):
        notes.warning(
            "fewpixels: The test leaves out the %d images that are also training images.",
            len(data) - len(rows),
        )
    return data.select(rows)


def confusion_on(model: Model, data: Any, device: str | torch.device | None = None) -> list[list[int]]:
    """The model's confusion on all of `data`, in the form of `count_pairs`."""
    images = Selection(data, None, 0)
    labels, predicted = [], []
    with prepare(model, images.read(images.indices[:PROBE_IMAGES].tolist())[0], 0, device) as prepared:
        for chunk in images.indices.split(prepared.health.classifier.chunks.size):
            clean, truth = images.read(chunk.tolist())
            labels.append(as_classes(truth, "The test labels", len(truth), prepared.classes))
            predicted.append(prepared.judge.predict(clean.to(prepared.device)).cpu())
    return count_pairs(torch.cat(labels), torch.cat(predicted))
