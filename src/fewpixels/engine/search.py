"""The bookkeeping that every attack shares, so that an attack is only its algorithm."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import BudgetError
from fewpixels.core.findings import Code
from fewpixels.core.images import LEVELS, on_grid, rounded
from fewpixels.core.judge import Judge, lead
from fewpixels.engine import randomness
from fewpixels.engine.ledger import Ledger
from fewpixels.engine.losses import Loss, loss_of
from fewpixels.engine.state import keep_rows, rows_of
from fewpixels.engine.tuning import Tuned

State = TypeVar("State")

# Reading a result makes the host wait for an accelerator, so there finds are judged every few steps.
STEPS_PER_SYNC = {"cpu": 1}
ACCELERATOR_STEPS_PER_SYNC = 8


@runtime_checkable
class Attack(Protocol):
    def run(self, search: "Search") -> None:
        """Propose examples to `search`."""


class Slope(NamedTuple):
    loss: Tensor
    gradient: Tensor
    fooled: Tensor
    """By the search's copy of the model, whatever the budget: never a success."""


@dataclass(frozen=True)
class Job:
    """What stays the same through every stage of one attack on one batch."""

    batch: Batch
    budget: Budget
    tuned: Tuned
    judge: Judge
    ledger: Ledger
    on_progress: Callable[[], None]


@dataclass
class _Active:
    """Per image still under attack, on the device."""

    clean: Tensor
    lower: Tensor
    upper: Tensor
    grid: Tensor
    classes: Tensor
    keys: Tensor
    limit: Tensor
    pending: Tensor
    """The clearest find since the last judging."""
    pending_lead: Tensor
    bar: Tensor
    """The lead that a find must beat to be worth judging."""
    last_lead: Tensor
    moved: Tensor
    over_budget: Tensor
    nan_output: Tensor
    zero_gradient: Tensor
    nan_gradient: Tensor


class _OutOfPassesError(Exception):
    """Ends an attack that calls the model more often than it told `steps`."""


def run_stage(attack: Attack, job: Job, rows: Tensor, limit: Tensor, keys: Tensor) -> None:
    """Run `attack` on some images of the batch, each with its own pass limit and random key."""
    able = limit > 0
    if able.any():
        search = Search(job, rows[able], limit[able], keys[able])
        with suppress(_OutOfPassesError):
            attack.run(search)
        search._settle(everyone_leaves=True)


