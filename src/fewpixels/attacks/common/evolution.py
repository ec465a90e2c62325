"""Differential evolution on a few units, for the one-pixel attack and LAA. It needs no gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import AT_ONCE
from fewpixels.search.active import by_example
from fewpixels.search.search import Search

# A mutant is a base member plus a share of the difference of two more.
LEAST_MEMBERS = 4
# With fewer generations, that base is the best member, which converges sooner but can stall.
FEW_GENERATIONS = 25
# In one image's population, so that a huge k does not fill the memory.
MOST_GENES = 2**20
# A unit's genes lie in [0, 1]. They are these, and then a colour for each of its values.
ROW, COLUMN, CHANNEL, COLOURS = range(4)


@dataclass
class _Population:
    genes: Tensor
    """N x members x any x genes."""
    loss: Tensor


def members_for(search: Search, most: int, count: int) -> int:
    """The population that suits the passes: 400 for 40,000 of them, as in the one-pixel paper."""
    fitting = min(round(2 * math.sqrt(search.most_passes)), search.most_passes // 8)
    return max(LEAST_MEMBERS, min(most, fitting, MOST_GENES // (count * (COLOURS + search.clean.shape[1]))))


def random_genes(search: Search, members: int, count: int) -> Tensor:
    """`count` units for each member: anywhere that can change, and with colours normal about mid-grey."""
    channels, height, width = search.image_shape
    totals = (search.lower < search.upper).view(-1, channels, height * width).any(1).cumsum(1)
    ranks = (search.random(members * count) * totals[:, -1:]).long().clamp(max=totals[:, -1:] - 1)
    pixels = torch.searchsorted(totals, ranks + 1).view(-1, members, count)
    draws = search.random(members, count, 1 + search.clean.shape[1])
    colours = (0.5 + (2 * draws[..., 1:] - 1).erfinv() * math.sqrt(2) * 127 / 255).clamp(0, 1)
    places = (pixels // width + 0.5) / height, (pixels % width + 0.5) / width, draws[..., 0]
    return torch.cat([torch.stack(places, 3), colours], 3)


def evolve(search: Search, genes: Tensor, weight: float, express: Callable[[Tensor], Tensor]) -> None:
    """`express` turns members' genes into those of their units. A mutant replaces a member that it beats."""
    members, device = genes.shape[1], genes.device
    it, tried = _Population(genes, torch.full(genes.shape[:2], torch.inf, device=device)), 0
    from_best = search.most_passes < FEW_GENERATIONS * members
    for _ in search.steps(it):
        first = tried % members
        places = slice(first, min(members, first + min(AT_ONCE, search.passes_left)))
        trial = it.genes[:, places]
        if tried >= members:
            picks = _three_distinct(search, trial.shape[1], members)
            if from_best:
                picks[0] = it.loss.argmin(1, keepdim=True)
            base, one, other = it.genes[torch.arange(len(trial), device=device).view(-1, 1), picks]
            trial = (base + weight * (one - other)).clamp(0, 1)
        loss = search.propose_many(*_edits(search, express(trial))).loss
        better = loss < it.loss[:, places]
        it.genes[:, places] = torch.where(better[..., None, None], trial, it.genes[:, places])
        it.loss[:, places] = torch.minimum(loss, it.loss[:, places])
        tried += trial.shape[1]


def _three_distinct(search: Search, count: int, members: int) -> Tensor:
    """3 x N x count member numbers."""
    a, b, c = (_whole(draw, members - taken) for taken, draw in enumerate(search.random(3, count).unbind(1)))
    b = b + (b >= a)
    c = c + (c >= torch.minimum(a, b))
    return torch.stack([a, b, c + (c >= torch.maximum(a, b))])


def _edits(search: Search, genes: Tensor) -> tuple[Tensor, Tensor]:
    """Values and units for `propose_many`. A colour runs from the lower to the upper end of its range."""
    channels, height, width = search.image_shape
    plane = _whole(genes[..., CHANNEL], search.budget.unit_type.planes(channels))
    units = (plane * height + _whole(genes[..., ROW], height)) * width + _whole(genes[..., COLUMN], width)
    lower, upper = (
        by_example(search.at(end, units.flatten(1)), units.shape[1]) for end in (search.lower, search.upper)
    )
    return lower.lerp(upper, genes[..., COLOURS:].transpose(2, 3).to(lower.dtype)), units


def _whole(share: Tensor, count: int) -> Tensor:
    return (share * count).long().clamp(0, count - 1)
