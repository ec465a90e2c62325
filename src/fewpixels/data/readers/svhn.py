"""SVHN's cropped digits, in MATLAB files. SciPy and torchvision would hold all the images in memory."""

import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Splits, Stored
from fewpixels.data.formats import sample
from fewpixels.data.formats.chips import head_of
from fewpixels.data.formats.matlab_check import COMPRESSED, HEADER_BYTES, elements
from fewpixels.data.formats.rows import PIECE_BYTES, Rows, check_shape, stored_rows, unpacked

# By MATLAB's codes.
_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}


def is_svhn(path: Path) -> bool:
    return sample.is_matlab(head_of(path)) and {"X", "y"} <= sample.variables(path).keys()


def splits_in(folder: Path) -> Splits:
    files = {split: folder / f"{split}_32x32.mat" for split in ("train", "test", "extra")}
    return {split: partial(read_svhn, file) for split, file in files.items() if file.is_file()}


def read_svhn(path: Path) -> Stored:
    shapes = sample.variables(path)
    if len(shape := shapes.get("X", ())) != 4 or math.prod(shapes.get("y", (0,))) != shape[3]:
        raise InputError(f"{path} is not like SVHN, where X is H x W x C x N and y has N labels.")
    check_shape(shape[::-1], path)
    with blamed_on(f"{path} cannot be read as SVHN; it may be cut off"):
        images, labels = (_array(path, name, shapes[name]) for name in ("X", "y"))
    digits = labels.read(slice(None)).ravel()
    if not np.isin(digits, range(11)).all() or {0, 10} <= set(digits.tolist()):
        raise InputError(f"{path} is not like SVHN, whose labels are 1 to 10.")
    # The digit 0 has the label 10.
    stored = stored_rows(images, path, (digits.astype(int) % 10).astype(str).tolist(), None)
    return replace(stored, read=lambda row: images.read(row).swapaxes(1, 2))


def _array(path: Path, name: str, shape: tuple[int, ...]) -> Rows:
    """With its axes reversed, since MATLAB stores the last one slowest."""
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        while True:
            kind, size = struct.unpack("<II", file.read(8))
            end = file.tell() + size
            pieces = _inflated(file, size) if kind == COMPRESSED else _read(file, size)
            head = next(pieces)[8 if kind == COMPRESSED else 0 :]
            _, _, (_, called), (code, values) = islice(elements(memoryview(head), "<"), 4)
            if head[called] == name.encode():
                body = _first(chain([head[values.start :]], pieces), values.stop - values.start)
                return unpacked(path, body, shape[::-1], np.dtype(_TYPES[code]))
            file.seek(end)


def _read(file: IO[bytes], size: int) -> Iterator[bytes]:
    return (file.read(min(PIECE_BYTES, size - done)) for done in range(0, size, PIECE_BYTES))


def _inflated(file: IO[bytes], size: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for packed in _read(file, size):
        yield inflater.decompress(packed, PIECE_BYTES)
        while inflater.unconsumed_tail:
            yield inflater.decompress(inflater.unconsumed_tail, PIECE_BYTES)
    yield inflater.flush()
    if not inflater.eof:
        raise ValueError("its compressed data ends early")


def _first(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Without the padding. It reads on past that, since zlib's checksum comes last."""
    for piece in pieces:
        yield piece[: max(0, size)]
        if (size := size - len(piece)) < -8:
            raise ValueError("it holds more than real numbers")
