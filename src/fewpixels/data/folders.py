"""A folder of class folders, or a plain folder of unlabelled images."""

import os
from dataclasses import replace
from pathlib import Path

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import Stored
from fewpixels.data.image_files import SUFFIXES, stored_files

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}


def read_folder(root: Path, channels: int | None) -> Stored:
    entries = [
        entry for entry in sorted(root.iterdir(), key=lambda path: path.name) if not _is_litter(entry.name)
    ]
    loose = [entry for entry in entries if entry.suffix.lower() in SUFFIXES and not entry.is_dir()]
    by_class = {entry.name: _images_under(entry) for entry in entries if entry.is_dir()}
    # A run folder that was put beside the classes is not one of them.
    by_class = {
        name: files
        for name, files in by_class.items()
        if files or not (root / name / "manifest.json").exists()
    }
    filled = [name for name, files in by_class.items() if files]
    if not filled:
        if not loose:
            raise InputError(f"{root} holds no images ({', '.join(sorted(SUFFIXES))}).")
        return stored_files(loose, None, channels)
    if loose:
        raise InputError(
            f"{root} holds both class folders and loose images, such as {loose[0].name}. "
            "Move those into their class folders, or out."
        )
    if len(filled) > 1 and {name.lower() for name in filled} <= _SPLITS:
        raise InputError(f"{root} holds the splits {', '.join(filled)}, not classes. Name one of them.")
    files = [file for name in filled for file in by_class[name]]
    labels = [name for name in filled for _ in by_class[name]]
    stored = stored_files(files, labels, channels)
    # An empty folder still takes its place in the sorted order of the classes.
    return replace(stored, classes=list(by_class))


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _images_under(folder: Path) -> list[Path]:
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
    return [file for file in files if file.suffix.lower() in SUFFIXES]
