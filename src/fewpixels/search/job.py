"""What stays the same through every stage of one attack on one batch."""

from collections.abc import Callable
from dataclasses import dataclass

from fewpixels.classifier.optimise.recipes import OptimisedModel
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.judge import ROUNDING_CAP, Judge
from fewpixels.search.ledger import Ledger


@dataclass(frozen=True)
class Job:
    batch: Batch
    budget: Budget
    enough: Budget
    """An example within this ends an image's search. Its k is below the budget's when minimising."""
    optimised: OptimisedModel
    judge: Judge
    ledger: Ledger
    on_progress: Callable[[], None]

    @property
    def tolerance(self) -> float:
        return self.optimised.error + ROUNDING_CAP

    @property
    def minimising(self) -> bool:
        return self.enough != self.budget
