import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from fewpixels.core.batch import Batch
from fewpixels.core.judge import HUGE, Judge, magnitude
from tests import toys

NAN, INF = math.nan, math.inf


def decide(scores, label=0, target=None):
    """Whether one image is fooled, and its class, if the model gives it these scores."""
    clean = toys.images(1)
    batch = Batch(clean, torch.tensor([label]), None if target is None else torch.tensor([target]))
    fooled, predicted = Judge(lambda _: torch.tensor([scores])).decide(batch, clean, fp.Budget(1))
    return fooled.item(), predicted.item()


def scripted(*answers):
    """The judge of a random model that gives each image its own list of classes in turn, and the images."""
    turns = [iter(classes) for classes in answers]

    def model(images):
        return torch.eye(40)[[next(turns[round(255 * float(image))]) for image in images]]

    return Judge(model, random=True), torch.arange(len(answers)).view(-1, 1, 1, 1) / 255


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


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize(
    ("row", "rule"),
    [
        ([1, 1, 0], "more than 1 pixel"),
        ([9, 0, 0], "more than 8/255"),
        ([-1, 0, 0], r"outside \[0, 1\]"),
        ([0.5, 0, 0], "8-bit grid"),
        ([0, 0, 1], "outside the region"),
    ],
)
def test_one_example_of_a_batch_that_breaks_one_rule_raises(row, rule, random):
    clean = torch.zeros(4, 1, 1, 3)
    examples = clean.clone()
    examples[2, 0, 0] = torch.tensor(row) / 255
    batch = Batch(clean, torch.zeros(4).long(), region=torch.tensor([True, True, False]).expand(4, 1, 1, 3))
    with pytest.raises(fp.BudgetError, match=rule):
        Judge(toys.linear((1, 1, 3)), random).decide(batch, examples, fp.Budget(1, 8 / 255))


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("target", [None, 0, 2])
@pytest.mark.parametrize("scores", [[NAN, 5.0, 0.0], [0.0, NAN, 0.0], [0.0, 0.0, NAN], [NAN] * 3])
def test_nan_is_no_class_and_no_success(scores, label, target):
    assert decide(scores, label, target) == (False, -1)


def test_nan_is_never_right_even_against_the_models_own_prediction():
    judge = Judge(lambda _: torch.tensor([[0.0, NAN], [0.0, 1.0]]))
    for labels in (None, torch.tensor([1, 1])):
        predicted, right = judge.classify_clean(toys.images(2), labels)
        assert (predicted.tolist(), right.tolist()) == ([-1, 1], [False, True])


@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize(
    ("scores", "fooled"),
    [
        ([10.0, 10.001], True),
        ([10.0, 10.000001], False),
        ([-INF, 5.0], True),
        # Rounding error grows with the scores, but only so far.
        ([10.0, 10.00002], False),
        ([0.01, 0.010001], True),
        ([1000.0, 1000.001], True),
        # Classes that are masked out do not set its size.
        ([1.0, 1.00002, -1e9], True),
    ],
)
def test_a_margin_within_rounding_error_is_no_success(scores, fooled, target):
    assert decide(scores, 0, target) == (fooled, 1)


def test_the_size_of_the_scores_is_that_of_the_top_two_that_are_finite():
    scores = torch.tensor([[1, -3, -9], [2, -HUGE, -HUGE], [2, -INF, -INF], [HUGE, 4, 0]])
    assert magnitude(scores).tolist() == [3, 2, 2, 4]


def test_a_target_must_clearly_beat_every_class_and_not_only_the_label():
    assert decide([0.0, 10.000001, 10.0], 0, target=1) == (False, 1)


def test_an_exact_tie_goes_to_the_first_class():
    assert decide([3.0, 3.0], label=1) == (True, 0)
    assert decide([3.0, 3.0], label=0) == (False, 0)


@pytest.mark.parametrize("misses_first", [False, True])
def test_a_random_model_must_be_fooled_in_25_of_32_repeats(misses_first):
    answers = [sorted([0] * (32 - wins) + [1] * wins, reverse=not misses_first) for wins in range(33)]
    judge, clean = scripted(*answers)
    success, predicted = judge.decide(Batch(clean, torch.zeros(33).long()), clean, fp.Budget(1))
    assert success.tolist() == [wins >= 25 for wins in range(33)]
    assert (predicted[success] == 1).all()


def test_a_success_by_vote_is_recorded_with_the_commonest_wrong_class():
    judge, clean = scripted([0] * 7 + [1, 2, 3, 4, 5, 6] * 4 + [5])
    success, predicted = judge.decide(Batch(clean, torch.tensor([0])), clean, fp.Budget(1))
    assert (success.item(), predicted.item()) == (True, 5)


def test_a_success_by_vote_is_recorded_with_a_class_even_if_none_repeats():
    judge, clean = scripted([0] * 7 + list(range(1, 26)))
    success, predicted = judge.decide(Batch(clean, torch.tensor([0])), clean, fp.Budget(1))
    assert success and 1 <= predicted <= 25


def test_a_random_model_must_get_a_clean_image_right_in_most_repeats():
    judge, clean = scripted(*([1] * (32 - right) + [0] * right for right in range(33)))
    predicted, right = judge.classify_clean(clean, torch.zeros(33).long())
    assert right.tolist() == [count > 16 for count in range(33)]
    assert (predicted[:16] == 1).all() and (predicted[17:] == 0).all()


@pytest.mark.parametrize(("chance", "successes"), [(0.4, 0), (0.98, 200)])
def test_a_random_model_must_be_wrong_nearly_every_time(chance, successes):
    def coin(images):
        return torch.stack([torch.rand(len(images)), torch.full((len(images),), chance)], 1)

    clean = toys.images(200)
    success, predicted = Judge(coin, random=True).decide(
        Batch(clean, torch.zeros(200).long()), clean, fp.Budget(1)
    )
    assert success.sum() == successes
    assert (predicted[success] == 1).all()
