"""The one-pixel attack.

Su, Vargas and Sakurai, "One Pixel Attack for Fooling Deep Neural Networks", IEEE TEVC 23(5), 2019.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass

from fewpixels.attacks.common.evolution import Members, evolve, population_size, random_genes
from fewpixels.attacks.common.settings import CheckedSettings, Positive
from fewpixels.search.search import Search


@dataclass(frozen=True)
class OnePixel(CheckedSettings):
    """Differential evolution on the places and colours of k units (Su et al., 2019).

    It needs no gradients.
    """

    population: Members = 400
    """The most members for each image. A short pass limit gets fewer."""
    weight: Positive = 0.5
    """The F of a mutant, a + F * (b - c)."""

    def run(self, search: Search) -> None:
        genes = random_genes(search, population_size(search, self.population, search.k), search.k)
        evolve(search, genes, self.weight, express=lambda genes: genes)
