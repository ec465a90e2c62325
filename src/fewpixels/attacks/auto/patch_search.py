"""The two searches that `auto` takes turns with where the budget counts patches. They share their best.

The gradient says little about where a square should go, but much about its pattern. And a good pattern
does much the same at any place. So the best pattern is tried at many places, and then fitted to the best one.
That holds less for a model without convolutions, so some patterns also start from scratch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import first_columns, is_narrowed
from fewpixels.attacks.common.patches import (
    Patches,
    by_place,
    drawn_places,
    moved_at_random,
    random_signs,
    room,
    shifted,
    within,
)
from fewpixels.core.losses import Loss
from fewpixels.search.search import Search

# A search that minimises starts with so many squares, and adds this share in each round that fails.
FIRST_COUNT, GROWTH = 2, 0.3
KEPT_AFTER_SUCCESS = 0.75
# A round scans two places in each of so many steps. It then fits the pattern, for so many steps each, at
# the best of those places, beside the best so far, and from scratch at a new place.
SCAN_STEPS, FIT_STEPS = 8, 4
REACH = 2
# A place is drawn by its promise, which each scan there lowers by this factor.
TRIED = 0.3
# The power of the promise. A scan is cheap and looks widely, but a fit from scratch goes to the best places.
SHARPNESS = {"tries": 1, "fits": 12}
# The size of a step on the values, in halves of the box.
STEP = 1.1
# A fit from scratch aims at one of so many of the clean image's likeliest classes.
RIVALS = 4
# A draw under each of these bounds makes the walk move a square: anywhere and with another pattern, anywhere,
# or by a pixel or two. Any other draw only varies its pattern.
FAR_AND_VARIED, FAR, NEAR = 0.1, 0.25, 0.35
# Likewise, a varied pattern gets one colour, or another strength, or else new values for a few pixels.
ONE_COLOUR, RESCALED = 0.1, 0.2


@dataclass(frozen=True)
class PatchDescent:
    """Rounds of a scan for a new place, and of gradient steps on the values."""

    minimises = True

    def run(self, search: Search) -> None:
        # The first turn has no pattern to scan with yet.
        skipped = 0 if "places" in search.notes else SCAN_STEPS
        best, trial = _Best(search), _Trial()
        for step in search.steps([best, trial], cost=2):
            if step == 0:
                trial.begin(search, best)
                continue
            phase = (step - 1 + skipped) % (SCAN_STEPS + 3 * FIT_STEPS)
            if phase == 0:
                trial.start_from_best(search, best, grow=True)
            elif phase == SCAN_STEPS + FIT_STEPS:
                trial.start_beside_best(search, best)
            elif phase == SCAN_STEPS + 2 * FIT_STEPS:
                trial.start_from_scratch(search, best)
            if phase < SCAN_STEPS:
                trial.scan(search, best)
                trial.scan(search, best)
            else:
                trial.fit(search, best)


@dataclass(frozen=True)
class PatchWalk:
    """Changes one square of the best, and keeps the change unless the loss rose. It needs no gradients."""

    minimises = True

    def run(self, search: Search) -> None:
        best = _Best(search)
        for _ in search.steps(best):
            patches, chosen = best.to_change(search, weakest=False, grow=True)
            is_new = (chosen & ~best.patches.held).any(1, keepdim=True)
            kind = search.random(1).masked_fill(is_new, 0)
            far = drawn_places(best.room, search.random(search.k))
            places = torch.where(
                kind < FAR,
                far,
                moved_at_random(search, patches.places, REACH).where(kind < NEAR, patches.places),
            )
            amounts = _varied(search, patches.amounts, is_new)
            amounts = amounts.where(
                ((kind < FAR_AND_VARIED) | (kind >= NEAR)).view(-1, 1, 1, 1), patches.amounts
            )
            trial = _with(patches, chosen, places, amounts)
            images, squares = trial.proposal(search)
            best.update(search, trial, search.propose(images, loss=_loss_name(search), squares=squares))


class _Best:
    """Each image's squares of the lowest loss so far. They are in the search's notes, for the next turn."""

    def __init__(self, search: Search) -> None:
        self.room = room(search)
        count, groups, _ = search.clean.shape
        places = search.goal.new_zeros(count, search.k)
        amounts = search.clean.new_zeros(count, groups, search.k, search.budget.unit_type.area)
        fresh = Patches(places, amounts, places.bool())._asdict() | {
            "worth": places.float(),
            "loss": places[:, 0].float(),
            "measured": places[:, 0].bool(),
            "count": places[:, 0],
            "tries": torch.zeros_like(self.room),
        }
        # The search drops finished images from this dict itself.
        self.notes = search.notes
        self.notes.update(fresh | self.notes)
        # Once a defence's threshold is known, it takes twice the amount to reach the end of the box.
        narrowed = is_narrowed(search)
        newly = narrowed & ~self.notes.get("narrowed", narrowed)
        self.notes.update(
            narrowed=narrowed,
            measured=self.notes["measured"] & ~newly,
            amounts=self.notes["amounts"] * (1 + newly.view(-1, 1, 1, 1)),
        )

    @property
    def patches(self) -> Patches:
        return Patches(*(self.notes[name] for name in Patches._fields))

    @property
    def loss(self) -> Tensor:
        """Infinite where the squares have changed since it was measured."""
        return self.notes["loss"].where(self.notes["measured"], torch.inf)

    def to_change(self, search: Search, weakest: bool, grow: bool) -> tuple[Patches, Tensor]:
        """The best squares with as many more as are due, and the columns that need a new square."""
        held, first = self.patches.held, FIRST_COUNT if search.minimising else search.k
        due = first_columns(
            self.notes["count"].where(self.notes["count"] > 0, first).minimum(search.goal), search.k
        )
        due = due if grow else held | (due & ~held.any(1, keepdim=True))
        # The held ones come first, by falling worth.
        draws = search.random(1).square() if weakest else search.random(1)
        column = ((1 - draws) * held.sum(1, keepdim=True)).ceil().long() - 1
        added = due & ~held
        one = torch.arange(search.k, device=held.device) == column
        return self.patches._replace(held=due), added | (one & ~added.any(1, keepdim=True))

    def update(self, search: Search, trial: Patches, loss: Tensor, worth: Tensor | None = None) -> None:
        notes, succeeded = self.notes, search.succeeded
        better = (loss <= self.loss) | succeeded
        best = trial.where(better, self.patches)
        worth = notes["worth"] if worth is None else worth.float().where(better.unsqueeze(1), notes["worth"])
        worth, order = worth.masked_fill(~best.held, -torch.inf).sort(dim=1, descending=True, stable=True)
        held = best.held.sum(1)
        kept = torch.where(succeeded, (KEPT_AFTER_SUCCESS * held).long().clamp(min=1), held).minimum(
            search.goal
        )
        notes.update(
            places=best.places.gather(1, order),
            amounts=best.amounts.take_along_dim(order.view(len(order), 1, -1, 1), 2),
            held=first_columns(kept, search.k),
            worth=worth.nan_to_num(0, 0, 0),
            loss=loss.minimum(self.loss),
            measured=(kept == held) & ~succeeded,
            count=torch.where(succeeded, kept, kept + 1 + (GROWTH * kept).long()),
        )


class _Trial:
    """The squares that the gradient search is working on."""

    @property
    def patches(self) -> Patches:
        return Patches(self._places, self._amounts, self._held)

    def begin(self, search: Search, best: _Best) -> None:
        """Two passes, for the clean image's classes and gradient."""
        gradient = search.measure_clean().gradient
        others = search.logits.scatter(1, search.classes.unsqueeze(1), -torch.inf)
        self._rivals = others.topk(min(RIVALS, others.shape[1] - 1)).indices
        best.notes.setdefault("promise", _promise(search, gradient))
        best.notes.setdefault("fits", torch.zeros_like(best.room))
        self.start_from_best(search, best, grow=True)

    def start_from_best(self, search: Search, best: _Best, grow: bool) -> None:
        """One of its weaker squares is chosen for a change, unless new ones are due."""
        patches, self._chosen = best.to_change(search, weakest=True, grow=grow)
        is_new = self._chosen & ~best.patches.held
        amounts = random_signs(search, *patches.amounts.shape[2:])
        self._places, self._amounts, self._held = _with(
            patches, is_new, _drawn(search, best, "tries"), amounts
        )
        self._loss, self._rival = torch.full_like(best.loss, torch.inf), torch.full_like(search.goal, -1)
        self._most = self._amounts.abs().amax((1, 3), keepdim=True).clamp(min=1)

    def start_beside_best(self, search: Search, best: _Best) -> None:
        self.start_from_best(search, best, grow=False)
        self._places = moved_at_random(search, self._places, REACH).where(self._chosen, self._places)

    def start_from_scratch(self, search: Search, best: _Best) -> None:
        self.start_from_best(search, best, grow=False)
        places, amounts = _drawn(search, best, "fits"), torch.zeros_like(self._amounts)
        self._places, self._amounts, _ = _with(self.patches, self._chosen, places, amounts)
        most = _most_amount(search).to(amounts.dtype)
        self._most = most.where(self._chosen.view(len(most), 1, -1, 1), self._most)
        best.notes["fits"] = best.notes["fits"].scatter_add(1, places, self._chosen.float())
        self._rival = self._rivals.gather(1, (search.random(1).square() * self._rivals.shape[1]).long())[:, 0]

    def scan(self, search: Search, best: _Best) -> None:
        """One pass. It moves to the new places if they beat those of this scan so far."""
        moved = _with(
            self.patches,
            self._chosen,
            _like(search, _drawn(search, best, "tries"), self._places),
            self._amounts,
        )
        best.notes["tries"] = best.notes["tries"].scatter_add(1, moved.places, self._chosen.float())
        images, squares = moved.proposal(search)
        loss = search.propose(images, loss=_loss_name(search), squares=squares)
        best.update(search, moved, loss)
        self._places = moved.places.where((loss < self._loss).unsqueeze(1), self._places)
        self._loss = loss.minimum(self._loss)

    def fit(self, search: Search, best: _Best) -> None:
        """Two passes."""
        images, squares = self.patches.proposal(search)
        result = search.attempt(images, loss=_loss_name(search), rival=self._rival, squares=squares)
        slope, change = (
            within(search, each, self._places) for each in (result.gradient, images - search.clean)
        )
        best.update(search, self.patches, result.loss, worth=-(slope * change).sum((1, 3)))
        best.notes["promise"] = best.notes["promise"] + _promise(search, result.gradient)
        typical = slope.abs().mean((1, 3), keepdim=True).clamp(min=1e-30)
        self._amounts = (self._amounts - STEP * self._most * slope / typical).clamp(-self._most, self._most)


