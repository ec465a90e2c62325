"""View search, for a certified model: find a move that turns each view's vote, and make as few as it takes.

Views share no pixel. So one pass tries a move in every view at once, and the effects of moves in different
views simply add up.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.box import box_at
from fewpixels.attacks.common.moves import first_columns
from fewpixels.search.box import at, edited
from fewpixels.search.search import Search
from fewpixels.voting.model import count_votes

# A step tries so many moves in each view, and then proposes the best that it has.
TRIALS_PER_STEP = 7
MOST_STEPS = 24
# The classes that it tries to make win, by the clean image's vote.
RIVALS = 9
# Between moves that turn the same votes, it takes the one that leans furthest. This is worth under a vote.
LEAN = 0.25


@dataclass(frozen=True)
class ViewSearch:
    """It changes one unit in a view at most, and leaves the rest to later stages."""

    minimises = True

    def run(self, search: Search) -> None:
        best = _Best()
        for step in search.steps(best, cost=TRIALS_PER_STEP + 1, most=MOST_STEPS):
            if step == 0:
                best.start(search, search.score_views(search.clean))
            for _ in range(TRIALS_PER_STEP - (step == 0)):
                units, values = _one_move_in_each_view(search)
                best.update(units, values, search.score_views(edited(search.clean, units, values)))
            units, values, used = best.fewest_that_win(search)
            search.propose(values, units, "cw", used=used)


class _Best:
    """For each rival class and view: the move that helps that rival most against the clean image's class."""

    def start(self, search: Search, scores: Tensor) -> None:
        votes = count_votes(scores)
        self._winner = votes.argmax(1, keepdim=True)
        leaning = (votes + LEAN * scores.softmax(2).mean(1).nan_to_num(0)).scatter(1, self._winner, -1)
        likeliest = leaning.topk(min(RIVALS, votes.shape[1] - 1)).indices
        self._rivals = search.classes.unsqueeze(1) if search.targeted else likeliest
        # A tie goes to the lower class.
        self._behind = (
            votes.gather(1, self._winner) - votes.gather(1, self._rivals) + (self._winner < self._rivals)
        )
        self._clean_votes, self._clean_merit = self._standing(scores)
        self._votes, self._merit = self._clean_votes, self._clean_merit
        self._units = torch.zeros_like(self._votes)
        """N x rivals x views, as are the votes and merits."""
        self._values = search.clean.new_zeros(*self._units.shape, search.clean.shape[1])

    def update(self, units: Tensor, values: Tensor, scores: Tensor) -> None:
        votes, merit = self._standing(scores)
        better = merit > self._merit
        self._votes, self._merit = votes.where(better, self._votes), merit.where(better, self._merit)
        self._units = units.unsqueeze(1).where(better, self._units)
        self._values = values.mT.unsqueeze(1).where(better.unsqueeze(3), self._values)

    def fewest_that_win(self, search: Search) -> tuple[Tensor, Tensor, Tensor]:
        """Units, values and the columns in use. If no rival wins within the goal, the nearest gets it all."""
        turned, merit = self._votes - self._clean_votes, self._merit - self._clean_merit
        columns = min(search.widest_goal, turned.shape[2])
        order = (turned + LEAN * merit.tanh()).topk(columns).indices
        usable = first_columns(search.goal, columns).unsqueeze(1) & (merit.gather(2, order) > 0)
        lead = (turned.gather(2, order) * usable).cumsum(2) - self._behind.unsqueeze(2)
        needed = (lead < 0).sum(2) + 1
        rival = (lead[:, :, -1].clamp(max=0) - needed).argmax(1)

        rows = torch.arange(len(rival), device=rival.device)
        order, used = order[rows, rival], usable[rows, rival]
        # A target has to beat every class, so more may be needed than it takes to pass the winner.
        if not search.targeted:
            used = used & first_columns(needed[rows, rival], columns)
        return self._units[rows, rival].gather(1, order), at(self._values[rows, rival].mT, order), used

    def _standing(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """1 where a view votes for the rival and -1 for the winner; and that with its lean added."""
        by_class = scores.mT.float().nan_to_num(0, 0, 0)
        choice, rivals, winner = (
            by_class.argmax(1, keepdim=True),
            self._rivals.unsqueeze(2),
            self._winner.unsqueeze(2),
        )
        votes = (choice == rivals).long() - (choice == winner).long()
        lean = by_class.take_along_dim(rivals, 1) - by_class.take_along_dim(winner, 1)
        return votes, votes + LEAN * lean / (1 + lean.abs())


def _one_move_in_each_view(search: Search) -> tuple[Tensor, Tensor]:
    """N x views units that can move, if any can, and their values. Each favours its farther end."""
    assert search.views is not None
    planes = search.budget.unit_type.planes(search.image_shape[0])
    owners = search.views.owners().flatten().repeat(planes).to(search.clean.device)
    # The unit with the highest draw in each view. Those in no view go to a spare column.
    draws = search.random(len(owners)) + (search.lower < search.upper).any(1)
    ranked = (draws * 2**20).long() * len(owners) + torch.arange(len(owners), device=owners.device)
    highest = ranked.new_zeros(len(ranked), search.views.count + 1)
    units = highest.scatter_reduce_(1, (owners + 1).expand_as(ranked), ranked, "amax")[:, 1:] % len(owners)
    lower, clean, upper = box_at(search, units)
    return units, torch.where(
        lower.lerp(upper, search.random(*clean.shape[1:]).to(clean)) > clean, upper, lower
    )
