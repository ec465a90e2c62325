"""The one-pixel attack: differential evolution on the places and colours of k units.

Su, Vargas and Sakurai, "One Pixel Attack for Fooling Deep Neural Networks", IEEE TEVC 23(5), 2019.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass

from fewpixels.attacks.common.evolution import LEAST_MEMBERS, evolve, members_for, random_genes
from fewpixels.core.errors import positive_number, whole_number
from fewpixels.search.search import Search


@dataclass(frozen=True)
class OnePixel:
    population: int = 400
    """At most: a short pass limit gets a smaller one."""
    weight: float = 0.5
    """Of the difference of two members, which is added to a third."""

    def __post_init__(self) -> None:
        whole_number("population", self.population, LEAST_MEMBERS)
        positive_number("weight", self.weight)

    def run(self, search: Search) -> None:
        genes = random_genes(search, members_for(search, self.population, search.k), search.k)
        evolve(search, genes, self.weight, lambda genes: genes)
