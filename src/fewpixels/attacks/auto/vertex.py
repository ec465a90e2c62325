"""Vertex: hold the k best moves to corners of the box, and scout for better ones.

The gradient at an unchanged unit says little about a large change to it. Half way along that change it says
a lot, by the midpoint rule, and one backward pass measures dozens of such half-made moves at once.
docs/methods.md describes the method, and docs/benchmarks.md what each part is worth.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.attacks.common import moves
from fewpixels.attacks.common.moves import corners, leading
from fewpixels.core.errors import InputError, whole_number
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

STEP_PASSES = 3
# How far along its change a scout is measured.
SCOUT_STRENGTH = 0.45
# A large image has room for more scouts before they disturb each other.
SCOUTS_LEAST, VALUES_PER_SCOUT, SCOUTS_MOST, SCOUTS_PER_MOVE = 24, 1536, 128, 0.3
SHORTLIST_LEAST, SHORTLIST_SHARE, SHORTLIST_PER_MOVE = 512, 1 / 32, 4
# Under this eps the model is close to linear: held moves are measured nearer their end, and slopes are exact.
SMALL_EPS = 0.25
HELD_STRENGTH, HELD_STRENGTH_AT_SMALL_EPS = 0.65, 0.9
# The weight of a new gradient in the trend and in a move's slope, and that of the trend in a measurement.
TREND_RATE, SLOPE_RATE, TREND_WEIGHT = 0.3, 0.5, 0.3
# Until its first success, a minimising search grows by at least this factor a step.
LEAST_GROWTH = 1.2
# A success drops at most this share of the moves, unless fewer than so many steps are left.
MOST_DROPPED, HURRIED_STEPS = 0.4, 10
# Restarts aim at these likeliest classes in turn, each for so many steps.
RIVALS, AIMED_STEPS = 9, 8
# After so many steps, moves that have delivered under this share of what they promised are being blocked.
TRIAL_STEPS, LEAST_DELIVERED = 12, 0.25


class _Trial(NamedTuple):
    """The held moves, then the scouts."""

    units: Tensor
    up: Tensor
    live: Tensor
    """Which columns count."""

    def change(self, search: Search) -> Tensor:
        return corners(search, self.units, self.up) - search.at(search.clean, self.units)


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
    """The most moves to hold after a success. It is fractional, so that it can creep back up."""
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
    clean_loss: Tensor
    shortfall: Tensor
    """Summed over the first steps. It is positive if the proposals delivered too little."""


@dataclass(frozen=True)
class Vertex:
    """Each step measures the held moves and some scouts (two passes), and proposes the best (one)."""

    minimises: ClassVar[bool] = True

    scouts: int | None = None
    """New moves measured in a step; by default, set by the image's size. Many held moves add more."""
    nearby_share: float = 0.5
    """Of the scouts, those near a held move. The rest come from the gradient's shortlist."""
    smooth: bool = True
    """Round off ReLU's kink in the backward pass, unless eps is small."""
    restart_after: int | None = 15
    """Steps without progress before a fresh start, aimed at another class. None never starts again."""
    give_up: bool = False
    """Leave an image early if its moves do not deliver what the gradient promised, as behind a filter."""

    def __post_init__(self) -> None:
        if self.scouts is not None:
            whole_number("scouts", self.scouts)
        if not 0 <= self.nearby_share < 1:
            raise InputError(f"nearby_share must be at least 0 and below 1, not {self.nearby_share!r}.")
        if self.restart_after is not None:
            whole_number("restart_after", self.restart_after)

    def run(self, search: Search) -> None:
        it, grown = _start(search), float(moves.FIRST_COUNT)
        for step in search.steps(it, cost=STEP_PASSES):
            allowed, width = moves.allowed_count(search, least=int(grown))
            width, grown = min(width, search.widest_goal), min(grown * LEAST_GROWTH, search.k)
            wanted = torch.minimum(it.size, torch.minimum(allowed, search.goal)).long()

            trial = self._with_scouts(search, it, wanted, width)
            slope, scale = self._measure(search, it, trial)
            if step == 0:
                it.rivals = search.rivals(RIVALS)
            _keep_best(search, it, trial, slope, wanted, width)
            _list_next(search, it, scale, wanted)

            held = leading(it.count, it.units.shape[1])
            loss = search.propose(corners(search, it.units, it.up), it.units, used=held)
            _resize(search, it, held, step)
            if self.give_up and 0 < step <= TRIAL_STEPS:
                it.shortfall += LEAST_DELIVERED * it.worth.where(held, 0).sum(1) - (it.clean_loss - loss)
                if step == TRIAL_STEPS:
                    search.finish(it.shortfall > 0)
            if self.restart_after is not None:
                _restart_if_stalled(search, it, loss, wanted >= search.goal, self.restart_after)

    def _with_scouts(self, search: Search, it: _State, wanted: Tensor, width: int) -> _Trial:
        # A search that grows fast needs a scout for each move that it adds.
        per_move = 1.0 if search.minimising else SCOUTS_PER_MOVE
        by_size = min(max(SCOUTS_LEAST, search.clean[0].numel() // VALUES_PER_SCOUT), SCOUTS_MOST)
        least = self.scouts or by_size
        columns = least + int(per_move * width) + 1
        kind, parent, rank = moves.draws(search, 3, columns)
        parent = (parent * it.count.unsqueeze(1)).long()
        depth = (_shortlist(search) + SHORTLIST_PER_MOVE * it.count).clamp(max=it.shortlist.shape[1])
        listed = it.shortlist.gather(1, (depth.unsqueeze(1) ** rank).long() - 1)
        near = kind < self.nearby_share
        scouts = torch.where(near, moves.nearby(search, it.units.gather(1, parent)), listed)
        scouts_up = torch.where(near.unsqueeze(1), search.at(it.up, parent), search.at(it.trend, listed) > 0)

        units = torch.cat([it.units, scouts], 1)
        extra = (wanted - it.count).clamp(SCOUTS_PER_MOVE * wanted, per_move * wanted).long()
        sent = (least + extra) * (it.steps > 0)
        live = torch.cat([leading(it.count, it.units.shape[1]), leading(sent, columns)], 1)
        return _Trial(units, torch.cat([it.up, scouts_up], 2), moves.without_repeats(search, units, live))

    def _measure(self, search: Search, it: _State, trial: _Trial) -> tuple[Tensor, Tensor]:
        """Each move's slope, from one gradient with all of them partly made; and that gradient's size."""
        units, held, small = trial.units, it.units.shape[1], search.budget.eps < SMALL_EPS
        strength = search.clean.new_full(units.shape[1:], SCOUT_STRENGTH)
        strength[:held] = HELD_STRENGTH_AT_SMALL_EPS if small else HELD_STRENGTH
        change = trial.change(search) * (strength * trial.live).unsqueeze(1)
        point = search.clean.scatter_add(2, units.unsqueeze(1).expand_as(change), change)

        turn = it.rivals.gather(1, ((it.starts - 1) % it.rivals.shape[1]).unsqueeze(1)).squeeze(1)
        rival = torch.where((it.starts > 0) & (it.steps < AIMED_STEPS), turn, -1)
        loss, gradient, _ = search.gradient(point, rival=rival, smooth=self.smooth and not small)
        it.clean_loss = torch.where(it.steps + it.starts == 0, loss, it.clean_loss)
        # The largest entry first, since the squares of a huge or tiny gradient leave float32's range.
        peak = gradient.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
        length = gradient.div_(peak).norm(dim=(1, 2), keepdim=True).clamp(min=1)
        rate = (1 / (it.steps + 1)).clamp(min=TREND_RATE).view(-1, 1, 1).to(gradient.dtype)
        it.trend.lerp_(gradient.div_(-length), rate)

        slope = search.at(gradient, units).lerp_(search.at(it.trend, units), TREND_WEIGHT) * (peak * length)
        latest = slope[:, :, :held]
        latest.copy_(torch.where(it.slope == 0, latest, it.slope).lerp_(latest, SLOPE_RATE))
        return slope, peak * length


def _start(search: Search) -> _State:
    zeros = torch.zeros_like(search.goal)
    column, values = zeros.unsqueeze(1), torch.zeros_like(search.clean[:, :, :1])
    return _State(
        units=column,
        up=values.bool(),
        slope=values,
        worth=values[:, 0],
        count=zeros,
        size=zeros + torch.inf,
        trend=torch.zeros_like(search.clean),
        shortlist=column,
        rivals=column,
        starts=zeros,
        steps=zeros,
        lowest=zeros + torch.inf,
        stalled=zeros,
        clean_loss=zeros.float(),
        shortfall=zeros.float(),
    )


def _shortlist(search: Search) -> int:
    return max(SHORTLIST_LEAST, int(SHORTLIST_SHARE * search.clean.shape[2]))


def _keep_best(search: Search, it: _State, trial: _Trial, slope: Tensor, wanted: Tensor, width: int) -> None:
    # A value that does harm goes to its other end, where its slope is not known yet.
    harmful = torch.where(trial.up, slope < 0, slope > 0)
    units, up, live = trial = trial._replace(up=trial.up ^ harmful)
    slope = slope * ~harmful
    worth = (slope * trial.change(search)).sum(1)
    spare = (0, max(0, width - units.shape[1]))
    it.worth, order = pad(worth.masked_fill(~live, -torch.inf), spare, value=-torch.inf).topk(width)
    order = order.clamp(max=units.shape[1] - 1)
    it.units, it.up, it.slope = units.gather(1, order), search.at(up, order), search.at(slope, order)
    it.count = torch.minimum(wanted, live.sum(1))


def _list_next(search: Search, it: _State, scale: Tensor, wanted: Tensor) -> None:
    """Rank the other units by the trend. After a start nothing has been measured, so the best are held."""
    down, up = ((end - search.clean).mul_(it.trend) for end in search.ends)
    promise, width = torch.maximum(down, up).sum(1), it.units.shape[1]
    promise.scatter_add_(1, it.units, -promise.gather(1, it.units) * leading(it.count, width))
    length = min(_shortlist(search) + SHORTLIST_PER_MOVE * width, promise.shape[1])
    promise, it.shortlist = top(promise, length)

    fresh, firsts, promise = it.steps == 0, it.shortlist[:, :width], promise[:, :width]
    it.units = torch.where(fresh.view(-1, 1), firsts, it.units)
    it.up = torch.where(fresh.view(-1, 1, 1), search.at(it.trend, firsts) > 0, it.up)
    it.slope = it.slope * ~fresh.view(-1, 1, 1)
    it.worth = torch.where(fresh.view(-1, 1), promise * scale[:, 0], it.worth)
    it.count = torch.where(fresh, torch.minimum(wanted, (promise > 0).sum(1)), it.count)
    it.steps = it.steps + 1


def _resize(search: Search, it: _State, held: Tensor, step: int) -> None:
    """After a success, drop the moves that its lead can spare. While that fails, creep back up."""
    weakest = it.worth.masked_fill(~held, 0).flip(1).cumsum(1).flip(1)
    # The search wins some of the lead back, so twice that is given up; but few steps leave no time for it.
    spare, safely = (((weakest < times * search.margin.unsqueeze(1)) & held).sum(1) for times in (2, 1))
    hurried = search.progress * HURRIED_STEPS > (step + 1) * (1 - search.progress)
    spare = torch.where(hurried, safely, torch.minimum(spare, (it.count * MOST_DROPPED).long()))
    smaller = (it.count - spare.clamp(min=1)).clamp(min=1)
    it.size = torch.where(search.succeeded, smaller, 1.02 * it.size + 0.5)


def _restart_if_stalled(search: Search, it: _State, loss: Tensor, full: Tensor, patience: int) -> None:
    it.stalled = (it.stalled + 1) * (full & (loss >= it.lowest) & ~search.succeeded)
    # Many moves take longer to gather again.
    again = it.stalled > patience + it.count // 4
    it.lowest = torch.minimum(loss, it.lowest).masked_fill(search.succeeded | again, torch.inf)
    it.starts = it.starts + again
    it.steps, it.stalled, it.count = it.steps * ~again, it.stalled * ~again, it.count * ~again
