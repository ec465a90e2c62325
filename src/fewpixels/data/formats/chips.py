"""Raw radar chips: finding them among other files, and choosing among them by their headers."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ChipHeader, Stored
from fewpixels.data.formats import phoenix, sample

_CHIP_SUFFIX = re.compile(r"\.([0-9]+|mat)", re.IGNORECASE)


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def is_chip(path: Path) -> bool:
    """By content: an MSTAR chip's extension is only a number."""
    with suppress(OSError, InputError):
        head = head_of(path) if path.is_file() else b""
        return phoenix.is_phoenix(head) or (sample.is_matlab(head) and sample.IMAGE in sample.variables(path))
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
    if not (sample.is_matlab(head) or phoenix.is_phoenix(head)):
        raise InputError(f"{path} lies among radar chips, but is cut off or is not one. Mend or move it.")
    return sample.read_header(path) if sample.is_matlab(head) else phoenix.read_header(path)


def standard_part(header: ChipHeader) -> str | None:
    """'train' or 'test', if the chip belongs to MSTAR's standard operating conditions."""
    standard = header.serial and phoenix.STANDARD_SERIALS.get(header.target) == header.serial.lower()
    parts = {angle: part for part, angle in phoenix.STANDARD_DEPRESSIONS.items()}
    return parts.get(header.depression or 0) if standard else None


def chosen(stored: Stored, split: str | None, depression: Collection[int] | None, path: Path) -> Stored:
    """The chips of one part of the standard split, or at some depression angles."""
    if split not in (None, *phoenix.STANDARD_DEPRESSIONS):
        raise InputError(f"split must be 'train' (17 degrees) or 'test' (15 degrees), not {split!r}.")
    if stored.headers is None:
        raise InputError(f"{path} has no splits, and no raw chips to choose from by split or depression.")
    rows = [
        row
        for row, header in enumerate(stored.headers)
        if split in (None, standard_part(header)) and (depression is None or header.depression in depression)
    ]
    if not rows:
        angles = sorted({header.depression for header in stored.headers if header.depression is not None})
        raise InputError(
            f"No chip in {path} fits: they are at {angles} degrees."
            + " The standard split takes only MSTAR's ten standard vehicles." * (split is not None)
        )
    # A class keeps its number even where the choice leaves it no chip.
    standard = split is not None and set(stored.labels or ()) & set(phoenix.STANDARD_SERIALS)
    classes = (
        list(phoenix.STANDARD_SERIALS) if standard else sorted({*stored.classes, *(stored.labels or ())})
    )
    return replace(stored.select(rows), classes=classes)
