"""A list of files and labels: a CSV, or lines of text."""

import csv
import io
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.dataset import Box, ReadOptions, Stored
from fewpixels.data.formats.image_files import SUFFIXES, stored_files
from fewpixels.data.readers.listed_files import FileFinder, composed

MAX_BYTES = 2**31
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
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
_IMAGE_SUFFIXES = (*SUFFIXES, ".npy")
_SUFFIX = rf"(?:{'|'.join(map(re.escape, _IMAGE_SUFFIXES))})"
_NAMES_AN_IMAGE = re.compile(rf"\w{_SUFFIX}\b", re.IGNORECASE)
# A file's name and a label may both hold spaces.
_SPACED = re.compile(rf"(.*?{_SUFFIX})\s+(\D+)|(.*{_SUFFIX})((?:\s+\S+)*)", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    file: str
    label: str | None
    box: list[str]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def lists_images(path: Path) -> bool:
    """Whether it is a table of images and not, say, a README. Only its first lines are read."""
    if not is_table(path):
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(2**14)
    lines = [line for line in text.splitlines() if line.strip()]
    naming_images = sum(1 for line in lines if _NAMES_AN_IMAGE.search(line))
    if naming_images > max(1, len(lines) / 2):
        return True
    with suppress(InputError, csv.Error):
        finder = FileFinder(path)
        rows = _below_header(path, text) or _headless(path, "\n".join(lines[:_HEADER_WITHIN_ROWS]), finder)
        return finder.folder_of(rows[0].file) is not None
    return False


def read(path: Path, options: ReadOptions) -> Stored:
    """A file that repeats, once for each of its boxes, is one image."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**30} GiB for a CSV.")
    with as_input_error(f"{path} cannot be read; save it as 'CSV UTF-8'"):
        text = path.read_text(encoding="utf-8-sig")
    finder = FileFinder(path)
    try:
        rows = _below_header(path, text)
        if rows is None:
            rows = _headless(path, text, finder)
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read as a CSV; a quotation mark may be missing ({error})."
        ) from error
    labels: dict[Path, str | None] = {}
    corners: defaultdict[Path, dict[int, list[str]]] = defaultdict(dict)
    folder = finder.folder_of(rows[0].file) if rows else None
    for line, name, label, box in rows:
        file = finder.locate(folder or path.parent, name)
        if file is None:
            searched = folder or f"{path.parent} or a folder beside it"
            raise InputError(f"{path}, line {line}: there is no file {name!r} in {searched}.")
        if label == "":
            raise InputError(f"{path}, line {line}: {name} has no label.")
        if composed(labels.setdefault(file, label)) != composed(label):
            raise InputError(f"{path}, line {line}: {name} is labelled both {labels[file]!r} and {label!r}.")
        if any(box):
            corners[file][line] = box
    if not labels:
        raise InputError(f"{path} lists no images.")
    given = [label for label in labels.values() if label is not None]
    files = list(labels)

    def boxes(row: int) -> list[Box]:
        return [_box(cells, f"{path}, line {line}") for line, cells in corners.get(files[row], {}).items()]

    return replace(stored_files(files, given or None, options.channels), boxes=boxes if corners else None)


def _box(cells: list[str], place: str) -> Box:
    if not all(map(_COORDINATE.fullmatch, cells)):
        raise InputError(f"{place}: a box is four numbers of pixels, not {cells}.")
    left, top, right, bottom = box = [float(cell.replace(",", ".")) for cell in cells]
    if max(box) <= 1 and not all(number.is_integer() for number in box):
        raise InputError(f"{place}: the box {cells} looks like fractions of the image. Give it in pixels.")
    return left, top, right, bottom


def _below_header(path: Path, text: str) -> list[_Row] | None:
    """None if there is no header."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for cells in islice(reader, _HEADER_WITHIN_ROWS):
            header = ["".join(filter(str.isalnum, cell.lower())) for cell in cells]
            # A row that names an image is no header, even if its label is "image".
            if any(map(_NAMES_AN_IMAGE.search, cells)):
                continue
            if (file_column := _column(path, header, FILE_HEADERS)) is not None:
                body = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
                return _rows_by_header(path, header, file_column, body)
    return None


def _rows_by_header(
    path: Path, header: list[str], file_column: int, body: list[tuple[int, list[str]]]
) -> list[_Row]:
    label_column = _column(path, header, LABEL_HEADERS)
    unknown = [name for name in header if name and name not in (header[file_column], *chain(*_BOX_HEADERS))]
    if label_column is None and unknown:
        raise InputError(
            f"{path} has no 'label' column, only {', '.join(unknown)}. Name the column of labels "
            "'label'; or, for unlabelled images, keep the 'file' column alone."
        )
    box_header = next((names for names in _BOX_HEADERS if set(names) <= set(header)), ())
    box_columns = [header.index(name) for name in box_header]
    body = [(line, cells) for line, cells in body if any(cells)]
    if body and header[file_column].endswith("id"):
        # The files themselves may be in a column of any other name.
        _, first_row = body[0]
        naming_images = (column for column, cell in enumerate(first_row) if _NAMES_AN_IMAGE.search(cell))
        file_column = next(naming_images, file_column)
    rows = []
    for line, cells in body:
        cells += [""] * (max(len(header), file_column + 1) - len(cells))
        label = None if label_column is None else cells[label_column]
        rows.append(_Row(line, cells[file_column], label, [cells[column] for column in box_columns]))
    return rows


def _headless(path: Path, text: str, finder: FileFinder) -> list[_Row]:
    """Each line has a file; perhaps a label, before or after it; and then perhaps a box.

    The first line that names an existing file sets the delimiter and the columns. Those above it are a title.
    """
    lines = [
        (number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip(f" {_DELIMITERS}")
    ]
    for start, (_, first) in enumerate(lines[:_HEADER_WITHIN_ROWS]):
        for delimiter in [*(mark for mark in _DELIMITERS if mark in first), None, " "]:
            cells = _cells(first, delimiter)
            # With no header, a number is a label and never the name of 3.png.
            columns = [column for column, cell in enumerate(cells[:2]) if not cell.isdigit()]
            file_column = next((column for column in columns if finder.folder_of(cells[column])), None)
            if file_column is None:
                continue
            # With no extensions to go by, a line of this form above could be a file that is missing.
            like_above = start > 0 and len(_cells(lines[start - 1][1], delimiter)) == len(cells)
            if like_above and not _NAMES_AN_IMAGE.search(first):
                raise _no_file(path, *lines[start - 1])
            rows = [_row(path, *line, delimiter, file_column, len(cells)) for line in lines[start:]]
            if file_column == 1 and _only_count(rows):
                raise InputError(
                    f"{path} seems to number its files. If those are labels, add the header 'label,file'."
                )
            return rows
        if _NAMES_AN_IMAGE.search(first) or re.search(rf"[\s{_DELIMITERS}][0-9]+$", first.strip()):
            raise _no_file(path, *lines[start])
    raise InputError(f"{path} needs a file and its label on each line, or the header 'file,label'.")


def _only_count(rows: list[_Row]) -> bool:
    """Whether the labels are 0, 1, 2, ... or 1, 2, 3, ..., as row numbers would be."""
    labels = [row.label for row in rows]
    return len(rows) > 3 and any(labels == [str(first + n) for n in range(len(rows))] for first in (0, 1))


def _no_file(path: Path, number: int, line: str) -> InputError:
    return InputError(
        f"{path}, line {number}: {line.strip()!r} names no file that is there. If it is a header, make it "
        "'file,label'."
    )


def _cells(line: str, delimiter: str | None) -> list[str]:
    """With no delimiter, it splits at the spaces that lie outside the file's name and a label in words."""
    if delimiter:
        cells = next(csv.reader([line.rstrip(f" {delimiter}")], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]
    label, _, rest = line.strip().partition(" ")
    if label.isdigit() and re.fullmatch(rf".*{_SUFFIX}", rest, re.IGNORECASE):
        return [label, rest.strip()]
    if match := _SPACED.fullmatch(line.strip()):
        return [match[1], match[2]] if match[1] else [match[3], *match[4].split()]
    return line.split()


def _row(path: Path, number: int, line: str, delimiter: str | None, file_column: int, width: int) -> _Row:
    cells = _cells(line, delimiter)
    if len(cells) != width or width not in (1, 2, 6):
        raise InputError(
            f"{path}, line {number}: {line.strip()!r} has {len(cells)} columns. With no header, every line "
            "must be a file, a file and its label, or those and a box. Else add the header 'file,label,...'."
        )
    return _Row(number, cells[file_column], None if width == 1 else cells[1 - file_column], cells[2:])


def _column(path: Path, header: list[str], names: tuple[str, ...]) -> int | None:
    name = next((name for name in names if name in header), None)
    if name is not None and header.count(name) > 1:
        raise InputError(f"{path} has more than one {name!r} column.")
    return None if name is None else header.index(name)
