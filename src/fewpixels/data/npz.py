"""An .npz of images and labels."""

import math
import shutil
import tempfile
import weakref
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.images import MAX_IMAGES, MAX_VALUES
from fewpixels.data.dataset import Kind, Stored

IMAGE_KEYS = ("images", "x", "x_test", "test_images", "data", "imgs", "image", "arr_0")
LABEL_KEYS = ("labels", "y", "y_test", "test_labels", "targets", "label", "target", "arr_1")
MAX_BYTES = 2**38
MAX_LABEL_BYTES = 2**31
# Deflate reaches 1,032 to 1 on zeros, and a few tens on the emptiest real images.
MAX_RATIO = 300
_RATIO_FROM_BYTES = 2**28


def read_npz(path: Path, channels: int | None) -> Stored:
    with blamed_on(f"{path} cannot be read as an .npz"), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        images, labels = (
            next((members[key] for key in keys if key in members), None) for keys in (IMAGE_KEYS, LABEL_KEYS)
        )
        if images is None or (labels is None and len(members) > 1):
            raise InputError(
                f"{path} holds the arrays {', '.join(members) or 'none'}. Name them 'images' and 'labels'; "
                "or, for unlabelled images, store 'images' alone."
            )
        rows = _Rows(archive, images, path)
        if labels is not None:
            if archive.getinfo(labels).file_size > MAX_LABEL_BYTES:
                raise InputError(f"{path} has labels over the limit of {MAX_LABEL_BYTES // 2**30} GiB.")
            with archive.open(labels) as member:
                column = _as_column(np.lib.format.read_array(member, allow_pickle=False), rows.shape[0], path)
    last = len(rows.shape) == 4 and _channels_last(rows.shape[1], rows.shape[3], channels)

    def read(row: int) -> NDArray[Any]:
        pixels = rows.read(row)
        return pixels.transpose(2, 0, 1) if last else pixels.reshape(-1, *pixels.shape[-2:])

    kind: Kind = "raw" if rows.dtype.kind == "c" else "rendered" if rows.dtype == np.uint8 else "wide"
    return Stored(
        rows.shape[0], read, lambda row: f"{path}#{row}", None if labels is None else column, kind=kind
    )


def _check_shape(shape: tuple[int, ...], path: Path) -> None:
    if len(shape) not in (3, 4) or min(shape) < 1:
        raise InputError(f"{path}: images must be N x H x W, N x C x H x W or N x H x W x C, not {shape}.")
    if shape[0] > MAX_IMAGES or math.prod(shape[1:]) > MAX_VALUES:
        raise InputError(
            f"{path} holds {shape[0]:,} images of {math.prod(shape[1:]):,} values. The limits are "
            f"{MAX_IMAGES:,} and {MAX_VALUES:,}."
        )


def _channels_last(first: int, last: int, channels: int | None) -> bool:
    """Where both ends could be the channels, they come first, as in torch."""
    if channels in (first, last):
        return first != channels
    return last <= 4 < first


def _as_column(labels: NDArray[Any], count: int, path: Path) -> list[str]:
    if (
        labels.ndim == 2
        and labels.shape[1] > 1
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(1) == 1).all()
    ):
        labels = labels.argmax(1)
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"{path} has {count} images, but labels of shape {labels.shape}.")
    column: list[str] = (labels.astype(int) if labels.dtype == bool else labels).ravel().astype(str).tolist()
    return column


class _Rows:
    """One array of the archive, unpacked to a temporary file so that a row can be read without the rest."""

    def __init__(self, archive: zipfile.ZipFile, name: str, path: Path) -> None:
        size = archive.getinfo(name).file_size
        if size > min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free):
            raise InputError(
                f"{path} unpacks to {size / 2**30:.1f} GiB, which is over the limit of "
                f"{MAX_BYTES // 2**30} GiB or the free space in the temporary folder."
            )
        if size > max(_RATIO_FROM_BYTES, MAX_RATIO * path.stat().st_size):
            raise InputError(
                f"{path} unpacks to {size // path.stat().st_size:,} times its size, and the limit is "
                f"{MAX_RATIO}: it may be a decompression bomb. If it is not, save it uncompressed."
            )
        # It has no name, so it goes away even if the process is killed.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with archive.open(name) as member:
            version = np.lib.format.read_magic(member)
            header = (
                np.lib.format.read_array_header_1_0
                if version == (1, 0)
                else np.lib.format.read_array_header_2_0
            )
            self.shape, self._fortran, self.dtype = header(member)
            if self.dtype.kind not in "uifc":
                raise InputError(f"{path}: the images must be one array of numbers, not of {self.dtype}.")
            _check_shape(self.shape, path)
            shutil.copyfileobj(member, self._file)
        self._file.flush()
        if self._file.tell() != self.dtype.itemsize * math.prod(self.shape):
            raise InputError(f"{path} is damaged: its images do not fill the shape {self.shape}.")

    def read(self, row: int) -> NDArray[Any]:
        # Mapped anew each time, so that the rows read so far do not stay in memory.
        whole = np.memmap(self._file, self.dtype, "r", shape=self.shape, order="F" if self._fortran else "C")
        return np.array(whole[row], dtype=self.dtype.newbyteorder("="))
