"""The box: the range that eps, [0, 1] and the region leave to each value."""

import torch
from torch import Tensor

from fewpixels.search.search import Search


def box_at(search: Search, units: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The lowest, the clean and the highest values of N x m units, each N x G x m."""
    return search.at(search.lower, units), search.at(search.clean, units), search.at(search.upper, units)


def clip(search: Search, images: Tensor) -> Tensor:
    return images.clamp(search.lower, search.upper)


def clip_delta(search: Search, delta: Tensor) -> Tensor:
    return delta.clamp(search.lower - search.clean, search.upper - search.clean)


def project(search: Search, delta: Tensor) -> tuple[Tensor, Tensor]:
    """`delta` clipped to the box, and each unit's gain: how much nearer to `delta` that is than 0, squared.

    The exact projection on k units within the box keeps the k highest gains.
    """
    clipped = clip_delta(search, delta)
    return clipped, (clipped * (2 * delta - clipped)).sum(1)


def unblocked(search: Search, images: Tensor, gradient: Tensor) -> Tensor:
    """The gradient, but 0 where a step down it would leave the box."""
    return gradient * torch.where(gradient > 0, images > search.lower, images < search.upper)
