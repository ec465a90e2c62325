"""A count out of a total, with its 95% interval."""

from dataclasses import dataclass

from scipy.stats import binomtest

# The share of the way from chance to perfect below which accuracy is near chance.
NEAR_CHANCE = 0.15


@dataclass(frozen=True)
class Rate:
    count: int
    total: int

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's score interval."""
        if not self.total:
            return 0.0, 1.0
        low, high = binomtest(self.count, self.total).proportion_ci(0.95, "wilson")
        return float(low), float(high)

    def __str__(self) -> str:
        if self.value is None:
            return "n/a (0 of 0)"
        low, high = self.interval
        return f"{self.value:.1%} ({self.count} of {self.total}; {100 * low:.1f}-{100 * high:.1f})"


def near_chance(accuracy: Rate, classes: int) -> bool:
    return accuracy.count <= accuracy.total * (1 + NEAR_CHANCE * (classes - 1)) / classes


def surely_near_chance(accuracy: Rate, classes: int) -> bool:
    """Also rules out bad luck: the interval ends below half-way from chance to perfect."""
    return near_chance(accuracy, classes) and accuracy.interval[1] < (1 + 1 / classes) / 2
