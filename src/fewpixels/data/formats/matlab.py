"""MATLAB files up to version 7.

SciPy trusts the type codes within an array, and a damaged one crashes the whole process. So each array is
checked here before SciPy reads it.
"""

import struct
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from scipy.io import loadmat, whosmat

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.images import MAX_VALUES

HEADER_BYTES = 128
TAG_BYTES = 8
COMPRESSED = 15
_COMPLEX_FLAG = 0x800
_VALUE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_NAME_WITHIN_BYTES = 1024
_MOST_BYTES = 16 * MAX_VALUES + _NAME_WITHIN_BYTES


class Element(NamedTuple):
    """A part of an array. In order, they are its flags, shape, name, real values and imaginary values."""

    type_code: int
    span: slice


def is_matlab(head: bytes) -> bool:
    return head.startswith(b"MATLAB ")


def variables(path: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each plain array. Cells and structures are left out, since they may nest without limit."""
    with as_input_error(unreadable(path)):
        listed = whosmat(str(path), appendmat=False, chars_as_strings=False)
    return {
        name: shape for name, shape, kind in listed if kind in ("double", "single", "char") or "int" in kind
    }


def load(path: Path, names: Collection[str], squeeze: bool = False) -> dict[str, Any]:
    with as_input_error(unreadable(path)):
        _check_arrays(path, names)
        return dict(loadmat(str(path), appendmat=False, variable_names=names, squeeze_me=squeeze))


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{unreadable(path)} ({cause})")


def elements(body: bytes, byte_order: str) -> Iterator[Element]:
    offset = 0
    while offset < len(body):
        code, size = struct.unpack_from(f"{byte_order}II", body, offset)
        start = offset + TAG_BYTES
        if code >> 16:
            # Up to four bytes are packed into the tag itself.
            start, size, code = offset + 4, code >> 16, code & 0xFFFF
        end = start + size
        yield Element(code, slice(start, end))
        padding = -end % TAG_BYTES
        offset = end + padding


def _check_arrays(path: Path, names: Collection[str]) -> None:
    """Raises unless each of these arrays has the parts that its flags promise, of known types."""
    with path.open("rb") as file:
        byte_order = "<" if file.read(HEADER_BYTES)[-2:] == b"IM" else ">"
        while tag := file.read(TAG_BYTES):
            code, size = struct.unpack(f"{byte_order}II", tag)
            stored = file.read(min(size, path.stat().st_size))
            head = _body(stored, code, _NAME_WITHIN_BYTES)[:_NAME_WITHIN_BYTES]
            if not any(name.encode() in head for name in names):
                continue
            body = _body(stored, code, _MOST_BYTES)
            parts = list(islice(elements(body, byte_order), 5))
            if len(parts) < 3:
                raise damaged(path, "an array is damaged")
            flags, name, values = body[parts[0].span], body[parts[2].span], parts[3:]
            is_complex = struct.unpack_from(f"{byte_order}I", flags)[0] & _COMPLEX_FLAG
            intact = (
                len(flags) == 8
                and len(values) == (2 if is_complex else 1)
                and all(part.type_code in _VALUE_TYPES for part in values)
            )
            if not intact and name.decode("latin1") in names:
                raise damaged(path, "an array is damaged")


def _body(stored: bytes, code: int, most_bytes: int) -> bytes:
    """A compressed array has a second tag inside."""
    return zlib.decompressobj().decompress(stored, most_bytes)[TAG_BYTES:] if code == COMPRESSED else stored


def unreadable(path: Path) -> str:
    return f"{path} cannot be read as a MATLAB file up to version 7; it may be cut off"
