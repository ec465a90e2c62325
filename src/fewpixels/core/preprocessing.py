"""How a stored image becomes the model's input."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.images import check_size
from fewpixels.core.scaling import canonical_scale, scaled

Fit = Literal["resize", "crop", "resize-crop", "squash", "border"]
Size = int | tuple[int, int]
# The weights of red, green and blue, as in Pillow's 8-bit conversion.
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocessing:
    """How a stored image becomes the model's input, which is the image that is attacked.

    The steps are `scale`, `channels`, `size` and `bgr`, in that order. With none of them, images stay as they
    are stored. Standardisation is no step here: it is part of the model.
    """

    size: tuple[int, int] | None = None
    """The height and width of the model's input; one number is a square. None keeps the stored size."""
    fit: Fit = "resize"
    """How an image is brought to `size`.

    - "resize" stretches it.
    - "crop" cuts out the centre, and does not resample.
    - "resize-crop" scales the shorter side to `size / crop_fraction` and then cuts out the centre, as
      ImageNet models expect.
    - "squash" does so with both sides, and "border" with the longer one. What is then too short is padded.
    """
    channels: int | None = None
    """How many channels the model takes. 3 turns grey into RGB, 1 the reverse, and None changes nothing."""
    crop_fraction: float = 1.0
    """The share of the scaled side that the crop keeps, such as 0.875. "resize" and "crop" ignore it."""
    interpolation: str = "bilinear"
    """The name of one of Pillow's resampling filters, such as "bicubic" or "nearest"."""
    scale: str | None = None
    """What maps radar magnitudes to [0, 1]: "peak", "gain:FACTOR", "quarter-power" or "decibel:RANGE"."""
    # The repr is part of a finished training's identity, which a new field must not change.
    bgr: bool = field(default=False, repr=False)
    """Whether the model takes blue first."""
    fill: tuple[float, ...] = field(default=(0.0,), repr=False)
    """The colour of any padding, in [0, 1]: one number, or one for each channel."""
    floor_offset: bool = field(default=False, repr=False)
    """Whether a crop after resizing rounds its offset down, as transformers does, and not to even."""
    by_torchvision: bool = field(default=False, repr=False)
    """Whether 8-bit images are resized by torchvision, whose rounding differs a little from Pillow's."""

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", height_and_width(self.size))
        if self.scale is not None:
            object.__setattr__(self, "scale", canonical_scale(self.scale))
        if self.fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {self.fit!r}.")
        if self.channels is not None:
            whole_number("channels", self.channels)
        if not 0 < self.crop_fraction <= 2:
            raise InputError(f"crop_fraction must be above 0 and at most 2, not {self.crop_fraction!r}.")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise InputError(f"Pillow has no interpolation named {self.interpolation!r}.")

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """The model's input for one stored image, in the same bit depth unless `scale` is set.

        Args:
            pixels: The stored image, C x H x W.
        """
        if self.scale is None and pixels.dtype.kind == "c":
            raise InputError("Complex values need a scale, such as 'peak'.")
        if self.scale is not None:
            pixels = scaled(pixels, self.scale)
        pixels = self._with_channels(pixels)
        if self.size is not None:
            pixels = self._fitted(pixels, *self.size)
        return pixels[self.order(len(pixels))] if self.bgr else pixels

    def apply_to_mask(self, mask: NDArray[Any]) -> NDArray[Any]:
        """Take a mask through the same resize and crop as its image. A pixel is in if its centre is.

        Args:
            mask: Bool, with the stored image's H x W.
        """
        geometry = replace(self, channels=None, scale=None, interpolation="nearest", fill=(0.0,))
        return np.asarray(geometry.apply(mask.astype(np.uint8)[None])[0] > 0)

    def order(self, channels: int) -> list[int]:
        """The indices that take channels from the stored order to the model's, and back.

        Args:
            channels: How many the image has.
        """
        return [2, 1, 0, *range(3, channels)] if self.bgr and channels >= 3 else list(range(channels))

    def _fitted(self, pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
        if self.fit != "crop":
            pixels = self._resize(pixels, self._scaled_size((height, width), *pixels.shape[1:]))
            pixels = self._padded(pixels, height, width)
        spare = pixels.shape[1] - height, pixels.shape[2] - width
        if min(spare) < 0:
            raise InputError(
                f"An image of {pixels.shape[1]} x {pixels.shape[2]} is too small to crop to "
                f"{height} x {width}. Choose a smaller size, or the fit 'resize'."
            )
        # ImageNet pipelines round an offset that ends in a half to even; a plain crop rounds it down.
        round_down = self.fit == "crop" or self.floor_offset
        top, left = (gap // 2 if round_down else round(gap / 2) for gap in spare)
        return pixels[:, top : top + height, left : left + width]

    def _scaled_size(self, size: tuple[int, int], height: int, width: int) -> tuple[int, int]:
        tall, wide = (math.floor(side / self.crop_fraction + 1e-9) for side in size)
        if self.fit == "resize":
            return size
        if self.fit == "squash":
            return tall, wide
        if self.fit == "border":
            ratio = max(height / tall, width / wide)
            return max(1, round(height / ratio)), max(1, round(width / ratio))
        if height * wide <= width * tall:
            return tall, int(tall * width / height)
        return int(wide * height / width), wide

    def _padded(self, pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
        rows, columns = max(0, height - pixels.shape[1]), max(0, width - pixels.shape[2])
        if not (rows or columns):
            return pixels
        fill = np.resize(self.fill, len(pixels))
        if pixels.dtype.kind == "u":
            fill = (fill * np.iinfo(pixels.dtype).max).round()
        sides = [(gap // 2, gap - gap // 2) for gap in (rows, columns)]
        return np.stack(
            [np.pad(plane, sides, constant_values=value) for plane, value in zip(pixels, fill, strict=True)]
        )

    def _resize(self, pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
        if pixels.shape[1:] == size:
            return pixels
        check_size(len(pixels) * size[0] * size[1])
        if self.by_torchvision and pixels.dtype == np.uint8 and self.interpolation in ("bilinear", "bicubic"):
            from torchvision.transforms import InterpolationMode, v2

            mode = InterpolationMode(self.interpolation)
            return np.asarray(v2.functional.resize(torch.from_numpy(pixels.copy()), list(size), mode))
        method = Image.Resampling[self.interpolation.upper()]
        planes = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
        resized = np.stack(
            [np.asarray(Image.fromarray(plane).resize(size[::-1], method)) for plane in planes]
        )
        # Bicubic and Lanczos filters overshoot.
        if pixels.dtype == np.uint16:
            resized = resized.round().clip(0, 65535)
        elif pixels.dtype != np.uint8:
            resized = resized.clip(pixels.min(), pixels.max())
        return resized.astype(pixels.dtype)

    def _with_channels(self, pixels: NDArray[Any]) -> NDArray[Any]:
        stored = len(pixels)
        if self.channels in (None, stored):
            return pixels
        if (stored, self.channels) == (1, 3):
            return pixels.repeat(3, axis=0)
        if (stored, self.channels) != (3, 1):
            raise InputError(
                f"An image has {stored} channels of {pixels.dtype}, but {self.channels} are wanted."
            )
        if pixels.dtype == np.uint8:
            return np.asarray(Image.fromarray(pixels.transpose(1, 2, 0)).convert("L"))[None]
        grey = np.tensordot(_LUMA, pixels, 1)[None]
        grey = grey.round() if pixels.dtype.kind == "u" else grey.clip(pixels.min(), pixels.max())
        return grey.astype(pixels.dtype)


def fit_fields(fit: str | None) -> dict[str, Any]:
    """What a fit such as "crop" or "resize-crop:0.875" sets in a `Preprocessing`."""
    name, colon, fraction = str(fit).partition(":")
    if not colon:
        return {} if fit is None else {"fit": fit}
    if name in ("resize", "crop") or not re.fullmatch(r"[01]?\.[0-9]+|1", fraction):
        raise InputError(
            f"Only resize-crop, squash and border take a fraction, as in resize-crop:0.875; not {fit!r}."
        )
    return {"fit": name, "crop_fraction": float(fraction)}


def height_and_width(size: Size) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InputError(f"size must be one number or (height, width), not {size!r}.")
    height, width = (whole_number("size", side) for side in sides)
    check_size(height * width)
    return height, width
