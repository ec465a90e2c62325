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


@pytest.mark.slow
def test_gradients_that_lie_cost_little_and_are_reported():
    model, budget = toys.linear(classes=2), fp.Budget(3, 64 / 255, "value")
    clean, labels = labelled(model, 64)
    possible = toys.breakable(model, clean, labels, budget)
    honest, misled = (fp.attack(each, clean, labels, budget, passes=1000) for each in (model, lying(model)))
    assert torch.equal(honest.success, possible) and not honest.warnings
    assert misled.success.sum() >= 0.9 * possible.sum() > 5 and "gradients-mislead" in toys.codes(misled)


@pytest.mark.slow
def test_success_that_is_still_rising_is_reported():
    model, budget = toys.linear(classes=2), fp.Budget(6, 128 / 255, "value")
    short, long = (fp.attack(lying(model), *labelled(model, 40), budget, passes=n) for n in (60, 1500))
    assert short.success.sum() < long.success.sum()
    assert "still-rising" in toys.codes(short) - toys.codes(long)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "vertex", "sigma-zero"])
def test_without_gradients_the_whole_curve_is_still_found(method):
    model = toys.linear(classes=2)
    clean, labels = labelled(model, 12)
    blind = toys.Then(model, torch.Tensor.detach)
    result = fp.attack(blind, clean, labels, fp.Budget(64), method, passes=1000, minimize=True)
    assert result.success.all() and "missing-gradients" in toys.codes(result)
    assert result.changed.sum() <= 1.15 * toys.fewest(model, clean, labels, 1.0, "pixel").sum()


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_runs_findings_do_not_depend_on_its_shards(tmp_path):
    model, budgets = toys.linear(classes=2), [fp.Budget(k, 0.5, "value") for k in (3, 6)]
    whole, split = (
        fp.evaluate(lying(model), labelled(model), budgets, tmp_path / str(size), passes=60, shard_size=size)
        for size in (24, 1)
    )
    assert whole.warnings == split.warnings and "still-rising" in toys.codes(whole.figures)


@pytest.mark.slow
def test_smaller_budgets_in_a_run_do_not_weaken_the_largest_on_a_random_model(tmp_path):
    model = toys.linear(classes=2)
    noisy = toys.Then(model, lambda scores: scores + torch.randn_like(scores))
    budgets = [fp.Budget(k, 8 / 255, "value") for k in (8, 192)]
    alone, ladder = (
        fp.evaluate(noisy, labelled(model, 12), each, tmp_path / str(len(each)), passes=100).figures.rows[-1]
        for each in (budgets[1:], budgets)
    )
    assert ladder.success.count >= alone.success.count - 1 >= 6


@pytest.mark.slow
def test_without_gradients_a_dense_budget_comes_close_to_the_closed_form():
    model, budget = toys.linear(classes=2), fp.Budget(None, 8 / 255)
    ours = fp.attack(toys.Then(model, torch.Tensor.detach), *labelled(model), budget, passes=2000)
    assert ours.success.sum() >= toys.breakable(model, *labelled(model), budget).sum() - 1 > 10


@pytest.mark.slow
def test_gradients_that_point_at_the_wrong_pixels_give_no_sound_figure():
    """Four values are enough, but only the 12 strongest of 4,096 matter, and the gradient is one off."""
    weight = torch.randn(4096, generator=torch.Generator().manual_seed(0)) / 50
    weight[100::350] = 1

    def score(x):
        wrong = x.flatten(1) @ weight.roll(1)
        return (x.detach().flatten(1) - 0.5) @ weight + wrong - wrong.detach()

    clean = (0.5 + toys.images(6, (1, 64, 64)) / 100).mul(255).round() / 255
    result = fp.attack(toys.binary(score, 2.1), clean, [0] * 6, fp.Budget(5), passes=2000)
    assert not result.success.all() and result.trust == "doubtful"


@pytest.mark.slow
def test_float64_images_go_through_every_stage():
    model = toys.linear(classes=2).double()
    clean, budget = toys.images(6).double() * 0.99, fp.Budget(6, 0.005)
    result = fp.attack(model, clean, None, budget, passes=1000)
    assert result.trust == "sound" and (result.passes[~result.success] == 1000).sum() >= 3


@pytest.mark.slow
@pytest.mark.parametrize("passes", [6, 21, 100])
def test_few_passes_do_not_hide_the_small_k(passes, tmp_path):
    model = toys.linear(classes=2)
    run = fp.evaluate(model, labelled(model), [fp.Budget(k) for k in (1, 2, 64)], tmp_path, passes=passes)
    for row in run.figures.worst_case:
        assert row.success.count == toys.breakable(model, *labelled(model), row.budget).sum()


def test_a_subclass_with_stages_of_its_own_gets_a_search_for_each_k(tmp_path):
    class Older(fp.attacks.Auto):
        def run(self, search):
            search.stage(fp.attacks.SAIF())

    class Claiming(Older):
        minimises = True

    model, budgets = toys.linear(classes=2), [fp.Budget(1), fp.Budget(64)]
    run = fp.evaluate(model, labelled(model), budgets, tmp_path / "a", method=Older(), passes=100)
    assert run.figures.rows[0].success.count == toys.breakable(model, *labelled(model), budgets[0]).sum()
    with pytest.raises(fp.InputError, match="SAIF does not minimise"):
        fp.evaluate(model, labelled(model), budgets, tmp_path / "b", method=Claiming(), passes=100)
