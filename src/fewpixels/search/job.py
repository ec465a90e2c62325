"""What all stages of one search share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.classifier.optimise.recipes import OptimisedModel
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.judge import ROUNDING_CAP
from fewpixels.search.ledger import Ledger
from fewpixels.search.pacing import Pacing
from fewpixels.voting.model import ByView


class Handover:
    """Where one stage leaves off and the next starts. The judge has seen none of it.

    Images are N x G x U, and `rows` are places in the batch.
    """

    def __init__(self, batch: Batch, budget: Budget) -> None:
        self._clean = budget.by_unit(batch.images)
        self._nearest = self._clean.clone()
        self._drafts: Tensor | None = None
        self._ends: tuple[Tensor, Tensor] | None = None
        self._notes: dict[str, Tensor] = {}

    def nearest(self, rows: Tensor) -> Tensor:
        return self._nearest[rows]

    def drafts(self, rows: Tensor) -> Tensor:
        return (self._clean if self._drafts is None else self._drafts)[rows]

    def ends(self, rows: Tensor) -> tuple[Tensor, Tensor] | None:
        """None until a stage has narrowed them."""
        return None if self._ends is None else (self._ends[0][rows], self._ends[1][rows])

    def notes(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: values[rows] for name, values in self._notes.items()}

    def keep_notes(self, rows: Tensor, notes: dict[str, Tensor]) -> None:
        for name, values in notes.items():
            self._notes.setdefault(name, values.new_zeros(len(self._clean), *values.shape[1:]))[rows] = values

    def keep_nearest(self, rows: Tensor, nearest: Tensor) -> None:
        self._nearest[rows] = nearest

    def keep_drafts(self, rows: Tensor, drafts: Tensor) -> None:
        if self._drafts is None:
            self._drafts = self._clean.clone()
        self._drafts[rows] = drafts

    def keep_ends(self, rows: Tensor, low: Tensor, high: Tensor) -> None:
        if self._ends is None:
            self._ends = torch.zeros_like(self._clean), torch.ones_like(self._clean)
        self._ends[0][rows], self._ends[1][rows] = low, high


@dataclass(frozen=True)
class Job:
    budget: Budget
    down_to: int | None
    """When minimising: an image is done once its example changes so few units. Otherwise any example does."""
    optimised: OptimisedModel
    ledger: Ledger
    handover: Handover
    pacing: Pacing
    on_sync: Callable[[Tensor], None] = lambda done: None
    keeps_diagnostics: bool = True
    by_view: ByView | None = None

    @property
    def minimising(self) -> bool:
        return self.down_to is not None

    @property
    def done(self) -> Tensor:
        """For each image of the batch: whether it needs no better example, or is proved to have none."""
        ledger, most = self.ledger, self.budget.k or torch.inf
        at_fewest = ledger.found & (ledger.changed <= ledger.fewest)
        return ledger.meets(self.down_to or self.budget.k) | at_fewest | (ledger.fewest > most)

    @property
    def tolerance(self) -> float:
        """The margin on the optimised model from which the judge can be expected to agree."""
        return self.optimised.error + ROUNDING_CAP

    @property
    def sure_margin(self) -> float:
        """If the judge refuses a margin above this, rounding cannot explain it."""
        return 0.1 + 64 * torch.finfo(self.optimised.classifier.dtype).eps + 10 * self.optimised.error
