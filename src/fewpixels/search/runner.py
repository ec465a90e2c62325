"""One attack on one batch, from start to end."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fewpixels.classifier.optimise.recipes import OptimisedModel
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core import randomness
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.search.job import Job
from fewpixels.search.ledger import Ledger
from fewpixels.search.search import Attack, minimises, run_stage


def descends(prepared: PreparedModel, attack: Attack) -> bool:
    """Whether it can follow a success with a sparser one. On a random model, luck would pass for one."""
    return minimises(attack) and not prepared.judge.random


def search_batch(
    prepared: PreparedModel,
    optimised: OptimisedModel,
    batch: Batch,
    wanted: Tensor,
    budget: Budget,
    attack: Attack,
    *,
    fallback: Attack,
    passes: int,
    seed: int,
    down_to: int | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> Ledger:
    """Attack the images in the CPU mask `wanted`. `fallback` takes over where gradients fail.

    With `down_to`, a success is followed by a search for sparser ones, until one changes that few units.
    """
    ledger = Ledger(batch)
    keys = randomness.image_keys(batch.images, seed).cpu()
    lower, upper = budget.box(batch.images, batch.region)
    room = (lower < upper).flatten(1).any(1).cpu()
    ledger.flags[Code.NO_ROOM] = wanted & ~room
    wanted = wanted & room

    native = down_to is not None and descends(prepared, attack)
    if native:
        # An attack with stages replaces this watch by its own.
        ledger.watch({Code.STILL_RISING: 0.5}, torch.arange(len(batch)), torch.full((len(batch),), passes))

    def report(enough: Budget) -> None:
        if on_progress is not None:
            done = ledger.meets(enough) | ~wanted
            on_progress(float(torch.where(done, passes, ledger.passes).sum()) / passes)

    def run(budget: Budget, among: Tensor, share: float) -> None:
        enough = replace(budget, k=down_to) if native else budget
        job = Job(batch, budget, enough, optimised, prepared.judge, ledger, partial(report, enough))
        allowed = ledger.passes + ((passes - ledger.passes) * share).long()
        ledger.nearest_margin.fill_(-torch.inf)
        for number, method in enumerate((attack, fallback)):
            unmet = among & ~ledger.meets(enough)
            rows = (unmet & ledger.blind if number else unmet).nonzero().squeeze(1)
            stage_keys = randomness.branch(keys[rows], 2 * (budget.k or 0) + number)
            run_stage(method, job, rows, (allowed - ledger.passes)[rows], stage_keys)

    def bisect(among: Tensor, low: int, high: int) -> None:
        """These images have an example of at most `high` units, and the search failed at `low`."""
        if high - low > 1 and among.any():
            middle = min(max(round(math.sqrt((low + 1) * high)), low + 1), high - 1)
            sparser = replace(budget, k=middle)
            run(sparser, among, 1 / math.ceil(math.log2(high - low)))
            met = ledger.meets(sparser)
            bisect(among & met, low, middle)
            bisect(among & ~met, middle, high)

    run(budget, wanted, 1.0)
    if down_to is not None and not native:
        diagnostics, ledger.diagnostics = ledger.diagnostics, {}
        units = budget.by_unit(batch.images).shape[2]
        bisect(ledger.found.clone(), down_to - 1, min(budget.k or units, units))
        ledger.diagnostics = diagnostics
    # A second look, in another batch, for randomness and state that the health check did not meet.
    rows = (ledger.found & (not prepared.judge.random)).nonzero().squeeze(1)
    while len(rows):
        again = prepared.judge.predict(ledger.examples[rows.to(prepared.device)])
        rows = rows[~batch.select(rows).is_goal(again).cpu()]
        ledger.withdraw(rows)
        rows = rows[ledger.found[rows]]
    for code in (Code.ONE_UNIT_ONLY, Code.NOT_EXHAUSTED):
        ledger.flags[code] &= ~ledger.found
    return ledger
