"""Regions stored in files."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.image_files import read_image


def read_region(path: Path) -> Tensor:
    """A black and white image or an .npy, of the size of the model's input. Non-zero may change."""
    if path.suffix.lower() == ".npy":
        with blamed_on(f"{path} cannot be read as a region"):
            mask = np.load(path, allow_pickle=False).astype(float)
    else:
        mask = read_image(path).max(0)
        with suppress(UnidentifiedImageError), Image.open(path) as image:
            if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
                raise InputError(f"{path} has transparent parts. Draw the region in white on black.")
    if not ((mask == 0) | (mask == mask.max(initial=0))).all():
        raise InputError(f"{path} has shades of grey. A region is black and white; save it as PNG, not JPEG.")
    return torch.from_numpy(mask != 0)
