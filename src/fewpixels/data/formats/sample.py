"""The SAMPLE data set's chips, in MATLAB files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat, whosmat

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.images import MAX_VALUES
from fewpixels.data.dataset import ChipHeader
from fewpixels.data.formats.matlab_check import check_arrays

IMAGE = "complex_img"
_MOST_LABEL_VALUES = 256
_NAME = re.compile(r"(.+?)_(?:real|synth)_.*elevdeg_([0-9]{1,3})_.*serial_(.+)", re.IGNORECASE)


def is_matlab(head: bytes) -> bool:
    return head.startswith(b"MATLAB ")


def variables(path: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each plain array. Cells and structures are left out, since they may nest without limit."""
    with blamed_on(_unreadable(path)):
        listed = whosmat(str(path), appendmat=False, chars_as_strings=False)
    return {
        name: shape for name, shape, kind in listed if kind in ("double", "single", "char") or "int" in kind
    }


def read_header(path: Path) -> ChipHeader:
    """From the release's file name, whose meaning is documented; or else from the variables."""
    if named := _NAME.fullmatch(path.stem):
        return ChipHeader(named[1].lower(), named[3], int(named[2]))
    small = [name for name, shape in variables(path).items() if np.prod(shape) <= _MOST_LABEL_VALUES]
    if "target_name" not in small:
        raise InputError(f"{path} has no class: it has neither a SAMPLE file name nor a target_name.")
    with blamed_on(_unreadable(path)):
        check_arrays(path, small)
        found = loadmat(str(path), appendmat=False, variable_names=small, squeeze_me=True)
        angle = round(float(found["elevation"])) if "elevation" in found else None
    return ChipHeader(str(found["target_name"]).strip().lower(), None, angle)


def read_chip(path: Path) -> NDArray[Any]:
    shape = variables(path).get(IMAGE)
    if shape is None:
        raise InputError(f"{path} is cut off or is not a SAMPLE chip: it has no array named {IMAGE}.")
    if len(shape) != 2 or not 0 < shape[0] * shape[1] <= MAX_VALUES:
        raise InputError(f"{path} claims the shape {shape}; a chip has 1 to {MAX_VALUES:,} pixels in rows.")
    with blamed_on(_unreadable(path)):
        check_arrays(path, [IMAGE])
        pixels = loadmat(str(path), appendmat=False, variable_names=[IMAGE])[IMAGE]
        return np.asarray(pixels, np.complex128)[None]


def _unreadable(path: Path) -> str:
    return f"{path} cannot be read as a MATLAB file up to version 7; it may be cut off"
