"""Vertex: hold the k best moves to corners of the box, and scout for better ones.

A *move* sets one unit to a corner of its box. The gradient at an unchanged unit says little about so large a
change. Half way along the change it says a lot, by the midpoint rule, and one backward pass measures dozens
of half-made moves at once. A *scout* is a new move that is measured in this way.

    held = {}
    repeat:
        trial = held + scouts, some near a held move and some where the gradient has been steep
        g     = the loss's gradient, with every move of the trial partly made
        worth = -g . (the move's whole change), for each move
        held  = the k moves of most worth
        propose the image with the held moves made in full

`vertex_control` decides how many moves to hold, when to start again and when to give up.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.attacks.auto.vertex_control import Delivery, MoveCount, Restarts, Surplus
from fewpixels.attacks.common.moves import corners, draws, first_columns, nearby, without_repeats
from fewpixels.attacks.common.settings import CheckedSettings, Count
from fewpixels.core.errors import InputError
from fewpixels.search.box import at
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

STEP_PASSES = 3

# How far along its change a move is measured.
SCOUT_STRENGTH = 0.45
HELD_STRENGTH = 0.65
# As a surplus is shed, the held moves go from the first of these to the second.
HELD_STRENGTHS_WITH_SURPLUS = 0.55, 0.9
# Under this eps the model is close to linear: held moves are measured nearer their end, slopes are exact,
# and a surplus of moves shows nothing new.
SMALL_EPS = 0.25
HELD_STRENGTH_AT_SMALL_EPS = 0.9

# Moves near a held one pay on small images. On a large one, the shortlist has better to offer.
NEARBY_SHARE, NEARBY_SHARE_IF_LARGE = 0.5, 0.05
LARGE_SIDE = 160
# A large image has room for more scouts before they disturb each other.
VALUES_PER_SCOUT = 1536
LEAST_SCOUTS, MOST_SCOUTS = 24, 128
SCOUTS_PER_MOVE = 0.3
# Scouts that are not near a held move come from a shortlist of this share of the units.
SHORTLIST_SHARE = 1 / 32
LEAST_SHORTLIST = 512
SHORTLIST_PER_MOVE = 4

# One gradient is noisy. These are its weights in the trend and in a held move's slope.
TREND_RATE, SLOPE_RATE = 0.3, 0.5
# And this is the trend's weight in each new measurement.
TREND_WEIGHT = 0.3


@dataclass(frozen=True)
class Vertex(CheckedSettings):
    """This project's own gradient search. A step measures many moves, and proposes the best."""

    minimises = True

    scouts: Count | None = None
    """New moves measured in a step; by default, set by the image's size. Many held moves add more."""
    nearby_share: float | None = None
    """Of the scouts, those near a held move; by default, set by the image's size. The rest come from the
    gradient's shortlist."""
    smooth: bool = True
    """Round off ReLU's kink in the backward pass, unless eps is small."""
    restart_after: Count | None = 15
    """Steps without progress before a fresh start, aimed at another class. None never starts again."""
    give_up: bool = False
    """Leave an image early if its moves do not deliver what the gradient promised, as behind a filter."""
    surplus: float = 1.0
    """Above 1, it goes on from an earlier stage's nearest miss, with so many times the moves at first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.surplus >= 1:
            raise InputError(f"surplus must be at least 1, not {self.surplus!r}.")
        if self.nearby_share is not None and not 0 <= self.nearby_share < 1:
            raise InputError(f"nearby_share must be at least 0 and below 1, not {self.nearby_share!r}.")

    def run(self, search: Search) -> None:
        held, trend = _Held(search), _Trend(search)
        small_eps = search.budget.eps < SMALL_EPS
        surplus, delivery = Surplus(search, 1 if small_eps else self.surplus), Delivery(search)
        move_count = MoveCount(search, goes_on=self.surplus > 1)
        restarts = Restarts(search, self.restart_after, aims_at_once=~surplus.applies & (self.surplus > 1))

        for step in search.steps([held, trend, surplus, move_count, restarts, delivery], cost=STEP_PASSES):
            # Images hold different numbers of moves, so their tensors are padded to one number of columns.
            allowed, columns = move_count.next(search)
            next_count, columns = surplus.add_to(search, allowed, columns)
            fresh = restarts.steps == 0

            # Measure the held moves and the scouts in one gradient.
            trial = self._add_scouts(search, held, trend, next_count, columns, fresh)
            point = _partly_made(search, trial, held, _held_strength(search, surplus, small_eps))
            loss, gradient, _ = search.gradient(
                point, rival=restarts.rival(), smooth=self.smooth and not small_eps
            )
            if step == 0:
                restarts.choose_rivals(search)
                delivery.clean_loss = loss
            # The descent and its trend have length 1. Slopes and worths are in units of the loss.
            descent, length = _direction_of_descent(gradient)
            trend.update(descent, restarts.steps)
            slope = at(descent, trial.units).lerp_(at(trend.descent, trial.units), TREND_WEIGHT) * length

            # Hold the best. Just after a start none was measured, so the best of the shortlist are held.
            held.keep_best(search, trial, slope, next_count, columns)
            promise = trend.rank_other_units(search, held)
            held.start_from(trend, promise, length, next_count, fresh)
            if step == 0 and self.surplus > 1:
                held.take_nearest(search, surplus.applies)

            # Make them in full.
            count = held.count.minimum(allowed)
            proposed = first_columns(count, held.columns)
            loss = search.propose(corners(search, held.units, held.up), held.units, used=proposed)

            move_count.adapt(search, held.worth, count, step)
            if self.give_up:
                delivery.check(search, held.worth.where(proposed, 0).sum(1), loss, step)
            held.release(restarts.advance(search, loss, count, full=next_count == search.goal))

    def _add_scouts(
        self, search: Search, held: "_Held", trend: "_Trend", next_count: Tensor, columns: int, fresh: Tensor
    ) -> "_Trial":
        # A search that grows fast needs a scout for each move that it adds.
        most_per_move = 1.0 if search.minimising else SCOUTS_PER_MOVE
        by_size = min(max(LEAST_SCOUTS, search.clean[0].numel() // VALUES_PER_SCOUT), MOST_SCOUTS)
        least = self.scouts or by_size
        extra = (
            (next_count - held.count).clamp(SCOUTS_PER_MOVE * next_count, most_per_move * next_count).long()
        )
        scout_columns = least + int(most_per_move * columns) + 1
        sent = first_columns((least + extra).masked_fill(fresh, 0), scout_columns)

        coin, parent_draw, rank_draw = draws(search, 3, scout_columns)
        is_large = min(search.image_shape[1:]) >= LARGE_SIDE
        usual_share = NEARBY_SHARE_IF_LARGE if is_large else NEARBY_SHARE
        is_near = coin < (usual_share if self.nearby_share is None else self.nearby_share)
        parent = (parent_draw * held.count.unsqueeze(1)).long()
        listed = trend.draw_from_shortlist(search, rank_draw, held.count)
        units = torch.where(is_near, nearby(search, held.units.gather(1, parent)), listed)
        up = torch.where(is_near.unsqueeze(1), at(held.up, parent), at(trend.descent, listed) > 0)

        units, up = torch.cat([held.units, units], 1), torch.cat([held.up, up], 2)
        return _Trial(units, up, without_repeats(search, units, torch.cat([held.mask, sent], 1)))


class _Trial(NamedTuple):
    """The held moves, then the scouts."""

    units: Tensor
    up: Tensor
    """N x G x m: whether each value goes to the upper end of its range."""
    mask: Tensor
    """Which columns count."""


class _Held:
    """Each image's moves, the most valuable first. Only its first `count` columns are in use."""

    def __init__(self, search: Search) -> None:
        self.count = torch.zeros_like(search.goal)
        self.units = self.count.unsqueeze(1)
        self.slope = torch.zeros_like(search.clean[:, :, :1])
        """How fast the loss falls as each value rises; 0 until it is measured."""
        self.up = self.slope.bool()
        self.worth = self.slope[:, 0]
        """By how much each move should lower the loss."""

    @property
    def columns(self) -> int:
        return self.units.shape[1]

    @property
    def mask(self) -> Tensor:
        return first_columns(self.count, self.columns)

    def keep_best(
        self, search: Search, trial: _Trial, slope: Tensor, next_count: Tensor, columns: int
    ) -> None:
        # A held move has been measured before, so its slope is a running mean.
        of_held, of_scouts = slope[:, :, : self.columns], slope[:, :, self.columns :]
        earlier = torch.where(self.slope == 0, of_held, self.slope)
        slope = torch.cat([earlier.lerp(of_held, SLOPE_RATE), of_scouts], 2)
        # A value that does harm goes to its other end, where its slope is not known yet.
        harmful = torch.where(trial.up, slope < 0, slope > 0)
        up, slope = trial.up ^ harmful, slope.masked_fill(harmful, 0)

        worth = (slope * _change(search, trial.units, up)).sum(1).masked_fill(~trial.mask, -torch.inf)
        measured = trial.units.shape[1]
        self.worth, best = pad(worth, (0, max(0, columns - measured)), value=-torch.inf).topk(columns)
        best = best.clamp(max=measured - 1)
        self.units, self.up, self.slope = trial.units.gather(1, best), at(up, best), at(slope, best)
        self.count = torch.minimum(next_count, trial.mask.sum(1))

    def start_from(
        self, trend: "_Trend", promise: Tensor, length: Tensor, next_count: Tensor, fresh: Tensor
    ) -> None:
        """On the `fresh` images, hold the top of the shortlist. On a linear model that is the optimum."""
        units, promise = trend.shortlist[:, : self.columns], promise[:, : self.columns]
        self.units = torch.where(fresh.view(-1, 1), units, self.units)
        self.up = torch.where(fresh.view(-1, 1, 1), at(trend.descent, units) > 0, self.up)
        self.slope = self.slope.masked_fill(fresh.view(-1, 1, 1), 0)
        self.worth = torch.where(fresh.view(-1, 1), promise * length[:, 0], self.worth)
        self.count = torch.where(fresh, torch.minimum(next_count, (promise > 0).sum(1)), self.count)

    def take_nearest(self, search: Search, images: Tensor) -> None:
        """Just after a start, hold the moves of these images' nearest misses instead."""
        change = search.nearest - search.clean
        size, units = top(change.abs().sum(1), self.columns)
        self.units = torch.where(images.view(-1, 1), units, self.units)
        self.up = torch.where(images.view(-1, 1, 1), at(change, units) > 0, self.up)
        self.count = torch.where(images, (size > 0).sum(1), self.count)

    def release(self, images: Tensor) -> None:
        self.count = self.count.masked_fill(images, 0)


