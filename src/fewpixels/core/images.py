"""What counts as an image: float N x C x H x W in [0, 1], perhaps on the 8-bit grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewpixels.core.errors import InputError, as_input_error

LEVELS = 255
# In grey levels. It covers float32 rounding, and stays far below 1/257, the step of 16-bit data.
GRID_TOLERANCE = 1e-4
# For one image and for one data set, so that a bad file is refused before it fills the memory.
MAX_VALUES = 2**26
MAX_IMAGES = 10_000_000


def as_tensor(values: Any, name: str) -> Tensor:
    """A tensor that is cut off from the caller's autograd graph."""
    if isinstance(values, Tensor):
        return values.detach()
    with as_input_error(f"{name} must be a tensor or an array of numbers"):
        return torch.from_numpy(np.array(values, order="C"))


def as_images(values: Any) -> Tensor:
    """Check the caller's images and return a float copy."""
    images = as_tensor(values, "images")
    if images.ndim != 4 or images.numel() == 0:
        raise InputError(
            f"Images must be N x C x H x W and not empty, but their shape is {tuple(images.shape)}."
        )
    if is_channels_last(images.shape):
        raise InputError(
            f"Images must be N x C x H x W, but {tuple(images.shape)} looks like N x H x W x C. "
            "Use images.permute(0, 3, 1, 2)."
        )
    check_size(images[0].numel())
    if images.dtype in (torch.uint8, torch.uint16):
        levels = images.float().contiguous()
        return levels / levels.new_full((), torch.iinfo(images.dtype).max)
    if not images.is_floating_point():
        raise InputError(f"Images must be uint8, uint16, or floats in [0, 1], not {images.dtype}.")
    _check_range(float(images.min()), float(images.max()))
    if images.element_size() < 4:
        # 8-bit images go back on their grid, which half precision misses.
        snapped = from_levels(to_levels(images.float()))
        was_8_bit = (snapped.to(images.dtype) == images).flatten(1).all(1)
        images = torch.where(was_8_bit.view(-1, 1, 1, 1), snapped, images.float())
    return images.clone(memory_format=torch.contiguous_format)


def is_channels_last(shape: Sequence[int]) -> bool:
    """Whether a batch is plainly N x H x W x C."""
    return len(shape) == 4 and shape[3] in (1, 3) and min(shape[1:3]) >= 8


def check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(f"An image has {values:,} values (C x H x W), and the limit is {MAX_VALUES:,}.")


def _check_range(low: float, high: float) -> None:
    if not np.isfinite([low, high]).all():
        raise InputError("The images contain NaN or infinite values.")
    if low >= 0 and high <= 1:
        return
    if low > -0.01 and high < 1.01:
        fix = "Clamp them: images.clamp(0, 1)."
    elif low < 0:
        fix = "They look standardised: pass the plain images, and put the standardisation inside the model."
    elif high <= LEVELS:
        fix = "They look like 0-255 values: divide by 255, or pass them as uint8."
    else:
        fix = "Scale them, and put any other scaling that the model needs inside the model."
    raise InputError(f"Images must lie in [0, 1], but these span [{low:.7g}, {high:.7g}]. {fix}")


def to_uint8(images: Tensor) -> Tensor:
    return to_levels(images).to(torch.uint8)


def from_levels(levels: Tensor) -> Tensor:
    """Divides by a tensor: CUDA would multiply by 1/255, and miss a reloaded PNG's value by a bit."""
    return levels / levels.new_full((), LEVELS)


def to_levels(images: Tensor) -> Tensor:
    return (images * LEVELS).round()


def on_grid(images: Tensor) -> Tensor:
    """Per image: whether every value is a multiple of 1/255."""
    return (images * LEVELS - to_levels(images)).abs().flatten(1).amax(1) <= GRID_TOLERANCE


def packed(images: Tensor) -> Tensor:
    """As uint8, where that loses nothing."""
    small = to_uint8(images)
    return small if images.dtype == torch.float32 and torch.equal(small / LEVELS, images) else images


def unpacked(images: Tensor) -> Tensor:
    """Undoes `packed`."""
    return images if images.is_floating_point() else images / LEVELS


def rounded(values: Tensor, clean: Tensor, grid: Tensor) -> Tensor:
    """On the 8-bit grid where `grid` says so. A value that rounds to the clean one stays bit-identical."""
    levels = to_levels(values)
    return torch.where(grid, torch.where(levels == to_levels(clean), clean, from_levels(levels)), values)
