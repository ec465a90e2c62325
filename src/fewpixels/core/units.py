"""What k counts. All that differs between counting pixels and counting values is here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from fewpixels.core.errors import InputError

Count = TypeVar("Count")


@dataclass(frozen=True)
class Unit:
    """Attacks see an image as G x U: U units of G values each. The units lie in planes of H x W."""

    name: str
    spans_channels: bool
    """Whether a unit holds every channel of its position, or only one."""
    definition: str = ""
    """For a reader of the report, unless the name says it all."""

    def group(self, images: Tensor) -> Tensor:
        """View N x C x H x W as N x G x U."""
        return images.flatten(2) if self.spans_channels else images.flatten(1).unsqueeze(1)

    def planes(self, channels: int) -> int:
        """How many units share one position of the image."""
        return 1 if self.spans_channels else channels

    def per_image(self, shape: Sequence[int]) -> int:
        """U, for an image of C x H x W."""
        channels, height, width = shape
        return self.planes(channels) * height * width

    def count(self, clean: Tensor, changed: Tensor) -> Tensor:
        """Per image: the units in which `changed` differs from `clean` at all."""
        return self.group(clean != changed).any(1).sum(1)

    def pick(self, *, pixels: Count, values: Count) -> Count:
        """Of the two counts that a run stores for each example, the one in this unit."""
        return pixels if self.spans_channels else values

    def noun(self, count: float | None) -> str:
        """As it is written after that count. None stands for any number."""
        return self.name if count == 1 else f"{self.name}s"


VALUE = Unit("value", spans_channels=False, definition="A value is one channel of one pixel.")
PIXEL = Unit("pixel", spans_channels=True)
# Smallest first: an example within k values is also within k pixels.
UNITS = (VALUE, PIXEL)


def unit_named(name: object) -> Unit:
    for unit in UNITS:
        if unit.name == name:
            return unit
    raise InputError(f"unit must be 'pixel' or 'value', not {name!r}.")
