"""The images under attack, with their goals and regions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewpixels.core.errors import InputError
from fewpixels.core.images import as_tensor


@dataclass(frozen=True)
class Batch:
    images: Tensor
    labels: Tensor
    targets: Tensor | None = None
    """The class that each image should reach; None if any class but its label will do."""
    region: Tensor | None = None
    """Bool, N x 1 x H x W: where changes may fall."""
    radius: Tensor | None = None
    """It is proved that no example changes so few pixels. None if the model has no certificate."""

    def __len__(self) -> int:
        return len(self.images)

    def select(self, rows: Tensor) -> Self:
        rows = rows.to(self.images.device)
        return self._each(lambda column: column[rows])

    def to(self, device: torch.device) -> Self:
        return self._each(lambda column: column.to(device))

    def _each(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(each) for name, each in vars(self).items() if each is not None})

    @property
    def goal_classes(self) -> Tensor:
        """The class to reach if targeted, otherwise the class to leave."""
        return self.labels if self.targets is None else self.targets

    def is_goal(self, predicted: Tensor) -> Tensor:
        """Whether predictions (N, or any number x N) meet the goal. -1, a NaN output, never does."""
        if self.targets is None:
            return (predicted != self.labels) & (predicted >= 0)
        return predicted == self.targets


def from_one_hot(labels: NDArray[Any]) -> NDArray[Any]:
    """Class numbers, if each row has a single 1 among 0s. Any other array stays as it is."""
    is_table = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
    if is_table and ((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all():
        return np.asarray(labels.argmax(1))
    return labels


def as_classes(values: Any, name: str, count: int, classes: int) -> Tensor:
    """Check one class number per image."""
    numbers = as_tensor(values, name).cpu()
    if numbers.ndim == 2:
        numbers = torch.from_numpy(from_one_hot(numbers.double().numpy()))
    if numbers.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{name} must hold one class number for each of {count} images, "
            f"but their shape is {tuple(numbers.shape)}."
        )
    if numbers.is_floating_point() and not torch.equal(numbers, numbers.round()):
        raise InputError(f"{name} must be whole class numbers.")
    numbers = numbers.flatten().long()
    low, high = int(numbers.min()), int(numbers.max())
    if low < 0 or high >= classes:
        hint = " They may count from 1; they must count from 0." if low > 0 and high == classes else ""
        raise InputError(
            f"{name} run from {low} to {high}, but the model's classes are 0 to {classes - 1}.{hint}"
        )
    return numbers


def as_region(values: Any, count: int, height: int, width: int) -> Tensor:
    """Check a region, and return it as bool N x 1 x H x W without copying a shared mask N times."""
    region = as_tensor(values, "region").cpu()
    if region.shape not in ((height, width), (1, 1, height, width), (count, 1, height, width)):
        raise InputError(
            f"The region must be {height} x {width} or {count} x 1 x {height} x {width}, like the model's "
            f"input, but its shape is {tuple(region.shape)}."
        )
    if region.dtype != torch.bool and not ((region == 0) | (region == 1)).all():
        raise InputError("The region must be bool, or hold only 0 and 1.")
    return region.bool().expand(count, 1, height, width)
