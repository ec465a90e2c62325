"""A CSV of files and labels."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from pathlib import Path

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Box, Stored
from fewpixels.data.image_files import SUFFIXES, stored_files

MAX_BYTES = 2**31
FILE_HEADERS = (
    "file",
    "filename",
    "filepath",
    "path",
    "imagepath",
    "imagefile",
    "imagename",
    "image",
    "img",
    "imageid",
    "id",
)
LABEL_HEADERS = ("label", "labels", "class", "classid", "classname", "category", "target")
_BOX_HEADERS = (("x0", "y0", "x1", "y1"), ("xmin", "ymin", "xmax", "ymax"))
_COORDINATE = re.compile(r"-?[0-9]{1,9}(\.[0-9]*|,[0-9]{1,2})?([eE][-+]0?[0-9])?")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20


def read_table(path: Path, channels: int | None) -> Stored:
    """Paths are relative to the table. A file that repeats, once for each of its boxes, is one image."""
    with blamed_on(f"{path} cannot be read; save it as 'CSV UTF-8'"):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**30} GiB for a CSV.")
        rows = list(_rows(path, path.read_text(encoding="utf-8-sig")))
    labels: dict[Path, str | None] = {}
    corners: defaultdict[Path, dict[int, list[str]]] = defaultdict(dict)
    entries = cache(_by_plain_name)
    for line, name, label, box in rows:
        file = _locate(path.parent, name, entries)
        if file is None:
            raise InputError(
                f"{path}, line {line}: there is no file {name!r}. Paths are relative to the CSV."
            )
        if label == "":
            raise InputError(f"{path}, line {line}: {name} has no label.")
        if _composed(labels.setdefault(file, label)) != _composed(label):
            raise InputError(f"{path}, line {line}: {name} is labelled both {labels[file]!r} and {label!r}.")
        if any(box):
            corners[file][line] = box
    if not labels:
        raise InputError(f"{path} lists no images.")
    given = [label for label in labels.values() if label is not None]
    files = list(labels)

    def boxes(row: int) -> list[Box]:
        return [_box(cells, f"{path}, line {line}") for line, cells in corners.get(files[row], {}).items()]

    return replace(stored_files(files, given or None, channels), boxes=boxes if corners else None)


def _composed(label: str | None) -> str:
    return unicodedata.normalize("NFC", label or "")


def _box(cells: list[str], place: str) -> Box:
    if not all(map(_COORDINATE.fullmatch, cells)):
        raise InputError(f"{place}: a box is four numbers of pixels, not {cells}.")
    left, top, right, bottom = box = [float(cell.replace(",", ".")) for cell in cells]
    if max(box) <= 1 and not all(number.is_integer() for number in box):
        raise InputError(f"{place}: the box {cells} looks like fractions of the image. Give it in pixels.")
    return left, top, right, bottom


def _locate(folder: Path, name: str, entries: Callable[[Path], dict[str, list[Path]]]) -> Path | None:
    """A table may have backslashes, another letter case, accents stored apart, or no extensions."""
    found = folder / name.replace("\\", "/")
    if not os.path.isfile(found):  # noqa: PTH113, since Path raises on a name that is too long
        found, parts = Path(found.anchor), found.parts[1:]
        for part in parts:
            exact = os.path.exists(found / part)  # noqa: PTH110
            matches = [found / part] if exact else entries(found).get(_caseless(part), [])
            if len(matches) != 1:
                return None
            (found,) = matches
    # The folder alone is resolved: two links to one file may be two images of the set.
    return found.parent.resolve() / found.name if found.is_file() else None


def _by_plain_name(folder: Path) -> dict[str, list[Path]]:
    entries = defaultdict(list)
    for entry in folder.iterdir() if folder.is_dir() else ():
        entries[_caseless(entry.name)].append(entry)
        if entry.suffix.lower() in SUFFIXES:
            entries[_caseless(entry.stem)].append(entry)
    return entries


def _caseless(name: str) -> str:
    return _composed(name).casefold()


def _rows(path: Path, text: str) -> Iterator[tuple[int, str, str | None, list[str]]]:
    """Line number, file, label and box of each row below the header."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for cells in islice(reader, _HEADER_WITHIN_ROWS):
            header = ["".join(filter(str.isalnum, cell.lower())) for cell in cells]
            file = _column(path, header, FILE_HEADERS)
            if file is None:
                continue
            label = _column(path, header, LABEL_HEADERS)
            unknown = [name for name in header if name and name not in (header[file], *chain(*_BOX_HEADERS))]
            names = next((names for names in _BOX_HEADERS if set(names) <= set(header)), ())
            if label is None and unknown:
                raise InputError(
                    f"{path} has no 'label' column, only {', '.join(unknown)}. Name the column of labels "
                    "'label'; or, for unlabelled images, keep the 'file' column alone."
                )
            for row in reader:
                padded = [cell.strip() for cell in row] + [""] * len(header)
                if any(padded):
                    box = [padded[header.index(name)] for name in names]
                    yield reader.line_num, padded[file], None if label is None else padded[label], box
            return
    raise InputError(f"{path} needs a header row with the columns 'file' and 'label'.")


def _column(path: Path, header: list[str], names: tuple[str, ...]) -> int | None:
    name = next((name for name in names if name in header), None)
    if name is not None and header.count(name) > 1:
        raise InputError(f"{path} has more than one {name!r} column.")
    return None if name is None else header.index(name)
