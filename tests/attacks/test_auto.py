import pytest
import torch

import fewpixels as fp
from tests import toys


def labelled(model, count=24):
    clean = toys.images(count)
    return clean, toys.predictions(model, clean)


def lying(model):
    """The same scores, with the gradient of their negative."""
    return toys.Then(model, lambda scores: 2 * scores.detach() - scores)


def test_gradients_that_lie_cost_little_and_are_reported():
    model, budget = toys.linear(classes=2), fp.Budget(3, 64 / 255, "value")
    clean, labels = labelled(model, 64)
    possible = toys.breakable(model, clean, labels, budget)
    honest, misled = (fp.attack(each, clean, labels, budget) for each in (model, lying(model)))
    assert torch.equal(honest.success, possible) and not honest.warnings
    assert misled.success.sum() >= 0.9 * possible.sum() > 5 and "gradients-mislead" in toys.codes(misled)


def test_success_that_is_still_rising_is_reported():
    model, budget = toys.linear(classes=2), fp.Budget(6, 128 / 255, "value")
    short, long = (fp.attack(lying(model), *labelled(model, 40), budget, passes=n) for n in (60, 3000))
    assert short.success.sum() < long.success.sum()
    assert "still-rising" in toys.codes(short) - toys.codes(long)


@pytest.mark.parametrize("method", ["auto", "vertex", "sigma-zero"])
def test_without_gradients_the_whole_curve_is_still_found(method):
    model = toys.linear(classes=2)
    clean, labels = labelled(model, 12)
    blind = toys.Then(model, torch.Tensor.detach)
    result = fp.attack(blind, clean, labels, fp.Budget(64), method, passes=1000, minimize=True)
    assert result.success.all() and toys.codes(result) == {"missing-gradients"}
    assert result.changed.sum() <= 1.15 * toys.fewest(model, clean, labels, 1.0, "pixel").sum()


def test_a_run_gets_every_k_from_one_search_for_each_eps(tmp_path):
    model, seen = toys.linear(classes=2), []
    clean, labels = labelled(model)
    budgets = [fp.Budget(k, eps) for k in (2, 3, 5, 9, None) for eps in (32 / 255, 1)]
    run = fp.evaluate(toys.recording(model, seen), (clean, labels), budgets, tmp_path, passes=200)
    for row in run.figures.worst_case:
        assert row.success.count == toys.breakable(model, clean, labels, row.budget).sum()
    assert len({row.passes for row in run.figures.worst_case if row.budget.k}) == 2
    # Two curves and two dense searches, of at most 33 gradients each, and the health check.
    assert len(seen) <= 4 * 33 + 1


def test_a_runs_findings_do_not_depend_on_its_shards(tmp_path):
    model, budgets = toys.linear(classes=2), [fp.Budget(k, 0.5, "value") for k in (3, 6)]
    whole, split = (
        fp.evaluate(lying(model), labelled(model), budgets, tmp_path / str(size), passes=60, shard_size=size)
        for size in (24, 1)
    )
    assert whole.warnings == split.warnings and "gradients-mislead" in toys.codes(whole.figures)
