"""NumPy arrays of images and of labels: in an .npz, or in .npy files side by side."""

import re
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from fewpixels.core.batch import from_one_hot
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Splits, Stored
from fewpixels.data.image_files import stored_files
from fewpixels.data.rows import check_shape, in_place, npy_header, pieces_of, stored_rows, unpacked

IMAGE_KEYS = ("images", "x", "data", "imgs", "image", "img", "inputs", "pixel_values", "arr_0")
LABEL_KEYS = ("labels", "y", "targets", "label", "target", "fine_label", "arr_1")
MAX_LABEL_BYTES = 2**31
_SPLIT = re.compile(r"(.*?)[-_ .]?(train|test|val)(?:ing|idation|id)?[-_ .]?(.*)")

Pair = tuple[str, str | None]
"""The names of some images and of their labels."""


def splits_in_npz(path: Path, channels: int | None) -> Splits:
    """The key is None for arrays whose names say no split."""
    with blamed_on(_unreadable(path)), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if not (pairs := _pairs(names)):
        found = ", ".join(name.removesuffix(".npy") for name in names) or "none"
        raise InputError(
            f"{path} holds the arrays {found}. Name them 'images' and 'labels'; or, for unlabelled images, "
            "store 'images' alone."
        )
    return {split: partial(_read_npz, path, pair, channels) for split, pair in pairs.items()}


def splits_among_npy(folder: Path, channels: int | None) -> Splits:
    pairs = _pairs(file.name for file in folder.glob("*.npy"))
    return {split: partial(read_npy, folder / name, channels) for split, (name, _) in pairs.items()}


def read_npy(path: Path, channels: int | None) -> Stored:
    """One image, or many. Their labels are in a file beside it, such as labels.npy or y_test.npy."""
    with blamed_on(f"{path} cannot be read as an .npy"), path.open("rb") as file:
        shape, dtype, fortran = npy_header(file, path)
        rows = in_place(path, shape, dtype, file.tell(), fortran)
    beside = _labels_among([each.name for each in path.parent.glob("*.npy")], _parsed(path.name)[0])
    if len(shape) == 2 or (len(shape) == 3 and not beside and _is_one_image(path, shape, channels)):
        return stored_files([path], None, channels)
    check_shape(shape, path)
    if beside is None:
        return stored_rows(rows, path, None, channels)
    with blamed_on(f"{(other := path.with_name(beside))} cannot be read as labels"), other.open("rb") as file:
        return stored_rows(rows, path, _column(file, other.stat().st_size, shape[0], other), channels)


def _is_one_image(path: Path, shape: tuple[int, ...], channels: int | None) -> bool:
    if shape[2] <= 4 or shape[0] == (channels or 1):
        return True
    if shape[0] <= 4 and channels is None:
        raise InputError(
            f"{path} could be {shape[0]} grey images, or one of {shape[0]} channels. Give --channels 1 or "
            f"--channels {shape[0]}."
        )
    return False


def _parsed(name: str) -> tuple[str | None, str]:
    """The split that a name such as x_test or train_images says, and the rest of it."""
    plain = name.removesuffix(".npy").lower()
    match = _SPLIT.fullmatch(plain)
    return (match[2], match[1] + match[3]) if match else (None, plain)


def _first_named(names: Iterable[str], split: str | None, keys: tuple[str, ...]) -> str | None:
    parsed = {_parsed(name): name for name in names}
    return next((parsed[split, key] for key in keys if (split, key) in parsed), None)


def _labels_among(names: Iterable[str], split: str | None) -> str | None:
    return _first_named(names, split, LABEL_KEYS)


def _pairs(listed: Iterable[str]) -> dict[str | None, Pair]:
    """Images with no labels count only where no other array could be those."""
    names = sorted(listed)
    splits = dict.fromkeys(_parsed(name)[0] for name in names)
    images = {split: name for split in splits if (name := _first_named(names, split, IMAGE_KEYS))}
    pairs = {}
    for split, name in images.items():
        alone = sum(_parsed(each)[0] in (split, None) for each in names) == 1
        labels = _labels_among(names, split) or (_labels_among(names, None) if len(images) == 1 else None)
        if labels or alone:
            pairs[split] = name, labels
    return pairs


def _read_npz(path: Path, pair: Pair, channels: int | None) -> Stored:
    images, labels = pair
    with blamed_on(_unreadable(path)), zipfile.ZipFile(path) as archive:
        with archive.open(images) as member:
            shape, dtype, fortran = npy_header(member, path)
            check_shape(shape, path)
            rows = unpacked(path, pieces_of(member), shape, dtype, fortran)
        column = None
        if labels is not None:
            with archive.open(labels) as member:
                column = _column(member, archive.getinfo(labels).file_size, shape[0], path)
    stored, split = stored_rows(rows, path, column, channels), _parsed(images)[0]
    return replace(stored, source=lambda row: f"{path}#{split}-{row}") if split else stored


def _column(stream: IO[bytes], size: int, count: int, path: Path) -> list[str]:
    if size > MAX_LABEL_BYTES:
        raise InputError(f"{path} has labels over the limit of {MAX_LABEL_BYTES // 2**30} GiB.")
    labels = from_one_hot(np.lib.format.read_array(stream, allow_pickle=False))
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"There are {count} images, but {path} has labels of shape {labels.shape}.")
    column: list[str] = (labels.astype(int) if labels.dtype == bool else labels).ravel().astype(str).tolist()
    return column


def _unreadable(path: Path) -> str:
    return f"{path} cannot be read as an .npz"
