"""The first defences that people put before a classifier, each with an attack that knows it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fewpixels as fp
from fewpixels.attacks import LocalSearch, Vertex

LEVEL = 1 / 255
# The pairs that are compared and swapped to leave the median of nine values in the middle.
SORTING_NETWORK = "12 45 78 01 34 67 12 45 78 03 58 47 36 14 25 47 42 64 42"


def median(images: Tensor, centre: float | None = None) -> Tensor:
    """Of each 3 x 3 window, by Paeth's sorting network, which is far quicker than `torch.median`."""
    height, width = images.shape[2:]
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    v = [padded[..., row : row + height, column : column + width] for row in range(3) for column in range(3)]
    if centre is not None:
        v[4] = torch.full_like(images, centre)
    for pair in SORTING_NETWORK.split():
        a, b = map(int, pair)
        v[a], v[b] = v[a].minimum(v[b]), v[a].maximum(v[b])
    return v[4]


def ring_mean(images: Tensor, centre: float | None = None) -> Tensor:
    """Of the 80 pixels around each, so the centre does not count. The default attack tries no such window."""
    padded = F.pad(images, (4, 4, 4, 4), mode="reflect")
    return (padded.unfold(2, 9, 1).sum(4).unfold(3, 9, 1).sum(4) - images) / 80


def jpeg(images: Tensor, step: float) -> Tensor:
    """Rounds the cosine transform of each 8 x 8 block, the fine detail more coarsely."""
    index = torch.arange(8.0, device=images.device)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / 8) / 2
    basis[0] /= math.sqrt(2)
    blocks = images.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    steps = step * (1 + (index[:, None] + index) / 2)
    rounded = (basis @ (blocks - 0.5) @ basis.T / steps).round() * steps
    return (basis.T @ rounded @ basis + 0.5).transpose(3, 4).reshape(images.shape).clamp(0, 1)


class Filtered(nn.Module):
    def __init__(self, network: nn.Module, filter_: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.filter = network, filter_
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.filter(images))


class Rejecting(nn.Module):
    """Adds a last class, which wins where a value is further than `threshold` from the median around it."""

    def __init__(self, network: nn.Module, threshold: float) -> None:
        super().__init__()
        self.network, self.threshold = network, threshold
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        logits, outlier = self.network(images), (images - median(images)).abs().amax((1, 2, 3))
        reject = logits.amax(1) + 200 * (outlier - self.threshold)
        return torch.cat([logits, reject[:, None]], 1)


@dataclass(frozen=True)
class Knowing:
    """The default's two searches, told exactly which values get past the defence."""

    passing: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def run(self, search: fp.Search) -> None:
        if self.passing is not None:
            low, high = self.passing(search.clean.view(-1, *search.image_shape))
            low, high = (low / LEVEL + 0.01).ceil() * LEVEL, (high / LEVEL - 0.01).floor() * LEVEL
            search.narrow(low.view_as(search.clean), high.view_as(search.clean))
        search.stage(Vertex(), 0.5)
        search.stage(LocalSearch())


@dataclass
class _Blocks:
    units: Tensor
    up: Tensor
    loss: Tensor


