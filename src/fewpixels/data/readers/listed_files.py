"""Finding the files that a list names."""

import os
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import split_in
from fewpixels.data.formats.image_files import SUFFIXES, is_array


class Finder:
    """A table may have backslashes, another letter case, accents stored apart, or no extensions."""

    def __init__(self, table: Path) -> None:
        self._table, self._entries, self._resolved = table, cache(_by_plain_name), cache(Path.resolve)

    def folder_of(self, name: str) -> Path | None:
        """What the paths start from: the table's own folder, one beside the table, or the one above."""
        own = self._table.parent
        if self.locate(own, name):
            return own
        beside = [each for each in sorted(own.iterdir()) if each.is_dir() and not each.name.startswith(".")]
        # An archive often unpacks to train/train.
        inner = [each / last for each in beside for last in {each.name, "images"}]
        found = [each for each in (*beside, *inner, own.parent) if self.locate(each, name)]
        split = split_in(self._table.stem)[0]
        named = [each for each in found if split and split_in(os.path.relpath(each, own))[0] == split]
        found = named or [each for each in found if each == own / "images"] or found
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
    entries: defaultdict[str, list[Path]] = defaultdict(list)
    # Arrays come last, since a picture of the same name goes first.
    for entry in sorted(folder.iterdir() if folder.is_dir() else (), key=is_array):
        entries[_caseless(entry.name)].append(entry)
        if entry.suffix.lower() in SUFFIXES or (
            entry.suffix == ".npy" and not entries[_caseless(entry.stem)]
        ):
            entries[_caseless(entry.stem)].append(entry)
    return entries


def _caseless(name: str) -> str:
    return composed(name).casefold()


def composed(label: str | None) -> str:
    return unicodedata.normalize("NFC", label or "")
