"""Local search: change a few moves, and keep the change unless the loss rose. It needs no gradients.

It differs from Sparse-RS in starting where an earlier stage came closest, in drawing most new moves near
held ones, and in learning which of those it can best do without.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.attacks.moves import Growth, draws, leading, nearby, without_repeats
from fewpixels.engine.losses import Loss
from fewpixels.engine.search import Search
from fewpixels.engine.selection import top

# What becomes of a chosen move, as running shares: a value inside the box, another corner, a place nearby,
# a place near another move, and for the rest a place anywhere.
INSIDE, RECOLOURED, SHIFTED, CLONED = 0.05, 0.1, 0.25, 0.7
# A step changes one move and up to this share of the rest, or fills this share of the room left.
CHANGED_SHARE, ADDED_SHARE = 0.04, 0.25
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


@dataclass(frozen=True)
class LocalSearch:
    """One pass a step."""

    minimises: ClassVar[bool] = True

    def run(self, search: Search) -> None:
        loss_name: Loss = "ce" if search.targeted else "cw"
        best = _start(search)
        for _, allowed in zip(search.steps(best), Growth(search, cost=1), strict=False):
            width = min(search.widest_goal, max(best.units.shape[1], allowed))
            count = _sort(best, width, torch.minimum(best.most, search.goal))
            chosen = _choose(search, count, (search.goal.clamp(max=allowed) - count).clamp(min=0), width)
            units, values, chosen, gave_way = _changed(search, best, count, chosen)

            loss = search.propose(values, units, loss_name, used=best.held | chosen)
            fooled = search.lead > 0
            accept = ((loss <= best.loss) | fooled).unsqueeze(1)
            rise = (loss - best.loss).nan_to_num(0, 0, 0).unsqueeze(1) / chosen.sum(1, True).clamp(min=1)
            worth = torch.where(accept, best.worth - rise, best.worth + WORTH_RATE * (rise - best.worth))
            best.worth = torch.where(gave_way, worth, best.worth)
            best.units = torch.where(accept, units, best.units)
            best.values = torch.where(accept.unsqueeze(1), values, best.values)
            best.held = best.held | (accept & chosen)
            best.loss = torch.minimum(loss, best.loss)
            best.most = torch.where(fooled, (best.held.sum(1) * KEPT_AFTER_SUCCESS).long(), search.k)


def _start(search: Search) -> _Best:
    size = (search.nearest - search.clean).abs().sum(1)
    size, units = top(size, min(search.widest_goal, _most_changed(size)))
    movable = (search.lower < search.upper).any(1)
    return _Best(
        units=units,
        values=search.at(search.nearest, units),
        held=size > 0,
        worth=torch.zeros_like(size),
        loss=torch.full_like(search.lead, torch.inf),
        most=search.goal,
        pool=(~movable).byte().argsort(dim=1, stable=True),
        movable=movable.sum(1, keepdim=True),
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


def _choose(search: Search, count: Tensor, room: Tensor, width: int) -> Tensor:
    """The columns to change: some held ones, the weak more often, or else some empty ones."""
    amount, coin = search.random(2).unbind(1)
    held = leading(count, width)
    weakness = torch.arange(width, device=count.device) / count.clamp(min=1).unsqueeze(1)
    order = (search.random(width) - weakness).masked_fill(~held, torch.inf).argsort(dim=1, stable=True)
    changes = 1 + (CHANGED_SHARE * count * amount * (1 - search.progress)).long()
    replaced = torch.zeros_like(held).scatter_(1, order, leading(changes, width))
    added = leading(count + 1 + (ADDED_SHARE * room * amount).long(), width) & ~held
    adding = (room > 0) & ((coin < 0.5) | (count == 0))
    return torch.where(adding.unsqueeze(1), added, replaced)


def _changed(search: Search, best: _Best, count: Tensor, chosen: Tensor) -> tuple[Tensor, ...]:
    """Units and values with new moves in the chosen columns; those columns; those whose move gave way."""
    width = chosen.shape[1]
    kind, other, anywhere, *shades = draws(search, 3 + best.values.shape[1], width)
    shade = torch.stack(shades, 1)
    own, in_place = best.held & (kind < SHIFTED), best.held & (kind < RECOLOURED)
    near = (kind < CLONED) & (count > 0).unsqueeze(1)
    parent = torch.where(own, torch.arange(width, device=count.device), (other * count.unsqueeze(1)).long())
    source = best.units.gather(1, parent)
    units = torch.where(near, nearby(search, source), best.pool.gather(1, (anywhere * best.movable).long()))
    units = torch.where(in_place, best.units, units)

    lower, clean, upper = (search.at(part, units) for part in (search.lower, search.clean, search.upper))
    inside = lower + shade * (upper - lower)
    # A random move favours the farther end. Others go their parent's way, but for a recoloured channel.
    flipped = in_place.unsqueeze(1) & (shade == shade.amax(1, keepdim=True))
    inherited = (search.at(best.values, parent) > search.at(search.clean, source)) ^ flipped
    values = torch.where(torch.where(near.unsqueeze(1), inherited, inside > clean), upper, lower)
    values = torch.where((best.held & (kind < INSIDE)).unsqueeze(1), inside, values)

    free = without_repeats(search, torch.cat([best.units, units], 1), torch.cat([best.held, chosen], 1))
    chosen = chosen & (free[:, width:] | in_place)
    units, values = (
        torch.where(chosen, units, best.units),
        torch.where(chosen.unsqueeze(1), values, best.values),
    )
    return units, values, chosen, chosen & ~own