class Search:
    """An attack's view of the images that are still unbroken.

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
        clean, lower, upper = map(
            job.budget.by_unit, (batch.images, *job.budget.box(batch.images, batch.region))
        )
        self.k = min(job.budget.k or clean.shape[2], clean.shape[2])
        """The most units that a proposal may change."""
        self._has_region = batch.region is not None
        self._steps_per_sync = STEPS_PER_SYNC.get(clean.device.type, ACCELERATOR_STEPS_PER_SYNC)
        never = torch.full((len(rows),), -torch.inf, device=clean.device)
        no = partial(torch.zeros_like, never, dtype=torch.bool)
        self._active = _Active(
            clean=clean,
            lower=lower,
            upper=upper,
            grid=on_grid(batch.images).view(-1, 1, 1),
            classes=batch.goal_classes,
            keys=keys.to(clean.device),
            limit=limit.to(clean.device),
            pending=clean,
            pending_lead=never,
            # A near miss on the copy, or an exact tie, may be a success on the original.
            bar=torch.full_like(never, -2 * job.tuned.error - 1e-30),
            last_lead=never,
            moved=no(),
            over_budget=no(),
            nan_output=no(),
            zero_gradient=no(),
            nan_gradient=no(),
        )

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
    def progress(self) -> Tensor:
        """Per image: the share of its passes that is spent. Fit a schedule to this."""
        return self._spent / self._active.limit

    def random(self, *shape: int) -> Tensor:
        """N x shape uniform draws that depend on the seed and the image, not on its batch."""
        self._draws += 1
        return randomness.uniform(randomness.branch(self._active.keys, self._draws), *shape)

    def warn(self, code: Code) -> None:
        self._job.ledger.flags[code][self._rows] = True

    def steps(
        self,
        state: State | None = None,
        *,
        cost: int = 1,
        most: int | None = None,
        diagnostics: Callable[[State, Tensor], Mapping[str, Tensor]] | None = None,
    ) -> Iterator[int]:
        """Count steps of `cost` passes each, until every image is fooled or out of passes.

        Between steps, finished images leave this object's tensors and every tensor attribute of `state`.
        As they leave, `diagnostics` is given their part of the state, and the units changed by their judged
        example, or 0.
        """
        for step in count():
            last = step == most
            broke = self._limit < self._spent + cost
            if last or broke.any() or (step and step % self._steps_per_sync == 0):
                rows = self._rows
                leaving = self._settle(everyone_leaves=last, broke=broke)
                if state is not None and leaving.any():
                    if diagnostics is not None:
                        changed = self._job.ledger.changed[rows[leaving]].to(self.clean.device)
                        for name, values in diagnostics(rows_of(state, leaving), changed).items():
                            self._job.ledger.note(rows[leaving], name, values)
                    keep_rows(state, ~leaving)
            if len(self._rows) == 0:
                return
            yield step

    def stage(self, attack: Attack, share: float = 1.0) -> None:
        """Run another attack on the unbroken images, with a share of the passes that they have left."""
        self._settle()
        ledger, rows = self._job.ledger, self._rows
        before = ledger.passes[rows]
        self._draws += 1
        keys = randomness.branch(self._active.keys, self._draws).cpu()
        run_stage(attack, self._job, rows, ((self._limit - self._spent) * share).long(), keys)
        self._limit = self._limit - (ledger.passes[rows] - before)
        self._active.limit = self._limit.to(self.clean.device)
        self._drop(ledger.meets(self.budget)[rows])

    def gradient(self, images: Tensor, loss: Loss = "ce") -> Slope:
        """Two passes: the loss to minimise and its gradient, at images that need not keep to the budget."""
        self._charge(2)
        active = self._active
        objective = partial(loss_of, name=loss, targeted=self.targeted)
        logits, gradient = self._job.tuned.classifier.gradient(
            images.reshape(-1, *self.image_shape), active.classes, objective
        )
        gradient = gradient.view_as(active.clean).to(active.clean.dtype)
        if self._has_region:
            gradient = gradient.masked_fill(active.lower == active.upper, 0)
        low, high = gradient.flatten(1).amin(1), gradient.flatten(1).amax(1)
        active.nan_gradient |= ~(low.isfinite() & high.isfinite())
        active.zero_gradient |= (low == 0) & (high == 0)
        value, ahead = self._read(logits, loss)
        return Slope(value, gradient.nan_to_num_(0, 0, 0), ahead > 0)

    def propose(self, values: Tensor, units: Tensor | None = None, loss: Loss = "ce") -> Tensor:
        """One pass: try one example per image, and return its loss.

        `values` is the whole image, N x G x U; or N x G x m new values for the distinct `units` (N x m).
        On an 8-bit image they are rounded to the grid first. An example over budget raises BudgetError.
        """
        self._charge(1)
        self._proposed = True
        active = self._active
        if units is None:
            examples = self._admit(values, active.clean, active.lower, active.upper)
        else:
            box = (self.at(part, units) for part in (active.clean, active.lower, active.upper))
            examples = active.clean.scatter(
                2, units.unsqueeze(1).expand_as(values), self._admit(values, *box)
            )
        value, ahead = self._read(
            self._job.tuned.classifier.logits(examples.view(-1, *self.image_shape)), loss
        )
        better = (ahead > active.bar) & (ahead > active.pending_lead)
        if self._steps_per_sync > 1 or better.any():
            active.pending = torch.where(better.view(-1, 1, 1), examples, active.pending)
            active.pending_lead = torch.where(better, ahead, active.pending_lead)
        return value

    @staticmethod
    def at(images: Tensor, units: Tensor) -> Tensor:
        """The N x G x m values of N x m units."""
        return images.gather(2, units.unsqueeze(1).expand(-1, images.shape[1], -1))

    def _admit(self, values: Tensor, clean: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """Round to the grid and mend rounding errors. Anything larger is over budget."""
        if values.shape != clean.shape:
            raise BudgetError(
                f"The attack proposed a shape of {tuple(values.shape)}, not {tuple(clean.shape)}."
            )
        active = self._active
        values = values.detach().to(clean.dtype)
        inside = values.clamp(lower, upper)
        slack = torch.where(active.grid, 0.99 / LEVELS, 1e-6)
        active.over_budget |= ~((values - inside).abs() <= slack).flatten(1).all(1)
        admitted = rounded(inside, clean, active.grid)
        if values.shape[2] > self.k:
            active.over_budget |= (admitted != clean).any(1).sum(1) > self.k
        return admitted

    def _read(self, logits: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        """Loss and lead, both at their worst where the output is NaN."""
        active = self._active
        nan = logits.isnan().any(1)
        active.nan_output |= nan
        ahead = lead(logits, active.classes, self.targeted).float().masked_fill(nan, -torch.inf)
        active.moved |= (ahead != active.last_lead) & (active.last_lead > -torch.inf)
        active.last_lead = ahead
        value = loss_of(logits, active.classes, name=loss, targeted=self.targeted)
        return value.float().masked_fill(nan, torch.inf), ahead

    def _charge(self, passes: int) -> None:
        if len(self._rows) == 0 or int(self._limit.min()) < self._spent + passes:
            raise _OutOfPassesError
        self._spent += passes

    def _settle(self, *, everyone_leaves: bool = False, broke: Tensor | None = None) -> Tensor:
        """Judge the finds, write up the ledger and drop finished images. Returns which ones left."""
        active, ledger, rows = self._active, self._job.ledger, self._rows
        signals = (active.pending_lead > -torch.inf, active.over_budget, active.moved, active.nan_output)
        finds, over, moved, nan_output, zero, nan = torch.stack(
            [*signals, active.zero_gradient, active.nan_gradient]
        ).cpu()
        if over.any():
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
        leaving: Tensor = zero | nan | everyone_leaves | (False if broke is None else broke)
        if finds.any():
            leaving[finds] |= self._judge(finds.nonzero().squeeze(1))
        self._drop(leaving)
        self._job.on_progress()
        return leaving

    def _judge(self, finds: Tensor) -> Tensor:
        """Which finds hold. The rest stay in the search."""
        job, active, rows = self._job, self._active, self._rows[finds]
        finds = finds.to(self.clean.device)
        batch, examples = job.batch.select(rows), active.pending[finds].view(-1, *self.image_shape)
        success, predicted = job.judge.decide(batch, examples, job.budget)
        changed = job.budget.count(batch.images, examples)
        passed = success.cpu()
        job.ledger.accept(rows[passed], examples[success], changed[success], predicted[success])
        if not job.judge.random:
            # Only a clearer find is worth another of the judge's passes.
            active.bar[finds] = active.pending_lead[finds]
            rounding = 64 * torch.finfo(job.tuned.classifier.dtype).eps
            clear = active.pending_lead[finds].cpu() > 0.1 + rounding + 10 * job.tuned.error
            job.ledger.flags[Code.JUDGE_DISAGREES][rows] |= clear & ~passed
        active.pending_lead = torch.full_like(active.pending_lead, -torch.inf)
        active.pending = active.clean
        return passed

    def _drop(self, leaving: Tensor) -> None:
        if leaving.any():
            self._rows, self._limit = self._rows[~leaving], self._limit[~leaving]
            keep_rows(self._active, ~leaving)
