"""Differential evolution on a few units, for the one-pixel attack and LAA. It needs no gradients."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Annotated

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import AT_ONCE
from fewpixels.core.errors import whole_number
from fewpixels.search.box import by_example
from fewpixels.search.search import Search

# A mutant is built from three members, and competes with a fourth.
LEAST_MEMBERS = 4
Members = Annotated[int, partial(whole_number, least=LEAST_MEMBERS)]
# With fewer generations, mutants are built on the best member, which converges sooner but can stall.
FEW_GENERATIONS = 25
# In one image's population, so that a huge k does not fill the memory.
MOST_GENES = 2**20
# A unit's genes lie in [0, 1]. They are its row, column and channel, and then a colour for each value.
ROW, COLUMN, CHANNEL, COLOURS = range(4)


def population_size(search: Search, most: int, count: int) -> int:
    """The size that suits the passes, for members of `count` units: 400 at 40,000, as for one-pixel."""
    for_passes = min(round(2 * math.sqrt(search.passes.most_left)), search.passes.most_left // 8)
    for_memory = MOST_GENES // (count * (COLOURS + search.clean.shape[1]))
    return max(LEAST_MEMBERS, min(most, for_passes, for_memory))


def random_genes(search: Search, members: int, count: int) -> Tensor:
    """N x members x count x genes: units anywhere that can change, with colours normal about mid-grey."""
    channels, height, width = search.image_shape
    movable_so_far = (search.lower < search.upper).view(-1, channels, height * width).any(1).cumsum(1)
    movable = movable_so_far[:, -1:]
    ranks = (search.random(members * count) * movable).long().clamp(max=movable - 1)
    pixels = torch.searchsorted(movable_so_far, ranks + 1).view(-1, members, count)
    draws = search.random(members, count, 1 + search.clean.shape[1])
    colours = (0.5 + (2 * draws[..., 1:] - 1).erfinv() * math.sqrt(2) * 127 / 255).clamp(0, 1)
    places = (pixels // width + 0.5) / height, (pixels % width + 0.5) / width, draws[..., 0]
    return torch.cat([torch.stack(places, 3), colours], 3)


def evolve(search: Search, genes: Tensor, weight: float, express: Callable[[Tensor], Tensor]) -> None:
    """Go round the population, and replace each member by a mutant a + weight * (b - c) if that is fitter.

    The first round tries the members as they are. `express` turns members' genes into those of their units.
    """
    members, device = genes.shape[1], genes.device
    population = SimpleNamespace(genes=genes, loss=torch.full(genes.shape[:2], torch.inf, device=device))
    from_best = search.passes.most_left < FEW_GENERATIONS * members
    tried = 0
    for _ in search.steps(population):
        first = tried % members
        turn = slice(first, min(members, first + min(AT_ONCE, search.passes.least_left)))
        trial = population.genes[:, turn]
        if tried >= members:
            parents = _three_distinct(search, trial.shape[1], members)
            if from_best:
                parents[0] = population.loss.argmin(1, keepdim=True)
            a, b, c = population.genes[torch.arange(len(trial), device=device).view(-1, 1), parents]
            trial = (a + weight * (b - c)).clamp(0, 1)
        loss = search.propose_many(*_values_and_units(search, express(trial))).loss
        fitter = loss < population.loss[:, turn]
        population.genes[:, turn] = torch.where(fitter[..., None, None], trial, population.genes[:, turn])
        population.loss[:, turn] = torch.minimum(loss, population.loss[:, turn])
        tried += trial.shape[1]


def _three_distinct(search: Search, count: int, members: int) -> Tensor:
    """3 x N x count member numbers. Each is drawn from one member fewer, and skips those drawn before it."""
    a, b, c = (_index(draw, members - taken) for taken, draw in enumerate(search.random(3, count).unbind(1)))
    b = b + (b >= a)
    c = c + (c >= torch.minimum(a, b))
    return torch.stack([a, b, c + (c >= torch.maximum(a, b))])


def _values_and_units(search: Search, genes: Tensor) -> tuple[Tensor, Tensor]:
    """As `propose_many` takes them. A colour runs from the lower to the upper end of its range."""
    channels, height, width = search.image_shape
    plane = _index(genes[..., CHANNEL], search.budget.unit_type.planes(channels))
    units = (plane * height + _index(genes[..., ROW], height)) * width + _index(genes[..., COLUMN], width)
    lower, upper = (
        by_example(search.at(end, units.flatten(1)), units.shape[1]) for end in (search.lower, search.upper)
    )
    return lower.lerp(upper, genes[..., COLOURS:].transpose(2, 3).to(lower.dtype)), units


def _index(share: Tensor, count: int) -> Tensor:
    """From [0, 1] to one of `count` indices."""
    return (share * count).long().clamp(0, count - 1)
