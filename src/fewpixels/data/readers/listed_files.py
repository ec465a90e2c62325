"""Finding the files that a list names."""

import os
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import split_in
from fewpixels.data.formats.image_files import SUFFIXES, is_array


class FileFinder:
    """A table may have backslashes, another letter case, accents stored apart, or no extensions."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._entries = cache(_by_plain_name)
        self._resolved = cache(Path.resolve)

    def folder_of(self, name: str) -> Path | None:
        """What the paths start from: the table's own folder, one beside the table, or the one above."""
        home = self._table.parent
        if self.locate(home, name):
            return home
        beside = [
            entry for entry in sorted(home.iterdir()) if entry.is_dir() and not entry.name.startswith(".")
        ]
        # An archive often unpacks to train/train.
        inner = [folder / child for folder in beside for child in {folder.name, "images"}]
        found = [folder for folder in (*beside, *inner, home.parent) if self.locate(folder, name)]
        split = split_in(self._table.stem)[0]
        of_split = [
            folder for folder in found if split and split_in(os.path.relpath(folder, home))[0] == split
        ]
        if of_split:
            found = of_split
        elif home / "images" in found:
            found = [home / "images"]
        if len(found) > 1:
            raise InputError(
                f"{self._table} lists {name}, which is in both {found[0]} and {found[1]}. Move the table "
                "into the folder that it is for."
            )
        return found[0] if found else None

    def locate(self, folder: Path, name: str) -> Path | None:
        found = folder / name.replace("\\", "/")
        if not os.path.isfile(found):  # noqa: PTH113, since Path raises on a name that is too long
            found, parts = Path(found.anchor), found.parts[1:]
            for part in parts:
                exact = os.path.exists(found / part)  # noqa: PTH110
                matches = [found / part] if exact else self._entries(found).get(_caseless(part), [])
                if len(matches) != 1:
                    return None
                (found,) = matches
        # The folder alone is resolved: two links to one file may be two images of the set.
        return self._resolved(found.parent) / found.name if found.is_file() else None


def _by_plain_name(folder: Path) -> dict[str, list[Path]]:
    """The folder's entries by their caseless names, and its images also by their names with no extension."""
    entries: defaultdict[str, list[Path]] = defaultdict(list)
    # Arrays come last, since a picture of the same name goes first.
    for entry in sorted(folder.iterdir() if folder.is_dir() else (), key=is_array):
        entries[_caseless(entry.name)].append(entry)
        stem = _caseless(entry.stem)
        if entry.suffix.lower() in SUFFIXES or (is_array(entry) and not entries[stem]):
            entries[stem].append(entry)
    return entries


def _caseless(name: str) -> str:
    return composed(name).casefold()


def composed(label: str | None) -> str:
    """In one Unicode form, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", label or "")
