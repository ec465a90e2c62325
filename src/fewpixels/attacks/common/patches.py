"""What the searches for patches share."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.search.search import Search


def refuse_patches(name: str, budget: Budget) -> None:
    """For a method that changes scattered units."""
    if budget.unit_type.is_patch:
        raise InputError(f"{name} does not support patches. Use auto or sparse-rs, or count pixels.")


class Patches(NamedTuple):
    """Up to m squares of side n for each image. A square keeps its pattern when it moves."""

    places: Tensor
    """N x m: the top left pixel of each."""
    amounts: Tensor
    """N x G x m x n^2: how far each value goes towards the lower of `search.ends`, at -1, or the upper, at 1.

    Where a defence has narrowed those, -2 and 2 are the ends of the whole box.
    """
    held: Tensor
    """Bool, N x m: the columns in use."""

    def where(self, images: Tensor, other: "Patches") -> "Patches":
        """These for some images, and the others for the rest."""
        pairs = zip(self, other, strict=True)
        return Patches(
            *(ours.where(images.view(-1, *[1] * (ours.ndim - 1)), theirs) for ours, theirs in pairs)
        )

    def proposal(self, search: Search) -> tuple[Tensor, Tensor]:
        """Whole images, and the mask of their squares. Where two overlap, the higher value holds."""
        count, groups, size = search.clean.shape
        # Columns that are not in use go to a spare pixel.
        pixels = pixels_of(search, self.places).masked_fill(~self.held.unsqueeze(2), size)
        amounts = search.clean.new_zeros(count, groups, size + 1).scatter_reduce_(
            2,
            pixels.view(count, 1, -1).expand(-1, groups, -1),
            self.amounts.flatten(2),
            "amax",
            include_self=False,
        )[:, :, :size]
        (low, high), up, reach = search.ends, amounts > 0, amounts.abs()
        images = search.clean.lerp(torch.where(up, high, low), reach.clamp(max=1))
        images = images.lerp(torch.where(up, search.upper, search.lower), (reach - 1).clamp(min=0))
        squares = self.held.new_zeros(count, size + 1).scatter_(1, pixels[:, :, 0], True)
        return images, squares[:, :size].unflatten(1, search.image_shape[1:])


def pixels_of(search: Search, places: Tensor) -> Tensor:
    """N x m x n^2: the pixels of the squares at these places."""
    steps = torch.arange(search.budget.unit_type.side, device=places.device)
    return places.unsqueeze(2) + (steps.unsqueeze(1) * search.image_shape[2] + steps).flatten()


def within(search: Search, images: Tensor, places: Tensor) -> Tensor:
    """N x G x m x n^2: the values of N x G x U images in the squares at these places."""
    return torch.unflatten(search.at(images, pixels_of(search, places).flatten(1)), 2, (places.shape[1], -1))


def by_place(search: Search, values: Tensor) -> Tensor:
    """From a value for each of N x U pixels to its sum over each square; 0 where none fits."""
    unit, (height, width) = search.budget.unit_type, search.image_shape[1:]
    sums = unit.summed(values.unflatten(1, (height, width)))
    sums[:, height - unit.side + 1 :] = 0
    sums[:, :, width - unit.side + 1 :] = 0
    return sums.flatten(1)


def room(search: Search) -> Tensor:
    """N x U: how many pixels a square at each place can change."""
    return by_place(search, (search.lower < search.upper).any(1).float())


def drawn_places(weights: Tensor, uniform: Tensor) -> Tensor:
    """N x m places, with chances in proportion to their N x U weights, of which some are above 0."""
    # In whole numbers, since a GPU's sum of floats need not stay level over a weight of 0.
    cumulative = (weights / weights.amax(1, keepdim=True) * 2**20).ceil().long().cumsum(1)
    total = cumulative[:, -1:]
    return torch.searchsorted(cumulative, (uniform * total).long().minimum(total - 1), right=True)


def shifted(search: Search, places: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Each square stops at the image's edge."""
    side, (height, width) = search.budget.unit_type.side, search.image_shape[1:]
    rows = (places // width + down).clamp(0, height - side)
    return rows * width + (places % width + across).clamp(0, width - side)


def moved_at_random(search: Search, places: Tensor, reach: Tensor | int) -> Tensor:
    """By up to `reach` pixels along each side."""
    down, across = ((search.random(2) * (2 * reach + 1)).long() - reach).split(1, dim=1)
    return shifted(search, places, down, across)


def random_signs(search: Search, *shape: int) -> Tensor:
    """N x G x shape amounts at the ends."""
    return (search.random(search.clean.shape[1], *shape) < 0.5).to(search.clean.dtype) * 2 - 1
