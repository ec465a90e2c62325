"""The size and fit of a new classifier's input, where the user has left them open."""

from collections import defaultdict
from dataclasses import replace

import torch

from fewpixels.core.errors import notes
from fewpixels.core.preprocessing import Fit, Preprocessing, Size, fit_fields, height_and_width
from fewpixels.data.dataset import ImageData
from fewpixels.data.selection import sample_across_classes

SAMPLED_IMAGES = 500
PHOTO_SIDE = 224
# In pixels. Copies of MSTAR differ by a row or two within a class.
_SIZE_TOLERANCE = 2


def choose_preprocessing(data: ImageData, size: Size | None, fit: str | None) -> Preprocessing:
    """Chips are cropped, to the smallest if no size is given. Photos are resized."""
    labels = torch.zeros(len(data), dtype=torch.long) if data.labels is None else data.labels
    by_class = defaultdict(list)
    for index in sample_across_classes(labels, min(SAMPLED_IMAGES, len(data)), 0).tolist():
        by_class[int(labels[index])].append(data.stored_shape(index))
    shapes = [shape for group in by_class.values() for shape in group]
    one_size_per_class = len(data) > len(by_class) and all(map(_same_size, by_class.values()))
    size_leaks_class = one_size_per_class and not _same_size(shapes)
    channel_counts = {shape[0] for shape in shapes}
    chips = data.raw or (size_leaks_class and channel_counts == {1})

    steps = replace(data.origin.preprocessing, **fit_fields(fit))
    default_fit: Fit = "crop" if chips else "resize"
    if size is not None:
        sides = height_and_width(size)
    elif steps.size is not None:
        sides, default_fit = steps.size, steps.fit
    elif chips or _same_size(shapes):
        _, heights, widths = zip(*map(data.stored_shape, range(len(data))), strict=True)
        sides = min(heights), min(widths)
    else:
        sides, default_fit = (PHOTO_SIDE, PHOTO_SIDE), "resize-crop"
    channels = steps.channels or data.origin.channels or (3 if channel_counts == {1, 3} else None)
    steps = replace(steps, size=sides, fit=steps.fit if fit else default_fit, channels=channels)
    if size_leaks_class and steps.fit != "crop":
        notes.warning(
            "fewpixels: Image size differs by class, so resizing gives the class away and flatters accuracy. "
            "The fit 'crop' avoids that."
        )
    return steps


def _same_size(shapes: list[tuple[int, ...]]) -> bool:
    _, heights, widths = zip(*shapes, strict=True)
    return all(max(sides) - min(sides) <= _SIZE_TOLERANCE for sides in (heights, widths))
