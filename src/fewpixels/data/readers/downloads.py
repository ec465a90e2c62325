"""The folder that torchvision was given as its `root`, with CIFAR or MNIST in a subfolder."""

from collections.abc import Collection
from pathlib import Path

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ReadOptions, Stored
from fewpixels.data.readers import cifar, idx

_SUBFOLDERS = ("raw", "*MNIST/raw", "cifar-10-batches-*", "cifar-100-python", "cifar-100-binary")


def recognises(root: Path) -> bool:
    return bool(_data_sets_in(root))


def splits_in(root: Path) -> Collection[str | None]:
    (folder,) = _data_sets_in(root)
    return cifar.splits_in(folder) or idx.splits_in(folder)


def read(root: Path, options: ReadOptions) -> Stored:
    (folder,) = _data_sets_in(root)
    return cifar.read(folder, options) if cifar.splits_in(folder) else idx.read(folder, options)


def _data_sets_in(root: Path) -> list[Path]:
    subfolders = [folder for pattern in _SUBFOLDERS for folder in root.glob(pattern)]
    found = [folder for folder in subfolders if cifar.splits_in(folder) or idx.splits_in(folder)]
    if len(found) > 1:
        raise InputError(f"{root} holds several data sets. Name one, such as {min(found)}.")
    return found
