"""`Search`: all that an attack sees of the images, the model and the judge."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewpixels.classifier.wrapper import Objective
from fewpixels.core import randomness
from fewpixels.core.errors import BudgetError, InputError
from fewpixels.core.findings import Code
from fewpixels.core.losses import Loss, aimed_loss, loss_of
from fewpixels.search.box import Box, Proposal, at, edited
from fewpixels.search.candidates import Candidates
from fewpixels.search.job import Job
from fewpixels.search.ledger import Guide
from fewpixels.search.passes import OutOfPassesError, Passes
from fewpixels.search.protocol import Attack, minimises
from fewpixels.search.readings import Readings
from fewpixels.search.rows import keep_rows, rows_of

# Reading a result makes the host wait for an accelerator, so there candidates are judged every few steps.
STEPS_PER_SYNC = {"cpu": 1}
ACCELERATOR_STEPS_PER_SYNC = 8
# Or sooner, after so many passes, beside which the wait is short.
PASSES_PER_SYNC = 32


class Gradient(NamedTuple):
    """What `Search.gradient` and `Search.attempt` return."""

    loss: Tensor
    """One for each image. Lower is nearer the goal."""
    gradient: Tensor
    """Of the loss, N x G x U."""
    fooled: Tensor
    """By the optimised model, whatever the budget. Only the judge can make it a success."""


class Population(NamedTuple):
    """What `Search.propose_many` returns."""

    loss: Tensor
    """N x P."""
    logits: Tensor
    """N x P x classes."""
    clear: Tensor
    """N x P: as `Search.clear`."""


class Turn(NamedTuple):
    """Where each image of an anytime attack stands. All is on the CPU."""

    left: Tensor
    """The passes that are left of its turn."""
    spent: dict[Guide, Tensor]
    earning: dict[Guide, Tensor]
    """The share of its clean margin that a pass has closed."""
    gradients_failed: Tensor
    scores_moved: Tensor
    owed_full_effort: Tensor


def run_stage(attack: Attack, job: Job, rows: Tensor, limit: Tensor, keys: Tensor) -> None:
    """Run `attack` on some images of the batch, each with its own pass limit and random key."""
    able = limit > 0
    if able.any():
        search = Search(job, rows[able], limit[able], keys[able])
        with suppress(OutOfPassesError):
            attack.run(search)
        search._sync(must_leave=True)


class Search:
    """An attack's view of the N images that are not finished. fewpixels makes it, and passes it to `run`.

    Images are laid out as N x G x U: U units of G values each. G is the number of channels if the budget
    counts pixels, and 1 if it counts values, so one algorithm serves both. N shrinks between `steps`.

    Attributes:
        budget: The threat model.
        k: The most units that a proposal may change.
        targeted: Whether `classes` are to be reached, and not left.
        minimising: Whether an image stays after a success, for a sparser one.
        image_shape: C, H and W.
        tolerance: The margin on the optimised model from which the judge can be expected to agree.
        views: How a certified model splits an image. None for any other model.
        passes: What each image has spent, and has left.
        notes: Tensors by name, with one row for each image, that later stages get too. An image that no
            stage has made a note on has zeros.
    """

    def __init__(self, job: Job, rows: Tensor, limit: Tensor, keys: Tensor) -> None:
        batch = job.ledger.batch.select(rows)
        device = batch.images.device
        self.budget = job.budget
        self.image_shape = tuple(batch.images.shape[1:])
        self.k = job.budget.most_units(self.image_shape)
        self.targeted = batch.targets is not None
        self.minimising = job.minimising
        self.tolerance = job.tolerance
        self.views = None if job.by_view is None else job.by_view.views
        self.passes = Passes(limit, job.ledger.passes[rows], device)

        self._job, self._ledger, self._classifier = job, job.ledger, job.optimised.classifier
        self._rows = rows
        self._keys, self._draws = keys.to(device), 0
        self._finished = torch.zeros(len(rows), dtype=torch.bool, device=device)
        self._proposed = self._until_fooled = False
        self._box = Box(batch, job.budget, self.k)
        self._readings = Readings(batch)
        self._draft: Tensor | None = None
        self._take_over()

    # The images, and what is allowed.

    @property
    def clean(self) -> Tensor:
        """The images as they were given, N x G x U."""
        return self._box.clean

    @property
    def lower(self) -> Tensor:
        """The lowest that each value may be, given eps, the range and the region."""
        return self._box.lower

    @property
    def upper(self) -> Tensor:
        """The highest that each value may be."""
        return self._box.upper

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest values worth trying: `lower` and `upper`, until a stage calls `narrow`."""
        return self._box.low, self._box.high

    @property
    def classes(self) -> Tensor:
        """The class to reach if targeted, otherwise the class to leave."""
        return self._readings.classes

    at = staticmethod(at)

    def image_of_target(self) -> Tensor:
        """N x G x U: a random image of the batch whose label is each one's target, or else the clean one."""
        batch = self._ledger.batch
        matches = batch.labels == self.classes.unsqueeze(1)
        drawn = (matches + self.random(len(batch))).argmax(1)
        return self.budget.by_unit(batch.images[drawn]).where(matches.any(1).view(-1, 1, 1), self.clean)

    def narrow(self, low: Tensor, high: Tensor) -> None:
        """Set `ends`, for later stages too. A proposal may still use the whole box.

        Args:
            low: N x G x U: the lowest values that get past the model's defence.
            high: The highest.
        """
        low, high = low.minimum(self.clean), high.maximum(self.clean)
        self._job.handover.keep_ends(self._rows, low, high)
        self._box.narrow(low, high)

    def confine(self, pixels: Tensor) -> None:
        """Keep this stage to a region, on the images where that leaves room for a change.

        Args:
            pixels: Bool, N x 1 x H x W.
        """
        self._box.confine(self.budget.by_unit(pixels.to(self.clean.device).expand(-1, *self.image_shape)))

    # The loop.

    def steps(
        self,
        state: Any = None,
        *,
        cost: int = 1,
        most: int | None = None,
        until_fooled: bool = False,
        diagnostics: Callable[[Any, Tensor], Mapping[str, Tensor]] | None = None,
    ) -> Iterator[int]:
        """Count steps from 0, until every image is fooled or out of passes.

        Between steps the judge sees the best proposals, and finished images leave.

        Args:
            state: An object or dict whose tensors have one row for each image, or a list of those.
                A finished image's rows are taken out of them.
            cost: The passes that one step spends.
            most: The most steps.
            until_fooled: Let an image leave at its first success of any size.
            diagnostics: Makes `Result.diagnostics` for the images that leave. It is given their part of
                a single `state`, and the units that their judged example changes, or 0.
        """
        self._until_fooled = until_fooled
        states = state if isinstance(state, list) else [state]
        steps_per_sync = STEPS_PER_SYNC.get(self.clean.device.type, ACCELERATOR_STEPS_PER_SYNC)
        for step in count():
            exhausted = (self.passes.left_on_cpu < cost) | (step == most)
            due = step % steps_per_sync == 0 or self.passes.since_sync >= PASSES_PER_SYNC
            if exhausted.any() or (step > 0 and due):
                rows = self._rows
                leaving = self._sync(must_leave=exhausted)
                if state is not None and leaving.any():
                    if diagnostics is not None and self._job.keeps_diagnostics:
                        changed = self._ledger.changed[rows[leaving]].to(self.clean.device)
                        for name, values in diagnostics(rows_of(state, leaving), changed).items():
                            self._ledger.record_diagnostic(name, rows[leaving], values)
                    keep_rows(states, ~leaving)
            if len(self._rows) == 0:
                return
            yield step

    @property
    def progress(self) -> Tensor:
        """Per image: the share of this stage's passes that is spent. Fit a schedule to this."""
        return self.passes.progress

    def random(self, *shape: int) -> Tensor:
        """Uniform draws that depend on the seed and the image, and not on its batch.

        Args:
            *shape: Of each image's draws. The result is N x shape.
        """
        return randomness.uniform(self._next_keys(), *shape)

    def finish(self, where: Tensor) -> None:
        """Let images leave this stage early, with their drafts as they are now.

        Args:
            where: One bool for each image.
        """
        self._finished |= where

    def warn(self, code: Code, where: Tensor | bool = True) -> None:
        """Report a finding.

        Args:
            code: A row of the table of findings.
            where: The images that it concerns, as a CPU mask.
        """
        self._ledger.flag(code, self._rows, where)

    def stage(
        self,
        attack: Attack,
        share: float | Tensor = 1.0,
        watch: Mapping[Code, float] | None = None,
        *,
        most: int | Tensor | None = None,
        effort: Guide | None = None,
    ) -> None:
        """Run another attack on the unfinished images. It starts from `nearest`, `draft` and `ends`.

        Args:
            attack: If this search is minimising, it must minimise too.
            share: Of the passes that each image has left: one for all, or one each.
            watch: Findings to report if many images fall after a given share of the stage.
            most: The most passes that it may spend: one number for all, or one each.
            effort: For `auto` alone, whose stages count towards a search of full strength, by "gradients" or
                by "scores". Leave it out: it would let a weaker search give a sound figure.
        """
        if self.minimising and not minimises(attack):
            raise InputError(
                f"{type(attack).__name__} does not minimise, so a minimising attack cannot stage it."
            )
        limit = (self.passes.left_on_cpu * torch.as_tensor(share).cpu()).long()
        if most is not None:
            limit = limit.minimum(torch.as_tensor(most).cpu())
        limit = limit[~self._sync()]
        ledger, rows = self._ledger, self._rows
        watched_from = {
            code: ledger.passes.index_add(0, rows, (limit * late).long())
            for code, late in (watch or {}).items()
        }
        if effort is not None:
            watched_from[Code.STILL_RISING] = torch.full_like(ledger.passes, self._job.pacing.late_from)
        changed, closed = ledger.changed[rows], ledger.convergence.margin_closed[rows]
        self._hand_over(torch.ones_like(rows, dtype=torch.bool))
        with ledger.convergence.watching(watched_from):
            run_stage(attack, self._job, rows, limit, self._next_keys().cpu())
        self._take_over()

        spent = ledger.passes[rows] - self.passes.spent_on_cpu
        self.passes.charge_inner_stage(spent)
        if effort is not None:
            # A success closes all that was left.
            now_closed = ledger.convergence.margin_closed[rows].where(ledger.changed[rows] == changed, 1)
            ledger.record_effort(effort, rows, spent, (now_closed - closed).clamp(min=0))
        self._drop(self._job.done[rows])

    # For `auto`, which takes turns until each image is fooled, hopeless or out of passes.

    def next_turn(self) -> bool:
        """Begin a turn for each image that is worth one, and return whether there is any."""
        return self._job.pacing.next_turn(self._rows, self.passes.left_on_cpu)

    @property
    def turn(self) -> Turn:
        """What each image has left of its turn, and what its stages have spent and earned."""
        ledger, rows = self._ledger, self._rows
        return Turn(
            left=(self._job.pacing.turn_ends - ledger.passes)[rows].clamp(min=0),
            spent={guide: passes[rows] for guide, passes in ledger.effort.items()},
            earning={guide: rate[rows] for guide, rate in ledger.earning.items()},
            gradients_failed=ledger.gradients_failed[rows],
            scores_moved=ledger.scores_moved[rows],
            owed_full_effort=self._job.pacing.owed_full_effort[rows],
        )

    def owe_full_effort(self, where: Tensor) -> None:
        """Keep images from being stopped early.

        Args:
            where: One bool for each image.
        """
        self._job.pacing.owed_full_effort[self._rows] |= where.cpu()

    # Calling the model.

    def propose(
        self,
        values: Tensor,
        units: Tensor | None = None,
        loss: Loss = "ce",
        *,
        used: Tensor | None = None,
        squares: Tensor | None = None,
    ) -> Tensor:
        """One pass: try one example for each image. One that is over budget raises `BudgetError`.

        Args:
            values: N x G x m new values for `units`, or else whole images. On an 8-bit image they are rounded
                to the grid.
            units: N x m distinct indices.
            loss: "ce" for cross-entropy, or "cw" for the Carlini-Wagner margin.
            used: Bool, N x m: the columns that count, where images change different numbers of units.
            squares: If the budget counts patches: bool N x H x W, true at each square's top left pixel.
                By default each changed pixel takes a square of its own.

        Returns:
            Each image's loss. Lower is nearer the goal.
        """
        self.passes.charge(1)
        proposal = self._box.examples(values, units, used, squares)
        self._box.check_count(proposal.changed)
        losses = self._loss(self._forward(proposal.images), loss)
        self._offer(proposal)
        return losses

    def probe(self, values: Tensor, loss: Loss = "ce", *, offer: bool = True) -> Tensor:
        """One pass: like `propose`, but an image with more than k changes is merely not a candidate.

        Args:
            values: Whole images, N x G x U, between `lower` and `upper`.
            loss: As in `propose`.
            offer: Without it, none is a candidate. That lets a method improve on a success first.
        """
        self.passes.charge(1)
        proposal = self._box.examples(values)
        losses = self._loss(self._forward(proposal.images), loss)
        if offer:
            self._offer(proposal)
        return losses

    def propose_many(
        self, values: Tensor, units: Tensor, loss: Loss = "ce", *, offer: Tensor | None = None
    ) -> Population:
        """P passes: try P examples for each image. The one of the highest margin is its candidate.

        Args:
            values: N x P x G x m.
            units: N x P x m. A unit that repeats within an example takes its first value.
            loss: As in `propose`.
            offer: One bool for each image: whether it may have a candidate.
        """
        images, size = units.shape[:2]
        self.passes.charge(size)
        values, units = self._box.population(values, units)
        owners = torch.arange(images, device=units.device).unsqueeze(1).expand(-1, size).flatten()

        def forward(owners: Tensor, units: Tensor, values: Tensor) -> tuple[Tensor]:
            # Built chunk by chunk, since N P whole images may not fit in memory.
            return (
                self._forward(self.clean[owners].scatter_(2, units.unsqueeze(1).expand_as(values), values)),
            )

        (logits,) = self._classifier.chunks.map(forward, owners, units, values)
        margins, best = self._readings.note_population(logits)
        self._offer(self._box.examples(edited(self.clean, units[best], values[best])), offer)
        losses = loss_of(logits, self.classes[owners], name=loss, targeted=self.targeted).float()
        return Population(
            loss=losses.nan_to_num(torch.inf).view(images, size),
            logits=logits.unflatten(0, (images, size)),
            clear=margins > self.tolerance,
        )

    def gradient(
        self, images: Tensor, loss: Loss = "ce", *, rival: Tensor | None = None, smooth: bool = False
    ) -> Gradient:
        """Two passes: the loss and its gradient. An image whose gradient is zero or NaN leaves the stage.

        Args:
            images: N x G x U. They need not keep to the budget, and are not candidates.
            loss: As in `propose`.
            rival: Untargeted: for each image, one class to turn the gradient towards, or -1.
            smooth: Round off ReLU's kink in the backward pass.
        """
        result = self._backward(images, loss, rival, smooth)
        self._readings.note_gradients(result.gradient.unsqueeze(0))
        result.gradient.nan_to_num_(0, 0, 0)
        return result

    def attempt(
        self,
        values: Tensor,
        units: Tensor | None = None,
        loss: Loss = "ce",
        *,
        rival: Tensor | None = None,
        offer: bool = True,
        squares: Tensor | None = None,
    ) -> Gradient:
        """Two passes: `probe` and `gradient` in one.

        Args:
            values: As in `propose`.
            units: As in `propose`.
            loss: As in `propose`.
            rival: As in `gradient`.
            offer: As in `probe`.
            squares: As in `propose`.
        """
        proposal = self._box.examples(values, units, squares=squares)
        result = self.gradient(proposal.images, loss, rival=rival)
        if offer:
            self._offer(proposal)
        return result

    def slopes(
        self, images: Tensor, objective: Objective, count: int, classes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """1 + `count` passes: several functions of the logits, and a gradient for each.

        Args:
            images: As in `gradient`.
            objective: From the logits and `classes` to N x count values.
            count: How many values it gives for each image.
            classes: By default, the labels or the targets.

        Returns:
            The N x count values, and their gradients, N x count x G x U.
        """
        self.passes.charge(1 + count)
        logits, values, gradients = self._classifier.gradients(
            images.reshape(-1, *self.image_shape), self.classes if classes is None else classes, objective
        )
        self._readings.note_logits(logits)
        gradients = self._box.mask_gradients(gradients.view(-1, count, *self.clean.shape[1:]).transpose(0, 1))
        self._readings.note_gradients(gradients)
        return values.to(gradients.dtype).nan_to_num(), gradients.nan_to_num_(0, 0, 0).transpose(0, 1)

    def score_views(self, images: Tensor) -> Tensor:
        """One pass on a certified model: the scores of each of its `views`, N x views x classes.

        Args:
            images: As in `gradient`.
        """
        if self._job.by_view is None:
            raise InputError("Only a certified model has views.")
        self.passes.charge(1)
        return self._job.by_view.scores(images.reshape(-1, *self.image_shape))

    def measure_clean(self) -> Gradient:
        """Two passes: the clean margin, which progress is then measured from, and its smooth gradient.

        Unlike in `gradient`, an image stays in the stage if that is zero.
        """
        result = self._backward(self.clean, "cw", rival=None, smooth=True)
        self._ledger.convergence.note_clean_margin(self._rows, self.margin.cpu())
        result.gradient.nan_to_num_(0, 0, 0)
        return result

    # What the passes have shown.

    @property
    def logits(self) -> Tensor:
        """Of the last pass, N x classes."""
        return self._readings.logits

    @property
    def margin(self) -> Tensor:
        """Per image: how far the last pass was past the decision boundary. It is negative before that."""
        return self._readings.margin

    @property
    def clear(self) -> Tensor:
        """Per image: whether the last pass's margin was above `tolerance`, whatever the budget."""
        return self.margin > self.tolerance

    @property
    def succeeded(self) -> Tensor:
        """Per image, when minimising: whether the last proposal seems to have fooled it within `goal`."""
        return self._candidates.succeeded

    @property
    def goal(self) -> Tensor:
        """Per image: the most units worth changing. That is k, or one less than its sparsest example."""
        return self._candidates.goal

    @property
    def widest_goal(self) -> int:
        """No image's `goal` is higher. Reading it does not wait for the device."""
        return max(self._ledger.goal(self._rows, self.k).tolist(), default=1)

    @property
    def nearest(self) -> Tensor:
        """The best proposal so far, by any stage. At first it is the clean image."""
        return self._candidates.nearest

    @property
    def draft(self) -> Tensor:
        """An example of any size, for the next stage. Set it to leave one; a judged example overrides it."""
        if self._draft is None:
            found = self._ledger.found[self._rows].to(self.clean.device).view(-1, 1, 1)
            judged = self.budget.by_unit(self._ledger.examples[self._rows])
            self._draft = torch.where(found, judged, self._job.handover.drafts(self._rows))
        return self._draft

    @draft.setter
    def draft(self, values: Tensor) -> None:
        self._draft = torch.where(self._finished.view(-1, 1, 1), self.draft, self._box.admit(values))

    # From a proposal to the judge.

    def _forward(self, images: Tensor) -> Tensor:
        return self._classifier.logits(images.view(-1, *self.image_shape))

    def _backward(self, images: Tensor, loss: Loss, rival: Tensor | None, smooth: bool) -> Gradient:
        self.passes.charge(2)
        if rival is None or self.targeted:
            classes, objective = self.classes, partial(loss_of, name=loss, targeted=self.targeted)
        else:
            classes, objective = torch.stack([self.classes, rival], 1), partial(aimed_loss, name=loss)
        logits, gradient = self._classifier.gradient(
            images.reshape(-1, *self.image_shape), classes, objective, smooth
        )
        losses = self._loss(logits, loss)
        return Gradient(losses, self._box.mask_gradients(gradient.view_as(self.clean)), self.margin > 0)

    def _loss(self, logits: Tensor, loss: Loss) -> Tensor:
        """Note the logits, and return their loss. It is at its worst where they hold NaN."""
        nan = self._readings.note_logits(logits)
        losses = loss_of(logits, self.classes, name=loss, targeted=self.targeted)
        return losses.float().masked_fill(nan, torch.inf)

    def _offer(self, proposal: Proposal, where: Tensor | None = None) -> None:
        self._proposed = True
        if self._until_fooled:
            self._finished |= self.clear & (proposal.changed > self.goal)
        margin = self.margin if where is None else self.margin.where(where, -torch.inf)
        self._candidates.offer(proposal, margin)

    def _sync(self, must_leave: Tensor | bool = False) -> Tensor:
        """Wait for the device, update the ledger, ask the judge, and drop finished images. Returns which."""
        ledger, rows, readings = self._ledger, self._rows, self._readings
        # One copy, so one wait.
        breached, worth_judging, finished, scores_moved, nan_output, zero_gradient, nan_gradient = (
            torch.stack(
                [
                    self._box.breached,
                    self._candidates.worth_judging,
                    self._finished,
                    readings.scores_moved,
                    readings.nan_output,
                    readings.zero_gradient,
                    readings.nan_gradient,
                ]
            ).cpu()
        )
        if breached.any():
            raise BudgetError(
                f"The attack proposed an example outside its budget ({self.budget}), range or region."
            )
        passes, gradients_failed = self.passes.spent_on_cpu, zero_gradient | nan_gradient
        self.passes.mark_synced()
        ledger.record_steps(rows, passes, self._proposed, scores_moved, gradients_failed)
        ledger.flag(Code.NAN_OUTPUTS, rows, nan_output)
        if self._classifier.differentiable:
            ledger.flag(Code.ZERO_GRADIENTS, rows, zero_gradient)
            ledger.flag(Code.NAN_GRADIENTS, rows, nan_gradient)

        if worth_judging.any():
            passed = self._judge(worth_judging)
            if self._until_fooled:
                finished = finished | passed
        ledger.convergence.note_nearest_miss(rows, passes, self._candidates.nearest_margin.cpu())

        done = self._job.done
        leaving: Tensor = done[rows] | finished | gradients_failed | must_leave
        self._drop(leaving)
        self._job.on_sync(done)
        return leaving

    def _judge(self, worth_judging: Tensor) -> Tensor:
        """Submit each image's nearest candidate, and return which passed.

        If several steps have gone by, a minimising search may hold a sparser one too. That goes first.
        """
        candidates = self._candidates
        sparsest_passed = self._submit(
            candidates.has_sparser.cpu(),
            candidates.sparsest,
            candidates.sparsest_squares,
            candidates.sparsest_margin,
        )
        passed = sparsest_passed | self._submit(
            worth_judging & ~sparsest_passed,
            candidates.nearest,
            candidates.nearest_squares,
            candidates.nearest_margin,
        )
        candidates.take_verdicts(sparsest_passed, passed, self._ledger.goal(self._rows, self.k))
        return passed

    def _submit(self, among: Tensor, examples: Tensor, squares: Tensor | None, margin: Tensor) -> Tensor:
        passed = torch.zeros_like(among)
        if among.any():
            squares = None if squares is None else squares[among]
            passed[among] = self._ledger.submit(self._rows[among], examples[among], self.budget, squares)
            if not self._ledger.judge.random:
                self.warn(Code.JUDGE_DISAGREES, among & ~passed & (margin.cpu() > self._job.sure_margin))
        return passed

    # Images that come and go.

    def _take_over(self) -> None:
        """Start from where the last stage left off."""
        self._candidates = Candidates(self._job, self._rows, self.k)
        self._draft = None
        self.notes = self._job.handover.notes(self._rows)
        if (ends := self._job.handover.ends(self._rows)) is not None:
            self._box.narrow(*ends)

    def _hand_over(self, images: Tensor) -> None:
        self._job.handover.keep_nearest(self._rows[images], self.nearest[images])
        notes = {name: values[images] for name, values in self.notes.items()}
        self._job.handover.keep_notes(self._rows[images], notes)
        if self._draft is not None:
            self._job.handover.keep_drafts(self._rows[images], self._draft[images])

    def _drop(self, leaving: Tensor) -> None:
        if leaving.any():
            self._hand_over(leaving)
            keep_rows([self, self.notes, self.passes, self._box, self._readings, self._candidates], ~leaving)

    def _next_keys(self) -> Tensor:
        self._draws += 1
        return randomness.branch(self._keys, self._draws)
