"""The one place that can call an example a success."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import BudgetError, CertificateError
from fewpixels.core.units import PIXEL

# A model with random outputs is asked VOTES times. A fair coin reaches VOTES_TO_FOOL once in a thousand.
VOTES = 32
VOTES_TO_FOOL = 25
# Scores move in their last digits with the batch size, so a margin under this share of the top scores may not
# repeat. The cap keeps a large offset in the scores from hiding real successes.
ROUNDING = 4e-6
ROUNDING_CAP = 1e-4
# Replaces an infinite score, which would turn a loss into NaN.
HUGE = 1e30


@dataclass(frozen=True)
class Judge:
    """Checks an example against the budget, and then asks the user's own model about it."""

    scores: Callable[[Tensor], Tensor]
    """The user's own model, at its own precision: N x classes."""
    random: bool = False
    """Whether the model's outputs are random, so that each question is put to a vote."""

    def predict(self, images: Tensor) -> Tensor:
        """The class of each image, or -1 where the scores hold NaN. Of a random model, the commonest."""
        return _commonest(self._votes(images))

    def classify_clean(self, images: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """Predictions, and which are right. With no labels, the prediction is the label."""
        votes = self._votes(images)
        predicted = _commonest(votes)
        labels = predicted if labels is None else labels
        right_votes = ((votes == labels) & (votes >= 0)).sum(0)
        return predicted, right_votes > len(votes) / 2

    def decide(
        self, batch: Batch, examples: Tensor, budget: Budget, squares: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Which examples succeed, and their predictions. Raises if one breaks its budget or a proof."""
        for rule, broken in budget.breaches(batch.images, examples, batch.region, squares).items():
            if broken.any():
                raise BudgetError(f"The attack returned an example that {rule}.")
        if self.random:
            return self._decide_by_vote(batch, examples)
        scores = self.scores(examples)
        predicted = _top_class(scores)
        _check_radius(batch, examples, predicted)
        margin = margin_of(scores, batch.goal_classes, batch.targets is not None)
        rounding_error = (ROUNDING * magnitude(scores)).clamp(max=ROUNDING_CAP)
        # An exact tie comes from quantised scores, where it does repeat.
        fragile = (margin > 0) & (margin < rounding_error)
        return batch.is_goal(predicted) & ~fragile, predicted

    def _votes(self, images: Tensor) -> Tensor:
        return torch.stack([_top_class(self.scores(images)) for _ in range(VOTES if self.random else 1)])

    def _decide_by_vote(self, batch: Batch, examples: Tensor) -> tuple[Tensor, Tensor]:
        votes = batch.labels.new_full((VOTES, len(batch)), -1)
        can_win = torch.ones_like(batch.labels, dtype=torch.bool)
        for turn in range(VOTES):
            votes[turn, can_win] = _top_class(self.scores(examples[can_win]))
            misses = (~batch.is_goal(votes[: turn + 1])).sum(0)
            can_win = misses <= VOTES - VOTES_TO_FOOL
            if not can_win.any():
                break
        # The prediction on record is the commonest that met the goal, so each miss gets a number of its own.
        # Those lie above every class, since a tie goes to the lowest.
        distinct = 2**32 + torch.arange(VOTES, device=votes.device).unsqueeze(1)
        return can_win, _commonest(torch.where(batch.is_goal(votes), votes, distinct))


def _check_radius(batch: Batch, examples: Tensor, predicted: Tensor) -> None:
    if batch.radius is None:
        return
    pixels = PIXEL.count(batch.images, examples)
    disproves = (predicted != batch.labels) & (pixels > 0) & (pixels <= batch.radius)
    if disproves.any():
        raise CertificateError(
            f"An example changes the class with {int(pixels[disproves][0])} pixels, but the image was "
            f"certified for {int(batch.radius[disproves][0])}. Trust no certificate of this model."
        )


def own_and_others(scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's score for its class, and its scores with that one at minus infinity."""
    index = classes.unsqueeze(1)
    return scores.gather(1, index).squeeze(1), scores.scatter(1, index, -torch.inf)


def margin_of(scores: Tensor, classes: Tensor, targeted: bool) -> Tensor:
    """How far past the decision boundary each image is; negative while the goal is not met."""
    own, others = own_and_others(scores, classes)
    return own - others.amax(1) if targeted else others.amax(1) - own


def magnitude(scores: Tensor) -> Tensor:
    """Per image: the size of the two top scores. The others may be masked out with a huge negative number."""
    top = scores.nan_to_num(0, 0, 0).topk(2).values.abs()
    return top.masked_fill(top >= HUGE, 0).amax(1)


def _top_class(scores: Tensor) -> Tensor:
    return torch.where(scores.isnan().any(1), -1, scores.argmax(1))


def _commonest(votes: Tensor) -> Tensor:
    return votes.cpu().mode(0).values.to(votes.device)
