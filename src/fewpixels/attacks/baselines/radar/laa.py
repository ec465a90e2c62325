"""A reconstruction of LAA.

In the style of Du et al., "Local aggregative attack on SAR image classification models", IAEAC 2022, and
built from one sentence in the FSAA paper. The algorithm and its defaults are ours; see
docs/reference/baselines.md.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.evolution import CHANNEL, Members, evolve, population_size, random_genes
from fewpixels.attacks.common.settings import CheckedSettings, Count
from fewpixels.data.segmentation import segment
from fewpixels.search.search import Search


@dataclass(frozen=True)
class LAA(CheckedSettings):
    """Differential evolution on a cluster of pixels in a radar chip's Otsu region. It needs no gradients.

    This is a reconstruction in the style of Du et al. (2022), and not their algorithm.
    """

    count: Count = 30
    """The units that it changes if `k` is None. Otherwise it changes k."""
    reach: Count = 5
    """The largest offset from the cluster's centre, in pixels."""
    population: Members = 100
    """The most members for each image. A short pass limit gets fewer."""

    def run(self, search: Search) -> None:
        search.confine(segment(search.clean.view(-1, *search.image_shape), "otsu"))
        count = min(search.budget.k or self.count, search.k)
        # A member is a centre, and then its units. Their row and column are within a window on that centre.
        members = population_size(search, self.population, count)
        genes = random_genes(search, members, 1 + count)
        genes[:, :, 1:, :CHANNEL] = search.random(members, count, CHANNEL)
        window = (2 * self.reach + 1) / genes.new_tensor(search.image_shape[1:])

        def express(genes: Tensor) -> Tensor:
            centre, units = genes[:, :, :1], genes[:, :, 1:]
            offsets = (units[..., :CHANNEL].clamp(1e-3, 0.999) - 0.5) * window
            return torch.cat([centre[..., :CHANNEL] + offsets, units[..., CHANNEL:]], 3)

        evolve(search, genes, weight=0.5, express=express)
