"""Reading and writing single image files."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import png
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.images import MAX_VALUES
from fewpixels.data import phoenix, sample
from fewpixels.data.chips import head_of, header_of, is_chip
from fewpixels.data.dataset import Kind, Stored

SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}
# Left to itself Pillow also opens EPS, by running Ghostscript on the file.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY_MODES = ("1", "L", "LA")
_WIDE_TYPES = (np.uint8, np.uint16, np.float32, np.float64, np.complex64, np.complex128)
# Marks an exported example, which must not be scaled a second time.
_SOFTWARE = "fewpixels"


def stored_files(files: Sequence[Path], labels: Sequence[str] | None, channels: int | None) -> Stored:
    """Raw chips that have no `labels` take them from their headers."""
    headers = [header_of(file) for file in files] if is_chip(files[0]) or is_chip(files[-1]) else None
    return Stored(
        len(files),
        lambda row: read_image(files[row], channels),
        lambda row: str(files[row]),
        labels if labels or headers is None else [header.target for header in headers],
        kind="raw" if headers else _kind_of(files[0]),
        headers=headers,
    )


def _kind_of(path: Path) -> Kind:
    # An unreadable file is named when it is read.
    with suppress(Exception):
        head = head_of(path)
        if head[:4] not in _TIFF_MAGIC:
            return "wide" if head.startswith(b"\x89PNG") and head[24] == 16 else "rendered"
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            if page.bitspersample > 8 and page.software != _SOFTWARE:
                return "raw" if np.dtype(page.dtype).kind == "c" else "wide"
    return "rendered"


def read_image(path: Path, channels: int | None = None) -> NDArray[Any]:
    """C x H x W in the file's own bit depth, upright. Alpha is dropped unless `channels` counts it."""
    with blamed_on(f"{path} cannot be read as an image"), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        head = file.read(32)
        if phoenix.is_phoenix(head) or sample.is_matlab(head):
            return sample.read_chip(path) if sample.is_matlab(head) else phoenix.read_chip(path)
        pixels = _read_wide_tiff(path) if head[:4] in _TIFF_MAGIC else None
        if pixels is not None:
            return pixels
        Image.init()
        image = ImageOps.exif_transpose(
            Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        )
        if head.startswith(b"\x89PNG") and head[24] == 16 and not image.mode.startswith("I"):
            return _read_wide_png(path, channels)
        if image.mode.startswith("I"):
            return np.asarray(image).astype(np.uint16, casting="unsafe")[None]
        if (image.mode, channels) not in (("LA", 2), ("RGBA", 4)):
            image = image.convert("L" if image.mode in _GREY_MODES else "RGB")
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _read_wide_png(path: Path, channels: int | None) -> NDArray[Any]:
    """Pillow cuts 16-bit colour to 8 bits."""
    width, height, rows, _ = png.Reader(bytes=path.read_bytes()).read()
    pixels = np.array(list(rows), np.uint16).reshape(height, width, -1).transpose(2, 0, 1)
    return pixels[:-1] if len(pixels) in (2, 4) and len(pixels) != channels else pixels


def _read_wide_tiff(path: Path) -> NDArray[Any] | None:
    """The TIFFs that Pillow would cut to 8 bits or to four channels; None for the others."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.bitspersample <= 8 and page.samplesperpixel <= 4:
            return None
        if page.dtype not in _WIDE_TYPES:
            raise InputError(
                f"{path} holds {page.dtype} values. Use 8-bit, unsigned 16-bit, float or complex."
            )
        if page.size > MAX_VALUES:
            raise InputError(f"{path} has {page.size:,} values, and the limit is {MAX_VALUES:,}.")
        ends = (start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > tiff.filehandle.size:
            raise InputError(f"{path} is cut off.")
        pixels = page.asarray()
        return pixels.transpose(2, 0, 1) if page.axes == "YXS" else pixels.reshape(-1, *pixels.shape[-2:])


def write_image(pixels: NDArray[Any], stem: Path) -> Path:
    """Save C x H x W without loss: as PNG where that can hold it, or else as TIFF."""
    last = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
    as_png = pixels.dtype == np.uint8 and len(pixels) <= 4
    path = stem.with_name(stem.name + (".png" if as_png else ".tiff"))
    if as_png:
        Image.fromarray(last).save(path)
    else:
        tifffile.imwrite(
            path,
            last,
            photometric="rgb" if len(pixels) == 3 else "minisblack",
            planarconfig=None if len(pixels) == 1 else "contig",
            software=_SOFTWARE,
        )
    return path
