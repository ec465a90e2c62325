"""What k counts. All that differs between counting pixels, values and patches is here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import TypeVar

from torch import Tensor
from torch.nn.functional import pad

from fewpixels.core.errors import InputError

Count = TypeVar("Count")


@dataclass(frozen=True)
class Unit:
    """Attacks see an image as G x U: U units of G values each. The units lie in planes of H x W.

    With patches, they see pixels. An example's *squares* are then a mask, true at each one's top left pixel.
    """

    name: str
    spans_channels: bool
    """Whether a unit holds every channel of its position, or only one."""
    definition: str = ""
    """For a reader of the report, unless the name says it all."""
    side: int = 1
    is_patch: bool = False

    @property
    def area(self) -> int:
        """The most pixels that one unit changes."""
        return self.side**2

    @property
    def rank(self) -> tuple[int, bool]:
        """Sorts the smallest first: an example within k values is also within k pixels."""
        return self.side, self.spans_channels

    def group(self, images: Tensor) -> Tensor:
        """View N x C x H x W as N x G x U."""
        return images.flatten(2) if self.spans_channels else images.flatten(1).unsqueeze(1)

    def planes(self, channels: int) -> int:
        """How many units share one position of the image."""
        return 1 if self.spans_channels else channels

    def per_image(self, shape: Sequence[int]) -> int:
        """How many units it takes to change all of an image of C x H x W. But for patches, that is U."""
        channels, height, width = shape
        return self.planes(channels) * ceil(height / self.side) * ceil(width / self.side)

    def count(self, clean: Tensor, changed: Tensor, squares: Tensor | None = None) -> Tensor:
        """Per image: the units in which `changed` differs from `clean` at all, or its squares."""
        if not self.is_patch:
            return self.group(clean != changed).any(1).sum(1)
        if squares is None:
            raise InputError("Patches are counted by the example's squares. Give those too.")
        return squares.flatten(1).sum(1)

    def covered(self, squares: Tensor) -> Tensor:
        """The pixels that lie in a square. Both masks end in H x W."""
        return self._windows(pad(squares, (self.side - 1, 0, self.side - 1, 0))).bool()

    def summed(self, values: Tensor) -> Tensor:
        """At each place of ... x H x W values: their sum over the square that starts there."""
        return self._windows(pad(values, (0, self.side - 1, 0, self.side - 1)))

    def pick(self, *, pixels: Count, values: Count, squares: Count) -> Count:
        """Of the counts that a run stores for each example, the one in this unit."""
        if self.is_patch:
            return squares
        return pixels if self.spans_channels else values

    def noun(self, count: float | None) -> str:
        """As it is written after that count. None stands for any number."""
        if self.is_patch:
            return f"{'patch' if count == 1 else 'patches'} of {self.side} x {self.side}"
        return self.name if count == 1 else f"{self.name}s"

    def _windows(self, padded: Tensor) -> Tensor:
        return padded.unfold(-2, self.side, 1).sum(-1).unfold(-1, self.side, 1).sum(-1)


VALUE = Unit("value", spans_channels=False, definition="A value is one channel of one pixel.")
PIXEL = Unit("pixel", spans_channels=True)
_PATCH = "A patch is a square of pixels. It may lie anywhere, and may overlap another."


def unit_named(name: object) -> Unit:
    for unit in (VALUE, PIXEL):
        if unit.name == name:
            return unit
    if isinstance(name, str) and (side := re.fullmatch(r"patch:([1-9][0-9]{0,3})", name)):
        return Unit(name, spans_channels=True, definition=_PATCH, side=int(side[1]), is_patch=True)
    raise InputError(f"unit must be 'pixel', 'value' or 'patch:N', such as 'patch:3', not {name!r}.")
