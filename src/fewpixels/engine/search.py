"""The bookkeeping that every attack shares, so that an attack is only its algorithm."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from fewpixels.core.errors import BudgetError, InputError
from fewpixels.core.findings import Code
from fewpixels.core.judge import lead, own_and_others
from fewpixels.engine import randomness
from fewpixels.engine.active import Active, at
from fewpixels.engine.finds import Finds
from fewpixels.engine.job import Job
from fewpixels.engine.losses import Loss, aimed_loss, loss_of
from fewpixels.engine.state import keep_rows, rows_of

State = TypeVar("State")

# Reading a result makes the host wait for an accelerator, so there finds are judged every few steps.
STEPS_PER_SYNC = {"cpu": 1}
ACCELERATOR_STEPS_PER_SYNC = 8


@runtime_checkable
class Attack(Protocol):
    def run(self, search: "Search") -> None:
        """Propose examples to `search`."""


def minimises(attack: object) -> bool:
    """Whether it follows `search.goal` downwards, so that one search serves every k."""
    kinds = (attack if isinstance(attack, type) else type(attack)).__mro__
    # A subclass with a `run` of its own does not inherit the claim.
    claims = (vars(kind).get("minimises") for kind in kinds if {"run", "minimises"} & vars(kind).keys())
    return next(claims, None) is True


class Slope(NamedTuple):
    loss: Tensor
    gradient: Tensor
    fooled: Tensor
    """By the search's copy of the model, whatever the budget: never a success."""


class _OutOfPassesError(Exception):
    """Ends an attack that calls the model more often than it told `steps`."""


def run_stage(attack: Attack, job: Job, rows: Tensor, limit: Tensor, keys: Tensor) -> None:
    """Run `attack` on some images of the batch, each with its own pass limit and random key."""
    able = limit > 0
    if able.any():
        search = Search(job, rows[able], limit[able], keys[able])
        with suppress(_OutOfPassesError):
            attack.run(search)
        search._settle(over=True)


