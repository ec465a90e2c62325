"""The default attack: a cascade that needs no tuning."""

from dataclasses import dataclass
from typing import ClassVar

from fewpixels.attacks.local_search import LocalSearch
from fewpixels.attacks.vertex import Vertex
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code
from fewpixels.engine.search import Search


@dataclass(frozen=True)
class Auto:
    """Vertex, then a local search from where it came closest, since gradients can mislead."""

    minimises: ClassVar[bool] = True

    gradient_share: float = 0.5
    """Vertex's share of the passes. The local search gets whatever is left."""

    def __post_init__(self) -> None:
        if not 0 < self.gradient_share < 1:
            raise InputError(f"gradient_share must lie between 0 and 1, not {self.gradient_share!r}.")

    def run(self, search: Search) -> None:
        # Either stage may have been cut off while it still gained, so the second half of each is watched.
        search.stage(Vertex(), self.gradient_share, {Code.STILL_RISING: 0.5})
        search.stage(LocalSearch(), watch={Code.STILL_RISING: 0.5, Code.GRADIENTS_MISLEAD: 0})
