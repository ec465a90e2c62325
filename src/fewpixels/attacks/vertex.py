"""Vertex: hold the k best moves to corners of the box, and scout for better ones.

The gradient at an unchanged unit says little about a large change to it. Half way along that change it says
a lot, by the midpoint rule, and one backward pass measures dozens of such half-made moves at once.
docs/methods.md describes the method, and docs/benchmarks.md what each part is worth.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.attacks.moves import Growth, corners, draws, leading, nearby, without_repeats
from fewpixels.core.errors import InputError, whole_number
from fewpixels.engine.search import Search
from fewpixels.engine.selection import top

SCOUT_STRENGTH = 0.45
SCOUTS_PER_MOVE = 0.3
SHORTLIST, SHORTLIST_PER_MOVE = 512, 4
# Under this eps the model is close to linear: held moves are measured nearer their end, and slopes are exact.
SMALL_EPS = 0.25
HELD_STRENGTH, HELD_STRENGTH_AT_SMALL_EPS = 0.65, 0.9
# The weight of a new gradient in the trend and in a move's slope, and that of the trend in a measurement.
TREND_RATE, SLOPE_RATE, TREND_WEIGHT = 0.3, 0.5, 0.3
LEAST_GROWTH = 1.2
MOST_DROPPED = 0.4
RIVALS, AIMED_STEPS = 9, 8


@dataclass
class _State:
    units: Tensor
    """Of the moves, the most valuable first. Each image holds its first `count`."""
    up: Tensor
    slope: Tensor
    """How fast the loss falls as each of their values rises."""
    worth: Tensor
    count: Tensor
    size: Tensor
    """How many moves to hold next. It is fractional, so that it can creep."""
    trend: Tensor
    """The running mean of the direction of descent."""
    shortlist: Tensor
    """Other units, by what the trend promises."""
    rivals: Tensor
    starts: Tensor
    steps: Tensor
    """Since the last start."""
    lowest: Tensor
    stalled: Tensor
    ever_fooled: Tensor


@dataclass(frozen=True)
class Vertex:
    """Each step measures the held moves and some scouts (two passes), and proposes the best (one)."""

    minimises: ClassVar[bool] = True

    scouts: int = 24
    """New moves measured in a step. A search that holds many moves adds more."""
    nearby_share: float = 0.5
    """Of the scouts, those near a held move. The rest come from the gradient's shortlist."""
    smooth: bool = True
    """Round off ReLU's kink in the backward pass, unless eps is small."""
    restart_after: int | None = 15
    """Steps without progress before a fresh start, aimed at another class. None never starts again."""

    def __post_init__(self) -> None:
        whole_number("scouts", self.scouts)
        if not 0 <= self.nearby_share < 1:
            raise InputError(f"nearby_share must be at least 0 and below 1, not {self.nearby_share!r}.")
        if self.restart_after is not None:
            whole_number("restart_after", self.restart_after)

    def run(self, search: Search) -> None:
        growth = Growth(search, cost=3, least_rate=LEAST_GROWTH)
        it = _start(search, growth.first)
        for step, most in zip(search.steps(it, cost=3), growth, strict=False):
            units, up, live = self._with_scouts(search, it, max(SCOUTS_PER_MOVE, growth.rate - 1))
            slope, scale = self._measure(search, it, units, up, live)
            if step == 0:
                it.rivals = search.rivals(RIVALS)
            it.size = it.size.clamp(max=most)
            _keep_best(search, it, units, up, slope, live, scale, min(most, search.widest_goal))
            held = leading(it.count, it.units.shape[1])
            loss = search.propose(corners(search, it.units, it.up), it.units, used=held)
            _resize(search, it, held, growth.rate)
            if self.restart_after is not None:
                _restart_if_stalled(search, it, loss, self.restart_after)

    def _with_scouts(self, search: Search, it: _State, per_move: float) -> tuple[Tensor, Tensor, Tensor]:
        """Units and directions of the held moves and of new ones, and which columns count."""
        columns = self.scouts + int(per_move * it.units.shape[1]) + 1
        kind, parent, rank = draws(search, 3, columns)
        parent = (parent * it.count.unsqueeze(1)).long()
        depth = (SHORTLIST + SHORTLIST_PER_MOVE * it.count).clamp(max=it.shortlist.shape[1])
        listed = it.shortlist.gather(1, (depth.unsqueeze(1) ** rank).long() - 1)
        near = kind < self.nearby_share
        scouts = torch.where(near, nearby(search, it.units.gather(1, parent)), listed)
        scouts_up = torch.where(near.unsqueeze(1), search.at(it.up, parent), search.at(it.trend, listed) > 0)

        units = torch.cat([it.units, scouts], 1)
        sent = (self.scouts + per_move * it.count).long() * (it.steps > 0)
        wanted = torch.cat([leading(it.count, it.units.shape[1]), leading(sent, columns)], 1)
        return units, torch.cat([it.up, scouts_up], 2), without_repeats(search, units, wanted)

    def _measure(
        self, search: Search, it: _State, units: Tensor, up: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each move's slope, from one gradient with all of them partly made; and that gradient's size."""
        held, small = it.units.shape[1], search.budget.eps < SMALL_EPS
        strength = search.clean.new_full(units.shape[1:], SCOUT_STRENGTH)
        strength[:held] = HELD_STRENGTH_AT_SMALL_EPS if small else HELD_STRENGTH
        change = (corners(search, units, up) - search.at(search.clean, units)) * (strength * live).unsqueeze(
            1
        )
        point = search.clean.scatter_add(2, units.unsqueeze(1).expand_as(change), change)

        turn = it.rivals.gather(1, ((it.starts - 1) % it.rivals.shape[1]).unsqueeze(1)).squeeze(1)
        rival = torch.where((it.starts > 0) & (it.steps < AIMED_STEPS), turn, -1)
        gradient = search.gradient(point, rival=rival, smooth=self.smooth and not small).gradient
        # The largest entry first, since the squares of a huge or tiny gradient leave float32's range.
        peak = gradient.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
        length = gradient.div_(peak).norm(dim=(1, 2), keepdim=True).clamp(min=1)
        rate = (1 / (it.steps + 1)).clamp(min=TREND_RATE).view(-1, 1, 1).to(gradient.dtype)
        it.trend.lerp_(gradient.div_(-length), rate)

        slope = search.at(gradient, units).lerp_(search.at(it.trend, units), TREND_WEIGHT) * (peak * length)
        slope[:, :, :held] = torch.where(it.slope == 0, slope[:, :, :held], it.slope).lerp_(
            slope[:, :, :held], SLOPE_RATE
        )
        return slope, peak * length


def _start(search: Search, size: int) -> _State:
    zeros = torch.zeros_like(search.goal)
    column, values = zeros.unsqueeze(1), torch.zeros_like(search.clean[:, :, :1])
    return _State(
        units=column,
        up=values.bool(),
        slope=values,
        worth=values[:, 0],
        count=zeros,
        size=zeros + float(size),
        trend=torch.zeros_like(search.clean),
        shortlist=column,
        rivals=column,
        starts=zeros,
        steps=zeros,
        lowest=zeros + torch.inf,
        stalled=zeros,
        ever_fooled=search.goal < search.k,
    )


def _keep_best(
    search: Search,
    it: _State,
    units: Tensor,
    up: Tensor,
    slope: Tensor,
    live: Tensor,
    scale: Tensor,
    width: int,
) -> None:
    """Hold the moves of most worth. After a start none has been measured, so the trend chooses them."""
    # A value that does harm goes to its other end, where its slope is not known yet.
    harmful = torch.where(up, slope < 0, slope > 0)
    up, slope = up ^ harmful, slope * ~harmful
    worth = (slope * (corners(search, units, up) - search.at(search.clean, units))).sum(1)
    spare = (0, max(0, width - units.shape[1]))
    worth, order = pad(worth.masked_fill(~live, -torch.inf), spare, value=-torch.inf).topk(width)
    order = order.clamp(max=units.shape[1] - 1)
    units, up, slope = units.gather(1, order), search.at(up, order), search.at(slope, order)
    wanted = torch.minimum(it.size.long(), search.goal)

    ends = ((end - search.clean).mul_(it.trend) for end in (search.lower, search.upper))
    promise = torch.maximum(*ends).sum(1)
    taken = leading(wanted, width) & worth.isfinite()
    promise.scatter_add_(1, units, -promise.gather(1, units) * taken)
    promise, it.shortlist = top(promise, min(SHORTLIST + SHORTLIST_PER_MOVE * width, promise.shape[1]))

    fresh, firsts = (it.steps == 0).unsqueeze(1), it.shortlist[:, :width]
    it.units = torch.where(fresh, firsts, units)
    it.up = torch.where(fresh.unsqueeze(1), search.at(it.trend, firsts) > 0, up)
    it.slope = slope * ~fresh.unsqueeze(1)
    it.worth = torch.where(fresh, promise[:, :width] * scale[:, 0], worth)
    it.count = torch.minimum(wanted, it.worth.isfinite().sum(1))
    it.steps = it.steps + 1


def _resize(search: Search, it: _State, held: Tensor, growth: float) -> None:
    """Grow until the first success. After one, drop the moves that its lead can spare, and creep back up."""
    fooled = search.lead > 0
    weakest = it.worth.masked_fill(~held, 0).flip(1).cumsum(1).flip(1)
    # Twice the lead, since the search wins some of it back.
    spare = ((weakest < 2 * search.lead.unsqueeze(1)) & held).sum(1)
    spare = torch.minimum(spare, (it.count * MOST_DROPPED).long()).clamp(min=1)
    larger = torch.where(it.ever_fooled, 1.02 * it.size + 0.5, growth * it.size)
    it.size = torch.where(fooled, it.count - spare, larger).clamp(min=1)
    it.ever_fooled = it.ever_fooled | fooled


def _restart_if_stalled(search: Search, it: _State, loss: Tensor, patience: int) -> None:
    fooled = search.lead > 0
    it.stalled = (it.stalled + 1) * ~((loss < it.lowest) | fooled | (it.size < search.goal))
    # Many moves take longer to gather again.
    again = it.stalled > patience + it.count // 4
    it.lowest = torch.minimum(loss, it.lowest).masked_fill(fooled | again, torch.inf)
    it.starts = it.starts + again
    it.steps, it.stalled, it.count = it.steps * ~again, it.stalled * ~again, it.count * ~again
