"""MSTAR target chips, in the Phoenix format."""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ChipHeader
from fewpixels.data.formats.rows import check_image_size

# The ten classes of the standard operating conditions, and the one vehicle that stands for each.
STANDARD_SERIALS = {
    "2S1": "b01",
    "BMP2": "9563",
    "BRDM2": "e-71",
    "BTR60": "k10yt7532",
    "BTR70": "c71",
    "D7": "92v13015",
    "T62": "a51",
    "T72": "132",
    "ZIL131": "e12",
    "ZSU234": "d08",
}
STANDARD_DEPRESSIONS = {"train": 17, "test": 15}

_START = b"[PhoenixHeaderVer"
_END = b"[EndofPhoenixHeader]"
_MOST_HEADER_BYTES = 2**14
_VALUE = np.dtype(">f4")


def is_phoenix(head: bytes) -> bool:
    return head.lstrip().startswith(_START)


def read_header(path: Path) -> ChipHeader:
    fields = _fields(path)
    if not fields.get("TargetType"):
        raise InputError(f"{path} has no TargetType in its header, so it has no class.")
    angle = fields.get("DesiredDepression")
    try:
        depression = round(float(angle)) if angle else None
    except (ValueError, OverflowError):
        raise InputError(f"{path} has a damaged DesiredDepression: {str(angle)[:40]!r}.") from None
    return ChipHeader(class_name(fields["TargetType"]), fields.get("TargetSerNum") or None, depression)


def class_name(target_type: str) -> str:
    """The name in common use: BMP2 for bmp2_tank, and ZSU234 for zsu23-4_gun."""
    letters = re.sub(r"[^A-Z0-9]", "", target_type.upper())
    for name in STANDARD_SERIALS:
        if letters.startswith(name):
            return name
    return "SLICY" if letters == "SLICEY" else target_type.upper()


def read_chip(path: Path) -> NDArray[Any]:
    """The magnitudes, 1 x rows x columns, as stored."""
    fields = _fields(path)
    start, rows, columns = (
        _integer(path, fields, key) for key in ("PhoenixHeaderLength", "NumberOfRows", "NumberOfColumns")
    )
    check_image_size((rows, columns), path)
    # A block of magnitudes, and then one of phases.
    length = 2 * rows * columns * _VALUE.itemsize
    size = path.stat().st_size
    if size < start + length:
        raise InputError(f"{path} is cut off: it has {size:,} of {start + length:,} bytes.")
    expected = fields.get("Chip_MD5_CheckSum", "").lower()
    # Only a checksum can show that further bytes are padding, and not a sign of wrong dimensions.
    if size > start + length and not expected:
        raise InputError(f"{path} has {size:,} bytes, but its header accounts for {start + length:,}.")
    with path.open("rb") as file:
        file.seek(start)
        blocks = file.read(length)
    if expected and hashlib.md5(blocks, usedforsecurity=False).hexdigest() != expected:
        raise InputError(f"{path} fails its checksum. It is damaged, or was copied as text.")
    return np.frombuffer(blocks, _VALUE, rows * columns).astype(np.float32).reshape(1, rows, columns)


def _fields(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        text, end, _ = file.read(_MOST_HEADER_BYTES).partition(_END)
    if not is_phoenix(text) or not end:
        raise InputError(f"{path} is cut off or damaged: it has no whole Phoenix header.")
    pairs = (line.partition("=") for line in text.decode("latin-1").split("\n"))
    fields = {key.strip(): value.strip() for key, equals, value in pairs if equals}
    if _integer(path, fields, "native_header_length"):
        raise InputError(f"{path} is a full scene or clutter, not a target chip.")
    if _integer(path, fields, "PhoenixHeaderLength") < len(text + end):
        raise InputError(f"{path} has a longer header than it states. It is damaged, or was copied as text.")
    return fields


def _integer(path: Path, fields: dict[str, str], key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", fields.get(key, "")):
        raise InputError(f"{path} has a damaged header: {key} is {fields.get(key, 'missing')[:40]!r}.")
    return int(fields[key])
