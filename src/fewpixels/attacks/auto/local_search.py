"""Local search: change a few moves, and keep the change unless the loss rose. It needs no gradients.

It differs from Sparse-RS in starting where an earlier stage came closest, in drawing most new moves near
held ones, and in learning which of those it can best do without.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.attacks.common.box import box_at
from fewpixels.attacks.common.moves import (
    allowed_count,
    draws,
    first_columns,
    is_narrowed,
    nearby,
    without_repeats,
)
from fewpixels.core.images import LEVELS
from fewpixels.core.losses import Loss
from fewpixels.search.box import at
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# The kinds of step. A move gets any value inside the box, a size near its present one, another corner, a
# place nearby, a place near another move, or a place anywhere; or several form a block of one colour.
INSIDE, RESIZED, RECOLOURED, SHIFTED, CLONED, ANYWHERE, BLOCK = range(7)
# The odds of each kind are its prior times its recent rate of progress on that image.
PRIORS = 0.02, 0.03, 0.06, 0.15, 0.4, 0.35, 0.02
# Behind a filter, each move may have a threshold of its own, and a block may pass where a speck does not.
PRIORS_IF_FILTERED = 0.02, 0.3, 0.06, 0.15, 0.4, 0.35, 0.6
# That rate starts at one win in so many tries, and each step leaves this share of the record.
PRIOR_TRIES = 10
MEMORY = 0.997

# Behind a filter, this share of the new moves still go to the box's corners, in case it was misjudged.
BEYOND_SHARE = 0.1
# A resized change grows or shrinks by a share that is log-uniform between these.
LEAST_RESIZING, MOST_RESIZING = 0.01, 0.6
# Part of a 2 x 3 block survives a 3 x 3 median.
BLOCK_SIZE = 6
# Half of the blocks lie within so many pixels of a held move.
BLOCK_REACH = 2

# A step changes one move and up to this share of the rest, or fills this share of the room left.
CHANGED_SHARE, ADDED_SHARE = 0.04, 0.25
# This share of the steps add one move, however large k is, since a defence may react to many.
SINGLE_SHARE = 0.1
# Of the moves past this many it changes more, since one at a time would never get round them.
MANY_MOVES = 48
CHANGED_SHARE_OF_MANY = 0.15
KEPT_AFTER_SUCCESS = 0.85
# The weight of the latest step in a move's worth.
WORTH_RATE = 0.3


@dataclass(frozen=True)
class LocalSearch:
    """This project's own search on scores alone, at one pass a step. It has no settings."""

    minimises = True

    def run(self, search: Search) -> None:
        loss_name: Loss = "ce" if search.targeted else "cw"
        best, odds, space = _Best(search), _Odds(search), _Space(search)
        for number in search.steps([best, odds, space]):
            allowed, bound = allowed_count(search)
            best.sort(columns=min(search.widest_goal, max(best.columns, bound)), goal=search.goal)
            room = (torch.minimum(allowed, search.goal) - best.count).clamp(min=0)

            kind = odds.draw(search)
            chosen = _choose_columns(search, best, room, weakest_first=kind >= SHIFTED)
            kind = _possible(kind, best, chosen)
            step = _new_moves(search, best, space, chosen, kind)
            if search.k >= BLOCK_SIZE:
                step = _new_block(search, best, space).where(kind == BLOCK, step)
            if number == 0:
                # The nearest miss is measured before anything takes its place.
                unchanged = _Step(best.units, best.values, torch.zeros_like(chosen))
                step = unchanged.where(best.count.unsqueeze(1) > 0, step)

            loss = search.propose(step.values, step.units, loss_name, used=best.held | step.chosen)
            changes = step.chosen.sum(1, keepdim=True).clamp(min=1)
            rise = (loss - best.loss).nan_to_num(0, 0, 0).unsqueeze(1) / changes
            odds.update(search, kind, won=rise < 0)
            best.update(search, step, loss, rise, replaced=step.chosen & (kind >= CLONED))


class _Step(NamedTuple):
    """The held moves, with new ones in the `chosen` columns."""

    units: Tensor
    values: Tensor
    chosen: Tensor

    def where(self, images: Tensor, other: "_Step") -> "_Step":
        return _Step(
            self.units.where(images, other.units),
            self.values.where(images.unsqueeze(1), other.values),
            self.chosen.where(images, other.chosen),
        )


