"""Splitting an image into views that share no pixel."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.core.errors import InputError

# Every view of an image is classified at once, so their number bounds the memory for their scores.
MOST_VIEWS = 4096


@dataclass(frozen=True)
class Views:
    """A view takes every `stride`-th row and column of a central window, from an offset of its own.

    Each pair is (height, width). Views are numbered by their offsets, row by row.
    """

    image: tuple[int, int]
    window: tuple[int, int]
    stride: tuple[int, int]

    def __post_init__(self) -> None:
        sides = zip(self.stride, self.window, self.image, strict=True)
        if not all(1 <= stride <= window <= image for stride, window, image in sides):
            raise InputError(f"Cannot take {self} from an image of {_by(self.image)}.")
        if not 2 <= self.count <= MOST_VIEWS:
            raise InputError(f"A vote takes 2 to {MOST_VIEWS:,} views, not {self.count:,}.")

    def __str__(self) -> str:
        part = "the image" if self.window == self.image else f"the central {_by(self.window)}"
        return f"{self.count} views of {part}, with a stride of {_by(self.stride)}"

    @property
    def count(self) -> int:
        return self.stride[0] * self.stride[1]

    @property
    def size(self) -> tuple[int, int]:
        """Of one view. Where the stride does not divide the window, some views end in zeros."""
        return ceil(self.window[0] / self.stride[0]), ceil(self.window[1] / self.stride[1])

    @property
    def largest_radius(self) -> int:
        """That of a unanimous vote."""
        return (self.count - 1) // 2

    def split(self, images: Tensor) -> Tensor:
        """From N x C x H x W to N x views x C x height x width."""
        (top, left), (height, width), (down, across) = self._corner, self.size, self.stride
        window = images[:, :, top : top + self.window[0], left : left + self.window[1]]
        window = pad(window, (0, width * across - self.window[1], 0, height * down - self.window[0]))
        cells = window.unflatten(3, (width, across)).unflatten(2, (height, down))
        views: Tensor = cells.permute(0, 3, 5, 1, 2, 4).flatten(1, 2)
        return views

    def owners(self) -> Tensor:
        """H x W: the view of each pixel, or -1. It does not use `split`, so that it can check it."""
        rows, columns = (
            torch.arange(side) - start for side, start in zip(self.image, self._corner, strict=True)
        )
        rows = rows.unsqueeze(1)
        inside = (rows >= 0) & (rows < self.window[0]) & (columns >= 0) & (columns < self.window[1])
        return torch.where(inside, rows % self.stride[0] * self.stride[1] + columns % self.stride[1], -1)

    @property
    def _corner(self) -> tuple[int, int]:
        return (self.image[0] - self.window[0]) // 2, (self.image[1] - self.window[1]) // 2


def _by(sides: tuple[int, int]) -> str:
    return f"{sides[0]} x {sides[1]}"
