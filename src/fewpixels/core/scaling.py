"""From a radar chip's magnitudes to [0, 1]. The choice decides how unusual a white pixel is."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewpixels.core.errors import InputError

DEFAULT_SCALE = "peak"
# Each name, with the default of the number that may follow it; None if none may.
_SCALES = {"peak": None, "gain": 1.0, "quarter-power": None, "decibel": 50.0}
_ABBREVIATIONS = {"qpm": "quarter-power", "db": "decibel"}


def canonical_scale(text: str) -> str:
    """The one spelling that is recorded."""
    name, colon, typed = str(text).strip().lower().partition(":")
    name = _ABBREVIATIONS.get(name, name)
    if name in _SCALES and not colon:
        return name if _SCALES[name] is None else f"{name}:{_SCALES[name]:g}"
    try:
        number = float(typed)
    except ValueError:
        number = math.nan
    if _SCALES.get(name) is None or not 0 < number < math.inf:
        raise InputError(
            "scale must be peak, gain:FACTOR, quarter-power or decibel:RANGE, with a number above 0, "
            f"not {text!r}."
        )
    return f"{name}:{number:.12g}"


def scaled(pixels: NDArray[Any], scale: str) -> NDArray[np.float32]:
    """Magnitudes in [0, 1], not rounded to grey levels. `scale` comes from `canonical_scale`."""
    if pixels.dtype == np.uint8:
        raise InputError(f"An 8-bit image is already scaled, so the scale {scale!r} does not apply.")
    if pixels.dtype.kind == "c":
        magnitude = np.abs(pixels.astype(np.complex128))
    else:
        magnitude = pixels.astype(np.float64) / (65535 if pixels.dtype == np.uint16 else 1)
    if not np.isfinite(magnitude).all() or magnitude.min() < 0:
        raise InputError("A scale takes magnitudes, but there are negative, NaN or infinite values.")
    name, _, number = scale.partition(":")
    relative = magnitude / (magnitude.max() or 1)
    if name == "gain":
        relative = magnitude * float(number)
    elif name == "quarter-power":
        relative = np.sqrt(relative)
    elif name == "decibel":
        with np.errstate(divide="ignore"):
            relative = 1 + 20 * np.log10(relative) / float(number)
    result: NDArray[np.float32] = relative.clip(0, 1).astype(np.float32)
    return result


def linear(images: Tensor, scale: str | None) -> Tensor:
    """Back to magnitudes over their peak, as far as they were not clipped."""
    name, _, number = (scale or "").partition(":")
    if name == "decibel":
        return torch.pow(10, (images - 1) * float(number) / 20)
    return images.square() if name == "quarter-power" else images
