import pytest
import torch
from torch.nn.functional import one_hot

import fewpixels as fp
from tests import toys


def labels_only(model):
    return toys.Then(model, lambda scores: one_hot(scores.argmax(1), scores.shape[1]).float())


@pytest.mark.slow
def test_auto_falls_back_on_it_and_nears_the_closed_form():
    model, clean = toys.linear(classes=2), toys.images(12)
    labels, budget = toys.predictions(model, clean), fp.Budget(64, 64 / 255)
    result = fp.attack(labels_only(model), clean, labels, budget, passes=700, minimize=True)
    fewest = toys.fewest(model, clean, labels, budget.eps, "pixel")
    assert result.success.all() and (result.changed >= fewest).all()
    assert result.changed.sum() <= 1.35 * fewest.sum()


def test_it_starts_from_an_image_of_the_target_class():
    """Only one exact pattern of four values gives class 1, which noise never meets."""
    clean = toys.images(2, (1, 4, 4))
    model = toys.binary(lambda x: ((x - clean[1]).abs()[:, 0, 0] < 0.01).all(1).float(), 0.5)
    result = fp.attack(model, clean, [0, 1], fp.Budget(5), "label-search", targets=1, passes=200)
    assert result.success.tolist() == [True, False]


def test_a_label_that_flips_does_not_pass_for_scores_that_move():
    """The health check meets no other class here, so only the search can tell that there are no scores."""
    clean = torch.full((1, 1, 8, 8), 128 / 255)
    model = toys.binary(
        lambda x: ((x[:, 0, :, 1:] - x[:, 0, :, :-1]).abs() > 0.9).sum((1, 2)).gt(9).float(), 0.5
    )
    result = fp.attack(model, clean, [0], fp.Budget(2), passes=200)
    assert "flat-scores" in toys.codes(result) and "scores-jump" not in toys.codes(result)
