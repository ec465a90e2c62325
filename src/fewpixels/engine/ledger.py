"""What has been found and spent so far, for each image of a batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code


@dataclass(frozen=True)
class _Watch:
    code: Code
    start: Tensor
    end: Tensor
    before: Tensor
    after: Tensor
    """The units changed by the example known at `start` and at `end` passes, or 0."""


class Ledger:
    """Shared by every stage of one attack. All but its images is on the CPU, so reading it never waits."""

    def __init__(self, batch: Batch) -> None:
        self.count = count = len(batch)
        self.examples = batch.images.clone()
        self.nearest = batch.images.clone()
        """Where the last stage came closest, for the next to start from. The judge has not seen it."""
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
        self._watches: list[_Watch] = []
        self._default_watch = False
        self._drafts: Tensor | None = None
        self._clean = batch.images
        self._reserve = self.examples.clone(), self.changed.clone(), self.predicted.clone()
        """The example before the sparsest, with its count and class; or the clean image."""

    def meets(self, budget: Budget) -> Tensor:
        """Which images have an example of at most the budget's k."""
        return self.found if budget.k is None else self.found & (self.changed <= budget.k)

    def accept(self, rows: Tensor, examples: Tensor, changed: Tensor, predicted: Tensor) -> None:
        """Record examples that the judge has passed."""
        for reserve, current in zip(self._reserve, self._current, strict=True):
            reserve[rows] = current[rows]
        self.examples[rows] = examples
        self.found[rows] = True
        self.changed[rows] = changed.cpu()
        self.predicted[rows] = predicted.cpu()
        for watch in self._watches:
            passes, changed = self.passes[rows], self.changed[rows]
            watch.before[rows] = torch.where(passes <= watch.start[rows], changed, watch.before[rows])
            watch.after[rows] = torch.where(passes <= watch.end[rows], changed, watch.after[rows])

    def keep_drafts(self, rows: Tensor, drafts: Tensor) -> None:
        if self._drafts is None:
            self._drafts = self._clean.clone()
        self._drafts[rows] = drafts

    def draft_of(self, rows: Tensor) -> Tensor:
        """The judged example, or else the last stage's draft, or else the clean image."""
        if self._drafts is None:
            return self.examples[rows]
        found = self.found[rows].to(self._drafts.device).view(-1, 1, 1, 1)
        return torch.where(found, self.examples[rows], self._drafts[rows])

    def watch_by_default(self, passes: int) -> None:
        """Report late gains of a search that minimises, unless it has stages, which know best."""
        limit = torch.full_like(self.passes, passes)
        self.watch(Code.STILL_RISING, torch.arange(self.count), limit // 2, limit)
        self._default_watch = True

    def drop_default_watch(self) -> None:
        if self._default_watch:
            self._watches, self._default_watch = [], False

    def watch(self, code: Code, rows: Tensor, start: Tensor, end: Tensor) -> None:
        """Set apart what these images gain between two counts of their passes."""
        start, end = (torch.zeros_like(self.passes).index_put_((rows,), passes) for passes in (start, end))
        self._watches.append(_Watch(code, start, end, self.changed.clone(), self.changed.clone()))

    def gains(self, ks: Sequence[int | None]) -> dict[Code, Tensor]:
        """For each k, how many images came within it under a code's watch.

        Those without gradients are left out, since they have a finding of their own.
        """
        most = torch.tensor([[torch.inf if k is None else k] for k in ks])
        gained: dict[Code, Tensor] = {}
        for watch in self._watches:
            was, now = ((changed > 0) & (changed <= most) for changed in (watch.before, watch.after))
            counts = (now & ~was & self.found & ~self.blind).sum(1)
            gained[watch.code] = gained.get(watch.code, 0) + counts
        return gained

    def withdraw(self, rows: Tensor) -> None:
        """Take back examples that did not hold a second time. The ones before them take their place."""
        for reserve, current in zip(self._reserve, self._current, strict=True):
            current[rows] = reserve[rows]
        self._reserve[0][rows], self._reserve[1][rows] = self._clean[rows], 0
        self.found[rows] = self.changed[rows] > 0
        self.flags[Code.UNSTABLE][rows] = True

    @property
    def _current(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.examples, self.changed, self.predicted

    def note(self, rows: Tensor, name: str, values: Tensor) -> None:
        if name not in self.diagnostics:
            self.diagnostics[name] = torch.zeros(self.count, *values.shape[1:], dtype=values.dtype)
        self.diagnostics[name][rows] = values.cpu()
