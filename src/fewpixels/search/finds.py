"""Each image's best proposals, on their way to the judge."""

import torch
from torch import Tensor

from fewpixels.core.findings import Code
from fewpixels.search.job import Job


class Finds:
    """One row for each image still under attack, on the device. Only `judge` waits for it.

    On an accelerator several steps pass between judgings. A minimising search then keeps its sparsest find
    beside its clearest, which stands in if the judge refuses the other.
    """

    def __init__(self, job: Job, rows: Tensor, k: int) -> None:
        self._job, self._k = job, k
        self.nearest = job.budget.by_unit(job.ledger.nearest[rows.to(job.ledger.nearest.device)])
        """The proposal of the highest lead since the last success, or else that success."""
        # A near miss on the copy, or an exact tie, may be a success on the original.
        self._first_bar = -2 * job.optimised.error - 1e-30
        self.nearest_margin = (
            job.ledger.nearest_margin[rows].clamp(max=self._first_bar).to(self.nearest.device)
        )
        self.sparsest, self.sparsest_margin = self.nearest, torch.full_like(self.nearest_margin, -torch.inf)
        self.bar = torch.full_like(self.nearest_margin, self._first_bar)
        """The lead that a find must beat to be worth judging."""
        self.goal = self._judged_goal = self.judged_goal(rows).to(self.nearest.device)
        self.succeeded = torch.zeros_like(self.goal, dtype=torch.bool)
        """Whether the last proposal looks like a success that a sparser one should follow."""

    def judged_goal(self, rows: Tensor) -> Tensor:
        """On the CPU: the most units that an example may change, if it is to improve on the ledger's."""
        ledger = self._job.ledger
        return torch.where(ledger.found[rows], ledger.changed[rows] - 1, self._k).clamp(1, self._k)

    @property
    def waiting(self) -> Tensor:
        return self.nearest_margin > self.bar

    def offer(self, examples: Tensor, margin: Tensor, changed: Tensor) -> None:
        nearer = (changed <= self._judged_goal) & (margin > self.nearest_margin)
        if not self._job.minimising:
            # A clear find waits for the judge, or a later step's larger change would take its place.
            nearer &= ~(self.waiting & (self.nearest_margin > self._job.tolerance))
        self.nearest = _where(nearer, examples, self.nearest)
        self.nearest_margin = torch.where(nearer, margin, self.nearest_margin)
        if self._job.minimising:
            self.succeeded = (changed <= self.goal) & (margin > self.bar.clamp(min=0))
            self.sparsest = _where(self.succeeded, examples, self.sparsest)
            self.sparsest_margin = torch.where(self.succeeded, margin, self.sparsest_margin)
            self.goal = torch.where(self.succeeded, (changed - 1).clamp(min=1), self.goal)

    def judge(self, rows: Tensor, waiting: Tensor) -> Tensor:
        """Enter the finds that hold in the ledger, and return which did. The rest stay in the search."""
        apart = (self.sparsest_margin > -torch.inf) & (self.sparsest_margin != self.nearest_margin)
        passed = self._decide(rows, apart.cpu(), self.sparsest, self.sparsest_margin)
        self.nearest = _where(passed.to(apart.device), self.sparsest, self.nearest)
        passed |= self._decide(rows, waiting & ~passed, self.nearest, self.nearest_margin)

        again = passed.to(apart.device) | (self.waiting & self._job.judge.random)
        # After a refusal, only a clearer find is worth another of the judge's passes.
        self.bar = torch.maximum(self.bar, self.nearest_margin).masked_fill(again, self._first_bar)
        self.nearest_margin = self.nearest_margin.masked_fill(again, -torch.inf)
        self.sparsest_margin = torch.full_like(self.sparsest_margin, -torch.inf)
        self.goal = self._judged_goal = self.judged_goal(rows).to(apart.device)
        return passed

    def _decide(self, rows: Tensor, among: Tensor, examples: Tensor, margin: Tensor) -> Tensor:
        """Which of the examples in the CPU mask `among` the judge passes."""
        job, passed = self._job, torch.zeros_like(among)
        if among.any():
            batch, places = job.batch.select(rows[among]), among.to(examples.device)
            examples = examples[places].view_as(batch.images)
            success, predicted = job.judge.decide(batch, examples, job.budget)
            changed = job.budget.count(batch.images, examples)
            passed[among] = success.cpu()
            job.ledger.accept(rows[passed], examples[success], changed[success], predicted[success])
            if not job.judge.random:
                rounding = 64 * torch.finfo(job.optimised.classifier.dtype).eps
                clear = margin.cpu() > 0.1 + rounding + 10 * job.optimised.error
                job.ledger.flags[Code.JUDGE_DISAGREES][rows] |= among & clear & ~passed
        return passed


def _where(rows: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if rows.is_cpu:
        # Asking is free here, and most steps change few rows or none.
        return old.index_put((rows,), new[rows]) if rows.any() else old
    return torch.where(rows.view(-1, 1, 1), new, old)
