"""Patches, against brute force on tiny images."""

from itertools import combinations, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fewpixels as fp
from fewpixels.core.batch import Batch
from fewpixels.core.judge import Judge
from tests import toys, votes

PATCH = fp.Budget(1, unit="patch:2")


def painted(corners, side, height, width):
    """The pixels of these squares, by slicing."""
    mask = torch.zeros(height, width, dtype=torch.bool)
    for top, left in corners:
        mask[top : top + side, left : left + side] = True
    return mask


def placings(k, side, height, width):
    corners = product(range(height - side + 1), range(width - side + 1))
    return [painted(chosen, side, height, width) for chosen in combinations(corners, k)]


def fewest_squares(model, clean, side, most):
    """For a linear model: each placing has a closed form. 0 where so many do not suffice."""
    labels, fewest = toys.predictions(model, clean), torch.zeros(len(clean), dtype=torch.long)
    for k in range(most, 0, -1):
        for mask in placings(k, side, *clean.shape[2:]):
            fewest[toys.fewest(model, clean, labels, 1, "pixel", mask) > 0] = k
    return fewest


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 9999))
def test_an_example_is_allowed_only_if_k_squares_cover_it(side, k, seed):
    draws = torch.rand(2, 5, 6, generator=torch.Generator().manual_seed(seed))
    squares = draws[0] < 0.08
    covered = painted(squares.nonzero().tolist(), side, 5, 6)
    changes = (covered & (draws[1] < 0.7)) | (draws[1] < 0.02)
    clean = torch.zeros(1, 2, 5, 6)
    example = clean.clone()
    example[0, seed % 2] = changes
    expected = squares.sum() <= k and not (changes & ~covered).any()
    assert fp.Budget(k, unit=f"patch:{side}").allows(clean, example, squares=squares[None]).item() == expected


def test_the_judge_takes_nobodys_word_for_the_squares():
    clean, judge = torch.zeros(1, 1, 4, 4), Judge(toys.linear((1, 4, 4)))
    example, squares = clean.clone(), torch.zeros(1, 4, 4, dtype=torch.bool)
    example[0, 0, 0, 0] = example[0, 0, 2, 1] = squares[0, 0, 0] = 1
    batch = Batch(clean, torch.tensor([0]))
    with pytest.raises(fp.BudgetError, match="outside its squares"):
        judge.decide(batch, example, PATCH, squares)
    squares[0, 2, 0] = True
    with pytest.raises(fp.BudgetError, match="more than 1 patch of 2 x 2"):
        judge.decide(batch, example, PATCH, squares)
    with pytest.raises(fp.InputError, match="squares"):
        judge.decide(batch, example, PATCH)


@pytest.mark.slow
def test_one_square_fools_what_brute_force_does_on_a_network():
    torch.manual_seed(3)
    layers = torch.nn.Flatten(), torch.nn.Linear(20, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3, bias=False)
    model, clean = (
        toys.Then(torch.nn.Sequential(*layers), before=lambda x: x - 0.5),
        toys.images(24, (1, 4, 5)),
    )
    layers[-1].weight.data[:] *= 3
    model.after = lambda scores: scores + torch.tensor([0.9, 0, 0])
    labels, breakable = toys.predictions(model, clean), torch.zeros(24, dtype=torch.bool)
    for mask, values in product(placings(1, 2, 4, 5), product((0.0, 1.0), repeat=4)):
        changed = clean.clone()
        changed[:, 0, mask] = torch.tensor(values)
        breakable |= toys.predictions(model, changed) != labels
    result = fp.attack(model, clean, labels, PATCH, passes=1000)
    assert 5 < breakable.sum() < 24 and torch.equal(result.success, breakable)


@pytest.mark.slow
def test_sparse_rs_reaches_the_closed_form_where_a_pattern_does_the_same_everywhere():
    clean = 0.5 * toys.images(24, (2, 5, 6)).round()
    model = toys.binary(lambda x: (x[:, 0] - x[:, 1] - (clean[:, 0] - clean[:, 1]).mean()).sum((1, 2)), 5)
    right = toys.predictions(model, clean) == 0
    gains = torch.nn.functional.avg_pool2d(1 - clean[:, :1] + clean[:, 1:], 2, 1).amax((1, 2, 3)) * 4
    breakable = right & (model(clean)[:, 1] + gains > 5)
    result = fp.attack(model, clean, torch.zeros(24), PATCH, "sparse-rs", passes=600)
    assert 3 < breakable.sum() < right.sum() and torch.equal(result.success, breakable)


@pytest.mark.slow
def test_auto_mostly_finds_the_fewest_squares_of_a_linear_model():
    model, clean = toys.linear((1, 4, 6), seed=1), toys.images(30, (1, 4, 6))
    model[1].bias.data[0] += 6
    expected = fewest_squares(model, clean, 2, 3)
    result = fp.attack(model, clean, None, fp.Budget(3, unit="patch:2"), passes=1000, minimize=True)
    # Two squares that only work together, for another class than the nearest, can escape it.
    assert len(expected.unique()) > 2 and set((result.changed - expected).tolist()) <= {0, 1}
    assert (result.changed == expected).sum() >= 27


