"""One attack on one batch, from start to end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fewpixels.classifier.optimise.recipes import OptimisedModel
from fewpixels.core import randomness
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.core.judge import Judge
from fewpixels.search.job import Handover, Job
from fewpixels.search.ledger import Earlier, Ledger
from fewpixels.search.pacing import MOST_PASSES, Pacing
from fewpixels.search.protocol import Attack, default_passes, is_anytime, minimises
from fewpixels.search.search import run_stage
from fewpixels.voting.model import ByView


def can_minimise(attack: Attack, judge: Judge) -> bool:
    """Whether it can follow a success with a sparser one. On a random model, luck would pass for one."""
    return minimises(attack) and not judge.random


@dataclass
class Runner:
    """Searches once. The attack runs on the optimised model, and the judge has the original."""

    batch: Batch
    budget: Budget
    optimised: OptimisedModel
    judge: Judge
    attack: Attack
    fallback: Attack
    """Takes over the images whose gradients are zero or NaN."""
    passes: int | None
    """The most for each image. None leaves that to the attack, within a default."""
    seed: int
    on_progress: Callable[[float], None] = lambda done: None
    """Is given how many images are done, counting a part of each that is under way."""
    earlier: Earlier | None = None
    """What an earlier search by this attack left, to go on from."""
    must_audit: bool = True
    """Whether to audit one of the images that stop early, if the seeded share holds none."""
    by_view: ByView | None = None

    def __post_init__(self) -> None:
        # On a random model, how near an image has come is mostly luck.
        self._may_stop = self.passes is None and is_anytime(self.attack) and not self.judge.random
        self._full_effort = self.passes or default_passes(self.attack)
        self._limit = MOST_PASSES if self._may_stop else self._full_effort
        self.ledger = Ledger(self.batch, self.judge, self.budget.unit_type)
        self.handover = Handover(self.batch, self.budget)
        self._keys = randomness.image_keys(self.batch.images, self.seed).cpu()
        if self.earlier is not None:
            self.ledger.resume(self.earlier, self.budget)
            self.handover.keep_nearest(
                torch.arange(len(self.batch)), self.budget.by_unit(self.earlier.nearest)
            )
            # The same draws would repeat the same search.
            self._keys = self._keys + self.earlier.passes

    @property
    def nearest(self) -> Tensor:
        """N x C x H x W: each image's nearest miss, or else its last success. The judge has not seen it."""
        return self.handover.nearest(torch.arange(len(self.batch))).view_as(self.batch.images)

    def run(self, wanted: Tensor, down_to: int | None = None, ks: Sequence[int] = ()) -> Ledger:
        """Attack the images in the CPU mask `wanted`.

        With `down_to`, a success is followed by a search for sparser ones, until one changes that few units.
        If only some counts are asked about, `ks` names them: an image stops once those seem out of reach.
        """
        lower, upper = self.budget.box(self.batch.images, self.batch.region)
        has_room = (lower < upper).flatten(1).any(1).cpu()
        self.ledger.flag(Code.NO_ROOM, wanted & ~has_room)
        self._wanted = wanted = wanted & has_room

        most = self.budget.most_units(self.batch.images.shape[1:])
        ks = [most] if down_to is None else [min(k, most) for k in ks] or _ladder(down_to, most)
        limit = None if self._may_stop else self._limit
        self._pacing = Pacing(self.ledger, ks, self._keys, limit, self.must_audit)

        if down_to is None:
            self._search(wanted, self.budget)
        elif can_minimise(self.attack, self.judge):
            second_half = torch.full((len(wanted),), self._pacing.late_from)
            with self.ledger.convergence.watching({Code.STILL_RISING: second_half}):
                self._search(wanted, self.budget, down_to)
        else:
            self._search(wanted, self.budget)
            self._bisect(self.ledger.found.clone(), low=down_to - 1, high=most)
        self.ledger.close()
        return self.ledger

    def _search(self, among: Tensor, budget: Budget, down_to: int | None = None, share: float = 1.0) -> None:
        """Run the attack and then the fallback, on a share of the passes that each image has left."""
        ledger, is_first = self.ledger, budget == self.budget
        job = Job(
            budget,
            down_to,
            self.optimised,
            ledger,
            self.handover,
            self._pacing,
            self._report,
            keeps_diagnostics=is_first,
            by_view=self.by_view,
        )
        last_pass = ledger.passes + ((self._limit - ledger.passes) * share).long()
        ledger.convergence.forget_misses()

        def run(attack: Attack, images: Tensor, stream: int) -> None:
            rows = (images & ~job.done).nonzero().squeeze(1)
            keys = randomness.branch(self._keys[rows], 2 * (budget.k or 0) + stream)
            run_stage(attack, job, rows, (last_pass - ledger.passes)[rows], keys)

        run(self.attack, among, stream=0)
        # An anytime attack has ended each image's search for a reason.
        if not is_anytime(self.attack):
            run(self.fallback, among & ledger.gradients_failed, stream=1)

    def _bisect(self, among: Tensor, low: int, high: int) -> None:
        """For an attack with a fixed k. These images fell to `high` units, and `low` is too few."""
        if high - low <= 1 or not among.any():
            return
        middle = min(max(round(math.sqrt((low + 1) * high)), low + 1), high - 1)
        sparser = replace(self.budget, k=middle)
        self._search(among, sparser, share=1 / math.ceil(math.log2(high - low)))
        fell = self.ledger.meets(middle)
        self._bisect(among & fell, low, middle)
        self._bisect(among & ~fell, middle, high)

    def _report(self, done: Tensor) -> None:
        done = done | ~self._wanted | (self.ledger.convergence.stops.stopped_at > 0)
        self.on_progress(float((self.ledger.passes / self._full_effort).clamp(max=1).where(~done, 1).sum()))


def _ladder(least: int, most: int) -> list[int]:
    """Counts that are worth reaching, where none is asked about: the small ones, and the powers of two."""
    rungs = {*range(1, 8), *(2**power for power in range(most.bit_length()))}
    return [least, *(rung for rung in rungs if least < rung < most), most]
