"""Label search: shrink an example that is known to work. It needs only the predicted class.

It starts from an example of any size, and drops moves while the model stays fooled, as SparseEvo does. Where
none can be dropped, a label says nothing about which of two examples is better. So the example is faded until
it barely works: a change that still works at that strength is then a gain, and enough gains free a move.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import nearby
from fewpixels.search.box import at, edited
from fewpixels.search.search import Search

START, DROP, FADE, MOVE = range(4)

# Each try at a first example changes so many times the units of the last.
START_GROWTH = 1.15
# A drop takes this share of the moves at first, and a fade this share of the strength.
FIRST_DROP, FIRST_FADE = 0.2, 0.04
MOST_DROPPED, LEAST_FADE, MOST_FADE = 0.5, 0.01, 0.2
# Both are multiplied by these after a success and after a failure.
BOLDER, DROP_WARIER, FADE_WARIER = 1.4, 0.85, 0.6
# Once moves are dropped singly, this share of the steps try that.
DROP_SHARE = 0.15
# Of the other steps, so many recolour a move, and so many put it near another. The rest put it anywhere.
RECOLOURED_SHARE, NEARBY_SHARE = 0.15, 0.6
# How strongly a step prefers the moves that have been tried least.
PREFERENCE = 1.5


@dataclass(frozen=True)
class LabelSearch:
    """This project's own search on the predicted class alone, at one pass a step. It has no settings."""

    minimises = True

    def run(self, search: Search) -> None:
        known = _Known(search)
        for step in search.steps(known):
            kind = known.next_kind(search)
            held = (known.example != search.clean).any(1)
            # The least is the first to go. An exponential draw, so that the odds follow the weights.
            turn = -search.random(held.shape[1]).log() * (1 + known.tries) ** PREFERENCE
            weakest = turn.masked_fill(~held, torch.inf).argmin(1, keepdim=True)

            trial = _started(search, step)
            for other, example in (
                (DROP, _dropped(search, known, weakest)),
                (FADE, known.example.lerp(search.clean, known.fade.view(-1, 1, 1))),
                (MOVE, _moved(search, known.example, held, weakest)),
            ):
                trial = torch.where((kind == other).view(-1, 1, 1), example, trial)
            search.probe(trial, "cw")
            known.update(search, kind, trial, weakest)
            search.draft = known.example


class _Known:
    """Each image's example, which is the clean image until one is found."""

    def __init__(self, search: Search) -> None:
        self.example = search.draft
        self.tries = torch.zeros_like(self.example[:, 0])
        """How often each move could not be done without."""
        self.drop = torch.full_like(self.tries[:, 0], FIRST_DROP)
        self.fade = torch.full_like(self.drop, FIRST_FADE)
        self._has_slack = torch.ones_like(self.drop, dtype=torch.bool)

    def next_kind(self, search: Search) -> Tensor:
        count = (self.example != search.clean).any(1).sum(1)
        drops = (self.drop * count > 1) | (search.random() < DROP_SHARE)
        kind = torch.where(drops & (count > 1), DROP, torch.where(self._has_slack, FADE, MOVE))
        return kind.where(count > 0, START)

    def update(self, search: Search, kind: Tensor, trial: Tensor, weakest: Tensor) -> None:
        fooled = search.clear
        self.example = torch.where(fooled.view(-1, 1, 1), trial, self.example)
        drop = (self.drop * torch.where(fooled, BOLDER, DROP_WARIER)).clamp(1 / trial.shape[2], MOST_DROPPED)
        fade = (self.fade * torch.where(fooled, BOLDER, FADE_WARIER)).clamp(LEAST_FADE, MOST_FADE)
        self.drop, self.fade = drop.where(kind == DROP, self.drop), fade.where(kind == FADE, self.fade)
        self._has_slack = fooled | (self._has_slack & (kind != FADE))
        self.tries.scatter_add_(1, weakest, (~fooled & (kind != FADE)).to(self.tries.dtype).unsqueeze(1))
        self.tries *= (self.example != search.clean).any(1)


def _started(search: Search, step: int) -> Tensor:
    """More and more random moves; or at every other step, an image of the target class."""
    groups, units = search.clean.shape[1:]
    if search.targeted and step % 2 == 0:
        return search.image_of_target().clamp(search.lower, search.upper)
    uniform = search.random(1 + groups, units)
    chosen = uniform[:, :1] < search.k * START_GROWTH ** min(step, 200) / units
    return torch.where(uniform[:, 1:] < 0.5, search.lower, search.upper).where(chosen, search.clean)


def _dropped(search: Search, known: _Known, weakest: Tensor) -> Tensor:
    """Without the weakest move, or a share of them all. The rest get stronger, to make up for it."""
    change = known.example - search.clean
    several = known.drop * change.any(1).sum(1) > 1
    gone = (search.random(change.shape[2]) < known.drop.where(several, 0).unsqueeze(1)).scatter(
        1, weakest, True
    )
    stronger = torch.where(several, 1 + known.drop, 4).view(-1, 1, 1)
    return (search.clean + stronger * change * ~gone.unsqueeze(1)).clamp(search.lower, search.upper)


def _moved(search: Search, example: Tensor, held: Tensor, weakest: Tensor) -> Tensor:
    """With the weakest move in another colour or place, at the strength that the others have."""
    change = example - search.clean
    room = torch.where(change > 0, search.upper, search.lower) - search.clean
    strength = change.abs().sum((1, 2)) / room.where(change != 0, 0).abs().sum((1, 2)).clamp(min=1e-9)

    uniform = search.random(3 + change.shape[1])
    kind, parent_draw, place_draw = uniform[:, :3].split(1, dim=1)
    recoloured, is_near = kind < RECOLOURED_SHARE, kind > 1 - NEARBY_SHARE
    parent = _draw_from(held, parent_draw).where(~recoloured, weakest)
    anywhere = _draw_from((search.lower < search.upper).any(1), place_draw)
    unit = torch.where(recoloured, weakest, torch.where(is_near, nearby(search, parent), anywhere))

    shade = uniform[:, 3:].unsqueeze(2)
    lower, clean, upper = (at(part, unit) for part in (search.lower, search.clean, search.upper))
    parents_way = (at(change, parent) > 0) ^ (
        recoloured.unsqueeze(1) & (shade == shade.amax(1, keepdim=True))
    )
    up = torch.where((recoloured | is_near).unsqueeze(1), parents_way, lower.lerp(upper, shade) > clean)
    values = clean.lerp(torch.where(up, upper, lower), strength.view(-1, 1, 1))
    return edited(edited(example, weakest, at(search.clean, weakest)), unit, values)


def _draw_from(mask: Tensor, uniform: Tensor) -> Tensor:
    """N x 1: one of the units in each row of the mask."""
    counts = mask.cumsum(1)
    drawn = torch.searchsorted(counts, (uniform * counts[:, -1:]).long(), right=True)
    return drawn.clamp(max=mask.shape[1] - 1)