@dataclass(frozen=True)
class Blocks:
    """Random search over blocks of one colour. Part of a 2 x 3 block survives a 3 x 3 median."""

    rows: int = 2
    columns: int = 3

    def run(self, search: fp.Search) -> None:
        (channels, height, width), area = search.image_shape, self.rows * self.columns
        count, place = search.k // area, torch.arange(area, device=search.clean.device)
        units = search.classes.new_zeros(len(search.clean), count, area)
        up = units.new_zeros(len(units), channels, count, dtype=torch.bool)
        best = _Blocks(units, up, torch.full_like(search.margin, torch.inf))
        for step in search.steps(best):
            row, column, turned, near, *colour = search.random(4 + channels, 1).unbind(1)
            down = torch.where(turned < 0.5, place // self.columns, place % self.columns)
            across = torch.where(turned < 0.5, place % self.columns, place // self.columns)
            # Half of the steps only nudge a block.
            start, near = best.units[:, step % count, :1], (near < 0.5) & (step > 200)
            row = torch.where(near, start // width + (5 * row).long() - 2, (height * row).long())
            column = torch.where(near, start % width + (5 * column).long() - 2, (width * column).long())
            row = row.clamp(min=0).minimum(height - 1 - down[:, -1:])
            column = column.clamp(min=0).minimum(width - 1 - across[:, -1:])
            units, up = best.units.clone(), best.up.clone()
            units[:, step % count] = (row + down) * width + column + across
            up[:, :, step % count] = torch.where(near, up[:, :, step % count], torch.cat(colour, 1) < 0.5)
            flat, ups = units.flatten(1), up.repeat_interleave(area, 2)
            values = torch.where(ups, search.at(search.upper, flat), search.at(search.lower, flat))
            loss = search.propose_many(values[:, None], flat[:, None], "cw").loss[:, 0]
            better = (loss <= best.loss).view(-1, 1, 1)
            best.units, best.up = units.where(better, best.units), up.where(better, best.up)
            best.loss = loss.minimum(best.loss)


@dataclass(frozen=True)
class Defended:
    model: nn.Module
    attack: object
    """The adaptive one."""
    surrogate: nn.Module | None = None
    """What that attack is given, if not the model: the same outputs, with gradients that skip the filter."""


def _around(usual: Callable[..., Tensor], threshold: float) -> Knowing:
    return Knowing(lambda x: (usual(x, 0) - threshold, usual(x, 1) + threshold))


def _between(low: float, high: float) -> Knowing:
    return Knowing(lambda x: (torch.full_like(x, low), torch.full_like(x, high)))


def _skipping(network: nn.Module, filter_: Callable[[Tensor], Tensor]) -> Defended:
    surrogate = Filtered(network, lambda x: filter_(x.detach()) + (x - x.detach()))
    return Defended(Filtered(network, filter_), Knowing(), surrogate)


def despeckle(network: nn.Module, threshold: float, centre: Callable[..., Tensor] = median) -> Defended:
    def replaced(images: Tensor) -> Tensor:
        usual = centre(images)
        return torch.where((images - usual).abs() > threshold, usual, images)

    return Defended(Filtered(network, replaced), _around(centre, threshold))


def despeckle_by_mean(network: nn.Module, threshold: float) -> Defended:
    return despeckle(network, threshold, ring_mean)


def plain_median(network: nn.Module, _: float) -> Defended:
    return Defended(Filtered(network, median), Blocks())


def clipping(network: nn.Module, margin: float) -> Defended:
    return Defended(Filtered(network, lambda x: x.clamp(margin, 1 - margin)), _between(margin, 1 - margin))


def clipping_above(network: nn.Module, level: float) -> Defended:
    return Defended(Filtered(network, lambda x: x.clamp(max=level)), _between(0, level))


def no_extremes(network: nn.Module, margin: float) -> Defended:
    def replaced(images: Tensor) -> Tensor:
        return torch.where((images <= margin) | (images >= 1 - margin), median(images), images)

    return Defended(Filtered(network, replaced), _between(margin, 1 - margin))


def fewer_bits(network: nn.Module, bits: float) -> Defended:
    return _skipping(network, lambda x: (x * (2**bits - 1)).round() / (2**bits - 1))


def detector(network: nn.Module, threshold: float) -> Defended:
    return Defended(Rejecting(network, threshold), _around(median, threshold))


def normalisation(network: nn.Module, deviation: float) -> Defended:
    def normalised(images: Tensor) -> Tensor:
        spread, mean = torch.std_mean(images, (1, 2, 3), keepdim=True)
        return 0.47 + (images - mean) * deviation / spread

    return _skipping(network, normalised)


def jpeg_like(network: nn.Module, step: float) -> Defended:
    return _skipping(network, lambda x: jpeg(x, step))
