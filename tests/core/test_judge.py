import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from fewpixels.core.batch import Batch
from fewpixels.core.judge import Judge
from tests import toys


@given(st.integers(0, 10_000), st.integers(0, 6), st.integers(1, 5), st.booleans())
def test_the_judge_raises_over_budget_and_otherwise_follows_the_model(seed, changes, k, targeted):
    model, clean = toys.linear((1, 3, 3), seed=seed), toys.images(8, (1, 3, 3), seed)
    labels = toys.predictions(model, clean)
    examples = clean.clone()
    examples.flatten(1)[:, :changes] = (clean.flatten(1)[:, :changes] < 0.5).float()
    batch = Batch(clean, labels, (labels + 1) % 3 if targeted else None)
    if changes > k:
        with pytest.raises(fp.BudgetError, match="more than"):
            Judge(model).decide(batch, examples, fp.Budget(k))
        return
    success, predicted = Judge(model).decide(batch, examples, fp.Budget(k))
    truth = toys.predictions(model, examples)
    assert torch.equal(predicted, truth)
    assert torch.equal(success, truth == batch.targets if targeted else truth != labels)


@pytest.mark.parametrize(
    ("scores", "fooled"),
    [
        ([10.0, 10.001], True),
        ([10.0, 10.000001], False),
        ([0.0, float("nan")], False),
        ([float("nan"), 5.0], False),
        ([-float("inf"), 5.0], True),
    ],
)
def test_nan_and_a_lead_within_rounding_are_no_success(scores, fooled):
    clean = toys.images(1)
    judge = Judge(lambda images: torch.tensor([scores]))
    assert judge.decide(Batch(clean, torch.tensor([0])), clean, fp.Budget(1))[0].item() is fooled


@pytest.mark.parametrize(("chance", "least", "most"), [(0.4, 0, 0), (0.98, 200, 200)])
def test_a_random_model_must_be_wrong_nearly_every_time(chance, least, most):
    def coin(images):
        return torch.stack([torch.rand(len(images)), torch.full((len(images),), chance)], 1)

    clean = toys.images(200)
    success, predicted = Judge(coin, random=True).decide(
        Batch(clean, torch.zeros(200).long()), clean, fp.Budget(1)
    )
    assert least <= success.sum() <= most
    assert (predicted[success] == 1).all()
