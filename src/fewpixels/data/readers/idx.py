"""MNIST's idx files, as Fashion-MNIST, KMNIST and EMNIST have them too. torchvision would read them whole."""

import gzip
import re
import struct
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Splits, Stored
from fewpixels.data.formats.rows import Rows, check_shape, in_place, pieces_of, stored_rows, unpacked

_IMAGES = re.compile(r"(.*?(train|t10k|test).*?|.*)images[-.]idx3[-.]ubyte(\.gz)?", re.IGNORECASE)
_BYTE = np.dtype(np.uint8)


def is_idx(path: Path) -> bool:
    return bool(_IMAGES.fullmatch(path.name)) and path.is_file()


def splits_in(folder: Path) -> Splits:
    found: dict[str | None, dict[str, Path]] = {}
    # A packed file and its unpacked copy are one set.
    for file in filter(is_idx, sorted(folder.glob("*ubyte*"), reverse=True)):
        start, word, _ = cast(re.Match[str], _IMAGES.fullmatch(file.name)).groups()
        found.setdefault(word and word.lower().replace("t10k", "test"), {})[start] = file
    for files in found.values():
        if len(files) > 1:
            raise InputError(
                f"{folder} holds several data sets. Name one file, such as {min(files.values())}."
            )
    return {split: partial(read_idx, *files.values()) for split, files in found.items()}


def read_idx(path: Path) -> Stored:
    """`path` holds the images. Their labels are in the file beside it that is named alike."""
    start = cast(re.Match[str], _IMAGES.fullmatch(path.name))[1]
    name = re.compile(rf"{re.escape(start)}labels[-.]idx1[-.]ubyte(\.gz)?", re.IGNORECASE)
    beside = [file for file in sorted(path.parent.iterdir()) if name.fullmatch(file.name) and file.is_file()]
    images, labels = _rows(path, 3), _rows(beside[0], 1).read(slice(None)) if beside else None
    if labels is not None and len(labels) != images.shape[0]:
        raise InputError(
            f"{path} has {images.shape[0]:,} images, but {beside[0].name} {len(labels):,} labels."
        )
    return stored_rows(images, path, None if labels is None else labels.astype(str).tolist(), None)


def _rows(path: Path, axes: int) -> Rows:
    with blamed_on(f"{path} cannot be read as an idx file; it may be cut off"), path.open("rb") as file:
        # A browser may unpack a file and keep its name.
        packed = file.peek(2).startswith(b"\x1f\x8b")
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
        magic, *shape = struct.unpack(f">{1 + axes}I", stream.read(4 + 4 * axes))
        if magic != 0x800 + axes:
            raise InputError(f"{path} is not an idx file of bytes with {axes} axes.")
        check_shape([*shape, 1, 1][:3], path)
        if packed:
            return unpacked(path, pieces_of(stream), shape, _BYTE)
        return in_place(path, shape, _BYTE, file.tell())
