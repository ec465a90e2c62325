"""The images that Pillow would cut to 8 bits, or read without some of their bands."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fewpixels.core.errors import InputError
from fewpixels.data.formats.rows import check_image_size, in_place

_TYPES = (np.uint8, np.uint16, np.float32, np.float64, np.complex64, np.complex128)
_ALPHAS = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_COLOUR_BANDS: dict[int, int] = {
    tifffile.PHOTOMETRIC.MINISWHITE: 1,
    tifffile.PHOTOMETRIC.MINISBLACK: 1,
    tifffile.PHOTOMETRIC.PALETTE: 1,
    tifffile.PHOTOMETRIC.SEPARATED: 4,
}
_PLAIN = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)


def read_wide_png(path: Path, opened: Image.Image, channels: int | None) -> NDArray[Any]:
    check_image_size((opened.height, opened.width, 3), path)
    orientation = opened.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes())).transpose(2, 0, 1)
    has_alpha = len(pixels) in (2, 4)
    if has_alpha and len(pixels) != channels:
        pixels = pixels[:-1]
    return _upright(pixels, orientation)


def read_wide_ppm(path: Path, opened: Image.Image) -> NDArray[Any] | None:
    """None unless it is binary colour of more than 8 bits."""
    codec, _, start, settings = opened.tile[0]  # type: ignore[attr-defined]
    if opened.mode != "RGB" or codec != "ppm" or settings[-1] < 256:
        return None
    shape = opened.height, opened.width, 3
    check_image_size(shape, path)
    levels = in_place(path, shape, np.dtype(">u2"), start).read_all()
    return _stretched(levels.transpose(2, 0, 1), settings[-1])


def _stretched(levels: NDArray[Any], white: int) -> NDArray[Any]:
    return np.asarray((levels.clip(max=white) * (65535 / white)).round().astype(np.uint16))


def first_page(tiff: tifffile.TiffFile, path: Path) -> tifffile.TiffPage:
    page = tiff.pages.first
    # tifffile gives a tuple where a tag has several values.
    if not isinstance(page.bitspersample, int):
        raise InputError(f"{path} is damaged, or has bands of different bit depths. Save it with one depth.")
    if not all(isinstance(side, int) for side in (page.imagelength, page.imagewidth, page.samplesperpixel)):
        raise InputError(f"{path} is damaged: it does not state one height, width and number of bands.")
    return page


def read_wide_tiff(path: Path, channels: int | None) -> NDArray[Any] | None:
    """None for a TIFF that Pillow reads whole."""
    with tifffile.TiffFile(path) as tiff:
        page = first_page(tiff, path)
        # tifffile itself writes a C x H x W array of grey bands as C pages.
        paged = page.samplesperpixel == 1 and (channels or 0) > 1 and len(tiff.pages) == channels
        paged = paged and all(other.shape == page.shape for other in tiff.pages)
        if _is_picture(page) and not paged:
            return None
        _check_page(page, path, tiff.filehandle.size)
        if paged:
            check_image_size((len(tiff.pages), *page.shape), path)
            pixels = np.stack([band.asarray() for band in tiff.pages])
        else:
            pixels = page.asarray()
        pixels = pixels.transpose(2, 0, 1) if page.axes == "YXS" else pixels.reshape(-1, *pixels.shape[-2:])
        # A fourth band is often marked as alpha though it is data, so it goes only if fewer are wanted.
        marked_alpha = page.extrasamples and page.extrasamples[-1] in _ALPHAS
        if marked_alpha and channels not in (None, len(pixels)):
            pixels = pixels[:-1]
        elif page.photometric == tifffile.PHOTOMETRIC.RGB and channels in (1, 3):
            pixels = pixels[:3]
        if page.dtype == np.uint16 and page.bitspersample < 16:
            pixels = _stretched(pixels, 2**page.bitspersample - 1)
        if page.photometric not in _PLAIN:
            pixels = _as_light(pixels, page.photometric, path)
        orientation = page.tags.valueof("Orientation", 1)
        if not isinstance(orientation, int):
            raise InputError(f"{path} is damaged: its orientation is not one number.")
        return _upright(pixels, orientation)


def _check_page(page: tifffile.TiffPage, path: Path, file_bytes: int) -> None:
    if page.dtype not in _TYPES:
        raise InputError(f"{path} holds {page.dtype} values. Use unsigned 8-bit or 16-bit, float or complex.")
    check_image_size([max(page.size, int(np.prod(page.chunks, dtype=object)))], path)
    starts, lengths = page.dataoffsets, page.databytecounts
    in_numbers = all(isinstance(value, int) for value in (*starts, *lengths))
    if not (page.size and starts and len(starts) == len(lengths) and in_numbers):
        raise InputError(f"{path} is damaged: it does not say where its pixels lie.")
    if max(start + length for start, length in zip(starts, lengths, strict=True)) > file_bytes:
        raise InputError(f"{path} is cut off.")


def _is_picture(page: tifffile.TiffPage) -> bool:
    """Of up to 8 unsigned bits, with no band beyond its colours but alpha."""
    bands = _COLOUR_BANDS.get(page.photometric, 3)
    if len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHAS:
        bands += 1
    unsigned = page.bitspersample <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT
    return unsigned and page.samplesperpixel <= min(4, bands)


def _as_light(pixels: NDArray[Any], photometric: int, path: Path) -> NDArray[Any]:
    """Some TIFFs store ink, so that 0 is white."""
    full = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else None
    if photometric == tifffile.PHOTOMETRIC.MINISWHITE and full:
        return np.asarray(full - pixels)
    if photometric == tifffile.PHOTOMETRIC.SEPARATED and full and len(pixels) == 4:
        light = full - pixels.astype(np.float32)
        return np.asarray((light[:3] * light[3] / full).round().astype(pixels.dtype))
    name = getattr(photometric, "name", photometric)
    raise InputError(f"{path} stores its colours as {name}. Save it as grey or RGB.")


def _upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """`orientation` is the EXIF tag, from 1 to 8."""
    pixels = pixels.swapaxes(1, 2) if orientation in (5, 6, 7, 8) else pixels
    flips = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}
    return np.flip(pixels, flips.get(orientation, ()))
