"""CIFAR-10 and CIFAR-100, in the binary and the Python format."""

import codecs
import pickle
from bisect import bisect_right
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Splits, Stored

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_SHAPE = (3, 32, 32)
_RECORDS = {
    10: np.dtype([("label", np.uint8), ("image", np.uint8, _SHAPE)]),
    100: np.dtype([("coarse", np.uint8), ("label", np.uint8), ("image", np.uint8, _SHAPE)]),
}
_RECORDS_AT_ONCE = 1000
_PATTERNS = {
    "test": ("test_batch.bin", "test_batch", "test.bin", "test"),
    "train": ("data_batch_[0-9].bin", "data_batch_[0-9]", "train.bin", "train"),
}
# NumPy 2 has moved the last two, so they are taken from what it pickles itself.
_ALLOWED = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "_codecs.encode": codecs.encode,
    "numpy.core.multiarray._reconstruct": np.zeros(1).__reduce_ex__(2)[0],
    "numpy.core.numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
}


def is_batch(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(".bin") or name.startswith(("test_batch", "data_batch_")) or name in _PATTERNS


def splits_in(folder: Path) -> Splits:
    splits: Splits = {}
    for split, patterns in _PATTERNS.items():
        found = ([file for file in sorted(folder.glob(each)) if file.is_file()] for each in patterns)
        if files := next(filter(None, found), None):
            splits[split] = partial(_read_batches, files)
    return splits


def _read_batches(paths: list[Path]) -> Stored:
    parts = [read_batch(path) for path in paths]
    starts = [0, *accumulate(part.count for part in parts)]

    def locate(row: int) -> tuple[Stored, int]:
        number = bisect_right(starts, row) - 1
        return parts[number], row - starts[number]

    def read(row: int) -> NDArray[Any]:
        part, place = locate(row)
        return part.read(place)

    def source(row: int) -> str:
        part, place = locate(row)
        return part.source(place)

    labels = [label for part in parts for label in part.labels or ()]
    return Stored(starts[-1], read, source, labels, legend=parts[0].legend)


def read_batch(path: Path) -> Stored:
    with blamed_on(f"{path} cannot be read as a CIFAR batch"):
        stored, classes = _read_binary(path) if path.suffix.lower() == ".bin" else _read_pickled(path)
        legend = CLASSES if classes == 10 else _fine_names(path.parent)
    if not stored.labels or not set(stored.labels) <= set(map(str, range(classes))):
        raise InputError(f"{path} is not a CIFAR-{classes} batch: its labels are not 0 to {classes - 1}.")
    return replace(stored, legend=legend)


def _fine_names(folder: Path) -> list[str] | None:
    names = None
    if (listed := folder / "fine_label_names.txt").is_file():
        names = listed.read_text(encoding="utf-8-sig").split()
    elif (folder / "meta").is_file():
        names = [str(name) for name in _unpickled(folder / "meta")["fine_label_names"]]
    return names if names and len(names) == 100 else None


def _read_binary(path: Path) -> tuple[Stored, int]:
    size = path.stat().st_size
    fitting = [classes for classes, record in _RECORDS.items() if size and size % record.itemsize == 0]
    if not fitting:
        raise InputError(
            f"{path} is cut off or is not a CIFAR batch: its size is not a multiple of 3,073 or 3,074."
        )
    # Should both fit, CIFAR-100's files are called train and test.
    classes = fitting[-1 if path.stem.lower() in _PATTERNS else 0]
    record = _RECORDS[classes]
    count = size // record.itemsize

    def records(first: int, most: int) -> NDArray[Any]:
        return np.fromfile(path, record, min(most, count - first), offset=first * record.itemsize)

    starts = range(0, count, _RECORDS_AT_ONCE)
    labels = [str(label) for first in starts for label in records(first, _RECORDS_AT_ONCE)["label"].tolist()]
    return Stored(
        count, lambda row: records(row, 1)["image"][0], lambda row: f"{path}#{row}", labels
    ), classes


def _read_pickled(path: Path) -> tuple[Stored, int]:
    batch = _unpickled(path)
    key, classes = ("fine_labels", 100) if "fine_labels" in batch else ("labels", 10)
    labels = [str(label) for label in batch[key]]
    images = batch["data"].reshape(len(labels), *_SHAPE)
    return Stored(len(images), lambda row: images[row], lambda row: f"{path}#{row}", labels), classes


def _unpickled(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _ArraysOnly(file, encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}


class _ArraysOnly(pickle.Unpickler):
    """A pickle may name any function to call. This one may only build NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if (allowed := _ALLOWED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")) is None:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return allowed
