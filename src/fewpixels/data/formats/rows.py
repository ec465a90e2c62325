"""An array on disk, of which one image can be read without the rest."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.images import MAX_IMAGES, MAX_VALUES
from fewpixels.data.dataset import Kind, Stored

MAX_BYTES = 2**38
# Deflate reaches 1,032 to 1 on zeros, and a few tens on the emptiest real images.
MAX_RATIO = 300
_RATIO_FROM_BYTES = 2**28
PIECE_BYTES = 2**20

Order = Literal["C", "F"]


@dataclass(frozen=True, eq=False)
class Rows:
    """An array in a file, at `offset`. A row is one index of its first axis."""

    file: Path | IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0
    order: Order = "C"

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def read(self, row: int) -> NDArray[Any]:
        # Mapped anew each time, so that the rows read so far do not stay in memory.
        whole = np.memmap(self.file, self.dtype, "r", self.offset, self.shape, self.order)
        return np.array(whole[row], dtype=self.dtype.newbyteorder("="))

    def read_all(self) -> NDArray[Any]:
        if not isinstance(self.file, Path):
            self.file.seek(0)
        values = np.fromfile(self.file, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape, order=self.order).astype(self.dtype.newbyteorder("="))


def in_place(path: Path, shape: Sequence[int], dtype: np.dtype[Any], offset: int, order: Order = "C") -> Rows:
    """An array that is read from where it lies in `path`."""
    rows = Rows(path, tuple(shape), dtype, offset, order)
    if path.stat().st_size < offset + rows.nbytes:
        raise InputError(f"{path} is cut off: its values do not fill the shape {rows.shape}.")
    return rows


def unpacked(
    path: Path, pieces: Iterable[bytes], shape: Sequence[int], dtype: np.dtype[Any], order: Order = "C"
) -> Rows:
    """The values in `pieces`, which come from `path`, copied to a temporary file."""
    # It has no name, so it goes away even if the process is killed.
    file = tempfile.TemporaryFile()  # noqa: SIM115
    rows = Rows(file, tuple(shape), dtype, 0, order)
    weakref.finalize(rows, file.close)
    if rows.nbytes > min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free):
        raise InputError(
            f"{path} unpacks to {rows.nbytes / 2**30:.1f} GiB, which is over the limit of "
            f"{MAX_BYTES // 2**30} GiB or the free space in the temporary folder."
        )
    if rows.nbytes > max(_RATIO_FROM_BYTES, MAX_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to {rows.nbytes // path.stat().st_size:,} times its size, and the limit is "
            f"{MAX_RATIO}: it may be a decompression bomb. If it is not, save it uncompressed."
        )
    for piece in pieces:
        file.write(piece)
        if file.tell() > rows.nbytes:
            break
    file.flush()
    if file.tell() != rows.nbytes:
        raise InputError(f"{path} is damaged: its values do not fill the shape {rows.shape}.")
    return rows


def pieces_of(stream: IO[bytes]) -> Iterable[bytes]:
    return iter(partial(stream.read, PIECE_BYTES), b"")


def open_npy(path: Path) -> Rows:
    with as_input_error(f"{path} cannot be read as an .npy"), path.open("rb") as file:
        return npy_rows(file, path)


def npy_rows(file: IO[bytes], path: Path) -> Rows:
    shape, dtype, order = npy_header(file, path)
    return in_place(path, shape, dtype, file.tell(), order)


def npy_header(stream: IO[bytes], path: Path) -> tuple[tuple[int, ...], np.dtype[Any], Order]:
    """The shape, the type and the order. The stream is left at the values."""
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.kind not in "uifc":
        raise InputError(f"{path}: the images must be one array of numbers, not of {dtype}.")
    return shape, dtype, "F" if fortran else "C"


def check_image_size(shape: Sequence[int], path: Path) -> None:
    """For the shape that a header gives one image, before any memory is taken for it."""
    if min(shape) < 1 or math.prod(shape) > MAX_VALUES:
        sides = " x ".join(f"{side:,}" for side in shape)
        raise InputError(f"{path} claims {sides} values; an image has 1 to {MAX_VALUES:,}.")


def check_shape(shape: Sequence[int], path: Path) -> None:
    if len(shape) not in (3, 4) or min(shape) < 1:
        raise InputError(f"{path}: images must be N x H x W, N x C x H x W or N x H x W x C, not {shape}.")
    if shape[0] > MAX_IMAGES or math.prod(shape[1:]) > MAX_VALUES:
        raise InputError(
            f"{path} holds {shape[0]:,} images of {math.prod(shape[1:]):,} values. The limits are "
            f"{MAX_IMAGES:,} and {MAX_VALUES:,}."
        )


def stored_rows(rows: Rows, path: Path, labels: Sequence[str] | None, channels: int | None) -> Stored:
    return Stored(
        rows.shape[0],
        lambda row: channels_first(rows.read(row), channels),
        lambda row: f"{path}#{row}",
        labels,
        kind=kind_of(rows.dtype),
    )


def kind_of(dtype: np.dtype[Any]) -> Kind:
    if dtype.kind == "c":
        return "raw"
    return "rendered" if dtype == np.uint8 else "wide"


def channels_first(pixels: NDArray[Any], channels: int | None) -> NDArray[Any]:
    """One image as C x H x W. Where both ends could be the channels, they come first, as in torch."""
    if pixels.ndim == 2:
        return pixels[None]
    first, _, last = pixels.shape
    is_last = first != channels if channels in (first, last) else last <= 4 < first
    return pixels.transpose(2, 0, 1) if is_last else pixels
