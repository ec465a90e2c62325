"""What has been found and spent so far, for each image of a batch."""

from collections import defaultdict

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code


class Ledger:
    """Shared by every stage of one attack. All but `examples` is on the CPU, so reading it never waits."""

    def __init__(self, batch: Batch) -> None:
        self.count = count = len(batch)
        self.examples = batch.images.clone()
        self.found = torch.zeros(count, dtype=torch.bool)
        self.changed = torch.zeros(count, dtype=torch.long)
        self.predicted = torch.full((count,), -1)
        self.passes = torch.zeros(count, dtype=torch.long)
        self.proposed = torch.zeros(count, dtype=torch.bool)
        self.scores_moved = torch.zeros(count, dtype=torch.bool)
        self.blind = torch.zeros(count, dtype=torch.bool)
        """Where gradients were of no use."""
        self.flags: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(count, dtype=torch.bool))
        self.diagnostics: dict[str, Tensor] = {}

    def meets(self, budget: Budget) -> Tensor:
        """Which images have an example of at most the budget's k."""
        return self.found if budget.k is None else self.found & (self.changed <= budget.k)

    def accept(self, rows: Tensor, examples: Tensor, changed: Tensor, predicted: Tensor) -> None:
        """Record examples that the judge has passed."""
        self.examples[rows.to(examples.device)] = examples
        self.found[rows] = True
        self.changed[rows] = changed.cpu()
        self.predicted[rows] = predicted.cpu()

    def withdraw(self, rows: Tensor, clean: Tensor) -> None:
        """Take back examples that did not hold a second time."""
        self.examples[rows.to(clean.device)] = clean
        self.found[rows] = False
        self.changed[rows] = 0
        self.flags[Code.UNSTABLE][rows] = True

    def note(self, rows: Tensor, name: str, values: Tensor) -> None:
        if name not in self.diagnostics:
            self.diagnostics[name] = torch.zeros(self.count, *values.shape[1:], dtype=values.dtype)
        self.diagnostics[name][rows] = values.cpu()