@pytest.mark.slow
@settings(max_examples=16)
@given(
    st.sampled_from(["auto", "sparse-rs"]),
    st.tuples(st.integers(1, 3), st.integers(3, 6), st.integers(3, 7)),
    st.builds(
        fp.Budget, st.integers(1, 20), st.sampled_from([1, 0.3]), st.sampled_from(["patch:1", "patch:3"])
    ),
    st.tuples(*[st.booleans()] * 4),
)
def test_every_result_survives_an_independent_recount(method, shape, budget, switches):
    on_grid, targeted, confined, minimize = switches
    model, clean = toys.linear(shape), toys.images(6, shape) * (1 if on_grid else 0.987)
    labels, region = (
        toys.predictions(model, clean),
        toys.images(6, (1, *shape[1:]), 1) > 0.4 * confined - 0.01,
    )
    targets = (labels + 1) % 3 if targeted else None
    result = fp.attack(
        model, clean, labels, budget, method, passes=64, targets=targets, region=region, minimize=minimize
    )
    for differs, squares, changed in zip(
        result.adversarial != clean, result.squares, result.changed, strict=True
    ):
        covered = painted(squares.nonzero().tolist(), int(budget.unit[-1]), *shape[1:])
        assert squares.sum() == changed <= budget.k and not (differs & ~covered).any()
    assert not ((result.adversarial != clean) & ~region).any()
    assert (result.adversarial - clean).abs().max() <= budget.eps + 1e-7
    assert torch.equal(toys.predictions(model, result.adversarial) != labels, result.success)


@pytest.mark.slow
def test_a_run_keeps_its_squares_through_an_extension(tmp_path):
    model, clean = toys.linear(), toys.images(12)
    model[1].bias.data[0] += 8
    first = fp.evaluate(model, clean, PATCH, tmp_path / "run", passes=8).summary["results"][0]["fooled"]
    run = fp.evaluate(model, clean, [PATCH, fp.Budget(4, unit="patch:2")], tmp_path / "run", passes=80)
    assert 0 < first <= run.summary["results"][0]["fooled"] < run.summary["results"][1]["fooled"]
    for example in run.examples():
        outside = (example.adversarial != example.clean) & ~painted(example.squares, 2, 8, 8)
        assert len(example.squares) == example.changed and not outside.any()
    assert fp.verify(run, model).ok and "patches of 2 x 2" in fp.write_report(run).read_text()


def test_the_search_goes_on_without_gradients():
    model, clean = toys.linear(), toys.images(12)
    result = fp.attack(
        lambda x: model(x.detach()).detach(), clean, None, fp.Budget(4, unit="patch:2"), passes=150
    )
    assert result.success.sum() > 9


def test_a_certificate_covers_a_patch_only_if_it_covers_all_its_pixels(tmp_path):
    model, clean = votes.voting(), votes.images()
    radius = fp.certify(model, clean).radius
    budgets = [PATCH, fp.Budget(2, unit="patch:2")]
    one, two = fp.evaluate(model, clean, budgets, tmp_path, passes=60).summary["results"][:2]
    assert 0 < one["certified_accuracy"] == (radius >= 4).double().mean() <= one["robust_accuracy"] < 1
    assert two["certified_accuracy"] == 0 and two["fooled"] > one["fooled"]


@pytest.mark.parametrize(
    ("budgets", "method", "message"),
    [
        ([PATCH], "saif", "saif does not support patches"),
        ([PATCH], "sparse-autoattack", "sparse-autoattack does not"),
        ([PATCH, fp.Budget(1)], "auto", "no other unit"),
        ([fp.Budget(1, unit="patch:9")], "auto", "does not fit"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path, budgets, method, message):
    with pytest.raises(fp.InputError, match=message):
        fp.evaluate(toys.linear(), toys.images(2), budgets, tmp_path / "run", method=method)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("unit", ["patch", "patch:0", "patch:2x2", "patch:-1", "patch:\u0663"])
def test_a_patch_needs_a_side(unit):
    with pytest.raises(fp.InputError, match="patch:3"):
        fp.Budget(1, unit=unit)


@pytest.mark.slow
def test_hardening_takes_patches_and_a_generator_does_not(tmp_path):
    from fewpixels.classifier.prepared import prepare
    from fewpixels.training.hardening.adversaries import ScoutsAdversary

    model, clean = toys.convnet(), toys.images(40)
    data = clean, toys.predictions(model, clean)
    with prepare(model, clean[:4], 0) as prepared:
        changed = (ScoutsAdversary(PATCH)(prepared, Batch(*data)) != clean).any(1)
    # Most changed pixels have a changed neighbour beside them, as scattered ones would not.
    assert (changed & (changed.roll(1, 2) | changed.roll(-1, 2))).sum() > 0.9 * changed.sum() > 0
    done = fp.harden(model, data, PATCH, tmp_path / "hard", epochs=1, passes=8, progress=False)
    assert done.after.summary["results"][0]["unit"] == "patch:2"
    with pytest.raises(fp.InputError, match="fsaa does not support patches"):
        fp.train_generator(model, data, PATCH, out=tmp_path / "generator")