def _drawn(search: Search, best: _Best, tries: str) -> Tensor:
    """N x k places, mostly promising ones that the count of this name has few of."""
    promise = best.notes["promise"] / best.notes["promise"].amax(1, keepdim=True).clamp(min=1e-30)
    counts = best.notes[tries].masked_fill(best.room == 0, torch.inf)
    weights = (promise ** SHARPNESS[tries] + 1e-6) * TRIED ** (counts - counts.amin(1, keepdim=True))
    return drawn_places(weights, search.random(search.k))


def _like(search: Search, places: Tensor, others: Tensor) -> Tensor:
    """Moved to the parity of the others, since strided layers see a pattern alike only there."""
    width = search.image_shape[2]
    return shifted(
        search, places, -((places // width - others // width) % 2), -((places % width - others % width) % 2)
    )


def _promise(search: Search, gradient: Tensor) -> Tensor:
    """N x U: each place's share of all that squares could gain, if the model were linear."""
    ends = torch.where(gradient > 0, *search.ends)
    gains = by_place(search, (gradient * (search.clean - ends)).sum(1).float())
    return gains / gains.sum(1, keepdim=True).clamp(min=1e-30)


def _varied(search: Search, amounts: Tensor, is_new: Tensor) -> Tensor:
    """One colour, or a fainter pattern, can pass a filter that removes specks."""
    kind, scale = search.random(2).view(-1, 2, 1, 1).to(amounts.dtype).split(1, dim=1)
    draws = search.random(amounts.shape[1], 1, amounts.shape[3])
    few = draws <= draws.amin((1, 3), keepdim=True).clamp(min=0.25 * scale**2)
    turned = torch.where(few, torch.where(amounts > 0, -1, 1), amounts)
    most = _most_amount(search).to(amounts.dtype)
    colour = random_signs(search, 1, 1) * (2 * scale).clamp(max=1) * most
    varied = torch.where(kind < RESCALED, (amounts * (0.4 + 1.2 * scale)).clamp(-most, most), turned)
    return torch.where((kind < ONE_COLOUR) | is_new.view(-1, 1, 1, 1), colour, varied)


def _most_amount(search: Search) -> Tensor:
    """N x 1 x 1 x 1. Half of the tries pass a known threshold, since it may stop only specks."""
    return 1 + (search.notes["narrowed"].view(-1, 1, 1, 1) & (search.random(1, 1, 1) < 0.5))


def _with(patches: Patches, chosen: Tensor, places: Tensor, amounts: Tensor) -> Patches:
    """With new squares in the chosen columns."""
    amounts = amounts.where(chosen.view(len(chosen), 1, -1, 1), patches.amounts)
    return Patches(places.where(chosen, patches.places), amounts, patches.held)


def _loss_name(search: Search) -> Loss:
    return "ce" if search.targeted else "cw"
