"""SciPy trusts the type codes within a MATLAB array, and a damaged one crashes the whole process."""

import struct
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from fewpixels.core.images import MAX_VALUES

HEADER_BYTES, COMPRESSED, _COMPLEX = 128, 15, 0x800
_VALUE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_NAME_WITHIN_BYTES, _MOST_BYTES = 1024, 16 * MAX_VALUES + 1024


def check_arrays(path: Path, names: Collection[str]) -> None:
    """Raises unless each of these arrays has the parts that its flags promise, of known types."""
    with path.open("rb") as file:
        order = "<" if file.read(HEADER_BYTES)[-2:] == b"IM" else ">"
        while tag := file.read(8):
            kind, size = struct.unpack(f"{order}II", tag)
            stored = file.read(min(size, path.stat().st_size))
            head = (
                zlib.decompressobj().decompress(stored, _NAME_WITHIN_BYTES)[8:]
                if kind == COMPRESSED
                else stored
            )
            if not any(name.encode() in head[:_NAME_WITHIN_BYTES] for name in names):
                continue
            body = zlib.decompressobj().decompress(stored, _MOST_BYTES)[8:] if kind == COMPRESSED else stored
            (_, first), _, (_, third), *parts = islice(elements(memoryview(body), order), 5)
            flags, name = body[first], body[third]
            promised = 2 if struct.unpack_from(f"{order}I", flags)[0] & _COMPLEX else 1
            whole = (
                len(flags) == 8 and len(parts) == promised and all(each in _VALUE_TYPES for each, _ in parts)
            )
            if not whole and bytes(name).decode("latin1") in names:
                raise ValueError("an array is damaged")


def elements(body: memoryview, order: str) -> Iterator[tuple[int, slice]]:
    """The type and the place of each part of an array."""
    place = 0
    while place < len(body):
        kind, size = struct.unpack_from(f"{order}II", body, place)
        # Up to four bytes are packed into the tag itself.
        start, size = (place + 4, kind >> 16) if kind >> 16 else (place + 8, size)
        yield kind & 0xFFFF, slice(start, start + size)
        place = -(-(start + size) // 8) * 8
