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
    """What an attacker may change: at most `k` pixels, each value by at most `eps`.

    `Budget(5)` allows any five pixels to take any colour. `Budget(100, 10 / 255)` allows a hundred to move
    by ten grey levels. Images always stay in [0, 1], and an 8-bit image stays on its grid of 1/255, so that
    its example survives saving as PNG.
    """

    k: int | None = None
    """The most units that may change, which bounds the L0 norm. None leaves the count free."""
    eps: float = 1.0
    """The largest change to any one value, on the [0, 1] scale, which bounds the L-infinity norm.

    1 sets no bound. On an 8-bit image it is rounded down to whole grey levels.
    """
    unit: str = "pixel"
    """What `k` counts. A "pixel" is a position with any of its channels; a "value" is one channel of one.

    A "patch:3" is a square of 3 x 3 pixels, anywhere.
    """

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
        if self.unit_type.is_patch and self.k is None:
            raise InputError("Any number of patches could cover the whole image. Give a number for k.")

    def __str__(self) -> str:
        return f"{self.k_text}, eps {self.eps_text}"

    @property
    def unit_type(self) -> Unit:
        """The object behind the name in `unit`."""
        return unit_named(self.unit)

    @property
    def k_text(self) -> str:
        """As in "5 pixels"."""
        return f"{'all' if self.k is None else self.k} {self.unit_type.noun(self.k)}"

    @property
    def eps_text(self) -> str:
        """As in "10/255" or "0.3"."""
        whole_levels = self.eps < 1 and abs(self.eps * LEVELS - self.levels) < GRID_TOLERANCE
        return f"{self.levels}/255" if whole_levels else f"{self.eps:g}"

    @property
    def levels(self) -> int:
        """The largest change to an 8-bit image, in grey levels."""
        return math.floor(self.eps * LEVELS + GRID_TOLERANCE)

    def most_units(self, shape: Sequence[int]) -> int:
        """The most units that can change in one image: `k`, or all that the image has.

        Args:
            shape: The image's C x H x W.
        """
        units = self.unit_type.per_image(shape)
        return min(self.k or units, units)

    def by_unit(self, images: Tensor) -> Tensor:
        """View images as N x (values in a unit) x (units), so that one piece of code serves either unit.

        Args:
            images: N x C x H x W, or anything of that shape, such as a gradient.
        """
        return self.unit_type.group(images)

    def count(self, clean: Tensor, changed: Tensor, squares: Tensor | None = None) -> Tensor:
        """For each image, the number of units that differ at all: the L0 distance.

        Args:
            clean: The images, N x C x H x W.
            changed: Their examples, of the same shape.
            squares: For patches: bool N x H x W, true at the top left pixel of each example's squares.
        """
        return self.unit_type.count(clean, changed, squares)

    def box(self, clean: Tensor, region: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The lowest and the highest that each value may become. Both ends are themselves allowed.

        Args:
            clean: The images, N x C x H x W.
            region: Bool, N x 1 x H x W: where changes may fall. None is everywhere.
        """
        is_8_bit = on_grid(clean).view(-1, 1, 1, 1)
        levels = to_levels(clean)
        # Pulled in by the worst rounding error of the sum below.
        reach = 1.0 if self.eps == 1 else max(self.eps - 2 * torch.finfo(clean.dtype).eps, 0.0)

        def end(sign: int) -> Tensor:
            moved = (levels + sign * self.levels).clamp(0, LEVELS)
            # A value that cannot move keeps its very bits, or it would count as changed.
            stepped = torch.where(moved == levels, clean, from_levels(moved))
            limit = torch.where(is_8_bit, stepped, (clean + sign * reach).clamp(0, 1))
            return limit if region is None else torch.where(region, limit, clean)

        return end(-1), end(1)

    def breaches(
        self, clean: Tensor, changed: Tensor, region: Tensor | None = None, squares: Tensor | None = None
    ) -> dict[str, Tensor]:
        """For each rule, in words: a CPU mask of the examples that break it.

        Args:
            clean: The images, N x C x H x W.
            changed: Their examples, of the same shape.
            region: Bool, N x 1 x H x W: where changes may fall. None is everywhere.
            squares: For patches: bool N x H x W, true at the top left pixel of each example's squares.
        """
        # In float64, and with no use of `box`, so that a fault in the search's arithmetic cannot hide here.
        clean, changed = clean.cpu().double(), changed.cpu().double()
        is_8_bit = on_grid(clean)
        levels_moved = (to_levels(changed) - to_levels(clean)).abs().flatten(1).amax(1)
        moved = (changed - clean).abs().flatten(1).amax(1)
        too_far = torch.where(is_8_bit, levels_moved > self.levels, moved > self.eps)
        in_range = (changed >= 0) & (changed <= 1)  # False for NaN.
        broken = {
            "has values outside [0, 1]": ~in_range.flatten(1).all(1),
            "leaves the 8-bit grid": is_8_bit & ~on_grid(changed),
            f"changes a value by more than {self.eps_text}": too_far,
        }
        if self.k is not None:
            broken[f"changes more than {self.k_text}"] = self.count(clean, changed, squares).cpu() > self.k
        if self.unit_type.is_patch and squares is not None:
            uncovered = (clean != changed).any(1) & ~self.unit_type.covered(squares.cpu())
            broken["changes pixels outside its squares"] = uncovered.flatten(1).any(1)
        if region is not None:
            outside = (clean != changed) & ~region.cpu()
            broken["changes pixels outside the region"] = outside.flatten(1).any(1)
        return broken

    def allows(
        self, clean: Tensor, changed: Tensor, region: Tensor | None = None, squares: Tensor | None = None
    ) -> Tensor:
        """A CPU mask of the examples that are within the budget.

        Args:
            clean: The images, N x C x H x W.
            changed: Their examples, of the same shape.
            region: Bool, N x 1 x H x W: where changes may fall. None is everywhere.
            squares: For patches: bool N x H x W, true at the top left pixel of each example's squares.
        """
        return ~torch.stack(list(self.breaches(clean, changed, region, squares).values())).any(0)


def check_budget(budget: object) -> None:
    if not isinstance(budget, Budget):
        raise InputError(f"A budget is made with fp.Budget(k, eps, unit); {budget!r} is not one.")


def check_fit(budgets: Sequence[Budget], shape: Sequence[int]) -> None:
    """Refuse patches that images of C x H x W cannot hold, or that share a run with another unit."""
    units = {budget.unit_type for budget in budgets}
    for unit in units:
        if unit.is_patch and len(units) > 1:
            raise InputError(f"A run that counts {unit.noun(None)} has no other unit. Make one for each.")
        if unit.side > min(shape[1:]):
            raise InputError(f"A {unit.noun(1)} does not fit into images of {shape[1]} x {shape[2]}.")


def powers_of_two_up_to(most: int) -> list[int]:
    """Those below it, and itself: the points of a curve over k."""
    return sorted({most, *(2**power for power in range(most.bit_length()))})
