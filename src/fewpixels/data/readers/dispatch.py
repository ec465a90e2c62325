"""The table of readers, and the choice of one reader and one split for a path.

To add a format, write a module in this folder with the functions of a `Reader`, and add a row to `READERS`.
`svhn.py` is an example with splits, and `table.py` one without.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ReadOptions, Stored
from fewpixels.data.formats import chips
from fewpixels.data.formats.image_files import is_picture, read_image, stored_files
from fewpixels.data.readers import arrays, cifar, downloads, folders, idx, svhn, table


@dataclass(frozen=True)
class Reader:
    """One way of storing a data set."""

    name: str
    """What it reads, for the message that lists the known formats."""
    recognises: Callable[[Path], bool]
    """Whether this file or folder is in its format. It is asked about other formats too, so keep it cheap."""
    read: Callable[[Path, ReadOptions], Stored]
    """Opens the images, to be read one at a time. It raises `InputError` for a damaged file."""
    splits_in: Callable[[Path], Collection[str | None]] = lambda path: ()
    """The splits at this path, such as "train" and "test". None stands for images that belong to no split.

    If there are any, `read` is given one of them as `options.split`.
    """


def _read_one(path: Path, options: ReadOptions) -> Stored:
    """One image or radar chip, as a data set of one."""
    return stored_files([path], None, options.channels)


# The first reader that recognises a path reads it. A chip may have any name, so chips come first. CIFAR
# takes every .bin file and the last row every folder, so a new row usually goes just above CIFAR.
READERS = (
    Reader("a radar chip", chips.is_chip, _read_one),
    Reader("a CSV or list of files", table.is_table, table.read),
    Reader("an .npy", arrays.is_npy, arrays.read_npy),
    Reader("an .npz", arrays.is_npz, arrays.read_npz, arrays.splits_in_npz),
    Reader("an image", lambda path: path.is_file() and is_picture(path), _read_one),
    Reader("CIFAR", cifar.recognises, cifar.read, cifar.splits_in),
    Reader("MNIST", idx.recognises, idx.read, idx.splits_in),
    Reader("SVHN", svhn.recognises, svhn.read, svhn.splits_in),
    Reader("torchvision's download folder", downloads.recognises, downloads.read, downloads.splits_in),
    Reader("a folder of .npy", arrays.is_npy_folder, arrays.read_npy_folder, arrays.splits_in_npy_folder),
    Reader("a folder of images or chips", Path.is_dir, folders.read),
)


def reader_for(path: Path) -> Reader:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    for reader in READERS:
        if reader.recognises(path):
            return reader
    if chips.named_like_a_chip(path):
        # It is probably a damaged chip, and reading it names the damage.
        read_image(path)
    known = ", ".join(reader.name for reader in READERS)
    raise InputError(f"{path} is not in a format that fewpixels reads: {known}.")


def splits_in(path: Path) -> Collection[str | None]:
    return reader_for(path).splits_in(path)


def read(reader: Reader, path: Path, options: ReadOptions, depression: Collection[int] | None) -> Stored:
    """The images of one split. Raw chips are chosen by their headers instead, and by `depression`."""
    if splits := reader.splits_in(path):
        stored = reader.read(path, replace(options, split=_chosen_split(path, splits, options.split)))
        return chips.select(stored, None, depression, path)
    return chips.select(reader.read(path, options), options.split, depression, path)


def _chosen_split(path: Path, splits: Collection[str | None], split: str | None) -> str | None:
    """By default, the images that a model is measured on."""
    for name in (None, "test", "val") if split is None else (split,):
        if name in splits:
            return name
    if named := " and ".join(filter(None, splits)):
        raise InputError(f"{path} has no split {split or 'test'!r}, only {named}. Choose with --split.")
    raise InputError(f"{path} has no split {split!r}. Leave out --split.")
