"""Size search: find how large a change can be and still reach the network.

A despeckle filter, a clip or a detector stops a large change and lets a smaller one through. So a few values,
the *probes*, are changed by more and more, one at a time. On an ordinary model the logits move further each
time. Where they stop doing so there is a *threshold*, and later stages keep their moves inside it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewpixels.attacks.auto.thresholds import AGREEING, extend_to_image
from fewpixels.attacks.common.moves import propose_each
from fewpixels.core.images import LEVELS
from fewpixels.search.box import at
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# The probes in each direction have about these shares of the most room that any value has.
ROOMS = 1.0, 0.93, 0.86, 0.78
ROOM_SPREAD = 0.04
PROBES = 2 * len(ROOMS)
# If none of the first probes has a threshold, too few are left to agree. That halves the cost on most models.
FIRST_PROBES = 2 * (len(ROOMS) - AGREEING + 1)
# The sizes that are tried, as shares of the way to the end of the box. Bisection refines the best.
LADDER = 0.02, 0.06, 0.15, 0.3, 0.55, 0.8, 1.0
BISECTIONS = 6

# There is a threshold if the full change has under this share of a smaller one's effect.
CLEARLY_LESS = 0.8
# Or if their logits differ by under this share of that effect.
SAME = 1e-3
# A detector has fired if the loss rises by this many times the effect that the smaller changes point to.
ALARM = 2.0
# Its own score rises from below, so it spoils a success before it shows on one value. Stay this far inside.
DETECTOR_CLEARANCE = 0.01


@dataclass(frozen=True)
class SizeSearch:
    """It narrows `search.ends`, in about 35 passes for an image with no threshold and 110 for one with."""

    minimises = True

    def run(self, search: Search) -> None:
        needed = 2 + search.k.bit_length() + PROBES * (len(LADDER) + BISECTIONS)
        search.passes.cap(torch.where(search.passes.left >= needed, needed, 0))
        probes, seen = _Probes(), _Brackets()
        # Three rounds, between which the images with no threshold leave.
        for step in search.steps([probes, seen], most=3):
            if step == 0:
                loss, gradient, _ = search.measure_clean()
                probes.clean_loss, probes.clean_logits = loss.unsqueeze(1), search.logits.unsqueeze(1)
                _try_fewer(search, gradient)
                probes.choose(search, gradient)
                seen.extend(_climb_ladder(search, probes, slice(FIRST_PROBES)))
                search.finish(~(seen.has_threshold | seen.rejected).any(1))
            elif step == 1:
                seen.extend(_climb_ladder(search, probes, slice(FIRST_PROBES, None)))
                agreed = (seen.has_threshold.view(-1, len(ROOMS), 2).sum(1) >= AGREEING).any(1)
                search.finish(~agreed & ~seen.rejected.any(1))
            else:
                size = _bisect(search, probes, seen)
                search.narrow(
                    _end(search, probes, seen, size, up=False), _end(search, probes, seen, size, up=True)
                )


class _Response(NamedTuple):
    """The model's, to one change of each probe."""

    logits: Tensor
    effect: Tensor
    """How far they have moved."""
    rise: Tensor
    """Of the loss."""

    def looks_like(self, logits: Tensor) -> Tensor:
        return (self.logits - logits).abs().sum(2) <= SAME * self.effect


class _Probes:
    """N x PROBES: a value that is lowered, one that is raised, and so on."""

    places: Tensor
    """In the flat image."""
    room: Tensor
    """From the clean value to the end of the box."""
    clean_logits: Tensor
    clean_loss: Tensor

    def choose(self, search: Search, gradient: Tensor) -> None:
        """Values with much room, since only they can cross a threshold, and with a helpful gradient."""
        places, rooms = [], []
        for end in (search.lower, search.upper):
            room = (end - search.clean).flatten(1)
            helpful = (-gradient.flatten(1) * room.sign()).clamp(min=1e-30).log()
            share = room.abs() / room.abs().amax(1, keepdim=True).clamp(min=1e-30)
            for wanted in ROOMS:
                score = helpful - ((share - wanted) / ROOM_SPREAD).square() + 2 * search.random(room.shape[1])
                places.append(score.argmax(1, keepdim=True))
                rooms.append(room.gather(1, places[-1]))
        self.places = torch.cat(places, 1).view(-1, 2, len(ROOMS)).mT.flatten(1)
        self.room = torch.cat(rooms, 1).view(-1, 2, len(ROOMS)).mT.flatten(1)

    def measure(self, search: Search, size: Tensor, which: slice = slice(None)) -> _Response:
        """One pass for each probe, changed by that share of its room."""
        places, change = self.places[:, which], size * self.room[:, which]
        units, channel = places % search.clean.shape[2], places // search.clean.shape[2]
        values = at(search.clean, units).scatter_add(1, channel.unsqueeze(1), change.unsqueeze(1))
        tried = propose_each(search, values, units, "cw")
        moved = (tried.logits - self.clean_logits).abs().nan_to_num(0)
        if moved.shape[2] > 2:
            # The class that moved most may be a detector's.
            moved = moved.scatter(2, moved.argmax(2, keepdim=True), 0)
        return _Response(tried.logits, moved.sum(2), tried.loss - self.clean_loss)

    def taken_over(self, response: _Response) -> Tensor:
        """Whether an unwanted class has come out on top, as a detector's own does."""
        return (response.logits.argmax(2) != self.clean_logits.argmax(2)) & (response.rise > 0)


