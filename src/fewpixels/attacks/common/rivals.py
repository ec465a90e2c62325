"""The other classes that an untargeted attack may aim at."""

from torch import Tensor

from fewpixels.core.judge import own_and_others
from fewpixels.search.search import Search


def likeliest_rivals(search: Search, most: int) -> Tensor:
    """N x most, or fewer: the other classes, by their scores in the last pass."""
    others = own_and_others(search.logits.nan_to_num(), search.classes)[1]
    return others.topk(min(most, others.shape[1] - 1)).indices


def runners_up(search: Search, most: int) -> Tensor:
    """One pass: the likeliest rivals of the clean images."""
    search.probe(search.clean, offer=False)
    return likeliest_rivals(search, most)


def target_or_runner_up(search: Search) -> Tensor:
    """For a method that needs a target. Untargeted, it costs one pass."""
    return search.classes if search.targeted else runners_up(search, 1)[:, 0]
