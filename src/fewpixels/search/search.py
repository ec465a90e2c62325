"""How an attack calls the model. Each call is counted, checked and watched for finds."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from fewpixels.classifier.wrapper import Objective
from fewpixels.core import randomness
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code
from fewpixels.core.judge import margin_of
from fewpixels.core.losses import Loss, aimed_loss, loss_of
from fewpixels.search.active import at, by_example, with_repeats_alike
from fewpixels.search.finds import Finds
from fewpixels.search.job import Job
from fewpixels.search.ledger import Way
from fewpixels.search.stepping import OutOfPassesError, Stepping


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


class Trials(NamedTuple):
    """Each is N x P, and the logits have the classes after that."""

    loss: Tensor
    logits: Tensor
    clear: Tensor


def run_stage(attack: Attack, job: Job, rows: Tensor, limit: Tensor, keys: Tensor) -> None:
    """Run `attack` on some images of the batch, each with its own pass limit and random key."""
    able = limit > 0
    if able.any():
        search = Search(job, rows[able], limit[able], keys[able])
        with suppress(OutOfPassesError):
            attack.run(search)
        search._settle(over=True)


class Search(Stepping):
    """An attack's view of the images that are not finished.

    Images are laid out as N x G x U: U units of G values each. G is the number of channels if the budget
    counts pixels, and 1 if it counts values, so one algorithm serves both.
    """

    def stage(
        self,
        attack: Attack,
        share: float | Tensor = 1.0,
        watch: Mapping[Code, float] | None = None,
        *,
        effort: Way | None = None,
    ) -> None:
        """Run another attack on the unfinished images, with a share of the passes that each has left.

        Each code in `watch` is reported if many images fall after that share of the stage. `effort` books the
        stage's passes towards a search of full strength.
        """
        if self.minimising and not minimises(attack):
            raise InputError(
                f"{type(attack).__name__} does not minimise, so a minimising attack cannot stage it."
            )
        share = torch.as_tensor(share).cpu().expand(len(self._rows))[~self._settle()]
        ledger, rows = self._job.ledger, self._rows
        before, limit = ledger.passes[rows], ((self._limit - self._spent) * share).long()
        ledger.watch(watch or {}, rows, limit)
        self._hand_over(torch.ones_like(rows, dtype=torch.bool))
        self._draws += 1
        keys = randomness.branch(self._active.keys, self._draws).cpu()
        run_stage(attack, self._job, rows, limit, keys)
        spent = ledger.passes[rows] - before
        ledger.watch({}, rows, limit)
        if effort is not None:
            ledger.effort[effort][rows] += spent
        self._set_limit(self._limit - spent)
        self._finds, self._active.draft = Finds(self._job, rows, self.k), None
        self._load_ends()
        self._drop(ledger.meets(self._job.enough)[rows])

    def gradient(
        self,
        images: Tensor,
        loss: Loss = "ce",
        *,
        rival: Tensor | None = None,
        smooth: bool = False,
    ) -> Slope:
        """Two passes: the loss to minimise and its gradient, at images that need not keep to the budget.

        Untargeted, `rival` turns an image's gradient towards one class, unless it is -1. `smooth` rounds
        off ReLU's kink in the backward pass.
        """
        slope = self._slope(images, loss, rival, smooth)
        self._active.note_gradients(slope.gradient.unsqueeze(0))
        slope.gradient.nan_to_num_(0, 0, 0)
        return slope

    def measure_clean(self) -> Slope:
        """Two passes: the margin loss of the clean images, which progress is then measured from.

        Its gradient is smooth. Unlike in `gradient`, an image stays in the stage if that is zero.
        """
        slope = self._slope(self.clean, "cw", None, smooth=True)
        self._job.ledger.clean_margin[self._rows] = self.margin.cpu()
        slope.gradient.nan_to_num_(0, 0, 0)
        return slope

    def _slope(self, images: Tensor, loss: Loss, rival: Tensor | None, smooth: bool) -> Slope:
        self._charge(2)
        active = self._active
        classes, objective = active.classes, partial(loss_of, name=loss, targeted=self.targeted)
        if rival is not None and not self.targeted:
            classes, objective = torch.stack([classes, rival], 1), partial(aimed_loss, name=loss)
        logits, gradient = self._job.optimised.classifier.gradient(
            images.reshape(-1, *self.image_shape), classes, objective, smooth
        )
        gradient = self._within_region(gradient.view_as(active.clean))
        return Slope(self._read(logits, loss), gradient, self.margin > 0)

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
        value = self._read(self._logits(examples), loss)
        self._offer(examples, changed)
        return value

    def probe(self, values: Tensor, loss: Loss = "ce", *, offer: bool = True) -> Tensor:
        """One pass: like `propose` for a whole image, but more than k units is merely not a find.

        Nor is anything, without `offer`: that lets a method improve on a success before it hands one in.
        """
        self._charge(1)
        examples, changed = self._active.examples(values, None, None)
        value = self._read(self._logits(examples), loss)
        if offer:
            self._offer(examples, changed)
        return value

    def attempt(
        self,
        values: Tensor,
        units: Tensor | None = None,
        loss: Loss = "ce",
        *,
        rival: Tensor | None = None,
        offer: bool = True,
    ) -> Slope:
        """Two passes: `probe` and `gradient` in one."""
        examples, changed = self._active.examples(values, units, None)
        slope = self.gradient(examples, loss, rival=rival)
        if offer:
            self._offer(examples, changed)
        return slope

    def slopes(
        self, images: Tensor, objective: Objective, count: int, classes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """1 + `count` passes: the N x count values of `objective`, and their gradients, N x count x G x U.

        It is given the logits and `classes`, which are by default the labels or the targets.
        """
        self._charge(1 + count)
        logits, values, gradients = self._job.optimised.classifier.gradients(
            images.reshape(-1, *self.image_shape), self.classes if classes is None else classes, objective
        )
        self._active.note_logits(logits)
        gradients = self._within_region(gradients.view(-1, count, *self.clean.shape[1:]).transpose(0, 1))
        self._active.note_gradients(gradients)
        return values.to(gradients.dtype).nan_to_num(), gradients.nan_to_num_(0, 0, 0).transpose(0, 1)

    def runners_up(self, most: int) -> Tensor:
        """One pass: the `rivals` of the clean images."""
        self._charge(1)
        self._active.note_logits(self._logits(self.clean))
        return self.rivals(most)

    def aim(self) -> Tensor:
        """For a method that needs a target: that, or else the clean image's runner-up, for one pass."""
        return self.classes if self.targeted else self.runners_up(1)[:, 0]

    def propose_many(
        self, values: Tensor, units: Tensor, loss: Loss = "ce", *, offer: Tensor | None = None
    ) -> Trials:
        """P passes: try P examples for each image, as N x P x G x m values of N x P x m units.

        A unit that repeats within an example takes its first value. Only images in the mask `offer`
        can have a find.
        """
        count, population, width = units.shape
        self._charge(population)
        active, classifier = self._active, self._job.optimised.classifier
        active.over_budget |= width > self.k
        values = active.admit(values.transpose(1, 2).flatten(2), units.flatten(1))
        values = by_example(values, population).flatten(0, 1)
        units = units.flatten(0, 1)
        values = with_repeats_alike(values, units)

        def edited(owners: Tensor, places: Tensor, new: Tensor) -> Tensor:
            return active.clean[owners].scatter_(2, places.unsqueeze(1).expand_as(new), new)

        images = torch.arange(count, device=units.device)
        owners = images.unsqueeze(1).expand(-1, population).flatten()
        (logits,) = classifier.chunks.map(
            lambda *edits: (self._logits(edited(*edits)),), owners, units, values
        )
        margins = margin_of(logits, active.classes[owners], self.targeted).view(count, population)
        active.nan_output |= margins.isnan().any(1)
        active.moved |= margins.amin(1) < margins.amax(1)
        margins = margins.nan_to_num(-torch.inf)
        best = images * population + margins.argmax(1)
        active.note_logits(logits[best])
        self._offer(*active.examples(edited(images, units[best], values[best]), None, None), offer)
        losses = loss_of(logits, active.classes[owners], name=loss, targeted=self.targeted).float()
        return Trials(
            losses.nan_to_num(torch.inf).view_as(margins),
            logits.unflatten(0, margins.shape),
            margins > self.tolerance,
        )

    def propose_each(self, values: Tensor, units: Tensor) -> Trials:
        """m passes: try each of the N x G x m values on its unit alone."""
        return self.propose_many(values.transpose(1, 2).unsqueeze(3), units.unsqueeze(2))

    at = staticmethod(at)

    def _logits(self, images: Tensor) -> Tensor:
        return self._job.optimised.classifier.logits(images.view(-1, *self.image_shape))

    def _within_region(self, gradients: Tensor) -> Tensor:
        gradients = gradients.to(self.clean.dtype)
        return gradients.masked_fill(self.lower == self.upper, 0) if self._has_region else gradients

    def _offer(self, examples: Tensor, changed: Tensor, where: Tensor | None = None) -> None:
        self._proposed = True
        if self._until_fooled:
            self._active.done |= self.clear & (changed > self.goal)
        self._finds.offer(
            examples, self.margin if where is None else self.margin.where(where, -torch.inf), changed
        )

    def _read(self, logits: Tensor, loss: Loss) -> Tensor:
        """The loss, which is at its worst where the output is NaN."""
        nan = self._active.note_logits(logits)
        value = loss_of(logits, self._active.classes, name=loss, targeted=self.targeted)
        return value.float().masked_fill(nan, torch.inf)
