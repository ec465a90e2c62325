"""A reconstruction of LAA: differential evolution on a cluster of pixels in the Otsu target region.

In the style of Du et al., "Local aggregative attack on SAR image classification models", IAEAC 2022, and
built from one sentence in the FSAA paper. The algorithm and its defaults are ours; see docs/baselines.md.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.evolution import CHANNEL, LEAST_MEMBERS, evolve, members_for, random_genes
from fewpixels.core.errors import whole_number
from fewpixels.data.segmentation import segment
from fewpixels.search.search import Search

WEIGHT = 0.5


@dataclass(frozen=True)
class LAA:
    """A reconstruction. A member is a centre, and each unit's offset from it and colour."""

    count: int = 30
    """The units that it changes where k is free. Otherwise it changes k."""
    reach: int = 5
    """The largest offset, in pixels."""
    population: int = 100

    def __post_init__(self) -> None:
        whole_number("count", self.count)
        whole_number("reach", self.reach)
        whole_number("population", self.population, LEAST_MEMBERS)

    def run(self, search: Search) -> None:
        search.confine(segment(search.clean.view(-1, *search.image_shape), "otsu"))
        count = min(search.budget.k or self.count, search.k)
        genes = random_genes(search, members_for(search, self.population, count), 1 + count)
        genes[:, :, 1:, :CHANNEL] = search.random(genes.shape[1], count, CHANNEL)
        window = (2 * self.reach + 1) / genes.new_tensor(search.image_shape[1:])

        def express(genes: Tensor) -> Tensor:
            centre, units = genes[:, :, :1], genes[:, :, 1:]
            places = centre[..., :CHANNEL] + (units[..., :CHANNEL].clamp(1e-3, 0.999) - 0.5) * window
            return torch.cat([places, units[..., CHANNEL:]], 3)

        evolve(search, genes, WEIGHT, express)
