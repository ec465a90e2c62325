"""How few units it took to fool each image, as a median with its interval."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from math import ceil

from scipy.stats import binom


@dataclass(frozen=True)
class Fewest:
    """An unbroken image counts as needing more than any other. So a figure is None if too few fell."""

    counts: Counter[int]
    """For each size: the images whose sparsest example has it."""
    attacked: int
    floor: float = 1
    """The search left an image once its example was so small. Such an image might fall to any fewer."""

    @property
    def fell(self) -> int:
        return self.counts.total()

    @property
    def median(self) -> int | None:
        """At least half of the attacked images fell to so many units or fewer."""
        return self._at_rank(ceil(self.attacked / 2))

    @property
    def nine_in_ten(self) -> int | None:
        return self._at_rank(ceil(9 * self.attacked / 10))

    @property
    def interval(self) -> tuple[int, int | None] | None:
        """The median's, at 95% or more, from the order statistics. None for under six images."""
        rank = int(binom.ppf(0.025, self.attacked, 0.5))
        low = self._at_rank(rank)
        if low is None or self.median is None:
            return None
        return low if low > self.floor else 1, self._at_rank(self.attacked + 1 - rank)

    def _at_rank(self, rank: int) -> int | None:
        """The sparsest has rank 1."""
        sizes = sorted(self.counts)
        totals = accumulate(self.counts[size] for size in sizes)
        return next((size for size, total in zip(sizes, totals, strict=True) if 0 < rank <= total), None)
