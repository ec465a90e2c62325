"""Evidence of whether a search had settled: what it gained, and how late. `checks.assess` weighs it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fewpixels.core.findings import Code


class _Success(NamedTuple):
    rows: Tensor
    before: Tensor
    """The units changed by the image's previous example, or 0."""
    after: Tensor
    passes: Tensor
    watched: dict[Code, Tensor]


class Stops:
    """Which images `Pacing` stopped early, and which it audited. A level of caution is 0 for neither."""

    def __init__(self, count: int) -> None:
        self.stopped_at = torch.zeros(count, dtype=torch.long)
        self.audited_at = torch.zeros_like(self.stopped_at)
        self._changed_before_audit = torch.zeros_like(self.stopped_at)

    def note(self, rows: Tensor, level: int, stopped: Tensor, audited: Tensor, changed: Tensor) -> None:
        self.stopped_at[rows] = level * stopped
        self.audited_at[rows[audited]] = level
        self._changed_before_audit[rows[audited]] = changed[audited]

    def in_audit(self, most: Tensor) -> Tensor:
        """Images x ks: whether it was unbroken at that k when its audit began."""
        return (self.audited_at > 0).unsqueeze(1) & ~_within(self._changed_before_audit, most)

    def fell_in_audit(self, changed: Tensor, most: Tensor) -> Tensor:
        return self.in_audit(most) & _within(changed, most)


class Convergence:
    """One row for each image of a batch, on the CPU.

    A *watch* marks what images gain from a given pass on, such as in the second half of a stage. It is named
    after the finding that many such gains would raise.
    """

    def __init__(self, count: int) -> None:
        self.nearest_margin = torch.full((count,), -torch.inf)
        """Of the nearest miss since the last success."""
        self.stops = Stops(count)
        self._clean_margin = torch.full((count,), torch.nan)
        self._watched_from: Mapping[Code, Tensor] = {}
        self._successes: list[_Success] = []
        self._gain: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(count))
        """By how much the margin has risen under each watch, since the last success."""

    @property
    def margin_closed(self) -> Tensor:
        """The share of the clean margin that the nearest miss closed, or 1 where that is unknown."""
        return (1 - self.nearest_margin / self._clean_margin).nan_to_num(1, 1, 1)

    @contextmanager
    def watching(self, from_pass: Mapping[Code, Tensor]) -> Iterator[None]:
        """In place of any outer watch."""
        outer, self._watched_from = self._watched_from, from_pass
        try:
            yield
        finally:
            self._watched_from = outer

    def note_clean_margin(self, rows: Tensor, margin: Tensor) -> None:
        self._clean_margin[rows] = margin

    def note_nearest_miss(self, rows: Tensor, passes: Tensor, margin: Tensor) -> None:
        for code, start in self._watched_from.items():
            gain = (margin - self.nearest_margin[rows]).nan_to_num(0, 0, 0).clamp(min=0)
            self._gain[code][rows] += gain.where(passes > start[rows], 0)
        self.nearest_margin[rows] = margin

    def note_success(self, rows: Tensor, passes: Tensor, before: Tensor, after: Tensor) -> None:
        watched = {code: passes > start[rows] for code, start in self._watched_from.items()}
        if Code.GRADIENTS_MISLEAD in watched:
            # A search without gradients often takes the last step. That says little unless it took most.
            by_scores = self._gain[Code.GRADIENTS_MISLEAD][rows] - self.nearest_margin[rows].nan_to_num(
                neginf=0
            )
            watched[Code.GRADIENTS_MISLEAD] &= by_scores > -self._clean_margin[rows] / 2
        self._successes.append(_Success(rows, before, after, passes, watched))
        for gain in self._gain.values():
            gain[rows] = 0

    def first_within(self, ks: Sequence[int | None]) -> Tensor:
        """Images x ks: the pass of the first success within each k, or 0."""
        found_at = torch.zeros(len(self.nearest_margin), len(ks), dtype=torch.long)
        most = _as_limits(ks)
        for success in reversed(self._successes):
            within = _within(success.after, most)
            found_at[success.rows] = torch.where(within, success.passes.unsqueeze(1), found_at[success.rows])
        return found_at

    def forget_misses(self) -> None:
        """Before a search at another k, where the margins so far mean nothing."""
        self.nearest_margin.fill_(-torch.inf)

    def measures(self, changed: Tensor, ks: Sequence[int | None]) -> dict[str, Tensor]:
        """Images x ks, by the names in `checks.evidence.Measured`. `changed` is 0 for an unbroken image."""
        most = _as_limits(ks)
        # The nearest miss belongs to one k: the largest, or one unit less than the image's sparsest example.
        working_at = torch.where(
            changed.unsqueeze(1) > 0, changed.unsqueeze(1) - 1 == most, most == most.max()
        )
        closing_in = self._gain[Code.STILL_RISING] > self.nearest_margin.abs()
        closed_by_scores = (self._gain[Code.GRADIENTS_MISLEAD] / -self._clean_margin).nan_to_num(0, 0, 0)
        return {
            "fell_late": self._fell_under(Code.STILL_RISING, changed, most),
            "fell_to_scores": self._fell_under(Code.GRADIENTS_MISLEAD, changed, most),
            "closing_in": working_at & closing_in.unsqueeze(1),
            "margin_closed": self.margin_closed.unsqueeze(1).expand(-1, len(ks)),
            "stopped_at": self.stops.stopped_at.unsqueeze(1) * ~_within(changed, most),
            "audited_at": self.stops.audited_at.unsqueeze(1) * self.stops.in_audit(most),
            "fell_in_audit": self.stops.fell_in_audit(changed, most),
            "closed_by_scores": closed_by_scores.unsqueeze(1).where(working_at, 0),
        }

    def _fell_under(self, code: Code, changed: Tensor, most: Tensor) -> Tensor:
        """Whether the first example within each k came under that watch."""
        marked = torch.zeros(len(changed), most.shape[1], dtype=torch.bool)
        for success in self._successes:
            if code in success.watched:
                first = _within(success.after, most) & ~_within(success.before, most)
                marked[success.rows] |= first & success.watched[code].unsqueeze(1)
        return marked & _within(changed, most)


def _as_limits(ks: Sequence[int | None]) -> Tensor:
    return torch.tensor([[torch.inf if k is None else k for k in ks]], dtype=torch.float64)


def _within(changed: Tensor, most: Tensor) -> Tensor:
    return (changed.unsqueeze(1) > 0) & (changed.unsqueeze(1) <= most)
