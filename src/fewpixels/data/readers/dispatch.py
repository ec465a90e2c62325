"""Picking the reader for a path, and the split."""

from pathlib import Path

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import Splits, Stored
from fewpixels.data.formats import chips
from fewpixels.data.formats.image_files import is_picture, read_image, stored_files
from fewpixels.data.readers import arrays, cifar, idx, svhn
from fewpixels.data.readers.folders import read_folder
from fewpixels.data.readers.table import TABLE_SUFFIXES, read_table

# Where torchvision puts a data set under the folder that it is given.
_DOWNLOADS = ("raw", "*MNIST/raw", "cifar-10-batches-*", "cifar-100-python", "cifar-100-binary")


def splits_in(path: Path, channels: int | None) -> Splits:
    """Empty unless it is an .npz, or a folder in which a data set's files are named for their splits."""
    if path.is_file():
        return arrays.splits_in_npz(path, channels) if path.suffix.lower() == ".npz" else {}
    if own := cifar.splits_in(path) or idx.splits_in(path) or svhn.splits_in(path):
        return own
    places = [each for pattern in _DOWNLOADS for each in sorted(path.glob(pattern))]
    found = {each: splits for each in places if (splits := cifar.splits_in(each) or idx.splits_in(each))}
    if len(found) > 1:
        raise InputError(f"{path} holds several data sets. Name one, such as {min(found)}.")
    if found:
        return next(iter(found.values()))
    # Beside pictures, arrays are more likely features that were computed from them.
    splits = arrays.splits_among_npy(path, channels)
    return {} if splits and any(map(is_picture, path.rglob("*"))) else splits


def read_split(path: Path, splits: Splits, split: str | None) -> Stored:
    """With no `split`, the images that a model is measured on."""
    wanted = (None, "test", "val") if split is None else (split,)
    if (name := next((each for each in wanted if each in splits), "")) == "":
        held = " and ".join(filter(None, splits))
        raise InputError(
            f"{path} has no split {split or 'test'!r}"
            + (f", only {held}. Choose with --split." if held else ". Leave out --split.")
        )
    return splits[name]()


def read(path: Path, channels: int | None, raw: bool | None) -> Stored:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        return read_folder(path, channels, raw)
    if chips.is_chip(path):
        return stored_files([path], None, channels)
    if suffix in TABLE_SUFFIXES:
        return read_table(path, channels)
    if suffix == ".npy":
        return arrays.read_npy(path, channels)
    if idx.is_idx(path):
        return idx.read_idx(path)
    if is_picture(path):
        return stored_files([path], None, channels)
    if cifar.is_batch(path):
        return cifar.read_batch(path)
    if path.is_file() and svhn.is_svhn(path):
        return svhn.read_svhn(path)
    if chips.named_like_a_chip(path):
        read_image(path)
    raise InputError(
        f"{path} is not a folder, an image, a radar chip, a CSV, NumPy arrays, or the images of CIFAR, MNIST "
        "or SVHN."
    )
