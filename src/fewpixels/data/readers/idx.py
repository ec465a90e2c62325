"""MNIST's idx files, as Fashion-MNIST, KMNIST and EMNIST have them too. torchvision would read them whole."""

import gzip
import re
import struct
from pathlib import Path
from typing import IO, cast

import numpy as np

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.dataset import ReadOptions, Stored
from fewpixels.data.formats.rows import Rows, check_shape, in_place, pieces_of, stored_rows, unpacked

_IMAGES = re.compile(
    r"(?P<prefix>.*?(?P<split>train|t10k|test).*?|.*)images[-.]idx3[-.]ubyte(\.gz)?", re.IGNORECASE
)
_SPLITS = {"train": "train", "t10k": "test", "test": "test"}
_BYTE = np.dtype(np.uint8)
_GZIP_MAGIC = b"\x1f\x8b"


def recognises(path: Path) -> bool:
    return bool(_IMAGES.fullmatch(path.name) if path.is_file() else splits_in(path))


def splits_in(folder: Path) -> dict[str | None, Path]:
    """The file of images for each split."""
    splits: dict[str | None, Path] = {}
    for file in sorted(folder.glob("*ubyte*")):
        match = _IMAGES.fullmatch(file.name)
        if match and file.is_file():
            first = splits.setdefault(_SPLITS.get((match["split"] or "").lower()), file)
            # A packed file and its unpacked copy are one set.
            if _prefix(first) != _prefix(file):
                raise InputError(f"{folder} holds several data sets. Name one file, such as {first}.")
    return splits


def read(path: Path, options: ReadOptions) -> Stored:
    """The labels are in the file beside the images that is named alike."""
    if not path.is_file():
        path = splits_in(path)[options.split]
    images = _rows(path, axes=3)
    labels_name = re.compile(rf"{re.escape(_prefix(path))}labels[-.]idx1[-.]ubyte(\.gz)?", re.IGNORECASE)
    for file in sorted(path.parent.iterdir()):
        if labels_name.fullmatch(file.name) and file.is_file():
            labels = _rows(file, axes=1).read_all()
            if len(labels) != images.shape[0]:
                raise InputError(
                    f"{path} has {images.shape[0]:,} images, but {file.name} {len(labels):,} labels."
                )
            return stored_rows(images, path, labels.astype(str).tolist(), None)
    return stored_rows(images, path, None, None)


def _prefix(images: Path) -> str:
    return _IMAGES.sub(r"\g<prefix>", images.name)


def _rows(path: Path, axes: int) -> Rows:
    with as_input_error(f"{path} cannot be read as an idx file; it may be cut off"), path.open("rb") as file:
        # A browser may unpack a file and keep its name.
        packed = file.peek(2).startswith(_GZIP_MAGIC)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
        magic, *shape = struct.unpack(f">{1 + axes}I", stream.read(4 + 4 * axes))
        if magic != 0x800 + axes:
            raise InputError(f"{path} is not an idx file of bytes with {axes} axes.")
        check_shape(shape if axes == 3 else [*shape, 1, 1], path)
        if packed:
            return unpacked(path, pieces_of(stream), shape, _BYTE)
        return in_place(path, shape, _BYTE, file.tell())
