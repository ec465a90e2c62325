"""Reading and writing single image files."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import png
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.images import check_size
from fewpixels.data.dataset import Stored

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


def stored_files(files: Sequence[Path], labels: Sequence[str] | None, channels: int | None) -> Stored:
    return Stored(
        len(files), lambda row: read_image(files[row], channels), lambda row: str(files[row]), labels
    )


def read_image(path: Path, channels: int | None = None) -> NDArray[Any]:
    """C x H x W in the file's own bit depth, upright. Alpha is dropped unless `channels` counts it."""
    with blamed_on(f"{path} cannot be read as an image"), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        head = file.read(26)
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
        if page.dtype not in (np.uint8, np.uint16, np.float32, np.float64):
            raise InputError(f"{path} holds {page.dtype} values. Use 8-bit, 16-bit, or floats in [0, 1].")
        check_size(page.size)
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
        )
    return path
