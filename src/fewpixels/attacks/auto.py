"""The default attack: a cascade that needs no tuning."""

from dataclasses import dataclass

from fewpixels.attacks.saif import SAIF
from fewpixels.attacks.sparse_rs import SparseRS
from fewpixels.core.errors import InputError
from fewpixels.engine.search import Search


@dataclass(frozen=True)
class Auto:
    """SAIF, then Sparse-RS on the survivors, since gradients can mislead."""

    gradient_share: float = 0.5
    """SAIF's share of the passes. Sparse-RS gets whatever is left."""

    def __post_init__(self) -> None:
        if not 0 < self.gradient_share < 1:
            raise InputError(f"gradient_share must lie between 0 and 1, not {self.gradient_share!r}.")

    def run(self, search: Search) -> None:
        search.stage(SAIF(), self.gradient_share)
        search.stage(SparseRS())
