"""A count out of a total, or a mean, with its 95% interval."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import binomtest, t

# The share of the way from chance to perfect below which accuracy is near chance.
NEAR_CHANCE = 0.15


@dataclass(frozen=True)
class Rate:
    """A count out of a total, such as the fooled images out of those attacked."""

    count: int
    """How many it holds for."""
    total: int
    """Out of how many."""

    @property
    def value(self) -> float | None:
        """The share, from 0 to 1; None if the total is 0."""
        return self.count / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% score interval for the share."""
        if not self.total:
            return 0.0, 1.0
        low, high = binomtest(self.count, self.total).proportion_ci(0.95, "wilson")
        return float(low), float(high)

    def __str__(self) -> str:
        if self.value is None:
            return "n/a (0 of 0)"
        low, high = self.interval
        return f"{self.value:.1%} ({self.count} of {self.total}; {100 * low:.1f}-{100 * high:.1f})"


@dataclass(frozen=True)
class Mean:
    """The mean of some values, with its interval."""

    value: float | None
    """None if there are no values."""
    interval: tuple[float, float] | None
    """Student's 95% interval, kept within 0 and 1 if the values are. None for fewer than two values."""
    total: int
    """How many values there are."""

    @staticmethod
    def of(values: Sequence[float]) -> "Mean":
        count = len(values)
        if count < 2:
            return Mean(values[0] if values else None, None, count)
        mean = statistics.fmean(values)
        half_width = float(t.ppf(0.975, count - 1)) * statistics.stdev(values) / count**0.5
        low, high = mean - half_width, mean + half_width
        if min(values) >= 0 and max(values) <= 1:
            low, high = max(low, 0.0), min(high, 1.0)
        return Mean(mean, (low, high), count)


def near_chance(accuracy: Rate, classes: int) -> bool:
    return accuracy.count <= accuracy.total * (1 + NEAR_CHANCE * (classes - 1)) / classes


def surely_near_chance(accuracy: Rate, classes: int) -> bool:
    """Also rules out bad luck: the interval ends below half-way from chance to perfect."""
    return near_chance(accuracy, classes) and accuracy.interval[1] < (1 + 1 / classes) / 2
