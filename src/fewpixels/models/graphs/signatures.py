"""What a graph's declared input says about how to feed it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fewpixels.classifier.graphs.packaged import Layout, Signature
from fewpixels.core.errors import InputError
from fewpixels.core.images import MAX_VALUES
from fewpixels.core.preprocessing import Preprocessing

MAX_FIXED_BATCH = 4096
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8)


def check_one_input(path: Path, names: Sequence[object]) -> None:
    if len(names) != 1:
        listed = ", ".join(map(str, names))
        raise InputError(f"{path} takes {len(names)} inputs ({listed}). A classifier takes one, the images.")


def read_input(
    path: Path, shape: Sequence[int | None], dtype: torch.dtype | str
) -> tuple[list[Signature], Preprocessing]:
    """`shape` has None for a free side. There are two signatures where it does not tell the layout."""
    if len(shape) not in (2, 3, 4) or not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
        text = " x ".join("any" if side is None else str(side) for side in shape)
        raise InputError(f"{path} takes {text} of {dtype}, which is not a batch of float or uint8 images.")
    batch, *sides = shape
    values = torch.Size(side or 1 for side in sides).numel()
    if (batch or 1) > MAX_FIXED_BATCH or values > MAX_VALUES:
        raise InputError(
            f"{path} takes {batch or 1:,} images of {values:,} values at once. The limits are "
            f"{MAX_FIXED_BATCH:,} and {MAX_VALUES:,}."
        )
    layouts = _layouts(sides)
    by_layout: dict[Layout, Sequence[int | None]] = {
        "NCHW": sides,
        "NHWC": [sides[-1], *sides[:-1]],
        "NHW": [1, *sides],
        "flat": [None] * 3,
    }
    channels, height, width = by_layout[layouts[0]]
    flat_shape = tuple(1 if side == 1 else -1 for side in sides)
    signatures = [Signature(layout, dtype, batch or 1, batch, flat_shape) for layout in layouts]
    return signatures, Preprocessing((height, width) if height and width else None, channels=channels)


def _layouts(sides: Sequence[int | None]) -> list[Layout]:
    if len(sides) == 1 or sum(side != 1 for side in sides) == 1:
        return ["flat"]
    if len(sides) == 2:
        return ["NHW"]
    first, middle, last = sides
    if not any(sides):
        return ["NCHW", "NHWC"]
    # The channels are the odd side out of a square image, or else the shorter end.
    if middle == last:
        return ["NCHW"]
    if middle == first:
        return ["NHWC"]
    return ["NHWC" if (last or MAX_VALUES) < (first or MAX_VALUES) else "NCHW"]
