"""The default attack: a cascade that needs no tuning."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.auto.local_search import LocalSearch
from fewpixels.attacks.auto.size_search import SizeSearch
from fewpixels.attacks.auto.vertex import STEP_PASSES, Vertex
from fewpixels.attacks.common.moves import is_narrowed
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code
from fewpixels.search.search import Search

# The size search runs if it fits into this share of the passes left, or into all of them if Vertex gave up.
SIZE_SHARE = 0.4
# With fewer passes, a new start would cost more than the size search can gain.
LEAST_PASSES_TO_GIVE_UP = 300


@dataclass(frozen=True)
class Auto:
    """The default: Vertex, a search for the size of change that gets past a filter, and a local search.

    The last starts where the others came closest, and uses no gradients, since they can mislead.
    """

    minimises = True
    anytime = True

    gradient_share: float = 0.5
    """Vertex's share of the passes. The local search gets whatever is left."""

    def __post_init__(self) -> None:
        if not 0 < self.gradient_share < 1:
            raise InputError(f"gradient_share must lie between 0 and 1, not {self.gradient_share!r}.")

    def run(self, search: Search) -> None:
        # Any stage may be cut off while it still gains, so what falls in its second half is noted.
        late = {Code.STILL_RISING: 0.5}

        vertex = Vertex(give_up=search.passes.most_left >= LEAST_PASSES_TO_GIVE_UP)
        search.stage(vertex, self.gradient_share, late, effort="gradients")

        search.stage(SizeSearch(), torch.where(self._gave_up(search), 1, SIZE_SHARE), effort="scores")

        # Vertex gets a second turn where it now knows a defence's threshold, or left its first early.
        again = is_narrowed(search) | self._gave_up(search)
        search.stage(Vertex(), torch.where(again, self.gradient_share, 0), late, effort="gradients")

        # Whatever falls from here on was missed by the gradients.
        search.stage(LocalSearch(), watch=late | {Code.GRADIENTS_MISLEAD: 0}, effort="scores")

    def _gave_up(self, search: Search) -> Tensor:
        """Per image: whether much of Vertex's share is unspent."""
        spent = search.passes.spent
        return spent + STEP_PASSES < self.gradient_share * (spent + search.passes.left)
