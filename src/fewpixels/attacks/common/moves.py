"""What the searches over a few changed units share. A move sets one unit to a corner of its box."""

import math

import torch
from torch import Tensor

from fewpixels.core.losses import Loss
from fewpixels.search.search import Population, Search

# A minimising search starts with so many moves, and adds more until its first success.
FIRST_COUNT = 24
# In pixels. The distance of a nearby unit is log-uniform up to this.
REACH = 12.0
# Strided layers treat even and odd places differently, so this share of nearby units keep their parity.
SAME_PARITY = 0.7
# When values are counted, this share of them lie in a random channel.
ANY_CHANNEL = 0.2
# No search gets through more corners than these channels have, and their number must fit an integer.
MOST_CHANNELS = 30
# Examples tried for each image in a step, so that even one image fills a call of the model.
AT_ONCE = 32


def corners(search: Search, units: Tensor, up: Tensor) -> Tensor:
    """N x G x m values: the upper end where `up`, and the lower end elsewhere."""
    low, high = search.ends
    return torch.where(up, search.at(high, units), search.at(low, units))


def is_narrowed(search: Search) -> Tensor:
    """Per image: whether a stage has found a defence's threshold inside the box."""
    low, high = search.ends
    return ((low > search.lower) | (high < search.upper)).flatten(1).any(1)


def propose_each(search: Search, values: Tensor, units: Tensor, loss: Loss = "ce") -> Population:
    """m passes: try each of the N x G x m values on its unit alone."""
    return search.propose_many(values.transpose(1, 2).unsqueeze(3), units.unsqueeze(2), loss)


def count_moves(search: Search, movable: Tensor) -> Tensor:
    """How many moves there are on so many units."""
    corners_per_unit: int = 2 ** min(search.clean.shape[1], MOST_CHANNELS)
    return movable * corners_per_unit


def moves_by_number(search: Search, order: Tensor, movable: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The values and units of moves by their numbers, which go round the first `movable` of `order`.

    The first round takes each unit to its farthest corner.
    """
    units = order.gather(1, numbers % movable)
    lower, middle, upper = (search.at(part, units) for part in (search.lower, search.clean, search.upper))
    bits = (torch.arange(middle.shape[1], device=units.device) % MOST_CHANNELS).view(1, -1, 1)
    near_end = (((numbers // movable).unsqueeze(1) >> bits) & 1).bool()
    # Where both ends are equally far, as under a small eps, the units take turns.
    far_up = upper + lower - 2 * middle > torch.where(units % 2 == 0, 1e-6, -1e-6).unsqueeze(1)
    return torch.where(far_up ^ near_end, upper, lower), units


def shuffled_units(search: Search) -> tuple[Tensor, Tensor]:
    """Every unit in random order, with those that can move first; and how many can, N x 1."""
    movable = (search.lower < search.upper).any(1)
    uniform = search.random(movable.shape[1])
    order = torch.where(movable, uniform - 2, uniform).argsort(dim=1, stable=True)
    return order, movable.sum(1, keepdim=True)


def draws(search: Search, kinds: int, columns: int) -> tuple[Tensor, ...]:
    """`kinds` of N x columns uniform draws. An image's stay the same if its batch needs more columns."""
    return search.random(columns, kinds).unbind(2)


def first_columns(count: Tensor, columns: int) -> Tensor:
    """N x columns: true in each row's first `count`."""
    return torch.arange(columns, device=count.device) < count.unsqueeze(1)


def nearby(search: Search, units: Tensor) -> Tensor:
    """A random unit close to each. Unlike the gradient, the effect of a large change is smooth in space."""
    channels, height, width = search.image_shape
    distance_draw, angle_draw, parity_draw, switch_draw, channel_draw = draws(search, 5, units.shape[1])
    distance, angle = REACH**distance_draw, angle_draw * math.tau
    stride = torch.where(parity_draw < SAME_PARITY, 2, 1)
    down = (distance * angle.sin() / stride).round().long() * stride
    across = (distance * angle.cos() / stride).round().long() * stride
    planes = search.budget.unit_type.planes(channels)
    channel = units // (height * width)
    if planes > 1:
        channel = torch.where(switch_draw < ANY_CHANNEL, (channel_draw * planes).long(), channel)
    row = (units // width % height + down).clamp(0, height - 1)
    return (channel * height + row) * width + (units % width + across).clamp(0, width - 1)


def without_repeats(search: Search, units: Tensor, mask: Tensor) -> Tensor:
    """The mask over N x m units, less the columns whose unit it holds in an earlier one."""
    columns = torch.arange(units.shape[1], device=units.device, dtype=torch.int32)
    first = columns.new_full((len(units), search.clean.shape[2]), len(columns))
    first.scatter_reduce_(1, units, torch.where(mask, columns, len(columns)), "amin")
    return first.gather(1, units) == columns


def allowed_count(search: Search, least: float = 0.0) -> tuple[Tensor, int]:
    """How many moves each image may hold by now, and an upper bound found with no device sync.

    However few the passes, a minimising search has half of them left when it gets to k.
    """
    first = min(FIRST_COUNT, search.k) if search.minimising else search.k
    counts = (first * (search.k / first) ** (2 * search.progress)).round().clamp(min=least)
    bound = max(least, first * (search.k / first) ** (2 * search.passes.most_progress))
    return counts.clamp(max=search.k).long(), min(math.ceil(bound), search.k)
