import math

import pytest

from fewpixels.metrics.rates import Rate, surely_near_chance


@pytest.mark.parametrize(("count", "total"), [(0, 10), (4, 8), (81, 263), (20, 20)])
def test_the_interval_is_wilsons(count, total):
    z, share = 1.959964, count / total
    centre = (share + z * z / (2 * total)) / (1 + z * z / total)
    half = z * math.sqrt(share * (1 - share) / total + z * z / (4 * total**2)) / (1 + z * z / total)
    assert Rate(count, total).interval == pytest.approx((centre - half, centre + half), abs=1e-6)


def test_nothing_out_of_nothing_has_no_value():
    assert Rate(0, 0).value is None


@pytest.mark.parametrize(
    ("count", "total", "classes", "stops"),
    [
        (12, 100, 10, True),
        (0, 8, 1000, True),
        (52, 100, 2, True),
        (1, 2, 2, False),
        (8, 10, 2, False),
        (30, 100, 1000, False),
    ],
)
def test_near_chance_needs_evidence(count, total, classes, stops):
    assert surely_near_chance(Rate(count, total), classes) is stops
