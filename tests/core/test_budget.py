from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from fewpixels.core.units import PIXEL, VALUE, unit_named
from tests import toys

shapes = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5))
seeds = st.integers(0, 10_000)
OFF_GRID = 0.123


def allows(budget, clean, changed):
    """For one image, which is a row of grey pixels."""
    images = (torch.tensor(np.float32(row)).view(1, 1, 1, -1) for row in (clean, changed))
    return budget.allows(*images).item()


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


@pytest.mark.parametrize("levels", [1, 8, 100])
def test_on_the_grid_the_box_is_exactly_eps_wide(levels):
    grey = torch.arange(256).view(1, 1, 16, 16)
    lower, upper = fp.Budget(1, levels / 255).box(grey / 255)
    assert torch.equal(lower, (grey - levels).clamp(min=0) / 255)
    assert torch.equal(upper, (grey + levels).clamp(max=255) / 255)


def test_eps_allows_just_the_whole_levels_that_fit_in_it():
    for levels in range(1, 255):
        # float32 puts some of these a hair under the fraction.
        for eps in (levels / 255, np.float32(levels) * np.float32(1 / 255), (levels + 0.9) / 255):
            assert fp.Budget(1, eps).levels == levels
    assert fp.Budget(1, 0.0313725).levels == 8


@pytest.mark.parametrize(("clean", "sign"), [(0.0, 1), (0.3, 1), (0.3, -1), (1.0, -1)])
@pytest.mark.parametrize("eps", [0.1, 0.05, 8 / 255])
def test_off_the_grid_eps_holds_to_the_last_bit(clean, sign, eps):
    """Exact fractions decide, for the float32 values around the limit."""
    clean, limit = np.float32(clean), np.float32(clean + sign * eps)
    values = [limit + steps * np.spacing(limit) for steps in range(-8, 9)]
    expected = [abs(Fraction(float(value)) - Fraction(float(clean))) <= Fraction(eps) for value in values]
    assert True in expected and False in expected
    assert [allows(fp.Budget(1, eps), [clean, OFF_GRID], [value, OFF_GRID]) for value in values] == expected


@pytest.mark.parametrize("other", [0.0, OFF_GRID])
@pytest.mark.parametrize("value", [1.01, -0.01, 256 / 255, -1 / 255, float("nan"), float("inf")])
def test_values_out_of_range_are_not_allowed(value, other):
    assert allows(fp.Budget(1), [0.4, other], [1.0, other])
    assert not allows(fp.Budget(1), [0.4, other], [value, other])


def test_only_an_8_bit_image_must_stay_on_the_grid():
    clean = torch.tensor([0.4, OFF_GRID]).view(2, 1, 1, 1)
    assert fp.Budget(1).allows(clean, torch.full_like(clean, 100.3 / 255)).tolist() == [False, True]


def test_a_change_to_the_last_bit_counts():
    clean = np.float32([OFF_GRID, OFF_GRID])
    assert not allows(fp.Budget(1), clean, np.nextafter(clean, 1))


def test_with_no_bound_on_eps_the_box_is_all_of_0_to_1():
    lower, upper = fp.Budget(1).box(torch.tensor([[[[0.0, OFF_GRID, 1.0]]]]))
    assert (lower == 0).all() and (upper == 1).all()


@pytest.mark.parametrize("clean", [toys.images(4), toys.images(4) * OFF_GRID], ids=["8-bit", "continuous"])
def test_the_box_moves_every_pixel_of_the_region_and_no_other(clean):
    region = torch.rand(4, 1, 8, 8) < 0.5
    lower, upper = fp.Budget(1, 0.1).box(clean, region)
    assert torch.equal((lower != clean) | (upper != clean), region.expand_as(clean))


def test_a_value_that_cannot_move_keeps_its_bits():
    """Multiplying by 1/255 misses some quotients by a bit, and that must not count as a change."""
    clean = torch.arange(256.0).view(1, 1, 16, 16) * (1 / 255)
    assert not torch.equal(clean.flatten(), torch.arange(256) / 255)
    assert all(torch.equal(end, clean) for end in fp.Budget(1, 0.5 / 255).box(clean))


@pytest.mark.parametrize(("unit", "units", "changed"), [("pixel", 20, 1), ("value", 60, 3)])
def test_all_the_counts_of_a_unit_agree(unit, units, changed):
    budget, clean = fp.Budget(None, unit=unit), torch.zeros(1, 3, 4, 5)
    assert budget.count(clean, clean + 1) == budget.by_unit(clean).shape[2] == units
    assert [fp.Budget(k, unit=unit).most_units((3, 4, 5)) for k in (None, 7, 99)] == [units, 7, units]
    example = clean.clone()
    example[0, :, 2, 2] = 1
    assert budget.count(clean, example) == budget.unit_type.pick(pixels=1, values=3, squares=0) == changed


def test_the_units_are_listed_from_the_smallest_up():
    counts = [
        unit.per_image((3, 4, 5))
        for unit in sorted((PIXEL, unit_named("patch:2"), VALUE), key=lambda unit: unit.rank)
    ]
    assert counts == sorted(counts, reverse=True)


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"eps": 10}, "10/255"),
        ({"eps": 0}, "above 0"),
        ({"eps": float("nan")}, "above 0"),
        ({"k": 0}, "at least 1"),
        ({"k": 2.5}, "whole number"),
        ({"k": True}, "whole number"),
        ({"unit": "pixels"}, "'pixel', 'value' or"),
    ],
)
def test_bad_budgets_are_refused(settings, hint):
    with pytest.raises(fp.InputError, match=hint):
        fp.Budget(**settings)


def test_the_unit_is_printed_beside_k():
    assert str(fp.Budget(1, 10 / 255)) == "1 pixel, eps 10/255"
    assert str(fp.Budget(5, unit="value")) == "5 values, eps 1"
