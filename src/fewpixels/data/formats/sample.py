"""The SAMPLE data set's chips, in MATLAB files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ChipHeader
from fewpixels.data.formats import matlab
from fewpixels.data.formats.rows import check_image_size

IMAGE = "complex_img"
_MOST_LABEL_VALUES = 256
_NAME = re.compile(r"(.+?)_(?:real|synth)_.*elevdeg_([0-9]{1,3})_.*serial_(.+)", re.IGNORECASE)


def read_header(path: Path) -> ChipHeader:
    """From the release's file name, whose meaning is documented; or else from the variables."""
    if named := _NAME.fullmatch(path.stem):
        return ChipHeader(named[1].lower(), named[3], int(named[2]))
    small = [name for name, shape in matlab.variables(path).items() if np.prod(shape) <= _MOST_LABEL_VALUES]
    if "target_name" not in small:
        raise InputError(f"{path} has no class: it has neither a SAMPLE file name nor a target_name.")
    found = matlab.load(path, small, squeeze=True)
    try:
        angle = round(float(found["elevation"])) if "elevation" in found else None
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{path} has a damaged elevation, which must be one number.") from None
    return ChipHeader(str(found["target_name"]).strip().lower(), None, angle)


def read_chip(path: Path) -> NDArray[Any]:
    shape = matlab.variables(path).get(IMAGE, ())
    if len(shape) != 2:
        raise InputError(f"{path} is cut off or is not a SAMPLE chip: it has no 2-D array named {IMAGE}.")
    check_image_size(shape, path)
    pixels = matlab.load(path, [IMAGE])[IMAGE]
    if not isinstance(pixels, np.ndarray) or pixels.dtype.kind not in "uifc":
        raise InputError(f"{path} is not a SAMPLE chip: its {IMAGE} does not hold numbers.")
    return np.asarray(pixels, np.complex128)[None]