class _Trend:
    """Where the gradient has been steep."""

    def __init__(self, search: Search) -> None:
        self.descent = torch.zeros_like(search.clean)
        """The running mean of the direction of descent."""
        self.shortlist = torch.zeros_like(search.goal).unsqueeze(1)
        """The units that are not held, the most promising first."""

    def update(self, descent: Tensor, steps: Tensor) -> None:
        rate = (1 / (steps + 1)).clamp(min=TREND_RATE)
        self.descent.lerp_(descent, rate.view(-1, 1, 1).to(descent.dtype))

    def rank_other_units(self, search: Search, held: _Held) -> Tensor:
        """Make the shortlist. Returns what each unit's best move promises, at a gradient of length 1."""
        down, up = ((end - search.clean).mul_(self.descent) for end in search.ends)
        promise = torch.maximum(down, up).sum(1)
        # Zero it at the held units. By adding, since a spare column may name one of them too.
        promise.scatter_add_(1, held.units, -promise.gather(1, held.units).where(held.mask, 0))
        length = min(_shortlist_length(search) + SHORTLIST_PER_MOVE * held.columns, promise.shape[1])
        promise, self.shortlist = top(promise, length)
        return promise

    def draw_from_shortlist(self, search: Search, uniform: Tensor, held_count: Tensor) -> Tensor:
        """At a log-uniform rank, so mostly from its top."""
        depth = (_shortlist_length(search) + SHORTLIST_PER_MOVE * held_count).clamp(
            max=self.shortlist.shape[1]
        )
        return self.shortlist.gather(1, (depth.unsqueeze(1) ** uniform).long() - 1)


