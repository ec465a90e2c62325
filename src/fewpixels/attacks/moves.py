"""What the searches over a few changed units share. A move sets one unit to a corner of its box."""

import math

import torch
from torch import Tensor

from fewpixels.engine.search import Search

# A minimising search starts with so many moves, and adds more until its first success.
FIRST_COUNT = 24
# In pixels. The distance of a nearby unit is log-uniform up to this.
REACH = 12.0
# Strided layers treat even and odd places differently, so this share of nearby units keep their parity.
SAME_PARITY = 0.7
ANY_CHANNEL = 0.2


def corners(search: Search, units: Tensor, up: Tensor) -> Tensor:
    """N x G x m values: the upper end where `up`, and the lower end elsewhere."""
    return torch.where(up, search.at(search.upper, units), search.at(search.lower, units))


def draws(search: Search, kinds: int, columns: int) -> tuple[Tensor, ...]:
    """`kinds` of N x columns uniform draws. An image's stay the same if its batch needs more columns."""
    return search.random(columns, kinds).unbind(2)


def leading(count: Tensor, columns: int) -> Tensor:
    """N x columns: true in each row's first `count`."""
    return torch.arange(columns, device=count.device) < count.unsqueeze(1)


def nearby(search: Search, units: Tensor) -> Tensor:
    """A random unit close to each. Unlike the gradient, the effect of a large change is smooth in space."""
    channels, height, width = search.image_shape
    distance, turn, parity, switch, other = draws(search, 5, units.shape[1])
    stride = 1 + (parity < SAME_PARITY)
    down, across = (
        (REACH**distance * part(turn * math.tau) / stride).round().long() * stride
        for part in (torch.sin, torch.cos)
    )
    channel = units // (height * width)
    if search.budget.unit == "value":
        channel = torch.where(switch < ANY_CHANNEL, (other * channels).long(), channel)
    row = (units // width % height + down).clamp(0, height - 1)
    return (channel * height + row) * width + (units % width + across).clamp(0, width - 1)


def without_repeats(search: Search, units: Tensor, mask: Tensor) -> Tensor:
    """The mask over N x m units, less the columns whose unit it holds in an earlier one."""
    columns = torch.arange(units.shape[1], device=units.device, dtype=torch.int32)
    first = columns.new_full((len(units), search.clean.shape[2]), len(columns))
    first.scatter_reduce_(1, units, torch.where(mask, columns, len(columns)), "amin")
    return first.gather(1, units) == columns


def allowed_count(search: Search, least: float = 0.0) -> tuple[Tensor, int]:
    """How many moves each image may hold by now, and a bound on that which the host knows.

    However few the passes, a minimising search has half of them left when it gets to k.
    """
    first = min(FIRST_COUNT, search.k) if search.minimising else search.k
    counts = (first * (search.k / first) ** (2 * search.progress)).round().clamp(min=least)
    bound = max(least, first * (search.k / first) ** (2 * search.most_progress))
    return counts.clamp(max=search.k).long(), min(math.ceil(bound), search.k)
