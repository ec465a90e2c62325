"""Which classes a classifier takes for which."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fewpixels.core.batch import as_classes
from fewpixels.core.errors import InputError
from fewpixels.data.dataset import NO_LABEL
from fewpixels.data.selection import Selection
from fewpixels.engine.engine import prepared
from fewpixels.engine.health import PROBE_IMAGES
from fewpixels.engine.outputs import Model


def count_pairs(labels: Tensor, predicted: Tensor) -> list[list[int]]:
    """Label, predicted class and count, for each pair that occurs."""
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    return [[*pair, count] for pair, count in sorted(pairs.items())]


def confusion_on(model: Model, data: Any, device: str | torch.device | None = None) -> list[list[int]]:
    images, labels, predicted = Selection(data, None, 0), [], []
    with prepared(model, images.read(images.indices[:PROBE_IMAGES].tolist())[0], 0, device) as engine:
        for part in images.indices.split(engine.health.classifier.chunks.size):
            clean, truth = images.read(part.tolist())
            if (truth == NO_LABEL).all():
                raise InputError("The test images have no labels.")
            labels.append(as_classes(truth, "The test labels", len(truth), engine.classes))
            predicted.append(engine.judge.predict(clean.to(engine.device)).cpu())
    return count_pairs(torch.cat(labels), torch.cat(predicted))
