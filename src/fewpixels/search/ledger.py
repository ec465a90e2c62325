"""The record of one search: each image's sparsest judged example, its passes and its faults."""

from collections import defaultdict
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.core.judge import Judge
from fewpixels.core.units import Unit
from fewpixels.search.convergence import Convergence

Guide = Literal["gradients", "scores"]
"""What guides a stage of a search of full strength."""


class _Examples(NamedTuple):
    images: Tensor
    changed: Tensor
    predicted: Tensor
    squares: Tensor

    def copy_rows(self, source: "_Examples", rows: Tensor) -> None:
        for ours, theirs in zip(self, source, strict=True):
            ours[rows] = theirs[rows]


class Earlier(NamedTuple):
    """What an earlier search of the same images left. The images are N x C x H x W, on the batch's device."""

    examples: Tensor
    """Each image's sparsest example within the budget, or else the clean image."""
    squares: Tensor
    """Those of the examples, N x H x W."""
    nearest: Tensor
    """As in `Runner.nearest`, within the budget, or else the clean image."""
    passes: Tensor
    """What each image has spent. It counts against the new limit."""
    gradient_passes: Tensor
    score_passes: Tensor
    """Of those, as in `Ledger.effort`."""


class Ledger:
    """One row for each image of a batch. Others read it, and only its own methods write.

    An example gets in only through `submit`, which asks the judge. All but the images is on the CPU, so
    reading never waits for the device.
    """

    def __init__(self, batch: Batch, judge: Judge, unit: Unit) -> None:
        count = len(batch)
        self.batch, self.judge = batch, judge
        self.found = torch.zeros(count, dtype=torch.bool)
        self.found_at = torch.zeros(count, dtype=torch.long)
        """The pass of the last success."""
        self.examples = batch.images.clone()
        self.changed = torch.zeros(count, dtype=torch.long)
        self.predicted = torch.full((count,), -1)
        self.squares = torch.zeros_like(batch.images[:, 0], dtype=torch.bool)
        """Of each example, if the budget counts patches."""
        self._sparsest = _Examples(self.examples, self.changed, self.predicted, self.squares)
        self._previous = _Examples(*(column.clone() for column in self._sparsest))
        """The example before the sparsest, or the clean image."""
        self.passes = torch.zeros(count, dtype=torch.long)
        self.effort: dict[Guide, Tensor] = {"gradients": self.passes.clone(), "scores": self.passes.clone()}
        """Of the passes, those that a search of full strength spent."""
        self.earning = {guide: torch.zeros(count) for guide in self.effort}
        """The share of the clean margin that a pass has closed, on average."""
        self.proposed = torch.zeros(count, dtype=torch.bool)
        self.scores_moved = torch.zeros(count, dtype=torch.bool)
        self.gradients_failed = torch.zeros(count, dtype=torch.bool)
        self.flags: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(count, dtype=torch.bool))
        self.diagnostics: dict[str, Tensor] = {}
        self.convergence = Convergence(count)
        radius = torch.zeros(count, dtype=torch.long) if batch.radius is None else batch.radius.cpu()
        self.fewest = radius // unit.area + 1
        """No example changes fewer units."""

    def resume(self, earlier: Earlier, budget: Budget) -> None:
        """Before the search. The examples go to the judge again."""
        self.passes = earlier.passes.clone()
        self.effort = {"gradients": earlier.gradient_passes.clone(), "scores": earlier.score_passes.clone()}
        rows = (earlier.examples != self.batch.images).flatten(1).any(1).nonzero().squeeze(1).cpu()
        if len(rows):
            self.submit(rows, earlier.examples[rows], budget, earlier.squares[rows])

    def meets(self, k: int | None) -> Tensor:
        """Which images have an example of at most k units."""
        return self.found if k is None else self.found & (self.changed <= k)

    def goal(self, rows: Tensor, k: int) -> Tensor:
        """The most units that an example may change, if it is to improve on the one here."""
        return torch.where(self.found[rows], self.changed[rows] - 1, k).clamp(1, k)

    def submit(self, rows: Tensor, candidates: Tensor, budget: Budget, squares: Tensor | None) -> Tensor:
        """Have the judge decide on one candidate for each row, and record the successes. Returns which."""
        batch = self.batch.select(rows)
        candidates = candidates.view_as(batch.images)
        success, predicted = self.judge.decide(batch, candidates, budget, squares)
        changed = budget.count(batch.images, candidates, squares)[success].cpu()
        passed = success.cpu()
        rows = rows[passed]
        self.convergence.note_success(rows, self.passes[rows], before=self.changed[rows], after=changed)
        self._previous.copy_rows(self._sparsest, rows)
        self.found[rows] = True
        self.found_at[rows] = self.passes[rows]
        self.examples[rows] = candidates[success]
        if squares is not None:
            self.squares[rows] = squares[success]
        self.changed[rows] = changed
        self.predicted[rows] = predicted[success].cpu()
        return passed

    def record_steps(
        self, rows: Tensor, passes: Tensor, proposed: bool, scores_moved: Tensor, gradients_failed: Tensor
    ) -> None:
        self.passes[rows] = passes
        self.proposed[rows] |= proposed
        self.scores_moved[rows] |= scores_moved
        self.gradients_failed[rows] |= gradients_failed

    def record_effort(self, guide: Guide, rows: Tensor, passes: Tensor, earned: Tensor) -> None:
        self.effort[guide][rows] += passes
        weight = passes / self.effort[guide][rows].clamp(min=1)
        self.earning[guide][rows] = self.earning[guide][rows].lerp(earned / passes.clamp(min=1), weight)

    def record_diagnostic(self, name: str, rows: Tensor, values: Tensor) -> None:
        if name not in self.diagnostics:
            self.diagnostics[name] = torch.zeros(len(self.batch), *values.shape[1:], dtype=values.dtype)
        self.diagnostics[name][rows] = values.cpu()

    def flag(self, code: Code, rows: Tensor, where: Tensor | bool = True) -> None:
        self.flags[code][rows] |= where

    def close(self) -> None:
        """Classify every example once more, in another batch, and withdraw those that do not hold.

        That catches randomness and state in the model which the health check did not meet.
        """
        rows = self.found.nonzero().squeeze(1)
        while len(rows) and not self.judge.random:
            predicted = self.judge.predict(self.examples[rows])
            rows = rows[~self.batch.select(rows).is_goal(predicted).cpu()]
            self._withdraw(rows)
            rows = rows[self.found[rows]]
        # These say why an image may be unbroken.
        for code in (Code.ONE_UNIT_ONLY, Code.NOT_EXHAUSTED):
            self.flags[code] &= ~self.found

    def _withdraw(self, rows: Tensor) -> None:
        """The previous example takes its place."""
        self._sparsest.copy_rows(self._previous, rows)
        self._previous.images[rows] = self.batch.images[rows]
        self._previous.changed[rows] = 0
        self.found[rows] = self.changed[rows] > 0
        self.flag(Code.UNSTABLE, rows)
