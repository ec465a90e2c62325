"""Local search: change a few moves, and keep the change unless the loss rose. It needs no gradients.

It differs from Sparse-RS in starting where an earlier stage came closest, in drawing most new moves near
held ones, and in learning which of those it can best do without.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.attacks.common.moves import allowed_count, draws, leading, nearby, without_repeats
from fewpixels.core.images import LEVELS
from fewpixels.core.losses import Loss
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# What a step does to its moves: any value inside the box, a size near the present one, another corner, a
# place nearby, a place near another move, a place anywhere, or a block of one colour. The odds of each are
# its prior times its recent rate of progress on that image.
INSIDE, RESIZED, RECOLOURED, SHIFTED, CLONED, ANYWHERE, BLOCK = range(7)
PRIORS = 0.02, 0.03, 0.06, 0.15, 0.4, 0.35, 0.02
# Behind a filter, each move may have an edge of its own, and a block may pass where a speck does not.
PRIORS_IF_FILTERED = 0.02, 0.3, 0.06, 0.15, 0.4, 0.35, 0.6
# There, this share of the new moves still go to the box's corners, in case the edge was misjudged.
BEYOND_SHARE = 0.1
# A resized change grows or shrinks by a share that is log-uniform between these.
LEAST_RESIZING, MOST_RESIZING = 0.01, 0.6
# Part of a 2 x 3 block survives a 3 x 3 median. Half of the blocks lie within so many pixels of a held move.
BLOCK_SIZE, BLOCK_REACH = 6, 2
PRIOR_TRIES, MEMORY = 10, 0.997
# A step changes one move and up to this share of the rest, or fills this share of the room left.
CHANGED_SHARE, ADDED_SHARE = 0.04, 0.25
# This share of the steps add one move, however large k is, since a defence may react to many.
SINGLE_SHARE = 0.1
# Of the moves past this many it changes more, since one at a time would never get round them.
MANY, CHANGED_SHARE_OF_MANY = 48, 0.15
KEPT_AFTER_SUCCESS = 0.85
WORTH_RATE = 0.3


@dataclass
class _Best:
    units: Tensor
    values: Tensor
    held: Tensor
    worth: Tensor
    """By how much the loss rose, on average, when the move gave way to another."""
    loss: Tensor
    most: Tensor
    """How many moves to hold at the next step."""
    pool: Tensor
    """Every unit, the movable ones first."""
    movable: Tensor
    narrowed: Tensor
    """Whether new moves go to `search.ends`. They do unless the best so far came from beyond them."""
    priors: Tensor
    tries: Tensor
    wins: Tensor
    """For each kind of step, fading with time."""


@dataclass(frozen=True)
class LocalSearch:
    """One pass a step."""

    minimises: ClassVar[bool] = True

    def run(self, search: Search) -> None:
        loss_name: Loss = "ce" if search.targeted else "cw"
        best = _start(search)
        for _ in search.steps(best):
            allowed, width = allowed_count(search)
            width = min(search.widest_goal, max(best.units.shape[1], width))
            count = _sort(best, width, torch.minimum(best.most, search.goal))
            odds = (best.priors * (best.wins + 1) / (best.tries + PRIOR_TRIES)).cumsum(1)
            kind = (odds[:, :-1] < search.random(1) * odds[:, -1:]).sum(1, keepdim=True)
            room = (torch.minimum(allowed, search.goal) - count).clamp(min=0)
            chosen = _choose(search, count, room, width, kind >= SHIFTED)
            kind = torch.where((chosen & best.held).any(1, keepdim=True), kind, kind.clamp(min=CLONED))
            block = (kind == BLOCK) & (count >= BLOCK_SIZE).unsqueeze(1)
            kind = torch.where(block, kind, kind.clamp(max=ANYWHERE))
            units, values, chosen = _changed(search, best, count, chosen, kind)
            if search.k >= BLOCK_SIZE:
                others = _as_block(search, best, count)
                units, chosen = others[0].where(block, units), others[2].where(block, chosen)
                values = others[1].where(block.unsqueeze(1), values)

            loss = search.propose(values, units, loss_name, used=best.held | chosen)
            fooled = search.succeeded
            accept = ((loss <= best.loss) | fooled).unsqueeze(1)
            rise = (loss - best.loss).nan_to_num(0, 0, 0).unsqueeze(1) / chosen.sum(1, True).clamp(min=1)
            worth = torch.where(accept, best.worth - rise, best.worth + WORTH_RATE * (rise - best.worth))
            best.worth = torch.where(chosen & (kind >= CLONED), worth, best.worth)
            tried = torch.zeros_like(best.tries).scatter_(1, kind, 1)
            best.tries, best.wins = MEMORY * best.tries + tried, MEMORY * best.wins + tried * (rise < 0)
            best.units = torch.where(accept, units, best.units)
            best.values = torch.where(accept.unsqueeze(1), values, best.values)
            best.held = best.held | (accept & chosen)
            best.loss = torch.minimum(loss, best.loss)
            best.most = torch.where(fooled, (best.held.sum(1) * KEPT_AFTER_SUCCESS).long(), search.k)


def _start(search: Search) -> _Best:
    size = (search.nearest - search.clean).abs().sum(1)
    size, units = top(size, min(search.widest_goal, _most_changed(size)))
    movable = (search.lower < search.upper).any(1)
    low, high = search.ends
    within = (search.nearest.clamp(low, high) - search.nearest).abs().amax((1, 2)) < 1 / LEVELS
    narrowed = search.narrowed & within
    priors = size.new_tensor([PRIORS, PRIORS_IF_FILTERED])[search.narrowed.long()]
    return _Best(
        units=units,
        values=search.at(search.nearest, units),
        held=size > 0,
        worth=torch.zeros_like(size),
        loss=torch.full_like(search.margin, torch.inf),
        most=search.goal,
        pool=(~movable).byte().argsort(dim=1, stable=True),
        movable=movable.sum(1, keepdim=True),
        narrowed=narrowed.view(-1, 1, 1),
        priors=priors,
        tries=size.new_zeros(len(size), len(PRIORS)),
        wins=size.new_zeros(len(size), len(PRIORS)),
    )


def _most_changed(size: Tensor) -> int:
    """The only value that this search reads from the device."""
    return max(1, int(size.count_nonzero(1).max()))


def _sort(best: _Best, width: int, most: Tensor) -> Tensor:
    """Order the moves by worth, in so many columns, and drop those past `most`. Returns their count."""
    order = best.worth.masked_fill(~best.held, -torch.inf).argsort(dim=1, descending=True, stable=True)
    before, resize = best.held.sum(1), (0, width - order.shape[1])
    count = torch.minimum(before, most)
    best.held = leading(count, width)
    best.units = pad(best.units.gather(1, order), resize)
    best.values = pad(Search.at(best.values, order), resize)
    best.worth = pad(best.worth.gather(1, order), resize) * best.held
    best.loss = best.loss.masked_fill(count < before, torch.inf)
    return count


def _choose(search: Search, count: Tensor, room: Tensor, width: int, moving: Tensor) -> Tensor:
    """The columns to change: some held ones, or else some empty ones.

    A step that is `moving` them prefers the weak. Even the strongest may be better in another colour or size.
    """
    amount, coin = search.random(2).unbind(1)
    held = leading(count, width)
    weakness = torch.arange(width, device=count.device) / count.clamp(min=1).unsqueeze(1)
    order = (
        (search.random(width) - weakness.where(moving, 0))
        .masked_fill(~held, torch.inf)
        .argsort(dim=1, stable=True)
    )
    most = CHANGED_SHARE * count + CHANGED_SHARE_OF_MANY * (count - MANY).clamp(min=0)
    changes = 1 + (most * amount * (1 - search.progress)).long()
    replaced = torch.zeros_like(held).scatter_(1, order, leading(changes, width))
    more = (ADDED_SHARE * room * amount).long().where(amount < 1 - SINGLE_SHARE, 0)
    added = leading(count + 1 + more, width) & ~held
    adding = (room > 0) & ((coin < 0.5) | (count == 0))
    return torch.where(adding.unsqueeze(1), added, replaced)


def _changed(search: Search, best: _Best, count: Tensor, chosen: Tensor, kind: Tensor) -> tuple[Tensor, ...]:
    """Units and values with new moves in the chosen columns, and those of the columns that could take one."""
    width = chosen.shape[1]
    other, anywhere = draws(search, 2, width)
    columns = torch.arange(width, device=count.device)
    near = (kind != ANYWHERE) & (count > 0).unsqueeze(1)
    parent = torch.where(kind == SHIFTED, columns, (other * count.unsqueeze(1)).long())
    units = best.pool.gather(1, (anywhere * best.movable).long())
    units = torch.where(near, nearby(search, best.units.gather(1, parent)), units)
    free = without_repeats(search, torch.cat([best.units, units], 1), torch.cat([best.held, chosen], 1))[
        :, width:
    ]
    # A move whose new place is taken is recoloured instead.
    in_place = best.held & ((kind <= RECOLOURED) | ~free)
    chosen, parent = chosen & (free | in_place), torch.where(in_place, columns, parent)
    units = torch.where(chosen & ~in_place, units, best.units)

    values = _values(search, best, units, parent, kind, near | in_place, in_place)
    return units, torch.where(chosen.unsqueeze(1), values, best.values), chosen


def _values(
    search: Search,
    best: _Best,
    units: Tensor,
    parent: Tensor,
    kind: Tensor,
    related: Tensor,
    in_place: Tensor,
) -> Tensor:
    """N x G x m values for moves at `units`, of which the `related` ones take after their parent."""
    random = torch.stack(draws(search, 2 + best.values.shape[1], units.shape[1]), 1).to(best.values.dtype)
    amount, coin, shade = random[:, :1], random[:, 1:2], random[:, 2:]
    kind, related, in_place = kind.unsqueeze(1), related.unsqueeze(1), in_place.unsqueeze(1)
    lower, clean, upper = (search.at(part, units) for part in (search.lower, search.clean, search.upper))
    narrowed = best.narrowed & (coin > BEYOND_SHARE)
    low = torch.where(narrowed, search.at(search.ends[0], units), lower)
    high = torch.where(narrowed, search.at(search.ends[1], units), upper)
    change = search.at(best.values - search.at(search.clean, best.units), parent)
    one_channel = shade == shade.amax(1, keepdim=True)

    # A random move favours the farther end. Others go their parent's way, but for a recoloured channel.
    up = torch.where(related, (change > 0) ^ (in_place & one_channel), low.lerp(high, shade) > clean)
    values = torch.where(up, high, low)
    step = LEAST_RESIZING * (MOST_RESIZING / LEAST_RESIZING) ** amount
    grows = (coin < 0.5) & (clean + change > lower) & (clean + change < upper)
    resized = clean + change * (1 + torch.where(grows, step, -step) * one_channel)
    values = torch.where(kind == RESIZED, resized, values)
    return torch.where(kind == INSIDE, lower.lerp(upper, shade), values).clamp(lower, upper)


def _as_block(search: Search, best: _Best, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Like `_changed`, with the weakest moves gathered into a block at a corner of the whole box."""
    height, width = search.image_shape[1:]
    turned, near, other, anywhere, row, column, *colour = (
        each.unsqueeze(1) for each in search.random(6 + best.values.shape[1]).unbind(1)
    )
    parent, near = (other * count.unsqueeze(1)).long(), near < 0.5
    start = best.units.gather(1, parent).where(near, best.pool.gather(1, (anywhere * best.movable).long()))
    cell = torch.arange(best.units.shape[1], device=count.device) - (count - BLOCK_SIZE).unsqueeze(1)
    down, across = torch.where(
        turned < 0.5, torch.stack([cell // 3, cell % 3]), torch.stack([cell % 3, cell // 3])
    )
    row = start // width % height + (2 * BLOCK_REACH * row).long() - BLOCK_REACH + down
    column = start % width + (2 * BLOCK_REACH * column).long() - BLOCK_REACH + across
    channel = start // (height * width)
    units = (channel * height + row.clamp(0, height - 1)) * width + column.clamp(0, width - 1)

    chosen = best.held & (cell >= 0)
    units = units.where(chosen, best.units)
    # The step is spent in vain if the block meets another move, or the border.
    chosen &= (without_repeats(search, units, best.held) == best.held).all(1, keepdim=True)
    units = units.where(chosen, best.units)
    parents_way = search.at(best.values > search.at(search.clean, best.units), parent)
    up = torch.where(near.unsqueeze(1), parents_way, torch.stack(colour, 1) < 0.5)
    corner = torch.where(up, search.at(search.upper, units), search.at(search.lower, units))
    return units, corner.where(chosen.unsqueeze(1), best.values), chosen
