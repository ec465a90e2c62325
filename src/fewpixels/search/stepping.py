"""The images of one stage of a search: what each may spend, and when it leaves."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import TypeVar

import torch
from torch import Tensor

from fewpixels.core import randomness
from fewpixels.core.errors import BudgetError
from fewpixels.core.findings import Code
from fewpixels.core.judge import own_and_others
from fewpixels.search.active import Active
from fewpixels.search.finds import Finds
from fewpixels.search.job import Job
from fewpixels.search.state import keep_rows, rows_of

State = TypeVar("State")

# Reading a result makes the host wait for an accelerator, so there finds are judged every few steps.
STEPS_PER_SYNC = {"cpu": 1}
ACCELERATOR_STEPS_PER_SYNC = 8
# Or sooner, after so many passes, beside which the wait is short.
PASSES_PER_SYNC = 32


class OutOfPassesError(Exception):
    """Ends an attack that calls the model more often than it told `steps`."""


class Stepping:
    """The part of `Search` that never calls the model."""

    def __init__(self, job: Job, rows: Tensor, limit: Tensor, keys: Tensor) -> None:
        self._job, self._rows, self._limit = job, rows, limit
        self._spent = self._booked = self._draws = 0
        self._proposed = self._until_fooled = False
        batch = job.batch.select(rows)
        self.budget = job.budget
        self.targeted = batch.targets is not None
        self.image_shape = tuple(batch.images.shape[1:])
        self._active = Active(batch, job.budget, keys, limit)
        self._load_ends()
        units = self.clean.shape[2]
        self.k = min(job.budget.k or units, units)
        """The most units that a proposal may change."""
        self.minimising = job.minimising
        """Whether an image stays after a success, for a sparser one."""
        self._has_region = batch.region is not None
        self._steps_per_sync = STEPS_PER_SYNC.get(self.clean.device.type, ACCELERATOR_STEPS_PER_SYNC)
        self._finds = Finds(job, rows, self.k)
        self.tolerance = job.tolerance
        """The lead on the search's copy from which the judge can be expected to agree."""

    @property
    def clean(self) -> Tensor:
        return self._active.clean

    @property
    def lower(self) -> Tensor:
        """The lowest allowed value of each entry, given eps, the range and the region."""
        return self._active.lower

    @property
    def upper(self) -> Tensor:
        return self._active.upper

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest value worth trying: `lower` and `upper`, until a stage calls `narrow`."""
        return self._active.low, self._active.high

    @property
    def narrowed(self) -> Tensor:
        """Per image: whether its `ends` lie inside the box."""
        return ((self._active.low > self.lower) | (self._active.high < self.upper)).flatten(1).any(1)

    @property
    def classes(self) -> Tensor:
        """The class to reach if targeted, otherwise the class to leave."""
        return self._active.classes

    @property
    def draft(self) -> Tensor:
        """An example of any size, which the next stage starts from unless the judge has passed one."""
        if self._active.draft is None:
            self._active.draft = self.budget.by_unit(self._job.ledger.draft_of(self._rows))
        return self._active.draft

    @draft.setter
    def draft(self, values: Tensor) -> None:
        active = self._active
        active.draft = torch.where(active.done.view(-1, 1, 1), self.draft, active.admit(values, None))

    @property
    def goal(self) -> Tensor:
        """Per image: the most units worth changing. That is k, or one less than its sparsest example."""
        return self._finds.goal

    @property
    def widest_goal(self) -> int:
        """No image's goal is higher. Reading it does not wait for the device."""
        return max(self._finds.judged_goal(self._rows).tolist(), default=1)

    @property
    def nearest(self) -> Tensor:
        """The best proposal so far, by any stage; at first the clean image."""
        return self._finds.nearest

    @property
    def succeeded(self) -> Tensor:
        """Per image, when minimising: whether the last proposal seems to have fooled it."""
        return self._finds.succeeded

    @property
    def margin(self) -> Tensor:
        """Per image: how far the last pass was past the decision boundary, on the search's copy."""
        return self._active.last_margin

    @property
    def logits(self) -> Tensor:
        """Of the last pass."""
        return self._active.last_logits

    @property
    def clear(self) -> Tensor:
        """Per image: whether the last pass led by more than the margin, whatever the budget."""
        return self.margin > self.tolerance

    def rivals(self, most: int) -> Tensor:
        """N x most, or fewer: the other classes, by their scores in the last pass."""
        others = own_and_others(self._active.last_logits.nan_to_num(), self._active.classes)[1]
        return others.topk(min(most, others.shape[1] - 1)).indices

    @property
    def passes_left(self) -> int:
        """What every image can still spend."""
        return min(self._limit.tolist(), default=self._spent) - self._spent

    @property
    def most_passes(self) -> int:
        """What any image can still spend. Fit the size of a population or a round to this."""
        return max(self._limit.tolist(), default=self._spent) - self._spent

    @property
    def left(self) -> Tensor:
        """Per image: the passes that it can still spend."""
        return self._active.limit - self._spent

    @property
    def spent(self) -> Tensor:
        """Per image: the passes that it has spent, in any stage."""
        return (self._job.ledger.passes[self._rows] + self._spent - self._booked).to(self.clean.device)

    @property
    def progress(self) -> Tensor:
        """Per image: the share of its passes that is spent. Fit a schedule to this."""
        return self._spent / self._active.limit

    @property
    def most_progress(self) -> float:
        """No image's progress is higher. Reading it does not wait for the device."""
        return self._spent / max(1, self._spent + self.passes_left)

    def random(self, *shape: int) -> Tensor:
        """N x shape uniform draws that depend on the seed and the image, not on its batch."""
        self._draws += 1
        return randomness.uniform(randomness.branch(self._active.keys, self._draws), *shape)

    def warn(self, code: Code, where: Tensor | bool = True) -> None:
        self._job.ledger.flags[code][self._rows] |= where

    def confine(self, pixels: Tensor) -> None:
        """Keep this stage to the N x 1 x H x W mask, on the images where that leaves room for a change."""
        active = self._active
        inside = self.budget.by_unit(pixels.to(self.clean.device).expand(-1, *self.image_shape))
        inside = inside | ~(inside & (active.lower < active.upper)).any((1, 2), keepdim=True)
        active.lower, active.upper = (end.where(inside, active.clean) for end in (active.lower, active.upper))
        self._has_region = True
        self._load_ends()

    def narrow(self, low: Tensor, high: Tensor) -> None:
        """Set `ends`, for later stages too. A proposal may still use the whole box."""
        ledger, job = self._job.ledger, self._job
        if ledger.ends is None:
            ledger.ends = job.budget.box(job.batch.images, job.batch.region)
        for whole, part in zip(ledger.ends, (low.minimum(self.clean), high.maximum(self.clean)), strict=True):
            whole[self._rows] = part.view(-1, *self.image_shape)
        self._load_ends()

    def finish(self, where: Tensor) -> None:
        """These images leave this stage, with their drafts as they are now."""
        self._active.done |= where

    def spend_at_most(self, passes: Tensor) -> Tensor:
        """Give each image no more than these passes from here on. Returns the passes that it has."""
        self._set_limit(torch.minimum(self._limit, self._spent + passes.cpu()))
        return self._limit - self._spent

    def steps(
        self,
        state: State | None = None,
        *,
        cost: int = 1,
        most: int | None = None,
        until_fooled: bool = False,
        diagnostics: Callable[[State, Tensor], Mapping[str, Tensor]] | None = None,
    ) -> Iterator[int]:
        """Count steps of `cost` passes each, until every image is done or out of passes.

        Between steps, finished images leave this object's tensors and every tensor attribute of `state`.
        As they leave, `diagnostics` is given their part of the state, and the units changed by their judged
        example, or 0. With `until_fooled` an image also leaves at its first success of any size.
        """
        self._until_fooled = until_fooled
        for step in count():
            over = (self._limit < self._spent + cost) | (step == most)
            due = step % self._steps_per_sync == 0 or self._spent - self._booked >= PASSES_PER_SYNC
            if over.any() or (step and due):
                rows = self._rows
                leaving = self._settle(over)
                if state is not None and leaving.any():
                    if diagnostics is not None:
                        changed = self._job.ledger.changed[rows[leaving]].to(self.clean.device)
                        for name, values in diagnostics(rows_of(state, leaving), changed).items():
                            self._job.ledger.note(rows[leaving], name, values)
                    keep_rows(state, ~leaving)
            if len(self._rows) == 0:
                return
            yield step

    def _load_ends(self) -> None:
        active, ends = self._active, self._job.ledger.ends
        active.low, active.high = active.lower, active.upper
        if ends is not None:
            active.low, active.high = (
                self.budget.by_unit(end[self._rows]).clamp(active.lower, active.upper) for end in ends
            )

    def _set_limit(self, limit: Tensor) -> None:
        self._limit, self._active.limit = limit, limit.to(self.clean.device)

    def _charge(self, passes: int) -> None:
        if self.passes_left < passes:
            raise OutOfPassesError
        self._spent += passes

    def _settle(self, over: Tensor | bool = False) -> Tensor:
        """Judge the finds, write up the ledger and drop finished images. Returns which ones left."""
        active, ledger, rows = self._active, self._job.ledger, self._rows
        signals = (self._finds.waiting, active.done, active.over_budget, active.moved, active.nan_output)
        waiting, done, over_budget, moved, nan_output, zero, nan = torch.stack(
            [*signals, active.zero_gradient, active.nan_gradient]
        ).cpu()
        if over_budget.any():
            raise BudgetError(
                f"The attack proposed an example outside its budget ({self.budget}), range or region."
            )
        ledger.passes[rows] += self._spent - self._booked
        self._booked = self._spent
        ledger.proposed[rows] |= self._proposed
        ledger.scores_moved[rows] |= moved
        ledger.blind[rows] |= zero | nan
        ledger.flags[Code.NAN_OUTPUTS][rows] |= nan_output
        if self._job.optimised.classifier.differentiable:
            ledger.flags[Code.ZERO_GRADIENTS][rows] |= zero
            ledger.flags[Code.NAN_GRADIENTS][rows] |= nan
        if waiting.any():
            done = done | (self._finds.judge(rows, waiting) & self._until_fooled)
        ledger.approach(rows, self._finds.nearest_margin.cpu())
        leaving: Tensor = zero | nan | over | done | ledger.meets(self._job.enough)[rows]
        self._drop(leaving)
        self._job.on_progress()
        return leaving

    def _hand_over(self, mask: Tensor) -> None:
        nearest = self._job.ledger.nearest
        rows, mask = self._rows[mask].to(nearest.device), mask.to(nearest.device)
        nearest[rows] = self.nearest[mask].view(-1, *self.image_shape)
        if self._active.draft is not None:
            self._job.ledger.keep_drafts(rows, self._active.draft[mask].view(-1, *self.image_shape))

    def _drop(self, leaving: Tensor) -> None:
        if leaving.any():
            self._hand_over(leaving)
            self._rows, self._limit = self._rows[~leaving], self._limit[~leaving]
            keep_rows(self._active, ~leaving)
            keep_rows(self._finds, ~leaving)
