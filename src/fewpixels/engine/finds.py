"""Each image's best proposal, on its way to the judge."""

import torch
from torch import Tensor

from fewpixels.core.findings import Code
from fewpixels.engine.job import Job


class Finds:
    """One row for each image still under attack, on the device. Only `judge` waits for it."""

    def __init__(self, job: Job, rows: Tensor, k: int) -> None:
        self._job, self._k = job, k
        self.nearest = job.budget.by_unit(job.ledger.nearest[rows.to(job.ledger.nearest.device)])
        """The proposal of the highest lead since the last success, or else that success."""
        self.lead = torch.full((len(rows),), -torch.inf, device=self.nearest.device)
        # A near miss on the copy, or an exact tie, may be a success on the original.
        self._first_bar = -2 * job.tuned.error - 1e-30
        self.bar = torch.full_like(self.lead, self._first_bar)
        """The lead that a find must beat to be worth judging."""
        self.goal = self.judged_goal(rows).to(self.lead.device)

    def judged_goal(self, rows: Tensor) -> Tensor:
        """On the CPU: the most units that an example may change, if it is to improve on the ledger's."""
        ledger = self._job.ledger
        return torch.where(ledger.found[rows], ledger.changed[rows] - 1, self._k).clamp(1, self._k)

    @property
    def waiting(self) -> Tensor:
        return self.lead > self.bar

    def offer(self, examples: Tensor, lead: Tensor, changed: Tensor) -> None:
        fits = changed <= self.goal
        # A clear find lowers the goal at once, since on an accelerator the judge comes only later.
        clear = fits & (lead > self.bar.clamp(min=-self._first_bar))
        better = clear | (fits & (lead > self.lead))
        # lerp with weights of 0 and 1 selects exactly, and is faster on a CPU than where.
        self.nearest = self.nearest.lerp(examples, better.view(-1, 1, 1).to(examples.dtype))
        self.lead = torch.where(better, lead, self.lead)
        self.goal = torch.where(clear, (changed - 1).clamp(min=1), self.goal)

    def judge(self, rows: Tensor, waiting: Tensor) -> None:
        """Enter the finds that hold in the ledger. The rest stay in the search."""
        job, judged = self._job, rows[waiting]
        places = waiting.nonzero().squeeze(1).to(self.lead.device)
        batch = job.batch.select(judged)
        examples, lead = self.nearest[places].view_as(batch.images), self.lead[places]
        success, predicted = job.judge.decide(batch, examples, job.budget)
        changed = job.budget.count(batch.images, examples)
        passed = success.cpu()
        job.ledger.accept(judged[passed], examples[success], changed[success], predicted[success])
        if not job.judge.random:
            # After a refusal, only a clearer find is worth another of the judge's passes.
            self.bar[places] = lead.masked_fill(success, self._first_bar)
            rounding = 64 * torch.finfo(job.tuned.classifier.dtype).eps
            clear = lead.cpu() > 0.1 + rounding + 10 * job.tuned.error
            job.ledger.flags[Code.JUDGE_DISAGREES][judged] |= clear & ~passed
        self.lead[places] = lead.masked_fill(success | job.judge.random, -torch.inf)
        self.goal = self.judged_goal(rows).to(self.lead.device)
