"""Each image's best proposals, on their way to the judge."""

import torch
from torch import Tensor

from fewpixels.search.box import Proposal
from fewpixels.search.job import Job


class Candidates:
    """One row for each image of a stage, on the device.

    `nearest` is the proposal of the highest margin since the image's last success, or else that success.
    On an accelerator several steps pass before the judge is asked. A minimising search meanwhile takes each
    apparent success on trust, and keeps the `sparsest` too. If the judge refuses that, `nearest` is tried.
    """

    def __init__(self, job: Job, rows: Tensor, k: int) -> None:
        self._job = job
        # A near miss on the optimised model, or an exact tie, may be a success on the original.
        self._least_margin = -2 * job.optimised.error - 1e-30
        self.nearest = job.handover.nearest(rows)
        device = self.nearest.device
        self.nearest_margin = (
            job.ledger.convergence.nearest_margin[rows].clamp(max=self._least_margin).to(device)
        )
        self.sparsest = self.nearest
        self.nearest_squares = self.sparsest_squares = (
            job.ledger.squares[rows] if job.budget.unit_type.is_patch else None
        )
        """Of a candidate that is worth judging, if the budget counts patches."""
        self.sparsest_margin = torch.full_like(self.nearest_margin, -torch.inf)
        self._margin_to_beat = torch.full_like(self.nearest_margin, self._least_margin)
        """To be worth judging. It rises with each candidate that the judge refuses."""
        self._judged_goal = job.ledger.goal(rows, k).to(device)
        """The most units that would improve on the image's judged example."""
        self.goal = self._judged_goal
        """The same, but counting the successes that are taken on trust."""
        self.succeeded = torch.zeros_like(self.goal, dtype=torch.bool)

    @property
    def worth_judging(self) -> Tensor:
        return self.nearest_margin > self._margin_to_beat

    @property
    def has_sparser(self) -> Tensor:
        """Where `sparsest` is another candidate than `nearest`."""
        return (self.sparsest_margin > -torch.inf) & (self.sparsest_margin != self.nearest_margin)

    def offer(self, proposal: Proposal, margin: Tensor) -> None:
        examples, changed, squares = proposal
        nearer = (changed <= self._judged_goal) & (margin > self.nearest_margin)
        if not self._job.minimising:
            # A clear success waits for the judge, or a later step's larger change would take its place.
            nearer &= ~(self.worth_judging & (self.nearest_margin > self._job.tolerance))
        self.nearest = _replace_rows(self.nearest, examples, nearer)
        self.nearest_squares = _replace_squares(self.nearest_squares, squares, nearer)
        self.nearest_margin = torch.where(nearer, margin, self.nearest_margin)
        if self._job.minimising:
            self.succeeded = (changed <= self.goal) & (margin > self._margin_to_beat.clamp(min=0))
            self.sparsest = _replace_rows(self.sparsest, examples, self.succeeded)
            self.sparsest_squares = _replace_squares(self.sparsest_squares, squares, self.succeeded)
            self.sparsest_margin = torch.where(self.succeeded, margin, self.sparsest_margin)
            self.goal = torch.where(self.succeeded, (changed - 1).clamp(min=1), self.goal)

    def take_verdicts(self, sparsest_passed: Tensor, passed: Tensor, goal: Tensor) -> None:
        """Go on from what the judge said. The arguments are on the CPU."""
        device = self.nearest.device
        self.nearest = _replace_rows(self.nearest, self.sparsest, sparsest_passed.to(device))
        starts_afresh = passed.to(device)
        if self._job.ledger.judge.random:
            # The refused candidate's margin was luck, so the next need not beat it.
            starts_afresh = starts_afresh | self.worth_judging
        # After a refusal, only a clearer candidate is worth another of the judge's passes.
        self._margin_to_beat = torch.maximum(self._margin_to_beat, self.nearest_margin).masked_fill(
            starts_afresh, self._least_margin
        )
        self.nearest_margin = self.nearest_margin.masked_fill(starts_afresh, -torch.inf)
        self.sparsest_margin = torch.full_like(self.sparsest_margin, -torch.inf)
        self.goal = self._judged_goal = goal.to(device)


def _replace_squares(old: Tensor | None, new: Tensor | None, mask: Tensor) -> Tensor | None:
    return None if old is None or new is None else _replace_rows(old, new, mask)


def _replace_rows(old: Tensor, new: Tensor, mask: Tensor) -> Tensor:
    if mask.is_cpu:
        # Asking is free here, and most steps change few rows or none.
        return old.index_put((mask,), new[mask]) if mask.any() else old
    return torch.where(mask.view(-1, 1, 1), new, old)