def _shortlist_length(search: Search) -> int:
    return max(LEAST_SHORTLIST, int(SHORTLIST_SHARE * search.clean.shape[2]))


def _change(search: Search, units: Tensor, up: Tensor) -> Tensor:
    return corners(search, units, up) - at(search.clean, units)


def _held_strength(search: Search, surplus: Surplus, small_eps: bool) -> Tensor:
    first, last = HELD_STRENGTHS_WITH_SURPLUS
    strength = torch.where(surplus.applies, first + (last - first) * search.progress, HELD_STRENGTH)
    return strength.clamp(min=HELD_STRENGTH_AT_SMALL_EPS) if small_eps else strength


def _partly_made(search: Search, trial: _Trial, held: _Held, held_strength: Tensor) -> Tensor:
    strength = search.clean.new_full(trial.units.shape, SCOUT_STRENGTH)
    strength[:, : held.columns] = held_strength.unsqueeze(1)
    change = _change(search, trial.units, trial.up) * strength.where(trial.mask, 0).unsqueeze(1)
    return search.clean.scatter_add(2, trial.units.unsqueeze(1).expand_as(change), change)


def _direction_of_descent(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Minus the gradient at length 1, made in place; and the length that it had."""
    # By the largest entry first, since the squares of a huge or tiny gradient leave float32's range.
    peak = gradient.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
    length = gradient.div_(peak).norm(dim=(1, 2), keepdim=True).clamp(min=1)
    return gradient.div_(-length), peak * length
