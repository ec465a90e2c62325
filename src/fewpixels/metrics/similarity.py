"""Structural similarity (Wang, Bovik, Sheikh and Simoncelli, 2004) of images in [0, 1]."""

from collections.abc import Callable

import torch
from torch import Tensor

# The paper's constants, and the side and spread of its Gaussian window.
C1, C2 = 0.01**2, 0.03**2
WINDOW, SIGMA = 11, 1.5
# Bounds the memory of the float64 copies.
_VALUES_AT_ONCE = 2**18


def global_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Per image: one window over the whole of each channel, as the FSAA paper's equation 7 reads."""
    return _ssim(first, second, lambda planes: planes.mean((2, 3), keepdim=True))


def windowed_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Per image: the mean over all 11 x 11 Gaussian windows. A smaller image gets a window that fits."""
    return _ssim(first, second, lambda planes: _blurred(_blurred(planes, 2), 3))


def _blurred(planes: Tensor, axis: int) -> Tensor:
    size = min(WINDOW, planes.shape[axis])
    weights = (-((torch.arange(size).double() - (size - 1) / 2) ** 2) / (2 * SIGMA**2)).softmax(0)
    length = planes.shape[axis] - size + 1
    total = torch.zeros_like(planes.narrow(axis, 0, length))
    for offset, weight in enumerate(weights.tolist()):
        total.add_(planes.narrow(axis, offset, length), alpha=weight)
    return total


def _ssim(first: Tensor, second: Tensor, mean: Callable[[Tensor], Tensor]) -> Tensor:
    def of_chunk(x: Tensor, y: Tensor) -> Tensor:
        mean_x, mean_y = mean(x), mean(y)
        product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
        covariance, variances = mean(x * y) - product, mean(x.square() + y.square()) - squares
        local = (2 * product + C1) * (2 * covariance + C2) / ((squares + C1) * (variances + C2))
        return local.mean((1, 2, 3))

    size = max(1, _VALUES_AT_ONCE // first.shape[1:].numel())
    pairs = zip(first.split(size), second.split(size), strict=True)
    return torch.cat([of_chunk(x.cpu().double(), y.cpu().double()) for x, y in pairs])
