"""The size and fit of a new classifier's input, where the user has left them open."""

import logging
from collections import defaultdict
from dataclasses import replace

import torch

from fewpixels.core.preprocessing import Preprocessing, Size, fit_fields, height_and_width
from fewpixels.data.dataset import ImageData
from fewpixels.data.selection import sample_across_classes

SAMPLE = 500
PHOTO_SIDE = 224
# Copies of MSTAR differ by a row or two within a class.
_SAME_WITHIN_PIXELS = 2

logger = logging.getLogger("fewpixels.training")


def input_steps(data: ImageData, size: Size | None, fit_text: str | None) -> Preprocessing:
    """Chips are cropped, to the smallest if no size is given. Photos are resized."""
    labels = torch.zeros(len(data), dtype=torch.long) if data.labels is None else data.labels
    by_class = defaultdict(list)
    for index in sample_across_classes(labels, min(SAMPLE, len(data)), 0).tolist():
        by_class[int(labels[index])].append(data.stored_shape(index))
    shapes = {shape for group in by_class.values() for shape in group}
    leaks = not _alike(list(shapes)) and all(map(_alike, by_class.values())) and len(data) > len(by_class)
    channels = {shape[0] for shape in shapes}
    chips = data.raw or (leaks and channels == {1})

    steps = replace(data.origin.preprocessing, **fit_fields(fit_text))
    fit = steps.fit if fit_text else None
    steps = replace(
        steps, channels=steps.channels or data.origin.channels or (3 if channels == {1, 3} else None)
    )
    if size is not None:
        steps = replace(steps, size=height_and_width(size), fit=fit or ("crop" if chips else "resize"))
    elif steps.size is not None:
        steps = replace(steps, fit=fit or steps.fit)
    elif chips or _alike(list(shapes)):
        heights, widths = zip(*(data.stored_shape(index)[1:] for index in range(len(data))), strict=True)
        steps = replace(steps, size=(min(heights), min(widths)), fit=fit or ("crop" if chips else "resize"))
    else:
        steps = replace(steps, size=(PHOTO_SIDE, PHOTO_SIDE), fit=fit or "resize-crop")
    if leaks and steps.fit != "crop":
        logger.warning(
            "fewpixels: Image size differs by class, so resizing gives the class away and flatters accuracy. "
            "The fit 'crop' avoids that."
        )
    return steps


def _alike(shapes: list[tuple[int, ...]]) -> bool:
    return all(
        max(sides) - min(sides) <= _SAME_WITHIN_PIXELS for sides in list(zip(*shapes, strict=True))[1:]
    )
