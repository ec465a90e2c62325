"""CornerSearch: rank changes of one unit by their effect, then combine the best at random. No gradients.

Croce and Hein, "Sparse and Imperceivable Adversarial Attacks", ICCV 2019.
docs/baselines.md lists the departures.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.common.moves import AT_ONCE, count_moves, numbered, shuffled
from fewpixels.attacks.drafts import LATE, Part
from fewpixels.core.errors import whole_number
from fewpixels.core.findings import Code
from fewpixels.core.judge import margin_of
from fewpixels.search.active import by_example
from fewpixels.search.search import Search

RIVALS = 9
# Under a short limit, a step tries fewer examples, to leave so many steps.
LEAST_STEPS = 24


@dataclass
class _Rankings:
    order: Tensor
    movable: Tensor
    rivals: Tensor
    gains: Tensor
    moves: Tensor
    """N x rankings x length: the numbers of the best moves, best first."""


@dataclass(frozen=True)
class CornerSearch:
    """It combines ever more changes, so its first success is its sparsest."""

    minimises: ClassVar[bool] = True

    shortlist: int = 100
    """Changes are drawn from so many of the best, or from twice their number if that is more."""

    def __post_init__(self) -> None:
        whole_number("shortlist", self.shortlist)

    def run(self, search: Search) -> None:
        # It does most of its work in the second half, which would otherwise count as late.
        search.stage(Part(self._search), watch={Code.STILL_RISING: LATE})

    def _search(self, search: Search) -> None:
        k, passes, device = search.k, search.most_passes, search.clean.device
        at_once = max(1, min(AT_ONCE, passes // LEAST_STEPS))
        order, movable = shuffled(search)
        rivals = order[:, :0] if search.targeted or passes < LEAST_STEPS else search.runners_up(RIVALS)
        nothing = movable.new_zeros(len(order), rivals.shape[1] + 1, 0)
        it = _Rankings(order, movable, rivals, nothing.float(), nothing)
        # Each image ranks all its moves, or as many as half of the passes allow.
        share = search.most_passes if k == 1 else max(1, search.most_passes // 2)
        singles = min(share, int(count_moves(search, movable.new_tensor(order.shape[1]))))
        tried, rest = 0, search.most_passes - singles

        for _ in search.steps(it, until_fooled=True):
            if tried < singles:
                numbers = tried + torch.arange(
                    min(at_once, search.passes_left, singles - tried), device=device
                )
                self._rank(search, it, numbers, max(self.shortlist, 2 * k))
            elif k > 1:
                numbers = tried + torch.arange(min(at_once, search.passes_left), device=device)
                progress = min(1, 1.1 * (tried + len(numbers) - singles) / rest)
                self._combine(search, it, numbers, min(k, round(2 * (min(k, 2 * singles) / 2) ** progress)))
            else:
                return
            tried += len(numbers)

    def _rank(self, search: Search, it: _Rankings, numbers: Tensor, length: int) -> None:
        """By the margin, and by the gap to each rival class."""
        logits = search.propose_each(*numbered(search, it.order, it.movable, numbers)).logits
        classes = search.classes.view(-1, 1).expand(-1, len(numbers))
        margin = (
            margin_of(logits.flatten(0, 1), classes.flatten(), search.targeted).view_as(classes).unsqueeze(2)
        )
        gaps = logits.gather(2, it.rivals.unsqueeze(1).expand(-1, len(numbers), -1))
        gains = torch.cat([margin, gaps - logits.gather(2, classes.unsqueeze(2))], 2).transpose(1, 2).float()
        # In a small region, the numbers go round a second time.
        again = (numbers >= count_moves(search, it.movable)).unsqueeze(1)
        gains = torch.cat([it.gains, gains.masked_fill(again | gains.isnan(), -torch.inf)], 2)
        moves = torch.cat([it.moves, numbers.expand(*gains.shape[:2], -1)], 2)
        places = gains.argsort(dim=2, descending=True, stable=True)[:, :, :length]
        it.gains, it.moves = gains.gather(2, places), moves.gather(2, places)

    def _combine(self, search: Search, it: _Rankings, numbers: Tensor, count: int) -> None:
        """Each example draws `count` moves from one ranking. Their chances fall linearly with their rank."""
        length = count_moves(search, it.movable).clamp(
            max=min(it.moves.shape[2], max(self.shortlist, 2 * count))
        )
        ranks = (length.unsqueeze(2) * (1 - (1 - search.random(len(numbers), count)).sqrt())).long()
        moves = it.moves[:, numbers % it.moves.shape[1]].gather(2, ranks)
        values, units = numbered(search, it.order, it.movable, moves.flatten(1))
        search.propose_many(by_example(values, len(numbers)), units.view_as(moves))
