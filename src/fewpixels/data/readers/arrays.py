"""NumPy arrays of images and of labels: in an .npz, or in .npy files side by side."""

import re
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fewpixels.core.batch import from_one_hot
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.dataset import ReadOptions, Stored, split_in
from fewpixels.data.formats.image_files import is_array, is_picture, stored_files
from fewpixels.data.formats.rows import check_shape, npy_header, open_npy, pieces_of, stored_rows, unpacked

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
    """One of IMAGE_KEYS or LABEL_KEYS."""
    rest: str


def is_npy(path: Path) -> bool:
    return is_array(path) and path.is_file()


def read_npy(path: Path, options: ReadOptions) -> Stored:
    """One image, or many. Their labels are in a file beside it, such as labels.npy or y_test.npy."""
    rows, channels = open_npy(path), options.channels
    shape = rows.shape
    labels_name = _labels_for(path.name, _npy_names_in(path.parent), path.parent)
    if len(shape) == 2 or (len(shape) == 3 and not labels_name and _is_one_image(path, shape, channels)):
        return stored_files([path], None, channels)
    check_shape(shape, path)
    if labels_name is None:
        return stored_rows(rows, path, None, channels)
    labels_path = path.with_name(labels_name)
    with as_input_error(f"{labels_path} cannot be read as labels"), labels_path.open("rb") as file:
        labels = _read_labels(file, labels_path.stat().st_size, shape[0], labels_path)
    return stored_rows(rows, path, labels, channels)


def is_npy_folder(path: Path) -> bool:
    # Beside pictures, arrays are more likely features that were computed from them.
    return bool(splits_in_npy_folder(path)) and not any(map(is_picture, path.rglob("*")))


def splits_in_npy_folder(folder: Path) -> dict[str | None, str]:
    """Empty for a folder that is more likely one array for each image."""
    names = _npy_names_in(folder)
    return _images_by_split(names) if len(names) <= MOST_ARRAYS else {}


def read_npy_folder(folder: Path, options: ReadOptions) -> Stored:
    return read_npy(folder / splits_in_npy_folder(folder)[options.split], options)


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def splits_in_npz(path: Path) -> dict[str | None, str]:
    names = _members_of(path)
    if not (splits := _images_by_split(names)):
        raise _unclear(path, names)
    return splits


def read_npz(path: Path, options: ReadOptions) -> Stored:
    names = _members_of(path)
    images_name = _images_by_split(names)[options.split]
    labels_name = _labels_for(images_name, names, path)
    if labels_name is None and any(_parsed(name).role is None for name in names):
        raise _unclear(path, names)
    labels = None
    with as_input_error(f"{path} cannot be read as an .npz"), zipfile.ZipFile(path) as archive:
        with archive.open(images_name) as member:
            shape, dtype, order = npy_header(member, path)
            check_shape(shape, path)
            rows = unpacked(path, pieces_of(member), shape, dtype, order)
        if labels_name is not None:
            with archive.open(labels_name) as member:
                labels = _read_labels(member, archive.getinfo(labels_name).file_size, shape[0], path)
    stored = stored_rows(rows, path, labels, options.channels)
    return replace(stored, source=lambda row: f"{path}#{options.split}-{row}") if options.split else stored


def _members_of(npz: Path) -> list[str]:
    with as_input_error(f"{npz} cannot be read as an .npz"), zipfile.ZipFile(npz) as archive:
        return archive.namelist()


def _npy_names_in(folder: Path) -> list[str]:
    return [file.name for file in folder.glob("*.[nN][pP][yY]")]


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
    split, rest = split_in(name.lower().removesuffix(".npy"))
    role = _ROLE.search(rest)
    return _Name(split, role[0] if role else None, re.sub(r"[\W_]", "", _ROLE.sub("", rest, 1)))


def _with_role(names: Iterable[str], roles: tuple[str, ...]) -> dict[str, _Name]:
    """In the order of the roles."""
    by_name = {name: _parsed(name) for name in sorted(names)}
    return {name: parsed for role in roles for name, parsed in by_name.items() if parsed.role == role}


def _images_by_split(names: list[str]) -> dict[str | None, str]:
    """The name of each split's array of images. The key is None for one whose name says no split."""
    images: dict[str | None, str] = {}
    for name, parsed in _with_role(names, IMAGE_KEYS).items():
        if not parsed.rest:
            images.setdefault(parsed.split, name)
    # A vague name such as "data" gives way to the test images.
    if {None, "test"} <= images.keys() and _parsed(images[None]).role not in ("images", "x"):
        del images[None]
    return images


def _labels_for(images_name: str, names: list[str], source: Path) -> str | None:
    """The array of labels that is named like the images; or else the only one that belongs to no others."""
    images = _parsed(images_name)
    candidates = _with_role(set(names) - {images_name}, LABEL_KEYS)
    for name, labels in candidates.items():
        if (labels.split, labels.rest) == (images.split, images.rest):
            return name
    taken = {(other.split, other.rest) for other in _with_role(names, IMAGE_KEYS).values()}
    free = [
        name
        for name, labels in candidates.items()
        if (labels.split, labels.rest) not in taken
        and (None in (labels.split, images.split) or labels.split == images.split)
    ]
    if len(free) > 1:
        raise InputError(
            f"In {source}, the labels of {images_name} could be {' or '.join(free)}. Name the two alike."
        )
    return free[0] if free else None


def _unclear(path: Path, names: list[str]) -> InputError:
    found = ", ".join(name.removesuffix(".npy") for name in names) or "none"
    return InputError(
        f"{path} holds the arrays {found}. Name them 'images' and 'labels'; or, for unlabelled images, store "
        "'images' alone."
    )


def _read_labels(stream: IO[bytes], size: int, count: int, path: Path) -> list[str]:
    """As text, from an .npy of `size` bytes that must label `count` images."""
    if size > MAX_LABEL_BYTES:
        raise InputError(f"{path} has labels over the limit of {MAX_LABEL_BYTES // 2**30} GiB.")
    labels = np.lib.format.read_array(stream, allow_pickle=False)
    if labels.dtype.kind not in "buifSU":
        raise InputError(f"{path}: the labels must be class numbers or names, not {labels.dtype}.")
    labels = from_one_hot(labels)
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"There are {count} images, but {path} has labels of shape {labels.shape}.")
    if labels.dtype == bool:
        labels = labels.astype(int)
    try:
        return list(labels.ravel().astype(str).tolist())
    except UnicodeDecodeError:
        raise InputError(f"{path} has labels in bytes that are not ASCII. Save them as str.") from None
