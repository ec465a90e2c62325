import statistics
from collections import Counter
from math import comb, inf

from hypothesis import given
from hypothesis import strategies as st

from fewpixels.metrics.fewest import Fewest


@given(st.lists(st.one_of(st.integers(1, 9), st.just(inf)), min_size=1, max_size=60))
def test_the_figures_are_those_of_the_sorted_sizes(sizes):
    fewest = Fewest(Counter(size for size in sizes if size < inf), len(sizes))
    assert (fewest.median or inf) == statistics.median_low(sizes)
    enough = [size for size in sizes if 10 * sum(other <= size for other in sizes) >= 9 * len(sizes)]
    assert (fewest.nine_in_ten or inf) == min(enough)


@given(st.integers(1, 300))
def test_the_interval_is_the_narrowest_that_holds_the_median_95_times_in_100(count):
    interval = Fewest(Counter(range(1, count + 1)), count).interval

    def coverage(low):
        return sum(comb(count, below) for below in range(low, count + 1 - low)) / 2**count

    if interval is None:
        assert coverage(1) < 0.95
    else:
        assert sum(interval) == count + 1 and coverage(interval[0] + 1) < 0.95 <= coverage(interval[0])


def test_an_interval_does_not_rest_on_where_the_search_left_off():
    assert Fewest(Counter({5: 80}), 100, floor=5).interval == (1, 5)
    assert Fewest(Counter({5: 80}), 100, floor=4).interval == (5, 5)
