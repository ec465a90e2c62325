import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from tests import toys

shapes = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5))
seeds = st.integers(0, 10_000)


@given(shapes, seeds, st.integers(1, 12), st.integers(1, 255), st.sampled_from(["pixel", "value"]))
def test_allows_agrees_with_plain_loops(shape, seed, k, levels, unit):
    rng = np.random.default_rng(seed)
    clean = rng.integers(0, 256, shape)
    moves = rng.integers(-levels - 1, levels + 2, shape) * (rng.random(shape) < 0.2)
    changed = np.clip(clean + moves, 0, 255)
    region = rng.random(shape[1:]) < 0.9
    places = [place for place in np.ndindex(shape) if clean[place] != changed[place]]
    units = {place if unit == "value" else place[1:] for place in places}
    expected = len(units) <= k and all(
        abs(clean[place] - changed[place]) <= levels and region[place[1:]] for place in places
    )
    budget = fp.Budget(k, levels / 255, unit)
    pair = torch.tensor(clean)[None] / 255, torch.tensor(changed)[None] / 255
    assert budget.count(*pair).item() == len(units)
    assert budget.allows(*pair, torch.tensor(region)[None, None]).item() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("eps", [8 / 255, np.float32(8 / 255), 0.035])
@pytest.mark.parametrize("sign", [-1, 1])
def test_eight_levels_pass_and_nine_fail_at_every_grey(dtype, eps, sign):
    for move, allowed in ((8, True), (9, False)):
        grey = torch.arange(256, dtype=dtype)
        grey = grey[(grey + sign * move >= 0) & (grey + sign * move <= 255)].view(-1, 1, 1, 1)
        assert (fp.Budget(1, eps).allows(grey / 255, (grey + sign * move) / 255) == allowed).all()


@given(shapes, seeds, st.floats(1e-9, 1), st.booleans(), st.sampled_from([torch.float32, torch.float64]))
def test_the_box_is_allowed_and_nearly_tight(shape, seed, eps, grid, dtype):
    clean = toys.images(3, shape, seed).to(dtype)
    clean = clean if grid else (clean * 255 + 0.37).div(256)
    grid = ((clean * 255).round() - clean * 255).abs().flatten(1).amax(1) < 1e-4
    budget = fp.Budget(None, eps)
    lower, upper = budget.box(clean)
    assert budget.allows(clean, lower).all() and budget.allows(clean, upper).all()
    slack = torch.where(grid, 1 / 255, 0.0).view(-1, 1, 1, 1) + 1e-6
    assert (upper >= (clean + eps).clamp(max=1) - slack).all()
    assert (lower <= (clean - eps).clamp(min=0) + slack).all()


@pytest.mark.parametrize("value", [1.01, -0.01, float("nan"), 100.3 / 255])
def test_values_out_of_range_or_off_the_grid_are_not_allowed(value):
    clean = toys.images(1)
    changed = clean.clone()
    changed[0, 0, 0, 0] = value
    assert not fp.Budget(5).allows(clean, changed)


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"eps": 10}, "10/255"),
        ({"eps": 0}, "above 0"),
        ({"eps": float("nan")}, "above 0"),
        ({"k": 0}, "at least 1"),
        ({"k": 2.5}, "whole number"),
        ({"k": True}, "whole number"),
        ({"unit": "pixels"}, "'pixel' or 'value'"),
    ],
)
def test_bad_budgets_are_refused(settings, hint):
    with pytest.raises(fp.InputError, match=hint):
        fp.Budget(**settings)


def test_the_unit_is_printed_beside_k():
    assert str(fp.Budget(1, 10 / 255)) == "1 pixel, eps 10/255"
    assert str(fp.Budget(5, unit="value")) == "5 values, eps 1"
