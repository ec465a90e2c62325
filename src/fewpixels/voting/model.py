"""The model that votes, and the surrogate through which an attack sees it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewpixels.core.errors import InputError
from fewpixels.voting.views import Views

# A surrogate's scores are this far from the votes at most. So a lead of one vote always shows.
SOFT_ERROR = 0.25
# A change that flips a view seldom has the flip half way, so the slope is spread over a wider range.
TEMPERATURE = 2.0


class Voting(nn.Module):
    """One network classifies each view, and a class's score is its number of votes."""

    def __init__(self, views: Views, network: nn.Module) -> None:
        super().__init__()
        self.views, self.network = views, network

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.views.image:
            height, width = self.views.image
            raise InputError(
                f"This model takes images of N x C x {height} x {width}, not {tuple(images.shape)}."
            )
        return count_votes(score_views(self.views, self.network, images))


class SoftVoting(nn.Module):
    """The same votes, with a fraction that shows which way the views lean, and the gradient of that lean."""

    def __init__(self, views: Views, network: nn.Module) -> None:
        super().__init__()
        self.views, self.network = views, network

    def forward(self, images: Tensor) -> Tensor:
        scores = score_views(self.views, self.network, images)
        lean = (scores.float() / TEMPERATURE).softmax(2).nan_to_num(0).sum(1)
        fraction = SOFT_ERROR * (2 * lean.detach() / self.views.count - 1)
        return count_votes(scores.detach()) + fraction + (lean - lean.detach())


class ByView(NamedTuple):
    """What a search may know of a certified model."""

    views: Views
    scores: Callable[[Tensor], Tensor]
    """From images to N x views x classes."""


def score_views(views: Views, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """N x views x classes. Each view is a row of its own in the network's batch."""
    scores: Tensor = network(views.split(images).flatten(0, 1)).unflatten(0, (-1, views.count))
    return scores


def count_votes(scores: Tensor) -> Tensor:
    """From N x views x classes to N x classes. A view with a NaN or infinite score has no vote."""
    has_vote = scores.isfinite().all(2).float()
    return torch.zeros_like(scores[:, 0]).float().scatter_add(1, scores.argmax(2), has_vote)


def votings_in(model: object) -> list[Voting]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in modules if isinstance(module, Voting)]
