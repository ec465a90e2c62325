"""Raw radar chips: finding them among other files, and choosing among them by their headers."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.dataset import ChipHeader, Stored
from fewpixels.data.formats import matlab, phoenix, sample

_CHIP_SUFFIX = re.compile(r"\.([0-9]+|mat)", re.IGNORECASE)


def head_of(path: Path) -> bytes:
    with as_input_error(f"{path} cannot be read"), path.open("rb") as file:
        return file.read(32)


def is_chip(path: Path) -> bool:
    """By content: an MSTAR chip's extension is only a number."""
    with suppress(OSError, InputError):
        head = head_of(path) if path.is_file() else b""
        return phoenix.is_phoenix(head) or (matlab.is_matlab(head) and sample.IMAGE in matlab.variables(path))
    return False


def chips_among(files: Sequence[Path]) -> list[Path]:
    """Once there is one chip, files named like one count too, so that a damaged one is not skipped."""
    if not any(map(is_chip, files)):
        return []
    return [file for file in files if named_like_a_chip(file) or is_chip(file)]


def named_like_a_chip(path: Path) -> bool:
    return bool(_CHIP_SUFFIX.fullmatch(path.suffix))


def header_of(path: Path) -> ChipHeader:
    head = head_of(path)
    if matlab.is_matlab(head):
        return sample.read_header(path)
    if phoenix.is_phoenix(head):
        return phoenix.read_header(path)
    raise InputError(f"{path} lies among radar chips, but is cut off or is not one. Mend or move it.")


def standard_part(header: ChipHeader) -> str | None:
    """'train' or 'test', if the chip belongs to MSTAR's standard operating conditions."""
    if header.serial is None or phoenix.STANDARD_SERIALS.get(header.target) != header.serial.lower():
        return None
    splits = (split for split, angle in phoenix.STANDARD_DEPRESSIONS.items() if angle == header.depression)
    return next(splits, None)


def select(stored: Stored, split: str | None, depression: Collection[int] | None, path: Path) -> Stored:
    """The chips of one part of the standard split, or at some depression angles. With neither, everything."""
    if split is None and depression is None:
        return stored
    if split not in (None, *phoenix.STANDARD_DEPRESSIONS):
        raise InputError(f"split must be 'train' (17 degrees) or 'test' (15 degrees), not {split!r}.")
    if stored.headers is None:
        lacks = "no raw chips" if split is None else "no splits, and no raw chips"
        raise InputError(f"{path} has {lacks} to choose from by split or depression.")
    rows = [
        row
        for row, header in enumerate(stored.headers)
        if split in (None, standard_part(header)) and (depression is None or header.depression in depression)
    ]
    if not rows:
        angles = sorted({header.depression for header in stored.headers if header.depression is not None})
        hint = "" if split is None else " The standard split takes only MSTAR's ten standard vehicles."
        raise InputError(f"No chip in {path} fits: they are at {angles} degrees.{hint}")
    # A class keeps its number even where the choice leaves it no chip.
    labels = set(stored.labels or ())
    if split is not None and labels & phoenix.STANDARD_SERIALS.keys():
        classes = list(phoenix.STANDARD_SERIALS)
    else:
        classes = sorted({*stored.classes, *labels})
    return replace(stored.select(rows), classes=classes)
