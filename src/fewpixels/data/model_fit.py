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
_LOOKED_AT = 32


def tried_on(model: Model, stored: Stored, steps: Preprocessing) -> tuple[int | None, int | None]:
    """The channels that the model needs, unless `steps` says; and its number of classes. None if unclear."""
    try:
        own, height, width = replace(steps, channels=None).apply(stored.read(0)).shape
    except InputError:
        # The file is named when it is read in earnest.
        return None, None
    if height * width > MOST_PIXELS_TRIED:
        return None, None
    tried = [steps.channels] if steps.channels else [own] if own > 4 or stored.kind == "raw" else [1, 2, 3, 4]
    counts = {each: classes_on(model, torch.full((2, each, height, width), 0.5)) for each in tried}
    taken = [each for each in tried if counts[each]]
    if steps.channels or not taken:
        return None, counts[tried[0]]
    if len(taken) == 1:
        return taken[0], counts[taken[0]]
    # Standardisation inside a model spreads grey over three channels, so it takes both.
    return 3 if taken == [1, 3] and _has_colour(stored) else None, counts.get(own)


def _has_colour(stored: Stored) -> bool:
    rows = np.unique(np.linspace(0, stored.count - 1, _LOOKED_AT).astype(int))
    return any(len(stored.read(row)) == 3 for row in rows.tolist())
