"""What a model that declares nothing takes and returns, learnt by calling it on blank images."""

from dataclasses import replace

import numpy as np
import torch

from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import classes_on
from fewpixels.core.errors import InputError
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.data.dataset import Stored

# Larger images are probably not the model's input yet, and a trial on them could fill the memory.
MOST_PIXELS_TRIED = 2**20
_IMAGES_LOOKED_AT = 32


def channels_and_classes(model: Model, stored: Stored, steps: Preprocessing) -> tuple[int | None, int | None]:
    """The channels that the model needs, unless `steps` says; and its number of classes. None if unclear."""
    try:
        stored_channels, height, width = replace(steps, channels=None).apply(stored.read(0)).shape
    except InputError:
        # The file is named when it is read in earnest.
        return None, None
    if height * width > MOST_PIXELS_TRIED:
        return None, None

    def classes_with(channels: int) -> int | None:
        return classes_on(model, torch.full((2, channels, height, width), 0.5))

    if steps.channels:
        return None, classes_with(steps.channels)
    # Only pictures can be converted: to grey or colour, with alpha or without.
    tried = [stored_channels] if stored_channels > 4 or stored.kind == "raw" else [1, 2, 3, 4]
    classes = {channels: classes_with(channels) for channels in tried}
    taken = [channels for channels in tried if classes[channels]]
    if len(taken) == 1:
        return taken[0], classes[taken[0]]
    # Standardisation inside a model spreads grey over three channels, so it takes both.
    needs_colour = taken == [1, 3] and _has_colour(stored)
    return 3 if needs_colour else None, classes.get(stored_channels)


def _has_colour(stored: Stored) -> bool:
    rows = np.unique(np.linspace(0, stored.count - 1, _IMAGES_LOOKED_AT).astype(int))
    return any(len(stored.read(row)) == 3 for row in rows.tolist())
