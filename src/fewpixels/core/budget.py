"""The threat model. Only this file defines which changes are allowed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.images import GRID_TOLERANCE, LEVELS, from_levels, on_grid, to_levels
from fewpixels.core.units import Unit, unit_named


@dataclass(frozen=True)
class Budget:
    """At most `k` units may change, each value by at most `eps` on the [0, 1] scale.

    A `pixel` is a position with any of its channels; a `value` is one channel of one pixel.
    `k=None` leaves the count free.
    """

    k: int | None = None
    eps: float = 1.0
    unit: str = "pixel"

    def __post_init__(self) -> None:
        if self.k is not None:
            object.__setattr__(self, "k", whole_number("k", self.k))
        if isinstance(self.eps, bool) or not isinstance(self.eps, Real) or not self.eps > 0:
            raise InputError(f"eps must be a number above 0 and at most 1, not {self.eps!r}.")
        object.__setattr__(self, "eps", float(self.eps))
        if self.eps > 1:
            raise InputError(
                f"eps is on the [0, 1] scale, so {self.eps:g} is too large. Did you mean {self.eps:g}/255?"
            )
        unit_named(self.unit)

    def __str__(self) -> str:
        return f"{self.k_text}, eps {self.eps_text}"

    @property
    def unit_type(self) -> Unit:
        return unit_named(self.unit)

    @property
    def k_text(self) -> str:
        return f"{'all' if self.k is None else self.k} {self.unit_type.noun(self.k)}"

    @property
    def eps_text(self) -> str:
        whole = self.eps < 1 and abs(self.eps * LEVELS - self.levels) < GRID_TOLERANCE
        return f"{self.levels}/255" if whole else f"{self.eps:g}"

    @property
    def levels(self) -> int:
        """The largest change to an 8-bit image, in grey levels."""
        return math.floor(self.eps * LEVELS + GRID_TOLERANCE)

    def most_units(self, shape: Sequence[int]) -> int:
        """k for an image of C x H x W, which has only so many units."""
        units = self.unit_type.per_image(shape)
        return min(self.k or units, units)

    def by_unit(self, images: Tensor) -> Tensor:
        """View N x C x H x W as N x (values in a unit) x (units)."""
        return self.unit_type.group(images)

    def count(self, clean: Tensor, changed: Tensor) -> Tensor:
        """Per image: the units in which `changed` differs from `clean` at all."""
        return self.unit_type.count(clean, changed)

    def box(self, clean: Tensor, region: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The lowest and the highest image allowed, value by value. Both are themselves allowed."""
        grid = on_grid(clean).view(-1, 1, 1, 1)
        levels = to_levels(clean)
        # Pulled in by the worst rounding error of the sum below.
        reach = 1.0 if self.eps == 1 else max(self.eps - 2 * torch.finfo(clean.dtype).eps, 0.0)

        def end(sign: int) -> Tensor:
            moved = (levels + sign * self.levels).clamp(0, LEVELS)
            stepped = torch.where(moved == levels, clean, from_levels(moved))
            limit = torch.where(grid, stepped, (clean + sign * reach).clamp(0, 1))
            return limit if region is None else torch.where(region, limit, clean)

        return end(-1), end(1)

    def breaches(self, clean: Tensor, changed: Tensor, region: Tensor | None = None) -> dict[str, Tensor]:
        """For each rule, the images that break it. Works in float64 on the CPU, apart from `box`."""
        clean, changed = clean.cpu().double(), changed.cpu().double()
        grid = on_grid(clean)
        levels_moved = (to_levels(changed) - to_levels(clean)).abs().flatten(1).amax(1)
        moved = (changed - clean).abs().flatten(1).amax(1)
        found = {
            "has values outside [0, 1]": ~((changed >= 0) & (changed <= 1)).flatten(1).all(1),
            "leaves the 8-bit grid": grid & ~on_grid(changed),
            f"changes a value by more than {self.eps_text}": torch.where(
                grid, levels_moved > self.levels, moved > self.eps
            ),
        }
        if self.k is not None:
            found[f"changes more than {self.k_text}"] = self.count(clean, changed) > self.k
        if region is not None:
            found["changes pixels outside the region"] = (
                ((clean != changed) & ~region.cpu()).flatten(1).any(1)
            )
        return found

    def allows(self, clean: Tensor, changed: Tensor, region: Tensor | None = None) -> Tensor:
        """Per image, on the CPU: whether it breaks no rule."""
        return ~torch.stack(list(self.breaches(clean, changed, region).values())).any(0)


def check_budget(budget: object) -> None:
    if not isinstance(budget, Budget):
        raise InputError(f"A budget is made with fp.Budget(k, eps, unit); {budget!r} is not one.")
