"""Vertex's decisions between steps: how many moves to hold, when to start again, and when to give up."""

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import FIRST_COUNT, allowed_count, first_columns
from fewpixels.attacks.common.rivals import likeliest_rivals
from fewpixels.search.search import Search

# Until its first success, a minimising search grows by at least this factor a step.
LEAST_GROWTH = 1.2
# A success drops at most this share of the moves, unless fewer than so many steps are left.
MOST_DROPPED = 0.4
HURRIED_STEPS = 10
# While the smaller count fails, it creeps back up by this factor and this amount a step.
CREEP_FACTOR, CREEP_MOVES = 1.02, 0.5

# Restarts aim at so many of the likeliest classes in turn, each for so many steps.
RIVALS = 9
AIMED_STEPS = 8
# Many moves take longer to gather again, so a restart waits one more step for every so many.
MOVES_PER_STEP_OF_PATIENCE = 4

# After so many steps, moves that have delivered under this share of what they promised are being blocked.
TRIAL_STEPS = 12
LEAST_DELIVERED = 0.25


# With few moves, a new start aimed at another class gains more than a surplus. So the odds of a surplus rise
# from 0 between these counts, and leave room for new starts even then.
FEW_MOVES, MANY_MOVES, MOST_ODDS = 2, 8, 0.8
# The surplus is gone after this share of the stage.
SHED_BY = 0.8
# An image that has spent so many passes before has tried one more class.
PASSES_PER_RIVAL = 100


class Surplus:
    """More moves than may be proposed, shed slowly. The survivors are chosen with the rest in view."""

    def __init__(self, search: Search, factor: float) -> None:
        self._factor = factor
        self.applies = torch.zeros_like(search.succeeded)
        """These images go on from their nearest miss."""
        if factor > 1:
            odds = (search.goal - FEW_MOVES) / (MANY_MOVES - FEW_MOVES)
            self.applies = search.random() < odds.clamp(max=MOST_ODDS)

    def add_to(self, search: Search, count: Tensor, bound: int) -> tuple[Tensor, int]:
        """As `MoveCount.next`, with the surplus."""
        most = min(int(bound * self._factor), search.clean.shape[2])
        factor = self._factor ** (1 - search.progress / SHED_BY).clamp(min=0)
        return torch.where(self.applies, (count * factor).long().clamp(max=most), count), most


class MoveCount:
    """It is k, unless the search minimises. Then it grows until the first success, and falls after each."""

    def __init__(self, search: Search, goes_on: bool) -> None:
        self._least = float(search.k if goes_on else FIRST_COUNT)
        self._most = torch.full_like(search.margin, torch.inf)
        """Set by a success. It is fractional, so that it can creep back up."""

    def next(self, search: Search) -> tuple[Tensor, int]:
        """The count for each image in this step; and an upper bound on them, found with no device sync."""
        allowed, bound = allowed_count(search, least=int(self._least))
        self._least = min(self._least * LEAST_GROWTH, search.k)
        next_count = torch.minimum(self._most, torch.minimum(allowed, search.goal)).long()
        return next_count, min(bound, search.widest_goal)

    def adapt(self, search: Search, worth: Tensor, count: Tensor, step: int) -> None:
        """After a success, drop the weakest moves that its margin can spare."""
        held = first_columns(count, worth.shape[1])
        worth_from_here_on = worth.where(held, 0).flip(1).cumsum(1).flip(1)
        margin = search.margin.unsqueeze(1)
        # Without these, the example should still succeed.
        safely = (held & (worth_from_here_on < margin)).sum(1)
        # Without these it fails, but later steps usually win that back, and the count falls sooner.
        boldly = (held & (worth_from_here_on < 2 * margin)).sum(1).minimum((count * MOST_DROPPED).long())
        # Fewer than HURRIED_STEPS are left, at the pace so far.
        hurried = search.progress * HURRIED_STEPS > (step + 1) * (1 - search.progress)
        dropped = torch.where(hurried, safely, boldly).clamp(min=1)
        self._most = torch.where(
            search.succeeded, (count - dropped).clamp(min=1), CREEP_FACTOR * self._most + CREEP_MOVES
        )


class Restarts:
    """An image whose loss has stalled starts again. Untargeted, it then aims at another class for a while."""

    def __init__(self, search: Search, patience: int | None, aims_at_once: Tensor) -> None:
        self._patience = patience
        self.steps = torch.zeros_like(search.goal)
        """Since the last start."""
        self._restarts = aims_at_once * (search.passes.spent // PASSES_PER_RIVAL)
        self._stalled_steps = torch.zeros_like(search.goal)
        self._lowest_loss = torch.full_like(search.margin, torch.inf)
        self._rivals = self.steps.unsqueeze(1) - 1

    def choose_rivals(self, search: Search) -> None:
        self._rivals = likeliest_rivals(search, RIVALS)

    def rival(self) -> Tensor:
        """The class that each image aims at in this step, or -1."""
        turn = (self._restarts - 1) % self._rivals.shape[1]
        aims = (self._restarts > 0) & (self.steps < AIMED_STEPS)
        return torch.where(aims, self._rivals.gather(1, turn.unsqueeze(1)).squeeze(1), -1)

    def advance(self, search: Search, loss: Tensor, count: Tensor, full: Tensor) -> Tensor:
        """Count a step, and return which images start again. Only one that is `full` of moves can stall."""
        if self._patience is None:
            self.steps = self.steps + 1
            return torch.zeros_like(full)
        stalled = full & (loss >= self._lowest_loss) & ~search.succeeded
        stalled_steps = torch.where(stalled, self._stalled_steps + 1, 0)
        again = stalled_steps > self._patience + count // MOVES_PER_STEP_OF_PATIENCE
        self._lowest_loss = self._lowest_loss.minimum(loss).masked_fill(search.succeeded | again, torch.inf)
        self._restarts = self._restarts + again
        self._stalled_steps = stalled_steps.masked_fill(again, 0)
        self.steps = (self.steps + 1).masked_fill(again, 0)
        return again


class Delivery:
    """Behind a filter, moves lower the loss far less than the gradient promised. Such an image leaves."""

    def __init__(self, search: Search) -> None:
        self.clean_loss = torch.zeros_like(search.margin)
        self._shortfall = torch.zeros_like(search.margin)

    def check(self, search: Search, promised: Tensor, loss: Tensor, step: int) -> None:
        if 0 < step <= TRIAL_STEPS:
            self._shortfall += LEAST_DELIVERED * promised - (self.clean_loss - loss)
        if step == TRIAL_STEPS:
            search.finish(self._shortfall > 0)
            search.owe_full_effort(self._shortfall > 0)
