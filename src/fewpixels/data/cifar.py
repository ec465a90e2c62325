"""CIFAR-10 batches, in the binary and the Python format."""

import pickle
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Stored

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_SHAPE = (3, 32, 32)
_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, _SHAPE)])
_RECORDS_AT_ONCE = 1000


def is_batch(path: Path) -> bool:
    return path.suffix.lower() == ".bin" or path.name.lower().startswith(("test_batch", "data_batch_"))


def batches_in(folder: Path, split: str) -> list[Path]:
    """The test batch or the training batches, in one of the two formats."""
    stem = {"test": "test_batch", "train": "data_batch_[0-9]"}.get(split)
    return (sorted(folder.glob(f"{stem}.bin")) or sorted(folder.glob(stem))) if stem else []


def read_batches(paths: list[Path]) -> Stored:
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

    return Stored(
        starts[-1], read, source, [label for part in parts for label in part.labels or ()], legend=CLASSES
    )


def read_batch(path: Path) -> Stored:
    with blamed_on(f"{path} cannot be read as a CIFAR-10 batch"):
        stored = _read_binary(path) if path.suffix.lower() == ".bin" else _read_pickled(path)
    if not stored.labels or not set(stored.labels) <= set("0123456789"):
        raise InputError(f"{path} is not a CIFAR-10 batch: its labels are not 0 to 9.")
    return stored


def _read_binary(path: Path) -> Stored:
    count, rest = divmod(path.stat().st_size, _RECORD.itemsize)
    if rest or not count:
        raise InputError(
            f"{path} is cut off or is not a CIFAR-10 batch: its size is not a multiple of 3,073."
        )

    def records(first: int, most: int) -> NDArray[Any]:
        return np.fromfile(path, _RECORD, min(most, count - first), offset=first * _RECORD.itemsize)

    starts = range(0, count, _RECORDS_AT_ONCE)
    labels = [str(label) for first in starts for label in records(first, _RECORDS_AT_ONCE)["label"].tolist()]
    return Stored(
        count, lambda row: records(row, 1)["image"][0], lambda row: f"{path}#{row}", labels, legend=CLASSES
    )


def _read_pickled(path: Path) -> Stored:
    with path.open("rb") as file:
        batch = _ArraysOnly(file, encoding="latin1").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    labels = [str(label) for label in batch["labels"]]
    images = batch["data"].reshape(len(labels), *_SHAPE)
    return Stored(len(images), lambda row: images[row], lambda row: f"{path}#{row}", labels, legend=CLASSES)


class _ArraysOnly(pickle.Unpickler):
    """A pickle may name any function to call. This one may only build NumPy arrays."""

    _ALLOWED = frozenset(
        {"numpy.ndarray", "numpy.dtype", "_codecs.encode"}
        | {
            f"numpy.{core}.{name}"
            for core in ("core", "_core")
            for name in ("multiarray._reconstruct", "numeric._frombuffer")
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)
