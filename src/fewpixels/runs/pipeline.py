"""The one pipeline behind `attack` and `evaluate`: every attack at every budget, on a few images."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from fewpixels.attacks import Attack, Trained, fallback_for
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.optimise.recipes import OptimisedModel
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Assessment, Code, Trust
from fewpixels.core.images import packed, unpacked
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.runs.goals import start
from fewpixels.runs.shard_input import ShardInput
from fewpixels.runs.store.shard import Shard
from fewpixels.runs.tally import Examples, Tally
from fewpixels.search.runner import descends, search_batch

# With fewer passes, one search may end before it has come down to the small k, so each k gets its own.
LEAST_SHARED_PASSES = 60

logger = logging.getLogger("fewpixels")


def health_of(
    prepared: PreparedModel, attacks: Iterable[Attack], steps: Preprocessing | None, region: str | None
) -> set[Code]:
    """The findings about the model, and about generators that may not suit it."""
    codes, attacks = set(prepared.health.codes), list(attacks)
    generators = [each for each in attacks if isinstance(each, Trained)]
    if generators:
        weights = hash_of(prepared.weights)
        if not all(each.suits(weights, steps, region) for each in generators):
            codes.add(Code.GENERATOR_MISMATCH)
    own_steps = getattr(prepared.health.classifier.model, "preprocessing", None)
    if steps is None and getattr(own_steps, "bgr", False):
        codes.add(Code.TAKES_BGR)
    if len(generators) == len(attacks):
        codes.add(Code.GENERATOR_ONLY)
    return codes


def announce(assessment: Assessment) -> None:
    """Log what could not be mended, so that it shows even if nobody reads the result's warnings."""
    if assessment.trust is not Trust.SOUND:
        logger.warning("fewpixels: %s", assessment.headline)
    for finding in assessment.findings:
        if not finding.mended:
            logger.warning("fewpixels: %s", finding)


@dataclass(frozen=True)
class ShardOutput:
    shard: Shard
    passes: Tensor
    """For each image, over all searches."""
    diagnostics: dict[str, Tensor]


@dataclass(frozen=True)
class Pipeline:
    prepared: PreparedModel
    optimised: OptimisedModel
    attacks: list[Attack]
    budgets: list[Budget]
    """Smallest first."""
    passes: int
    seed: int
    labelled: bool
    sparsest: bool = False
    """Whether the counts between one budget's k and the next matter too."""

    def compute(
        self, part: ShardInput, on_progress: Callable[[float], None] = lambda done: None
    ) -> ShardOutput:
        """`on_progress` is given how many of the part's images are done, as a fraction."""
        with seeded(self.seed + part.number, self.prepared.device):
            return self._compute(part, on_progress)

    def _compute(self, part: ShardInput, on_progress: Callable[[float], None]) -> ShardOutput:
        began, clean, region = time.perf_counter(), unpacked(part.images), part.region
        labels = part.labels if self.labelled else None
        begun = start(self.prepared, clean, labels, part.targets, region, self.seed)
        tally = Tally(begun, len(self.attacks), self.budgets)
        examples = Examples(Batch(clean, part.labels, region=region), self.budgets)
        seconds = torch.zeros(len(self.attacks), len(self.budgets), dtype=torch.float64)
        plan = [(which, places) for which, each in enumerate(self.attacks) for places in self._searches(each)]
        finished = 0

        def advance(done: float) -> None:
            on_progress((finished * len(clean) + done) / len(plan))

        for which, places in plan:
            # An example counts for every budget that allows it, so its image is not searched again.
            wanted = begun.attacked & ~tally.fooled[:, which, places.start]
            attack, before = self.attacks[which], time.perf_counter()
            ledger = search_batch(
                self.prepared,
                self.optimised,
                begun.batch,
                wanted,
                self.budgets[places][-1],
                attack,
                fallback=fallback_for(attack),
                passes=self.passes,
                seed=self.seed,
                down_to=self._down_to(places),
                on_progress=advance,
            )
            seconds[which, places] = time.perf_counter() - before
            tally.add(which, places, wanted, ledger, examples.add(which, ledger))
            finished += 1
        if self.prepared.restore():
            tally.flags[Code.WEIGHTS_DRIFTED] = begun.attacked

        kept, targets = examples.rows(), begun.batch.targets
        shard = Shard(
            indices=part.indices,
            labels=begun.batch.labels.cpu(),
            targets=torch.full_like(part.labels, -1) if targets is None else targets.cpu(),
            clean_predicted=begun.predicted,
            clean_correct=begun.correct,
            attacked=begun.attacked,
            **tally.columns,
            **examples.columns(),
            example_ssim=torch.zeros(0, 2),
            clean_images=packed(clean[kept]),
            regions=torch.zeros(0, dtype=torch.bool) if region is None else region[kept],
            notes={
                "sources": part.sources,
                "findings": tally.findings(),
                "seconds": round(time.perf_counter() - began, 3),
                "search_seconds": seconds.tolist(),
                "device": self.prepared.device.type,
                "threads": torch.get_num_threads(),
            },
        )
        return ShardOutput(shard, tally.spent, tally.diagnostics)

    def _searches(self, attack: Attack) -> list[slice]:
        """The budgets that each search serves. A shared one takes every k of one eps and unit."""
        shared = self.passes >= LEAST_SHARED_PASSES and (self.sparsest or descends(self.prepared, attack))

        def search_of(place: int) -> object:
            budget = self.budgets[place]
            return (budget.eps, budget.unit) if shared and budget.k is not None else place

        groups = (list(places) for _, places in groupby(range(len(self.budgets)), search_of))
        return [slice(places[0], places[-1] + 1) for places in groups]

    def _down_to(self, places: slice) -> int | None:
        """The count at which the search for these budgets lets an image go; None at its first example."""
        least = self.budgets[places.start].k
        if self.sparsest and places.start:
            least = (self.budgets[places.start - 1].k or 0) + 1
        return None if least == self.budgets[places][-1].k else least