class _Best:
    """Each image's moves of the lowest loss so far."""

    def __init__(self, search: Search) -> None:
        size = (search.nearest - search.clean).abs().sum(1)
        size, self.units = top(size, min(search.widest_goal, _most_changed(size)))
        self.values = at(search.nearest, self.units)
        self.held = size > 0
        """Which columns are in use."""
        self.count = self.held.sum(1)
        self.loss = torch.full_like(search.margin, torch.inf)
        self._worth = search.notes.get("worth", torch.zeros_like(search.clean[:, 0])).gather(1, self.units)
        """By how much the loss rose, on average, when the move gave way to another."""
        self._most = search.goal
        self.last_pass = search.passes.spent + search.passes.left
        """Steps get smaller towards it, so a late turn starts with small ones."""

    @property
    def columns(self) -> int:
        return self.units.shape[1]

    def sort(self, columns: int, goal: Tensor) -> None:
        """Put the most valuable moves first, in so many columns, and drop those that are too many."""
        order = self._worth.masked_fill(~self.held, -torch.inf).argsort(dim=1, descending=True, stable=True)
        resize = (0, columns - self.columns)
        before = self.held.sum(1)
        self.count = before.minimum(self._most).minimum(goal)
        self.held = first_columns(self.count, columns)
        self.units = pad(self.units.gather(1, order), resize)
        self.values = pad(at(self.values, order), resize)
        self._worth = pad(self._worth.gather(1, order), resize).where(self.held, 0)
        self.loss = self.loss.masked_fill(self.count < before, torch.inf)

    def update(self, search: Search, step: _Step, loss: Tensor, rise: Tensor, replaced: Tensor) -> None:
        accepted = ((loss <= self.loss) | search.succeeded).unsqueeze(1)
        worth = torch.where(accepted, self._worth - rise, self._worth + WORTH_RATE * (rise - self._worth))
        self._worth = torch.where(replaced, worth, self._worth)
        self.units = torch.where(accepted, step.units, self.units)
        self.values = torch.where(accepted.unsqueeze(1), step.values, self.values)
        self.held = self.held | (accepted & step.chosen)
        self.loss = torch.minimum(loss, self.loss)
        # For the next turn. By adding, since a spare column may name a held unit.
        by_unit = torch.zeros_like(search.clean[:, 0])
        search.notes["worth"] = by_unit.scatter_add_(
            1, self.units, self._worth.where(self.held, 0).to(by_unit)
        )
        self._most = torch.where(search.succeeded, (self.held.sum(1) * KEPT_AFTER_SUCCESS).long(), search.k)


def _most_changed(size: Tensor) -> int:
    """The only value that this search reads from the device."""
    return max(1, int(size.count_nonzero(1).max()))


class _Odds:
    """Of each kind of step, for each image."""

    def __init__(self, search: Search) -> None:
        self._priors = search.clean.new_tensor([PRIORS, PRIORS_IF_FILTERED])[is_narrowed(search).long()]
        # Kept from turn to turn.
        for name in ("tries", "wins"):
            search.notes.setdefault(name, torch.zeros_like(self._priors))

    def draw(self, search: Search) -> Tensor:
        rates = (search.notes["wins"] + 1) / (search.notes["tries"] + PRIOR_TRIES)
        cumulative = (self._priors * rates).cumsum(1)
        return (cumulative[:, :-1] < search.random(1) * cumulative[:, -1:]).sum(1, keepdim=True)

    def update(self, search: Search, kind: Tensor, won: Tensor) -> None:
        tried = torch.zeros_like(self._priors).scatter_(1, kind, 1)
        search.notes["tries"] = MEMORY * search.notes["tries"] + tried
        search.notes["wins"] = MEMORY * search.notes["wins"] + tried.where(won, 0)


class _Space:
    """Where new moves may go."""

    def __init__(self, search: Search) -> None:
        movable = (search.lower < search.upper).any(1)
        self._movable_first = (~movable).byte().argsort(dim=1, stable=True)
        self._movable = movable.sum(1, keepdim=True)
        beyond = (search.nearest.clamp(*search.ends) - search.nearest).abs() >= 1 / LEVELS
        within_ends = 2 * beyond.sum((1, 2)) <= (search.nearest != search.clean).sum((1, 2))
        self.keeps_to_ends = (is_narrowed(search) & within_ends).view(-1, 1, 1)
        """Whether values go to `search.ends`. They do unless the best so far lies mostly beyond them."""

    def any_unit(self, uniform: Tensor) -> Tensor:
        return self._movable_first.gather(1, (uniform * self._movable).long())


def _choose_columns(search: Search, best: _Best, room: Tensor, weakest_first: Tensor) -> Tensor:
    """Some held ones to change, or else some empty ones to fill.

    Only a step to a new place prefers the weak. Even the strongest may be better in another colour or size.
    """
    count, columns = best.count, best.columns
    amount, coin = search.random(2).unbind(1)
    weakness = torch.arange(columns, device=count.device) / count.clamp(min=1).unsqueeze(1)
    priority = search.random(columns) - weakness.where(weakest_first, 0)
    order = priority.masked_fill(~best.held, torch.inf).argsort(dim=1, stable=True)
    most = CHANGED_SHARE * count + CHANGED_SHARE_OF_MANY * (count - MANY_MOVES).clamp(min=0)
    changes = 1 + (most * amount * search.passes.left / best.last_pass).long()
    changed = torch.zeros_like(best.held).scatter_(1, order, first_columns(changes, columns))

    more = (ADDED_SHARE * room * amount).long().where(amount < 1 - SINGLE_SHARE, 0)
    added = first_columns(count + 1 + more, columns) & ~best.held
    adds = (room > 0) & ((coin < 0.5) | (count == 0))
    return torch.where(adds.unsqueeze(1), added, changed)


