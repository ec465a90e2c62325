"""A CSV of files and labels."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.dataset import Box, Stored
from fewpixels.data.image_files import stored_files

FILE_HEADERS = ("file", "filename", "filepath", "path", "imagepath", "imagefile", "imagename", "image", "img")
LABEL_HEADERS = ("label", "labels", "class", "classid", "classname", "category", "target")
_BOX_HEADERS = (("x0", "y0", "x1", "y1"), ("xmin", "ymin", "xmax", "ymax"))
_COORDINATE = re.compile(r"-?[0-9]{1,9}(\.[0-9]*|,[0-9]{1,2})?([eE][-+]0?[0-9])?")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20


def read_table(path: Path, channels: int | None) -> Stored:
    """Paths are relative to the table. A file that repeats, once for each of its boxes, is one image."""
    with blamed_on(f"{path} cannot be read as a CSV in UTF-8"):
        rows = list(_rows(path, path.read_text(encoding="utf-8-sig")))
    labels: dict[Path, str | None] = {}
    corners: defaultdict[Path, dict[int, list[str]]] = defaultdict(dict)
    for line, name, label, box in rows:
        file = _locate(path.parent, name)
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


def _locate(folder: Path, name: str) -> Path | None:
    """A table may come from Windows, with backslashes, or from macOS, with accents stored apart."""
    typed = name.replace("\\", "/")
    spellings = (typed, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed))
    found = next(filter(os.path.isfile, (folder / spelling for spelling in spellings)), None)
    # The folder alone is resolved: two links to one file may be two images of the set.
    return found and found.parent.resolve() / found.name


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
