"""A folder of class folders, a plain folder of unlabelled images, or any tree of raw radar chips."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fewpixels.core.errors import InputError, notes
from fewpixels.data.dataset import ReadOptions, Stored
from fewpixels.data.formats.chips import chips_among, named_like_a_chip
from fewpixels.data.formats.image_files import (
    SUFFIXES,
    is_array,
    is_picture,
    is_unread_picture,
    read_image,
    stored_files,
)
from fewpixels.data.readers import table

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_IMAGE_FOLDER = re.compile(r"(?:jpeg|(?:train|test|val)[-_]?)?(?:images?|imgs?)", re.IGNORECASE)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def read(root: Path, options: ReadOptions) -> Stored:
    entries = sorted(
        (entry for entry in root.iterdir() if not _is_litter(entry.name)), key=lambda entry: entry.name
    )
    under = {entry.name: files_under(entry) for entry in entries if entry.is_dir()}
    all_files = [file for entry in entries for file in under.get(entry.name, [entry])]
    pictures = list(filter(is_picture, all_files))
    if chips := _chips_in(root, all_files, pictures, options.raw):
        return stored_files(chips, None, options.channels)
    _refuse_unread(all_files, pictures)

    # Beside pictures, arrays are more likely their masks or features.
    is_image = is_picture if pictures else is_array
    loose = [entry for entry in entries if entry.name not in under and is_image(entry)]
    by_class = {}
    for name, files in under.items():
        images = list(filter(is_image, files))
        if not images and (array := next(filter(is_array, files), None)):
            raise InputError(
                f"{root} holds both pictures and a folder of arrays, such as {array}. Keep one kind."
            )
        # A run folder that was put beside the classes is not one of them.
        if images or not (root / name / "manifest.json").exists():
            by_class[name] = images

    if any(by_class.values()):
        if loose:
            raise InputError(
                f"{root} holds both class folders and loose images, such as {loose[0].name}. "
                "Move those into their class folders, or out."
            )
        return _read_subfolders(root, by_class, entries, options)
    if not loose:
        # Where every chip is damaged, none was recognised.
        for file in filter(named_like_a_chip, all_files):
            read_image(file)
        raise InputError(f"{root} holds no images ({', '.join(sorted(SUFFIXES))}, .npy) or radar chips.")
    for entry in entries:
        # An export's own index is not meant to label it.
        if entry.name != "index.csv" and table.lists_images(entry):
            notes.warning(
                "fewpixels: The images in %s have no labels. For those in %s, name that file.",
                root,
                entry.name,
            )
    return stored_files(loose, None, options.channels)


def _read_subfolders(
    root: Path, by_class: dict[str, list[Path]], entries: list[Path], options: ReadOptions
) -> Stored:
    """Each subfolder is a class, unless it is a split, or holds the images that a list in `root` labels."""
    filled = [name for name, files in by_class.items() if files]
    if len(filled) > 1 and {name.lower() for name in filled} <= _SPLITS:
        raise InputError(f"{root} holds the splits {', '.join(filled)}, not classes. Name one of them.")
    if len(filled) == 1 and _only_wraps(root / filled[0], by_class[filled[0]]):
        raise InputError(f"{root} holds only the split {filled[0]}, not classes. Name {root / filled[0]}.")
    files = [file for name in filled for file in by_class[name]]
    if any(map(_IMAGE_FOLDER.fullmatch, filled)):
        lists = list(filter(table.lists_images, entries))
        if len(lists) > 1:
            raise InputError(f"{root} has the lists {', '.join(file.name for file in lists)}. Name one.")
        if lists:
            return table.read(lists[0], options)
        if len(filled) == 1:
            return read(root / filled[0], options)
    elif len(filled) == 1:
        # The folder is a class, unless a list labels all its images.
        for file in filter(table.lists_images, entries):
            with suppress(InputError):
                listed = table.read(file, options)
                if listed.labels and listed.count == len(files):
                    return listed
    labels = [name for name in filled for _ in by_class[name]]
    # An empty folder still takes its place in the sorted order of the classes.
    return replace(stored_files(files, labels, options.channels), classes=list(by_class))


def _only_wraps(folder: Path, files: list[Path]) -> bool:
    """Whether it is named like a split, and has its images in subfolders."""
    return folder.name.lower() in _SPLITS and all(file.parent != folder for file in files)


def _refuse_unread(files: list[Path], pictures: list[Path]) -> None:
    """Leaving a picture out in silence would change the data, unless it is another's raw file or backup."""
    unread = list(filter(is_unread_picture, files))
    if not unread:
        return
    copies = {*pictures, *(file.with_suffix("") for file in pictures)}
    if unread := [file for file in unread if file.with_suffix("") not in copies]:
        others = f" and {len(unread) - 1:,} more" if len(unread) > 1 else ""
        raise InputError(
            f"{unread[0]}{others}: this kind of image, or this extension, is not read. Convert it to PNG, "
            "give it its usual extension, or move it out."
        )


def _chips_in(root: Path, files: list[Path], pictures: list[Path], raw: bool | None) -> list[Path]:
    """The chips to read; none if the pictures beside them are to be read instead."""
    if pictures and raw is False:
        return []
    chips = chips_among([file for file in files if not is_picture(file)])
    if not chips or not pictures:
        return chips
    # MSTAR comes with a JPEG preview beside each chip.
    stems = {file.with_suffix("") for file in chips} | set(chips)
    stray = [file for file in pictures if file.with_suffix("") not in stems]
    if stray or not raw:
        raise InputError(
            f"{root} holds both raw chips, such as {chips[0].name}, and pictures, such as "
            f"{(stray or pictures)[0].name}. Pass --scale none for the pictures alone. For the chips, "
            + ("move the pictures out." if stray else "pass --scale peak.")
        )
    return chips


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def files_under(folder: Path) -> list[Path]:
    """At any depth, in sorted order, without hidden files and litter."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}.")

    files, seen = [], set()
    for parent, children, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A link back to a parent would repeat its images.
        if (real := Path(parent).resolve()) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not _is_litter(name))
        files += [Path(parent, name) for name in sorted(names) if not _is_litter(name)]
    return files
