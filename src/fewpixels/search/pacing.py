"""How long an anytime attack goes on with each image: in turns of growing length, until it is hopeless.

An image's *reach* is the share of its clean margin that the search has closed, at the next k that is asked
about. At 1 it falls. Being a share, it does not depend on the scale of the logits.

The rule that stops an image is a guess, so it is audited: a seeded share of the stopped images get the full
effort anyway. If one of those falls, all the others go on under a more cautious rule.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewpixels.core import randomness
from fewpixels.search.ledger import Ledger

# A search of full strength spends so many passes on an image.
FULL_PASSES = 1000
# It spends so many with gradients and so many without, since a defence can blind either way of searching.
FULL_PASSES_EACH_WAY = 300
# With no limit from the user, this is the full effort, and a promising image may get the most.
DEFAULT_PASSES = 2000
MOST_PASSES = 10_000
# A turn adds this share to the passes that an image has spent, and at least so many.
GROWTH = 0.5
LEAST_TURN = 60

# The margin that k units close grows about as this power of k. A low guess stops images later.
POWER_OF_K = 0.6
# An image is hopeless if its reach stays under 1 after it is given so many times what it gained in its last
# two turns, and a rise by a share that shrinks as the passes grow.
MOMENTUM = 2.0
RISE, AT_PASSES, DECAY = 0.35, 200, 1.4
# Gradients that fail on several images, and on over this share, are not trusted on the others either.
WIDESPREAD = 0.1
# A success within so many passes is part of the first descent.
EARLY_SUCCESS = 45
# More units take longer to settle: each so many add the time of the fewest, up to a most.
UNITS_PER_SLOWDOWN, MOST_SLOWDOWN = 32, 4

# Each fall in the audit adds this share again, and makes the rule wait so many times as long.
AUDITED_SHARE = 0.04
CAUTION = 3


class Pacing:
    """One row for each image of a batch, on the CPU. `rows` are the unfinished images' places in it."""

    def __init__(
        self, ledger: Ledger, ks: Sequence[int], keys: Tensor, limit: int | None, must_audit: bool = True
    ) -> None:
        """With a `limit`, no image stops before it."""
        self._ledger, self._stops, self._keys = ledger, ledger.convergence.stops, keys
        self._ks = torch.tensor(sorted(ks))
        self._may_stop, self._must_audit = limit is None, must_audit
        self._level = 1
        self.late_from = (limit or DEFAULT_PASSES) // 2
        """The pass from which a gain suggests that a longer search would gain more."""
        self.owed_full_effort = torch.zeros(len(keys), dtype=torch.bool)
        """Images that get the full effort, since their reach says little."""
        self.turn_ends = ledger.passes.clone()
        self._reaches = torch.zeros(len(keys), 3)
        """After each of the last turns, the latest first."""
        self._aims = torch.zeros_like(self.turn_ends)
        """The k that they are for."""
        self._noted_at = torch.full_like(self.turn_ends, -1)

    def next_turn(self, rows: Tensor, left: Tensor) -> bool:
        """Set `turn_ends` for images that have `left` passes. Returns whether any goes on."""
        spent, goes_on = self._ledger.passes[rows], left > 0
        length = (GROWTH * spent).long().clamp(min=LEAST_TURN)
        if self._may_stop:
            goes_on &= self._goes_on(rows, goes_on)
            left = torch.where(spent < DEFAULT_PASSES, left.minimum(DEFAULT_PASSES - spent), left)
        # A short last turn would achieve little, so the one before it is longer.
        length = torch.where(left < 1.5 * length, left, length)
        self.turn_ends[rows] = spent + length * goes_on
        return bool(goes_on.any())

    def _goes_on(self, rows: Tensor, able: Tensor) -> Tensor:
        ledger, stops = self._ledger, self._stops
        self._note_reach(rows)
        if stops.fell_in_audit(ledger.changed, self._ks)[stops.audited_at == self._level].any():
            self._level += 1
            self._must_audit = True
        spent = ledger.passes[rows]
        early = spent < DEFAULT_PASSES
        hard = self.owed_full_effort | ledger.gradients_failed
        hard = hard[rows] | (hard.sum() > (WIDESPREAD * ledger.passes.count_nonzero()).clamp(min=1))
        owed = early & (hard | (stops.audited_at[rows] > 0))
        promising = self._is_promising(rows, hard)
        stopped = able & early & ~owed & ~promising

        draws = randomness.uniform(randomness.branch(self._keys[rows], -2 - self._level))
        audited = stopped & (draws < AUDITED_SHARE * self._level)
        all_stopped = not (able & (owed | promising)).any()
        if self._must_audit and all_stopped and stopped.any() and not (stops.audited_at == self._level).any():
            audited[draws.where(stopped, 1).argmin()] = True
        stops.note(rows, self._level, stopped & ~audited, audited, ledger.changed[rows])
        return owed | promising | audited

    def _note_reach(self, rows: Tensor) -> None:
        """Of the images that have had a turn since it was last noted."""
        ledger = self._ledger
        rows = rows[ledger.passes[rows] > self._noted_at[rows]]
        goal = ledger.goal(rows, int(self._ks[-1]))
        aim = self._ks[(torch.searchsorted(self._ks, goal, right=True) - 1).clamp(min=0)]
        reach = (ledger.convergence.margin_closed[rows] * (aim / goal) ** POWER_OF_K).unsqueeze(1)
        earlier = self._reaches[rows, :-1].where((aim == self._aims[rows]).unsqueeze(1), reach)
        self._reaches[rows] = torch.cat([reach, earlier], 1)
        self._aims[rows], self._noted_at[rows] = aim, ledger.passes[rows]

    def _is_promising(self, rows: Tensor, hard: Tensor) -> Tensor:
        reach = self._reaches[rows, 0]
        gained = (reach - self._reaches[rows, -1]).clamp(min=0)
        spent = self._ledger.passes[rows]
        # The nearest miss dates from the last success, so a late one sets the clock back.
        passes = spent - (self._ledger.found_at[rows] - EARLY_SUCCESS).clamp(min=0)
        slowdown = (1 + self._aims[rows] / UNITS_PER_SLOWDOWN).clamp(max=MOST_SLOWDOWN)
        patience = AT_PASSES * slowdown * CAUTION ** (self._level - 1)
        early_hope = reach * RISE * (patience / passes) ** DECAY + MOMENTUM * gained
        # Past the full effort it must be closing in. But where gradients fail, gains come late.
        late_hope = gained + hard * reach * RISE * (DEFAULT_PASSES / spent) ** DECAY
        return reach + torch.where(spent < DEFAULT_PASSES, early_hope, late_hope) >= 1
