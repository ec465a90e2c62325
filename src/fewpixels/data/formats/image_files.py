"""Reading and writing single image files."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.dataset import Kind, Stored
from fewpixels.data.formats import matlab, phoenix, sample
from fewpixels.data.formats.chips import head_of, header_of, is_chip
from fewpixels.data.formats.rows import channels_first, check_image_size, kind_of, npy_rows, open_npy
from fewpixels.data.formats.wide_images import first_page, read_wide_png, read_wide_ppm, read_wide_tiff

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
_UNREAD_SUFFIXES = frozenset(
    {".heic", ".heif", ".jxl", ".jp2", ".j2k", ".dcm", ".dicom", ".exr", ".tga"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
)
_PICTURE_HEAD = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0{4}|....ftypavif", re.DOTALL
)
MAX_PIXELS = 89_478_485
# Left to itself Pillow also opens EPS, by running Ghostscript on the file.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NPY_MAGIC = b"\x93NUMPY"
_GREY_MODES = ("1", "L", "LA")
# Marks an exported example, which must not be scaled a second time.
_SOFTWARE = "fewpixels"


def is_picture(path: Path) -> bool:
    """By its extension; or, if it has none, by its first bytes."""
    if path.suffix or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    return bool(_PICTURE_HEAD.match(head_of(path)))


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def is_unread_picture(path: Path) -> bool:
    """Of a kind that is not read, or under an extension that does not say whether it belongs to the data."""
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        return True
    if is_picture(path) or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(132)
    return bool(_PICTURE_HEAD.match(head)) or head[128:] == b"DICM"


def stored_files(files: Sequence[Path], labels: Sequence[str] | None, channels: int | None) -> Stored:
    """Raw chips that have no `labels` take them from their headers."""
    headers = [header_of(file) for file in files] if is_chip(files[0]) or is_chip(files[-1]) else None
    if headers and not labels:
        labels = [header.target for header in headers]
    return Stored(
        count=len(files),
        read=lambda row: read_image(files[row], channels),
        source=lambda row: str(files[row]),
        labels=labels,
        kind="raw" if headers else _kind_of(files[0]),
        headers=headers,
        read_as=lambda row, channels: read_image(files[row], channels),
    )


def _kind_of(path: Path) -> Kind:
    # An unreadable file is named when it is read.
    with suppress(InputError):
        head = head_of(path)
        if head.startswith(_NPY_MAGIC):
            return kind_of(open_npy(path).dtype)
        if _is_wide_png(head):
            return "wide"
        if head.startswith(_TIFF_MAGIC):
            with as_input_error(_unreadable(path)), tifffile.TiffFile(path) as tiff:
                page = first_page(tiff, path)
                if page.bitspersample > 8 and page.software != _SOFTWARE:
                    return "raw" if np.dtype(page.dtype).kind == "c" else "wide"
    return "rendered"


def _is_wide_png(head: bytes) -> bool:
    bit_depth = head[24:25]
    return head.startswith(b"\x89PNG") and bit_depth == bytes([16])


def read_image(path: Path, channels: int | None = None) -> NDArray[Any]:
    """C x H x W in the file's own bit depth, upright. Alpha is dropped unless `channels` counts it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a plain file.")
    # Pillow and tifffile parse lazily, so any use of what they return may meet the damage. They also warn of
    # odd metadata and of size, which is checked here.
    with as_input_error(_unreadable(path)), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        if not (head := file.read(32)):
            raise InputError(f"{path} is an empty file.")
        if phoenix.is_phoenix(head):
            return phoenix.read_chip(path)
        if matlab.is_matlab(head):
            return sample.read_chip(path)
        if head.startswith(_NPY_MAGIC):
            return _read_npy(file, path, channels)
        if head.startswith(_TIFF_MAGIC) and (pixels := read_wide_tiff(path, channels)) is not None:
            return pixels
        image = _opened(file, path)
        if _is_wide_png(head) and not image.mode.startswith("I"):
            return read_wide_png(path, image, channels)
        if image.format == "PPM" and (pixels := read_wide_ppm(path, image)) is not None:
            return pixels
        return pixels_of(ImageOps.exif_transpose(image), channels)


def _unreadable(path: Path) -> str:
    return f"{path} cannot be read as an image"


def pixels_of(image: Image.Image, channels: int | None) -> NDArray[Any]:
    if image.mode == "F":
        return np.asarray(image)[None]
    if image.mode.startswith("I"):
        levels = np.asarray(image)
        if not 0 <= levels.min() <= levels.max() <= 65535:
            raise InputError(f"An image spans {levels.min()} to {levels.max()}, which is not 16-bit.")
        return levels.astype(np.uint16)[None]
    if (image.mode, channels) not in (("LA", 2), ("RGBA", 4)):
        image = image.convert("L" if image.mode in _GREY_MODES else "RGB")
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _read_npy(file: BinaryIO, path: Path, channels: int | None) -> NDArray[Any]:
    file.seek(0)
    rows = npy_rows(file, path)
    if len(rows.shape) not in (2, 3):
        raise InputError(f"{path} has the shape {rows.shape}, but one image has 2 or 3 axes.")
    check_image_size(rows.shape, path)
    return channels_first(replace(rows, file=file).read_all(), channels)


def _opened(file: BinaryIO, path: Path) -> Image.Image:
    """Only its header is read yet."""
    Image.init()
    too_large = f"is over the limit of {MAX_PIXELS:,} pixels, and may be a decompression bomb"
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise InputError(f"{_unreadable(path)}: it is damaged, or of another kind.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path} {too_large}.") from None
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{path}, at {image.width:,} x {image.height:,}, {too_large}.")
    return image


def write_image(pixels: NDArray[Any], stem: Path) -> Path:
    """Save C x H x W without loss: as PNG where that can hold it, or else as TIFF."""
    channels_last = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
    as_png = pixels.dtype == np.uint8 and len(pixels) <= 4
    path = stem.with_name(stem.name + (".png" if as_png else ".tiff"))
    if as_png:
        Image.fromarray(channels_last).save(path)
    else:
        tifffile.imwrite(
            path,
            channels_last,
            photometric="rgb" if len(pixels) == 3 else "minisblack",
            planarconfig=None if len(pixels) == 1 else "contig",
            software=_SOFTWARE,
        )
    return path
