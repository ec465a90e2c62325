"""The default attack: an opening, and then turns that two searches share by what each is earning."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.auto.label_search import LabelSearch
from fewpixels.attacks.auto.local_search import LocalSearch
from fewpixels.attacks.auto.patch_search import PatchDescent, PatchWalk
from fewpixels.attacks.auto.size_search import SizeSearch
from fewpixels.attacks.auto.vertex import STEP_PASSES, Vertex
from fewpixels.attacks.auto.view_search import ViewSearch
from fewpixels.attacks.common.moves import is_narrowed
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code
from fewpixels.search.pacing import FULL_PASSES, FULL_PASSES_EACH_WAY
from fewpixels.search.search import Search, Turn

# The opening gives Vertex so many passes, or this share of fewer, and the local search so many.
OPENING_PASSES, OPENING_SHARE = 90, 0.8
OPENING_LOCAL_PASSES = 30
# With patches, each place takes several steps, so the gradient search opens for longer.
PATCH_PASSES, PATCH_SHARE = 270, 0.9
# On a certified model, the view search comes first, with at most this share of the passes.
VIEW_SHARE = 0.8
# The size search runs if it fits into this share of the passes left, or into all of them if Vertex gave up.
SIZE_SHARE = 0.4
# With fewer passes, a new start would cost more than the size search can gain.
LEAST_PASSES_TO_GIVE_UP = 300

# In each turn Vertex holds so many times the moves that it may propose, and sheds the surplus.
SURPLUS = 3.0
# Each search gets at least this share of a turn.
LEAST_SHARE = 0.15
# Earnings are lumpy, so each search is credited with closing this share of the margin beyond what it did.
CREDIT = 0.015
# Gradients that delivered in the opening get so many times that.
TRUSTED = 4

BY_SCORES = {Code.GRADIENTS_MISLEAD: 0.0}


@dataclass(frozen=True)
class Auto:
    """The default: Vertex, a search for the size of change that gets past a filter, and a local search.

    The last uses no gradients, since they can mislead. It takes turns with Vertex.
    """

    minimises = True
    anytime = True
    takes_patches = True

    gradient_share: float | None = None
    """Vertex's share of each turn. By default, it follows what each search is earning on that image."""

    def __post_init__(self) -> None:
        if self.gradient_share is not None and not 0 < self.gradient_share < 1:
            raise InputError(f"gradient_share must lie between 0 and 1, not {self.gradient_share!r}.")

    def run(self, search: Search) -> None:
        if search.budget.unit_type.is_patch:
            self._search_patches(search)
            return
        self._open(search)
        while search.next_turn():
            search.stage(Vertex(surplus=SURPLUS), most=self._for_gradients(search.turn), effort="gradients")
            search.stage(LabelSearch(), most=_for_labels(search.turn), effort="scores")
            search.stage(LocalSearch(), watch=BY_SCORES, most=search.turn.left, effort="scores")

    def _search_patches(self, search: Search) -> None:
        # A new place pays off in a leap, so slow progress does not show that an image is hopeless.
        search.owe_full_effort(torch.ones_like(search.succeeded))
        search.stage(
            PatchDescent(), self.gradient_share or PATCH_SHARE, most=PATCH_PASSES, effort="gradients"
        )
        search.stage(PatchWalk(), watch=BY_SCORES, most=OPENING_LOCAL_PASSES, effort="scores")
        search.stage(SizeSearch(), SIZE_SHARE, effort="scores")
        while search.next_turn():
            search.stage(PatchDescent(), most=self._for_gradients(search.turn), effort="gradients")
            search.stage(PatchWalk(), watch=BY_SCORES, most=search.turn.left, effort="scores")

    def _open(self, search: Search) -> None:
        # One pass recalls how near an earlier search came.
        search.stage(LocalSearch(), most=(search.nearest != search.clean).flatten(1).any(1).long())

        if search.views is not None:
            search.stage(ViewSearch(), VIEW_SHARE, effort="scores")

        share = self.gradient_share or OPENING_SHARE
        vertex = Vertex(give_up=search.passes.most_left >= LEAST_PASSES_TO_GIVE_UP)
        search.stage(vertex, share, most=OPENING_PASSES, effort="gradients")

        search.stage(SizeSearch(), torch.where(_gave_up(search.turn), 1, SIZE_SHARE), effort="scores")

        # Vertex starts again where it now knows a defence's threshold, or left early.
        again = is_narrowed(search).cpu() | _gave_up(search.turn)
        search.owe_full_effort(again)
        search.stage(Vertex(), again * share, most=OPENING_PASSES, effort="gradients")

        search.stage(LocalSearch(), watch=BY_SCORES, most=OPENING_LOCAL_PASSES, effort="scores")

    def _for_gradients(self, turn: Turn) -> Tensor:
        """Vertex's passes in this turn."""
        passes = _by_earnings(turn) if self.gradient_share is None else self.gradient_share * turn.left
        return passes.ceil().long().clamp(min=0).minimum(turn.left) * ~turn.gradients_failed


def _by_earnings(turn: Turn) -> Tensor:
    with_gradients, without = turn.spent["gradients"], turn.spent["scores"]
    credit = CREDIT * torch.where(turn.owed_full_effort, 1, TRUSTED)
    rate = turn.earning["gradients"] + credit / with_gradients.clamp(min=1)
    other_rate = turn.earning["scores"] + CREDIT / without.clamp(min=1)
    share = (rate / (rate + other_rate)).clamp(LEAST_SHARE, 1 - LEAST_SHARE)
    # A defence can blind either search, so each is brought up in time to what a full search needs.
    progress = ((with_gradients + without + turn.left) / FULL_PASSES).clamp(max=1)
    due = (FULL_PASSES_EACH_WAY + STEP_PASSES) * progress**2
    return (share * turn.left).clamp(due - with_gradients, turn.left - (due - without))


def _gave_up(turn: Turn) -> Tensor:
    return turn.owed_full_effort | turn.gradients_failed


def _for_labels(turn: Turn) -> Tensor:
    """The whole turn, where there are neither gradients nor scores to follow."""
    return turn.left * (turn.gradients_failed & ~turn.scores_moved)