class _Brackets:
    """What the ladder showed of each probe."""

    has_threshold: Tensor
    levels_off: Tensor
    """Whether all changes past the threshold look alike to the model, as they do behind most filters."""
    fired: Tensor
    """Whether a change past it makes the loss leap, as a detector does."""
    rejected: Tensor
    """Whether it does so through a class of its own. That is plain enough to need no other probe's word."""
    low: Tensor
    high: Tensor
    """Sizes on either side of the threshold."""
    greatest_effect: Tensor
    full_logits: Tensor
    full_rise: Tensor
    """With the change made in full: the logits, and the rise of the loss."""

    def extend(self, more: "_Brackets") -> None:
        for name, values in vars(more).items():
            setattr(self, name, torch.cat([getattr(self, name), values], 1) if name in vars(self) else values)


def _try_fewer(search: Search, gradient: Tensor) -> None:
    """A defence may react to the number of changes too. The best of these starts the local search."""
    corners = torch.where(gradient < 0, search.upper, search.lower)
    units = top(((search.clean - corners) * gradient).sum(1), search.k)[1]
    for power in range(search.k.bit_length()):
        fewer = units[:, : 2**power]
        search.propose(at(corners, fewer), fewer)


def _climb_ladder(search: Search, probes: _Probes, which: slice) -> _Brackets:
    """Find the rung that crosses each probe's threshold. The last dimension below is the rungs."""
    sizes = probes.room.new_tensor([0, *LADDER, 1])
    responses = [probes.measure(search, size, which) for size in sizes[1:-1]]
    full = responses[-1]
    effects = torch.stack([response.effect for response in responses], 2)
    rises = torch.stack([response.rise for response in responses], 2)
    taken_over = torch.stack([probes.taken_over(response) for response in responses], 2)
    like_full = torch.stack([response.looks_like(full.logits) for response in responses], 2)

    expected = (effects / sizes[1:-1]).cummax(2).values[:, :, :-1] * sizes[2:-1]
    leaps = pad(rises[:, :, 1:] > ALARM * expected, (1, 0))
    fired = (taken_over | leaps).cumsum(2) > 0
    effects = effects.masked_fill(fired, 0)

    seen = _Brackets()
    seen.full_logits, seen.full_rise = full.logits, full.rise
    seen.fired, seen.rejected = fired[:, :, -1], taken_over[:, :, -1]
    seen.greatest_effect = effects.amax(2)
    # Under a tiny eps, the last two sizes round to the same grey level.
    distinct = probes.room[:, which].abs() * (1 - LADDER[-2]) * LEVELS > 1
    seen.levels_off = like_full[:, :, -2] & distinct & ~seen.fired & (seen.greatest_effect > 0)
    seen.has_threshold = seen.levels_off | (effects[:, :, -1] < CLEARLY_LESS * seen.greatest_effect)

    last_unlike = torch.arange(1, len(LADDER) + 1, device=sizes.device).where(~like_full, 0).amax(2)
    last_passing = torch.where(seen.levels_off, last_unlike, 1 + effects.argmax(2))
    last_passing = torch.where(seen.fired, (~fired).sum(2), last_passing)
    # A detector may have begun to fire a rung before it showed.
    seen.low = sizes[torch.where(seen.fired, last_passing - 1, last_passing)]
    seen.high = sizes[last_passing + 1]
    return seen


def _bisect(search: Search, probes: _Probes, seen: _Brackets) -> Tensor:
    """The largest size of each probe that gets through."""
    low, high = seen.low, seen.high
    clean_class, full_class = probes.clean_logits.argmax(2), seen.full_logits.argmax(2)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        response = probes.measure(search, middle)
        strong = seen.levels_off | (response.effect >= CLEARLY_LESS * seen.greatest_effect)
        passes_filter = strong & ~response.looks_like(seen.full_logits)
        top_class = response.logits.argmax(2)
        detected = ((top_class == full_class) & (top_class != clean_class)) | (
            response.rise > seen.full_rise / 2
        )
        passes = torch.where(seen.fired, ~detected, passes_filter)
        low, high = middle.where(passes, low), high.where(passes, middle)
    return low


def _end(search: Search, probes: _Probes, seen: _Brackets, size: Tensor, up: bool) -> Tensor:
    """How far every value may go in one direction."""
    side = slice(1, None, 2) if up else slice(0, None, 2)
    size = torch.where(seen.fired, size * (1 - DETECTOR_CLEARANCE), size)
    places = probes.places[:, side]
    thresholds = search.clean.flatten(1).gather(1, places) + (size * probes.room)[:, side]
    return extend_to_image(
        search, places, thresholds, seen.has_threshold[:, side], seen.rejected[:, side], up
    )
