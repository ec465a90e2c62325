"""Size search: find how large a change can be and still reach the network.

A despeckle filter, a clip or a detector stops a large change and lets a smaller one through. So a few values
are changed by more and more, one at a time. On an ordinary model the logits move further each time. Where
they stop doing so there is an edge, and later stages keep their moves inside it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from fewpixels.core.images import LEVELS
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# The values that are tried in each direction have about these shares of the most room that any has.
ROOMS, ROOM_SPREAD = (1.0, 0.93, 0.86, 0.78), 0.04
# Of those, so many must have an edge. The rest may have been unlucky.
AGREEING = 3
# The sizes that are tried, as shares of the way to the end of the box. Bisection refines the best.
LADDER = 0.02, 0.06, 0.15, 0.3, 0.55, 0.8, 1.0
BISECTIONS = 6
# There is an edge if the full change has under this share of a smaller one's effect, or the very same effect.
CLEARLY_LESS, SAME = 0.8, 1e-3
# A detector's own score rises from below, so it spoils a success before it shows on one value.
DETECTOR_MARGIN = 0.01
# It has fired if the loss rises by this many times the effect that the smaller changes point to.
ALARM = 2.0
# The windows of the filters that the edges are compared with.
MEDIAN_SIDES, MEAN_SIDES = (3, 5), (3, 5, 7, 11)
# An anchor fits if its spread is under this many times the least, plus so many grey levels.
AS_GOOD, AS_GOOD_LEVELS = 2, 0.5
PROBES = 2 * len(ROOMS)
# If none of the first probes has an edge, too few are left to agree. That halves the cost on most models.
FIRST_PROBES = 2 * (len(ROOMS) - AGREEING + 1)


@dataclass
class _Probes:
    """Each is N x PROBES: a value that is lowered, one that is raised, and so on."""

    places: Tensor
    """In the flat image."""
    room: Tensor
    """From the clean value to the end of the box."""
    has_edge: Tensor
    level: Tensor
    """Whether all changes past the edge look alike to the model, as they do behind most filters."""
    fired: Tensor
    """Whether a change past the edge makes the loss leap, as a detector does."""
    rejected: Tensor
    """Whether it does so through a class of its own. That is plain enough to need no other probe's word."""
    low: Tensor
    high: Tensor
    """Sizes on either side of the edge."""
    effect: Tensor
    """The greatest on the ladder."""
    clean_logits: Tensor
    clean_loss: Tensor
    full_logits: Tensor
    full_rise: Tensor
    """With the change made in full: the logits, and the rise of the loss."""


@dataclass(frozen=True)
class SizeSearch:
    """It narrows `search.ends`, in about 35 passes for an image with no edge and 110 for one with."""

    minimises: ClassVar[bool] = True

    def run(self, search: Search) -> None:
        needed = 2 + search.k.bit_length() + PROBES * (len(LADDER) + BISECTIONS)
        search.spend_at_most(torch.where(search.left >= needed, needed, 0))
        it = _Probes(*[torch.zeros_like(search.goal)] * len(fields(_Probes)))
        for step in search.steps(it, most=3):
            if step == 0:
                loss, gradient, _ = search.measure_clean()
                it.clean_loss, it.clean_logits = loss.unsqueeze(1), search.logits.unsqueeze(1)
                _try_fewer(search, gradient)
                _choose(search, it, gradient)
                _climb(search, it, slice(FIRST_PROBES))
                search.finish(~(it.has_edge | it.rejected).any(1))
            elif step == 1:
                _climb(search, it, slice(FIRST_PROBES, None))
                agreed = (it.has_edge.view(-1, len(ROOMS), 2).sum(1) >= AGREEING).any(1)
                search.finish(~agreed & ~it.rejected.any(1))
            else:
                _bisect(search, it)
                search.narrow(_end(search, it, up=False), _end(search, it, up=True))


def _try_fewer(search: Search, gradient: Tensor) -> None:
    """A defence may react to the number of changes too. The best of these starts the local search."""
    corners = torch.where(gradient < 0, search.upper, search.lower)
    units = top(((search.clean - corners) * gradient).sum(1), search.k)[1]
    for power in range(search.k.bit_length()):
        fewer = units[:, : 2**power]
        search.propose(search.at(corners, fewer), fewer)


