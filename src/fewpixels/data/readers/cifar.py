"""CIFAR-10 and CIFAR-100, in the binary and the Python format."""

import codecs
import math
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.dataset import ReadOptions, Stored

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_SHAPE = (3, 32, 32)
_RECORDS = {
    10: np.dtype([("label", np.uint8), ("image", np.uint8, _SHAPE)]),
    100: np.dtype([("coarse", np.uint8), ("label", np.uint8), ("image", np.uint8, _SHAPE)]),
}
_RECORDS_AT_ONCE = 1000
# For each split, the first pattern that matches is taken.
_PATTERNS = {
    "test": ("test_batch.bin", "test_batch", "test.bin", "test"),
    "train": ("data_batch_[0-9].bin", "data_batch_[0-9]", "train.bin", "train"),
}


def recognises(path: Path) -> bool:
    return is_batch(path) if path.is_file() else bool(splits_in(path))


def is_batch(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(".bin") or name.startswith(("test_batch", "data_batch_")) or name in _PATTERNS


def splits_in(folder: Path) -> dict[str | None, list[Path]]:
    """The batch files of each split."""
    splits: dict[str | None, list[Path]] = {}
    for split, patterns in _PATTERNS.items():
        for pattern in patterns:
            if files := sorted(filter(Path.is_file, folder.glob(pattern))):
                splits.setdefault(split, files)
    return splits


def read(path: Path, options: ReadOptions) -> Stored:
    if path.is_file():
        return _read_batch(path)
    batches = [_read_batch(file) for file in splits_in(path)[options.split]]
    owners = [batch for batch in batches for _ in range(batch.count)]
    rows_within = np.concatenate([np.arange(batch.count) for batch in batches])
    return Stored(
        count=len(owners),
        read=lambda row: owners[row].read(int(rows_within[row])),
        source=lambda row: owners[row].source(int(rows_within[row])),
        labels=[label for batch in batches for label in batch.labels or ()],
        legend=batches[0].legend,
    )


def _read_batch(path: Path) -> Stored:
    stored, classes = _read_binary(path) if path.suffix.lower() == ".bin" else _read_pickled(path)
    if not stored.labels or not set(stored.labels) <= set(map(str, range(classes))):
        raise InputError(f"{path} is not a CIFAR-{classes} batch: its labels are not 0 to {classes - 1}.")
    return replace(stored, legend=CLASSES if classes == 10 else _fine_names(path.parent))


def _fine_names(folder: Path) -> list[str] | None:
    """CIFAR-100's class names, if they lie beside its batches."""
    names = None
    if (listed := folder / "fine_label_names.txt").is_file():
        with as_input_error(f"{listed} cannot be read"):
            names = listed.read_text(encoding="utf-8-sig").split()
    elif (meta := folder / "meta").is_file():
        names = _unpickled(meta).get("fine_label_names")
        if not isinstance(names, list | tuple):
            raise InputError(f"{meta} is not CIFAR-100's: it has no list named fine_label_names.")
    return [str(name) for name in names] if names and len(names) == 100 else None


def _read_binary(path: Path) -> tuple[Stored, int]:
    """The batch, and its number of classes."""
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
        with as_input_error(f"{path} cannot be read as a CIFAR batch"):
            return np.fromfile(path, record, min(most, count - first), offset=first * record.itemsize)

    starts = range(0, count, _RECORDS_AT_ONCE)
    labels = [str(label) for first in starts for label in records(first, _RECORDS_AT_ONCE)["label"].tolist()]
    stored = Stored(count, lambda row: records(row, 1)["image"][0], lambda row: f"{path}#{row}", labels)
    return stored, classes


def _read_pickled(path: Path) -> tuple[Stored, int]:
    batch = _unpickled(path)
    key, classes = ("fine_labels", 100) if "fine_labels" in batch else ("labels", 10)
    labels, values = batch.get(key), batch.get("data")
    if isinstance(labels, np.ndarray):
        labels = labels.tolist()
    if not (
        isinstance(labels, list | tuple)
        and isinstance(values, np.ndarray)
        and values.dtype.kind in "uif"
        and values.size == len(labels) * math.prod(_SHAPE)
    ):
        raise InputError(
            f"{path} is not a CIFAR batch, which has {key!r}, and 3,072 values for each in 'data'."
        )
    images = np.asarray(values).reshape(len(labels), *_SHAPE)
    names = [str(label) for label in labels]
    return Stored(len(images), lambda row: images[row], lambda row: f"{path}#{row}", names), classes


def _unpickled(path: Path) -> dict[str, Any]:
    with as_input_error(f"{path} cannot be read as a CIFAR batch"), path.open("rb") as file:
        content = _ArraysOnly(file, encoding="latin1").load()
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a CIFAR batch: it holds {type(content).__name__}, not a dict.")
    return {key.decode("latin1") if isinstance(key, bytes) else key: value for key, value in content.items()}


class _Dtype:
    """In place of np.dtype, which trusts its pickled state, and crashes the process on a damaged one."""

    def __init__(self, code: str, *_flags: bool) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        version, shape, pickled_type, fortran, values = state
        super().__setstate__((version, shape, pickled_type.dtype, fortran, values))


# NumPy 2 has moved the last two, so they are taken from what it pickles itself.
_ALLOWED = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "_codecs.encode": codecs.encode,
    "numpy.core.multiarray._reconstruct": np.zeros(1).__reduce_ex__(2)[0],
    "numpy.core.numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
}


class _ArraysOnly(pickle.Unpickler):
    """A pickle may name any function to call. This one may only build NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if (allowed := _ALLOWED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")) is None:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return allowed