def _possible(kind: Tensor, best: _Best, chosen: Tensor) -> Tensor:
    """A move that is added needs a new place, and a block needs enough moves."""
    changes_held = (chosen & best.held).any(1, keepdim=True)
    kind = torch.where(changes_held, kind, kind.clamp(min=CLONED))
    return torch.where((best.count >= BLOCK_SIZE).unsqueeze(1), kind, kind.clamp(max=ANYWHERE))


def _new_moves(search: Search, best: _Best, space: _Space, chosen: Tensor, kind: Tensor) -> _Step:
    """For every kind but a block. Each new move has a parent: the one that it replaces, or any other."""
    count, columns = best.count.unsqueeze(1), best.columns
    parent_draw, place_draw = draws(search, 2, columns)
    itself = torch.arange(columns, device=count.device)
    parent = torch.where(kind == SHIFTED, itself, (parent_draw * count).long())
    is_near = (kind != ANYWHERE) & (count > 0)
    units = torch.where(is_near, nearby(search, best.units.gather(1, parent)), space.any_unit(place_draw))

    distinct = without_repeats(search, torch.cat([best.units, units], 1), torch.cat([best.held, chosen], 1))
    free = distinct[:, columns:]
    # A move whose new place is taken is recoloured instead.
    in_place = best.held & ((kind <= RECOLOURED) | ~free)
    chosen = chosen & (free | in_place)
    parent = torch.where(in_place, itself, parent)
    units = torch.where(chosen & ~in_place, units, best.units)

    parents_change = at(best.values - at(search.clean, best.units), parent)
    values = _new_values(search, space, units, kind, parents_change, is_near | in_place, in_place)
    return _Step(units, torch.where(chosen.unsqueeze(1), values, best.values), chosen)


def _new_values(
    search: Search,
    space: _Space,
    units: Tensor,
    kind: Tensor,
    parents_change: Tensor,
    like_parent: Tensor,
    in_place: Tensor,
) -> Tensor:
    """N x G x m values for moves at `units`."""
    lower, clean, upper = box_at(search, units)
    uniform = torch.stack(draws(search, 2 + clean.shape[1], units.shape[1]), 1).to(clean.dtype)
    amount, coin, shade = uniform[:, :1], uniform[:, 1:2], uniform[:, 2:]
    one_channel = shade == shade.amax(1, keepdim=True)

    to_ends = space.keeps_to_ends & (coin > BEYOND_SHARE)
    low = torch.where(to_ends, at(search.ends[0], units), lower)
    high = torch.where(to_ends, at(search.ends[1], units), upper)
    # A random move favours the farther end. Others go their parent's way, but for a recoloured channel.
    parents_way = (parents_change > 0) ^ (in_place.unsqueeze(1) & one_channel)
    up = torch.where(like_parent.unsqueeze(1), parents_way, low.lerp(high, shade) > clean)
    corner = torch.where(up, high, low)

    share = LEAST_RESIZING * (MOST_RESIZING / LEAST_RESIZING) ** amount
    grows = (coin < 0.5) & (clean + parents_change > lower) & (clean + parents_change < upper)
    resized = clean + parents_change * (1 + torch.where(grows, share, -share).where(one_channel, 0))

    values = torch.where((kind == RESIZED).unsqueeze(1), resized, corner)
    return torch.where((kind == INSIDE).unsqueeze(1), lower.lerp(upper, shade), values).clamp(lower, upper)


def _new_block(search: Search, best: _Best, space: _Space) -> _Step:
    """The weakest moves, gathered into a block at one corner of the whole box."""
    count, (height, width) = best.count.unsqueeze(1), search.image_shape[1:]
    uniform = search.random(6 + best.values.shape[1])
    turn_draw, near_draw, parent_draw, place_draw, row_draw, column_draw = uniform[:, :6].split(1, dim=1)
    parent, is_near = (parent_draw * count).long(), near_draw < 0.5
    start = torch.where(is_near, best.units.gather(1, parent), space.any_unit(place_draw))

    cell = torch.arange(best.columns, device=count.device) - (count - BLOCK_SIZE)
    down = torch.where(turn_draw < 0.5, cell // 3, cell % 3)
    across = torch.where(turn_draw < 0.5, cell % 3, cell // 3)
    row = start // width % height + (2 * BLOCK_REACH * row_draw).long() - BLOCK_REACH + down
    column = start % width + (2 * BLOCK_REACH * column_draw).long() - BLOCK_REACH + across
    plane = start // (height * width)
    units = (plane * height + row.clamp(0, height - 1)) * width + column.clamp(0, width - 1)

    chosen = best.held & (cell >= 0)
    # The step is spent in vain if the block meets another move, or the border.
    distinct = without_repeats(search, units.where(chosen, best.units), best.held)
    chosen &= (distinct == best.held).all(1, keepdim=True)
    units = units.where(chosen, best.units)

    parents_way = at(best.values > at(search.clean, best.units), parent)
    up = torch.where(is_near.unsqueeze(1), parents_way, uniform[:, 6:].unsqueeze(2) < 0.5)
    corner = torch.where(up, at(search.upper, units), at(search.lower, units))
    return _Step(units, corner.where(chosen.unsqueeze(1), best.values), chosen)
