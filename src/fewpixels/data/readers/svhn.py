"""SVHN's cropped digits, in MATLAB files. SciPy and torchvision would hold all the images in memory."""

import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.dataset import ReadOptions, Stored
from fewpixels.data.formats import matlab
from fewpixels.data.formats.chips import head_of
from fewpixels.data.formats.rows import PIECE_BYTES, Rows, check_shape, stored_rows, unpacked

# By MATLAB's codes.
_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}


def recognises(path: Path) -> bool:
    if not path.is_file():
        return bool(splits_in(path))
    return matlab.is_matlab(head_of(path)) and {"X", "y"} <= matlab.variables(path).keys()


def splits_in(folder: Path) -> dict[str | None, Path]:
    files = {split: folder / f"{split}_32x32.mat" for split in ("train", "test", "extra")}
    return {split: file for split, file in files.items() if file.is_file()}


def read(path: Path, options: ReadOptions) -> Stored:
    if not path.is_file():
        path = splits_in(path)[options.split]
    shapes = matlab.variables(path)
    shape = shapes.get("X", ())
    if len(shape) != 4 or "y" not in shapes or math.prod(shapes["y"]) != shape[3]:
        raise InputError(f"{path} is not like SVHN, where X is H x W x C x N and y has N labels.")
    check_shape(shape[::-1], path)
    images = _array(path, "X", shape)
    digits = _array(path, "y", (shape[3],)).read_all()
    if not np.isin(digits, range(11)).all() or {0, 10} <= set(digits.tolist()):
        raise InputError(f"{path} is not like SVHN, whose labels are 1 to 10.")
    # The digit 0 has the label 10.
    stored = stored_rows(images, path, (digits.astype(int) % 10).astype(str).tolist(), None)
    return replace(stored, read=lambda row: images.read(row).swapaxes(1, 2))


def _array(path: Path, name: str, shape: tuple[int, ...]) -> Rows:
    """With its axes reversed, since MATLAB stores the last one slowest."""
    with as_input_error(matlab.unreadable(path)), path.open("rb") as file:
        file.seek(matlab.HEADER_BYTES)
        while True:
            code, size = struct.unpack("<II", file.read(matlab.TAG_BYTES))
            end = file.tell() + size
            compressed = code == matlab.COMPRESSED
            pieces = _inflated(file, size, path) if compressed else _pieces(file, size)
            head = next(pieces, b"")
            if compressed:
                head = head[matlab.TAG_BYTES :]
            parts = list(islice(matlab.elements(head, "<"), 4))
            if len(parts) < 4:
                raise matlab.damaged(path, "an array is damaged")
            _flags, _shape, stored_name, values = parts
            if head[stored_name.span] == name.encode():
                if values.type_code not in _TYPES:
                    raise matlab.damaged(path, f"{name} does not hold numbers")
                start, stop = values.span.start, values.span.stop
                body = _without_padding(chain([head[start:]], pieces), stop - start, path)
                return unpacked(path, body, shape[::-1], np.dtype(_TYPES[values.type_code]))
            file.seek(end)


def _pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    return (file.read(min(PIECE_BYTES, size - done)) for done in range(0, size, PIECE_BYTES))


def _inflated(file: IO[bytes], size: int, path: Path) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for packed in _pieces(file, size):
        yield inflater.decompress(packed, PIECE_BYTES)
        while inflater.unconsumed_tail:
            yield inflater.decompress(inflater.unconsumed_tail, PIECE_BYTES)
    yield inflater.flush()
    if not inflater.eof:
        raise matlab.damaged(path, "its compressed data ends early")


def _without_padding(pieces: Iterator[bytes], size: int, path: Path) -> Iterator[bytes]:
    """The first `size` bytes. It reads on past them, since zlib's checksum comes last."""
    for piece in pieces:
        yield piece[: max(0, size)]
        size -= len(piece)
        if size < -matlab.TAG_BYTES:
            raise matlab.damaged(path, "it holds more than real numbers")
