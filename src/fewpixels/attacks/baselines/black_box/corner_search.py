"""CornerSearch. A move sets one unit to a corner of its box.

Croce and Hein, "Sparse and Imperceivable Adversarial Attacks", ICCV 2019.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import AT_ONCE, count_moves, moves_by_number, propose_each, shuffled_units
from fewpixels.attacks.common.rivals import runners_up
from fewpixels.attacks.common.settings import CheckedSettings, Count
from fewpixels.attacks.drafts import LATE, FunctionStage
from fewpixels.core.findings import Code
from fewpixels.core.judge import margin_of
from fewpixels.search.box import by_example
from fewpixels.search.search import Search

# There is a ranking by the margin, and one for each of so many rival classes.
RIVALS = 9
# Under a short limit, a step tries fewer examples, to leave so many steps.
LEAST_STEPS = 24


@dataclass(frozen=True)
class CornerSearch(CheckedSettings):
    """Rank changes of one unit by their effect, then combine the best at random (Croce and Hein, 2019).

    It needs no gradients. It combines ever more changes, so its first success is its sparsest.
    """

    minimises = True

    shortlist: Count = 100
    """The paper's N: changes are drawn from so many of the best, and from at least twice their number."""

    def run(self, search: Search) -> None:
        # It does most of its work in the second half, which would otherwise count as late.
        search.stage(FunctionStage(self._rank_and_combine), watch={Code.STILL_RISING: LATE})

    def _rank_and_combine(self, search: Search) -> None:
        k, device = search.k, search.clean.device
        at_once = max(1, min(AT_ONCE, search.passes.most_left // LEAST_STEPS))
        rankings = _Rankings(search)
        # Each image ranks all its moves, or as many as half of the passes allow.
        affordable = search.passes.most_left if k == 1 else max(1, search.passes.most_left // 2)
        to_rank = min(affordable, int(count_moves(search, torch.tensor(search.clean.shape[2]))))
        to_combine = search.passes.most_left - to_rank

        tried = 0
        for _ in search.steps(rankings, until_fooled=True):
            numbers = tried + torch.arange(min(at_once, search.passes.least_left), device=device)
            if tried < to_rank:
                numbers = numbers[: to_rank - tried]
                _rank(search, rankings, numbers, length=max(self.shortlist, 2 * k))
            elif k > 1:
                # The count rises geometrically from 2, and gets to k a little before the passes end.
                progress = min(1, 1.1 * (tried + len(numbers) - to_rank) / to_combine)
                count = min(k, round(2 * (min(k, 2 * to_rank) / 2) ** progress))
                _combine(search, rankings, numbers, count, length=max(self.shortlist, 2 * count))
            else:
                return
            tried += len(numbers)


class _Rankings:
    def __init__(self, search: Search) -> None:
        self.order, self.movable = shuffled_units(search)
        margin_only = search.targeted or search.passes.most_left < LEAST_STEPS
        self.rivals = self.order[:, :0] if margin_only else runners_up(search, RIVALS)
        # N x rankings x length: the numbers of the best moves so far, best first, and their scores.
        self.moves = self.order.new_zeros(len(self.order), 1 + self.rivals.shape[1], 0)
        self.scores = self.moves.float()


def _rank(search: Search, rankings: _Rankings, numbers: Tensor, length: int) -> None:
    """Try the moves with these numbers, and keep the best `length` of each ranking."""
    logits = propose_each(search, *moves_by_number(search, rankings.order, rankings.movable, numbers)).logits
    classes = search.classes.view(-1, 1, 1).expand(-1, len(numbers), 1)
    margin = margin_of(logits.flatten(0, 1), classes.flatten(), search.targeted).view_as(classes)
    rivals = rankings.rivals.unsqueeze(1).expand(-1, len(numbers), -1)
    gaps = logits.gather(2, rivals) - logits.gather(2, classes)
    scores = torch.cat([margin, gaps], 2).transpose(1, 2).float()
    # In a small region, the numbers go round a second time.
    repeated = (numbers >= count_moves(search, rankings.movable)).unsqueeze(1)
    scores = torch.cat([rankings.scores, scores.masked_fill(repeated | scores.isnan(), -torch.inf)], 2)
    moves = torch.cat([rankings.moves, numbers.expand(*scores.shape[:2], -1)], 2)
    best = scores.argsort(dim=2, descending=True, stable=True)[:, :, :length]
    rankings.scores, rankings.moves = scores.gather(2, best), moves.gather(2, best)


def _combine(search: Search, rankings: _Rankings, numbers: Tensor, count: int, length: int) -> None:
    """Each example draws `count` of one ranking's best `length`. Their chances fall linearly with rank."""
    lengths = count_moves(search, rankings.movable).clamp(max=min(rankings.moves.shape[2], length))
    ranks = (lengths.unsqueeze(2) * (1 - (1 - search.random(len(numbers), count)).sqrt())).long()
    moves = rankings.moves[:, numbers % rankings.moves.shape[1]].gather(2, ranks)
    values, units = moves_by_number(search, rankings.order, rankings.movable, moves.flatten(1))
    search.propose_many(by_example(values, len(numbers)), units.view_as(moves))