class Search:
    """An attack's view of the images that are not finished.

    Images are laid out as N x G x U: U units of G values each. G is the number of channels if the budget
    counts pixels, and 1 if it counts values, so one algorithm serves both.
    """

    def __init__(self, job: Job, rows: Tensor, limit: Tensor, keys: Tensor) -> None:
        self._job, self._rows, self._limit = job, rows, limit
        self._spent = self._booked = self._draws = 0
        self._proposed = False
        batch = job.batch.select(rows)
        self.budget = job.budget
        self.targeted = batch.targets is not None
        self.image_shape = tuple(batch.images.shape[1:])
        self._active = Active(batch, job.budget, keys, limit)
        units = self.clean.shape[2]
        self.k = min(job.budget.k or units, units)
        """The most units that a proposal may change."""
        self.minimising = job.minimising
        """Whether an image stays after a success, for a sparser one."""
        self._has_region = batch.region is not None
        self._steps_per_sync = STEPS_PER_SYNC.get(self.clean.device.type, ACCELERATOR_STEPS_PER_SYNC)
        self._finds = Finds(job, rows, self.k)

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
    def lead(self) -> Tensor:
        """Per image: how far the last pass was past the decision boundary, on the search's copy."""
        return self._active.last_lead

    def rivals(self, most: int) -> Tensor:
        """N x most, or fewer: the other classes, by their scores in the last pass."""
        others = own_and_others(self._active.last_logits.nan_to_num(), self._active.classes)[1]
        return others.topk(min(most, others.shape[1] - 1)).indices

    @property
    def passes_left(self) -> int:
        """What every image can still spend."""
        return min(self._limit.tolist(), default=self._spent) - self._spent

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
        diagnostics: Callable[[State, Tensor], Mapping[str, Tensor]] | None = None,
    ) -> Iterator[int]:
        """Count steps of `cost` passes each, until every image is done or out of passes.

        Between steps, finished images leave this object's tensors and every tensor attribute of `state`.
        As they leave, `diagnostics` is given their part of the state, and the units changed by their judged
        example, or 0.
        """
        for step in count():
            over = (self._limit < self._spent + cost) | (step == most)
            if over.any() or (step and step % self._steps_per_sync == 0):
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

    def stage(self, attack: Attack, share: float = 1.0, watch: Mapping[Code, float] | None = None) -> None:
        """Run another attack on the unfinished images, with a share of the passes that they have left.

        Each code in `watch` is reported if many images fall after that share of the stage.
        """
        if self.minimising and not minimises(attack):
            raise InputError(
                f"{type(attack).__name__} does not minimise, so a minimising attack cannot stage it."
            )
        self._settle()
        ledger, rows = self._job.ledger, self._rows
        before, limit = ledger.passes[rows], ((self._limit - self._spent) * share).long()
        for code, start in (watch or {}).items():
            ledger.watch(code, rows, before + (limit * start).long(), before + limit)
        self._hand_over(torch.ones_like(rows, dtype=torch.bool))
        self._draws += 1
        keys = randomness.branch(self._active.keys, self._draws).cpu()
        run_stage(attack, self._job, rows, limit, keys)
        self._set_limit(self._limit - (ledger.passes[rows] - before))
        self._finds = Finds(self._job, rows, self.k)
        self._drop(ledger.meets(self._job.enough)[rows])

    def gradient(
        self, images: Tensor, loss: Loss = "ce", *, rival: Tensor | None = None, smooth: bool = False
    ) -> Slope:
        """Two passes: the loss to minimise and its gradient, at images that need not keep to the budget.

        Untargeted, `rival` turns an image's gradient towards one class, unless it is -1. `smooth` rounds
        off ReLU's kink in the backward pass.
        """
        self._charge(2)
        active = self._active
        classes, objective = active.classes, partial(loss_of, name=loss, targeted=self.targeted)
        if rival is not None and not self.targeted:
            classes, objective = torch.stack([classes, rival], 1), partial(aimed_loss, name=loss)
        logits, gradient = self._job.tuned.classifier.gradient(
            images.reshape(-1, *self.image_shape), classes, objective, smooth
        )
        gradient = gradient.view_as(active.clean).to(active.clean.dtype)
        if self._has_region:
            gradient = gradient.masked_fill(active.lower == active.upper, 0)
        active.note_gradient(gradient)
        return Slope(self._read(logits, loss), gradient.nan_to_num_(0, 0, 0), self.lead > 0)

    def propose(
        self, values: Tensor, units: Tensor | None = None, loss: Loss = "ce", *, used: Tensor | None = None
    ) -> Tensor:
        """One pass: try one example per image, and return its loss.

        `values` is the whole image, N x G x U; or N x G x m new values for the distinct `units` (N x m),
        or for those of them in the mask `used`. On an 8-bit image they are rounded to the grid first. An
        example over budget raises BudgetError.
        """
        self._charge(1)
        examples, changed = self._active.examples(values, units, used)
        self._active.over_budget |= changed > self.k
        value = self._read(self._job.tuned.classifier.logits(examples.view(-1, *self.image_shape)), loss)
        self._offer(examples, changed)
        return value

    def attempt(self, values: Tensor, units: Tensor | None = None, loss: Loss = "ce") -> Slope:
        """Two passes: `propose` and `gradient` in one. An iterate of over k units is merely not a find."""
        examples, changed = self._active.examples(values, units, None)
        slope = self.gradient(examples, loss)
        self._offer(examples, changed)
        return slope

    def propose_each(self, values: Tensor, units: Tensor) -> None:
        """m passes: try each of the N x G x m values on its unit alone."""
        self._charge(units.shape[1])
        active, classifier = self._active, self._job.tuned.classifier
        values = active.admit(values, units)

        def score(owners: Tensor, places: Tensor, new: Tensor) -> tuple[Tensor]:
            edited = active.clean[owners].scatter_(2, places.view(-1, 1, 1).expand_as(new), new)
            return (classifier.logits(edited.view(-1, *self.image_shape)),)

        images = torch.arange(len(units), device=units.device)
        owners = images.unsqueeze(1).expand_as(units).flatten()
        edits = values.transpose(1, 2).flatten(0, 1).unsqueeze(2)
        (logits,) = classifier.chunks.map(score, owners, units.flatten(), edits)
        leads = lead(logits, active.classes[owners], self.targeted).view_as(units)
        active.nan_output |= leads.isnan().any(1)
        active.moved |= leads.amin(1) < leads.amax(1)
        best = leads.nan_to_num(-torch.inf).argmax(1, keepdim=True)
        active.note_logits(logits.unflatten(0, units.shape)[images, best.squeeze(1)])
        self._offer(*active.examples(at(values, best), units.gather(1, best), None))

    at = staticmethod(at)

    def _offer(self, examples: Tensor, changed: Tensor) -> None:
        self._proposed = True
        self._finds.offer(examples, self.lead, changed)

    def _read(self, logits: Tensor, loss: Loss) -> Tensor:
        """The loss, which is at its worst where the output is NaN."""
        nan = self._active.note_logits(logits)
        value = loss_of(logits, self._active.classes, name=loss, targeted=self.targeted)
        return value.float().masked_fill(nan, torch.inf)

    def _set_limit(self, limit: Tensor) -> None:
        self._limit, self._active.limit = limit, limit.to(self.clean.device)

    def _charge(self, passes: int) -> None:
        if self.passes_left < passes:
            raise _OutOfPassesError
        self._spent += passes

    def _settle(self, over: Tensor | bool = False) -> Tensor:
        """Judge the finds, write up the ledger and drop finished images. Returns which ones left."""
        active, ledger, rows = self._active, self._job.ledger, self._rows
        signals = (self._finds.waiting, active.over_budget, active.moved, active.nan_output)
        waiting, over_budget, moved, nan_output, zero, nan = torch.stack(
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
        if self._job.tuned.classifier.differentiable:
            ledger.flags[Code.ZERO_GRADIENTS][rows] |= zero
            ledger.flags[Code.NAN_GRADIENTS][rows] |= nan
        if waiting.any():
            self._finds.judge(rows, waiting)
        leaving: Tensor = zero | nan | over | ledger.meets(self._job.enough)[rows]
        self._drop(leaving)
        self._job.on_progress()
        return leaving

    def _hand_over(self, mask: Tensor) -> None:
        nearest = self._job.ledger.nearest
        rows, mask = self._rows[mask].to(nearest.device), mask.to(nearest.device)
        nearest[rows] = self.nearest[mask].view(-1, *self.image_shape)

    def _drop(self, leaving: Tensor) -> None:
        if leaving.any():
            self._hand_over(leaving)
            self._rows, self._limit = self._rows[~leaving], self._limit[~leaving]
            keep_rows(self._active, ~leaving)
            keep_rows(self._finds, ~leaving)