def _choose(search: Search, it: _Probes, gradient: Tensor) -> None:
    """Values with much room, since only they can cross an edge, and with a helpful gradient if any."""
    places, rooms = [], []
    for end in (search.lower, search.upper):
        room = (end - search.clean).flatten(1)
        helpful = (-gradient.flatten(1) * room.sign()).clamp(min=1e-30).log()
        share = room.abs() / room.abs().amax(1, keepdim=True).clamp(min=1e-30)
        for wanted in ROOMS:
            score = helpful - ((share - wanted) / ROOM_SPREAD).square() + 2 * search.random(room.shape[1])
            places.append(score.argmax(1, keepdim=True))
            rooms.append(room.gather(1, places[-1]))
    it.places, it.room = (
        torch.cat(each, 1).view(-1, 2, len(ROOMS)).mT.flatten(1) for each in (places, rooms)
    )


class _Outcome(NamedTuple):
    logits: Tensor
    effect: Tensor
    """How far they have moved."""
    rise: Tensor
    """Of the loss."""


def _measure(search: Search, it: _Probes, size: Tensor) -> _Outcome:
    """One pass for each probe."""
    count = search.clean.shape[2]
    units, own = it.places % count, (it.places // count).unsqueeze(1)
    values = search.at(search.clean, units).scatter_add(1, own, (size * it.room).unsqueeze(1))
    trials = search.propose_many(values.transpose(1, 2).unsqueeze(3), units.unsqueeze(2), "cw")
    moved = (trials.logits - it.clean_logits).abs().nan_to_num(0)
    if moved.shape[2] > 2:
        # The class that moved most may be a detector's.
        moved = moved.scatter(2, moved.argmax(2, keepdim=True), 0)
    return _Outcome(trials.logits, moved.sum(2), trials.loss - it.clean_loss)


def _like_full(it: _Probes, trial: _Outcome) -> Tensor:
    """Whether the model sees no difference between this change and the full one."""
    return (trial.logits - it.full_logits).abs().sum(2) <= SAME * trial.effect


def _taken_over(it: _Probes, trial: _Outcome) -> Tensor:
    """Whether an unwanted class has come out on top, as a detector's own does."""
    return (trial.logits.argmax(2) != it.clean_logits.argmax(2)) & (trial.rise > 0)


def _climb(search: Search, it: _Probes, probes: slice) -> None:
    """Take some probes up the ladder, and add what they show to that of the earlier ones."""
    part = replace(it, places=it.places[:, probes], room=it.room[:, probes])
    _bracket(search, part)
    for name in (
        "has_edge",
        "level",
        "fired",
        "rejected",
        "low",
        "high",
        "effect",
        "full_logits",
        "full_rise",
    ):
        earlier = [getattr(it, name)] if probes.start else []
        setattr(it, name, torch.cat([*earlier, getattr(part, name)], 1))


def _bracket(search: Search, it: _Probes) -> None:
    """Find the step of the ladder that crosses the edge."""
    sizes = it.room.new_tensor([0, *LADDER, 1])
    trials = [_measure(search, it, size) for size in sizes[1:-1]]
    it.full_logits = trials[-1].logits
    effects, rises = (torch.stack(each, 2) for each in list(zip(*trials, strict=True))[1:])
    expected = (effects / sizes[1:-1]).cummax(2).values[:, :, :-1] * sizes[2:-1]
    taken_over = torch.stack([_taken_over(it, each) for each in trials], 2)
    fired = (taken_over | pad(rises[:, :, 1:] > ALARM * expected, (1, 0))).cumsum(2) > 0
    it.rejected = taken_over[:, :, -1]
    like_full = torch.stack([_like_full(it, each) for each in trials], 2)
    effects = effects.masked_fill(fired, 0)

    it.fired, it.effect = fired[:, :, -1], effects.amax(2)
    # Under a tiny eps, the last two sizes round to the same grey level.
    distinct = it.room.abs() * (1 - LADDER[-2]) * LEVELS > 1
    it.level = like_full[:, :, -2] & distinct & ~it.fired & (it.effect > 0)
    it.has_edge = it.level | (effects[:, :, -1] < CLEARLY_LESS * it.effect)
    last_unlike = torch.arange(1, len(LADDER) + 1, device=sizes.device).where(~like_full, 0).amax(2)
    last_passing = torch.where(it.level, last_unlike, 1 + effects.argmax(2))
    last_passing = torch.where(it.fired, (~fired).sum(2), last_passing)
    # A detector may have begun to fire a step before it showed.
    it.low, it.high = sizes[last_passing - it.fired.long()], sizes[last_passing + 1]
    it.full_rise = rises[:, :, -1]


def _bisect(search: Search, it: _Probes) -> None:
    for _ in range(BISECTIONS):
        middle = (it.low + it.high) / 2
        trial = _measure(search, it, middle)
        passes = ~_like_full(it, trial) & (it.level | (trial.effect >= CLEARLY_LESS * it.effect))
        winner, clean_top, full_top = (
            each.argmax(2) for each in (trial.logits, it.clean_logits, it.full_logits)
        )
        rejected = ((winner == full_top) & (winner != clean_top)) | (trial.rise > it.full_rise / 2)
        passes = torch.where(it.fired, ~rejected, passes)
        it.low, it.high = middle.where(passes, it.low), it.high.where(passes, middle)


def _end(search: Search, it: _Probes, up: bool) -> Tensor:
    """How far every value may go.

    A defence allows some distance from an anchor: the values nearby, the clean value, or a fixed level. From
    the right anchor, the edges are equally far. Where several fit, the shortest reach is taken, since a move
    that stops short loses a little, and one that crosses the edge loses all.
    """
    sign, side = (1, slice(1, None, 2)) if up else (-1, slice(0, None, 2))
    clean, places, has_edge = search.clean.flatten(1), it.places[:, side], it.has_edge[:, side]
    edges = clean.gather(1, places) + (it.low * (1 - DETECTOR_MARGIN * it.fired) * it.room)[:, side]
    anchors, fits = _anchors(search, up), []
    first_anchor = next(anchors)
    for anchor in chain([first_anchor], anchors):
        distances = (sign * (edges - anchor.flatten(1).gather(1, places))).where(has_edge, torch.inf)
        distances = distances.sort(1).values
        spreads = distances[:, AGREEING - 1 :] - distances[:, : 1 - AGREEING]
        spread, first = spreads.nan_to_num(torch.inf, torch.inf).min(1, keepdim=True)
        fits.append((spread, sign * anchor.flatten(1) + distances.gather(1, first) - spread))
    least = torch.cat([spread for spread, _ in fits], 1).amin(1, keepdim=True)
    reach = sign * (search.upper if up else search.lower).flatten(1)
    for spread, limit in fits:
        reach = reach.minimum(limit).where(spread < AS_GOOD * least + AS_GOOD_LEVELS / LEVELS, reach)
    # Under a high threshold few values have room to reach it. Then the first anchor is taken on trust.
    anchor = sign * first_anchor.flatten(1)
    distance = (sign * edges - anchor.gather(1, places)).where(it.rejected[:, side], torch.inf)
    reach = reach.minimum(anchor + distance.amin(1, keepdim=True)).where(least.isinf(), reach)
    return (sign * reach).view_as(search.clean)


def _anchors(search: Search, up: bool) -> Iterator[Tensor]:
    images = search.clean.view(-1, *search.image_shape)
    for side in MEDIAN_SIDES:
        windows = pad(images, (side // 2,) * 4, mode="replicate").unfold(2, side, 1).unfold(3, side, 1)
        # One image at a time, since the windows take 25 times its memory.
        yield torch.stack([_median(each.flatten(3), float(up)) for each in windows])
    yield torch.zeros_like(images)
    yield images
    for side in MEAN_SIDES:
        total = avg_pool2d(pad(images, (side // 2,) * 4, mode="replicate"), side, 1, divisor_override=1)
        yield (total - images) / (side**2 - 1)


def _median(windows: Tensor, centre: float) -> Tensor:
    """The changed value is part of its own window."""
    return (
        windows.index_fill(3, torch.tensor([windows.shape[3] // 2], device=windows.device), centre)
        .median(3)
        .values
    )
