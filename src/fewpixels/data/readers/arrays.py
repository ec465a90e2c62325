"""NumPy arrays of images and of labels: in an .npz, or in .npy files side by side."""

import re
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fewpixels.core.batch import from_one_hot
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Splits, Stored, split_in
from fewpixels.data.formats.image_files import stored_files
from fewpixels.data.formats.rows import check_shape, in_place, npy_header, pieces_of, stored_rows, unpacked

IMAGE_KEYS = ("images", "x", "data", "imgs", "image", "img", "inputs", "pixel_values", "arr_0")
LABEL_KEYS = ("labels", "y", "targets", "label", "target", "fine_label", "arr_1")
MAX_LABEL_BYTES = 2**31
MOST_ARRAYS = 100
_ROLE = re.compile(
    rf"(?<![a-z])({'|'.join(sorted(IMAGE_KEYS + LABEL_KEYS, key=len, reverse=True))})(?![a-z])"
)


class _Name(NamedTuple):
    """What the name of an array such as cifar_x_test says."""

    split: str | None
    role: str | None
    rest: str


def splits_in_npz(path: Path, channels: int | None) -> Splits:
    """The key is None for arrays whose names say no split."""
    with blamed_on(_unreadable(path)), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if not (images := _images_among(names)):
        raise _unclear(path, names)
    return {split: partial(_read_npz, path, name, channels) for split, name in images.items()}


def splits_among_npy(folder: Path, channels: int | None) -> Splits:
    """Empty for a folder that is more likely one array for each image."""
    names = [file.name for file in folder.glob("*.npy")]
    if len(names) > MOST_ARRAYS:
        return {}
    return {split: partial(read_npy, folder / name, channels) for split, name in _images_among(names).items()}


def read_npy(path: Path, channels: int | None) -> Stored:
    """One image, or many. Their labels are in a file beside it, such as labels.npy or y_test.npy."""
    with blamed_on(f"{path} cannot be read as an .npy"), path.open("rb") as file:
        shape, dtype, fortran = npy_header(file, path)
        rows = in_place(path, shape, dtype, file.tell(), fortran)
    beside = _labels_for(path.name, [each.name for each in path.parent.glob("*.npy")], path.parent)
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


def _parsed(name: str) -> _Name:
    split, rest = split_in(name.removesuffix(".npy"))
    role = _ROLE.search(rest)
    return _Name(split, role and role[0], re.sub(r"[\W_]", "", _ROLE.sub("", rest, 1)))


def _with_role(names: Iterable[str], roles: tuple[str, ...]) -> dict[str, _Name]:
    """In the order of the roles."""
    parsed = {name: _parsed(name) for name in sorted(names)}
    return {name: each for role in roles for name, each in parsed.items() if each.role == role}


def _images_among(names: list[str]) -> dict[str | None, str]:
    found: dict[str | None, str] = {}
    for name, parsed in _with_role(names, IMAGE_KEYS).items():
        if not parsed.rest:
            found.setdefault(parsed.split, name)
    if {None, "test"} <= found.keys() and _parsed(found[None]).role not in ("images", "x"):
        del found[None]
    return found


def _labels_for(images: str, names: list[str], source: Path) -> str | None:
    """Those that are named alike; or else the only ones that belong to no other images."""
    own, labels = _parsed(images), _with_role(set(names) - {images}, LABEL_KEYS)
    for name, each in labels.items():
        if (each.split, each.rest) == (own.split, own.rest):
            return name
    taken = {(each.split, each.rest) for each in _with_role(names, IMAGE_KEYS).values()}
    free = [
        name
        for name, each in labels.items()
        if (each.split, each.rest) not in taken
        and (None in (each.split, own.split) or each.split == own.split)
    ]
    if len(free) > 1:
        raise InputError(
            f"In {source}, the labels of {images} could be {' or '.join(free)}. Name the two alike."
        )
    return free[0] if free else None


def _unclear(path: Path, names: list[str]) -> InputError:
    found = ", ".join(name.removesuffix(".npy") for name in names) or "none"
    return InputError(
        f"{path} holds the arrays {found}. Name them 'images' and 'labels'; or, for unlabelled images, store "
        "'images' alone."
    )


def _read_npz(path: Path, images: str, channels: int | None) -> Stored:
    with blamed_on(_unreadable(path)), zipfile.ZipFile(path) as archive:
        labels = _labels_for(images, names := archive.namelist(), path)
        if labels is None and any(_parsed(name).role is None for name in names):
            raise _unclear(path, names)
        with archive.open(images) as member:
            shape, dtype, fortran = npy_header(member, path)
            check_shape(shape, path)
            rows = unpacked(path, pieces_of(member), shape, dtype, fortran)
        column = None
        if labels is not None:
            with archive.open(labels) as member:
                column = _column(member, archive.getinfo(labels).file_size, shape[0], path)
    stored, split = stored_rows(rows, path, column, channels), _parsed(images).split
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
