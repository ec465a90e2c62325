"""What has been found and spent so far, for each image of a batch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code

Way = Literal["gradients", "scores"]
"""What guides a stage of a search of full strength."""


@dataclass(frozen=True)
class _Success:
    rows: Tensor
    before: Tensor
    after: Tensor
    """The units changed by the previous example, or 0, and by this one."""
    watched: dict[Code, Tensor]


class Ledger:
    """Shared by every stage of one attack. All but its images is on the CPU, so reading it never waits."""

    def __init__(self, batch: Batch) -> None:
        self.count = count = len(batch)
        self.examples = batch.images.clone()
        self.nearest = batch.images.clone()
        """Where the search came closest, for the next stage to start from. The judge has not seen it."""
        self.nearest_margin = torch.full((count,), -torch.inf)
        self.clean_margin = torch.full((count,), torch.nan)
        self.ends: tuple[Tensor, Tensor] | None = None
        """The lowest and highest image that a stage has found worth trying, if not the whole box."""
        self.found = torch.zeros(count, dtype=torch.bool)
        self.changed = torch.zeros(count, dtype=torch.long)
        self.predicted = torch.full((count,), -1)
        self.passes = torch.zeros(count, dtype=torch.long)
        self.effort: dict[Way, Tensor] = {"gradients": self.passes.clone(), "scores": self.passes.clone()}
        """Of the passes, those that a search of full strength spent."""
        self.proposed = torch.zeros(count, dtype=torch.bool)
        self.scores_moved = torch.zeros(count, dtype=torch.bool)
        self.blind = torch.zeros(count, dtype=torch.bool)
        """Where gradients were of no use."""
        self.flags: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(count, dtype=torch.bool))
        self.diagnostics: dict[str, Tensor] = {}
        self._watched_from: dict[Code, Tensor] = {}
        self._successes: list[_Success] = []
        self._progress: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(count))
        """By how much the lead has risen under each watch, since the last success."""
        self._drafts: Tensor | None = None
        self._clean = batch.images
        self._reserve = self.examples.clone(), self.changed.clone(), self.predicted.clone()
        """The example before the sparsest, with its count and class; or the clean image."""

    def meets(self, budget: Budget) -> Tensor:
        """Which images have an example of at most the budget's k."""
        return self.found if budget.k is None else self.found & (self.changed <= budget.k)

    def accept(self, rows: Tensor, examples: Tensor, changed: Tensor, predicted: Tensor) -> None:
        """Record examples that the judge has passed."""
        watched = {code: self.passes[rows] > start[rows] for code, start in self._watched_from.items()}
        self._successes.append(_Success(rows, self.changed[rows], changed.cpu(), watched))
        for reserve, current in zip(self._reserve, self._current, strict=True):
            reserve[rows] = current[rows]
        self.examples[rows] = examples
        self.found[rows] = True
        self.changed[rows] = changed.cpu()
        self.predicted[rows] = predicted.cpu()
        for progress in self._progress.values():
            progress[rows] = 0

    def approach(self, rows: Tensor, margin: Tensor) -> None:
        """Record the lead of each image's nearest miss."""
        for code, start in self._watched_from.items():
            progress = (margin - self.nearest_margin[rows]).nan_to_num(0, 0, 0).clamp(min=0)
            self._progress[code][rows] += progress.where(self.passes[rows] > start[rows], 0)
        self.nearest_margin[rows] = margin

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

    def watch(self, shares: Mapping[Code, float], rows: Tensor, limit: Tensor) -> None:
        """In place of any earlier watch: mark what these images gain after a share of their next passes."""
        self._watched_from = {
            code: self.passes.index_add(0, rows, (limit * share).long()) for code, share in shares.items()
        }

    def fell_under(self, code: Code, ks: Sequence[int | None]) -> Tensor:
        """Images x ks: whether the first example within that k came while `code` was watched."""
        most = _as_row(ks)
        marked = torch.zeros(self.count, len(ks), dtype=torch.bool)
        for each in self._successes:
            if code in each.watched:
                first = _within(each.after, most) & ~_within(each.before, most)
                marked[each.rows] |= first & each.watched[code].unsqueeze(1)
        return marked & _within(self.changed, most)

    def closing_in(self, ks: Sequence[int | None]) -> Tensor:
        """Images x ks: whether as much late progress again would give the first example within that k."""
        closing = self._progress[Code.STILL_RISING] > self.nearest_margin.abs()
        return self._working_at(ks) & closing.unsqueeze(1)

    def margin_closed(self, ks: Sequence[int | None]) -> tuple[Tensor, Tensor]:
        """Images x ks: the share of the clean margin that is closed, and that was closed without gradients.

        The first is 1 where it is not known.
        """
        closed = (1 - self.nearest_margin / self.clean_margin).nan_to_num(1, 1, 1)
        by_scores = (self._progress[Code.GRADIENTS_MISLEAD] / -self.clean_margin).nan_to_num(0, 0, 0)
        return closed.unsqueeze(1).expand(-1, len(ks)), by_scores.unsqueeze(1).where(self._working_at(ks), 0)

    def _working_at(self, ks: Sequence[int | None]) -> Tensor:
        """After a success, the search works on an example with one unit less."""
        most = _as_row(ks)
        return torch.where(self.found.unsqueeze(1), self.changed.unsqueeze(1) - 1 == most, most == most.max())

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


def _as_row(ks: Sequence[int | None]) -> Tensor:
    return torch.tensor([[torch.inf if k is None else k for k in ks]], dtype=torch.float64)


def _within(changed: Tensor, most: Tensor) -> Tensor:
    return (changed.unsqueeze(1) > 0) & (changed.unsqueeze(1) <= most)
