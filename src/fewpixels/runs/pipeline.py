"""The one pipeline behind `attack` and `evaluate`: every attack at every budget, on a few images."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fewpixels.attacks import Attack, Trained, fallback_for
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.optimise.recipes import OptimisedModel
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core import randomness
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Assessment, Code, Trust
from fewpixels.core.images import packed, unpacked
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.runs.shard_input import ShardInput
from fewpixels.runs.store.shard import Shard
from fewpixels.runs.tally import Tally
from fewpixels.search.ledger import Ledger
from fewpixels.search.runner import Runner, can_minimise

# With fewer passes, one search may end before it has come down to the small k, so each k gets its own.
LEAST_SHARED_PASSES = 60

logger = logging.getLogger("fewpixels")


def findings_before_search(
    prepared: PreparedModel, attacks: Iterable[Attack], steps: Preprocessing | None, region: str | None
) -> set[Code]:
    """The findings about the model, and about generators that may not suit it."""
    codes, attacks = set(prepared.health.codes), list(attacks)
    generators = [attack for attack in attacks if isinstance(attack, Trained)]
    if generators:
        weights = hash_of(prepared.weights)
        if not all(generator.suits(weights, steps, region) for generator in generators):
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
    passes: int | None
    seed: int
    labelled: bool
    minimize: bool = False
    """As in `fp.attack`: look for each image's sparsest example, and not just one within each budget."""
    keeps_diagnostics: bool = False
    """Only for one attack and one unit, since others give them other shapes."""

    def compute(
        self, given: ShardInput, on_progress: Callable[[float], None] = lambda done: None
    ) -> ShardOutput:
        """`on_progress` is told how many of the images are done, with a part for each under way."""
        began, clean = time.perf_counter(), unpacked(given.images)
        with seeded(self.seed + given.number, self.prepared.device):
            batch, predicted, correct = self._classify_clean(clean, given)
            attacked = correct if batch.targets is None else correct & (batch.targets != batch.labels).cpu()
            on_cpu = Batch(clean, given.labels, region=given.region)
            tally = Tally(on_cpu, len(self.attacks), self.budgets, self.keeps_diagnostics)
            tally.flag(Code.NAN_OUTPUTS, predicted < 0)
            seconds = torch.zeros(len(self.attacks), len(self.budgets), dtype=torch.float64)

            searches = self._searches()
            for finished, (number, served) in enumerate(searches):

                def report(done: float, finished: int = finished) -> None:
                    on_progress((finished * len(clean) + done) / len(searches))

                # An example counts for every budget that allows it, so its image is not searched again.
                wanted = attacked & ~tally.fooled[:, number, served.start]
                before = time.perf_counter()
                ledger = self._search(batch, wanted, self.attacks[number], served, report)
                seconds[number, served] = time.perf_counter() - before
                tally.add(number, served, wanted, ledger)
            if self.prepared.restore():
                tally.flag(Code.WEIGHTS_DRIFTED, attacked)

        examples = tally.examples()
        fooled = examples["example_row"].unique()
        shard = Shard(
            indices=given.indices,
            labels=batch.labels.cpu(),
            targets=torch.full_like(given.labels, -1) if batch.targets is None else batch.targets.cpu(),
            clean_predicted=predicted,
            clean_correct=correct,
            attacked=attacked,
            **tally.columns,
            **examples,
            example_ssim=torch.zeros(0, 2),
            clean_images=packed(clean[fooled]),
            regions=torch.zeros(0, dtype=torch.bool) if given.region is None else given.region[fooled],
            notes={
                "sources": given.sources,
                "findings": tally.findings(),
                "seconds": round(time.perf_counter() - began, 3),
                "search_seconds": seconds.tolist(),
                "device": self.prepared.device.type,
                "threads": torch.get_num_threads(),
            },
        )
        return ShardOutput(shard, tally.spent, tally.diagnostics)

    def _classify_clean(self, clean: Tensor, given: ShardInput) -> tuple[Batch, Tensor, Tensor]:
        """The batch on the model's device; and on the CPU, each image's class and whether that is right."""
        device, classes = self.prepared.device, self.prepared.classes
        images, labels = clean.to(device), given.labels.to(device) if self.labelled else None
        predicted, correct = self.prepared.judge.classify_clean(images, labels)
        # Unlabelled images take the model's prediction as their label.
        labels = predicted.clamp(min=0) if labels is None else labels
        targets = given.targets
        if isinstance(targets, str):
            # Any class but the label, by a stream of draws that no search uses.
            draws = randomness.uniform(randomness.branch(randomness.image_keys(images, self.seed), -2))
            offsets = (draws * (classes - 1)).long().clamp(max=classes - 2)
            targets = (labels + 1 + offsets) % classes
        targets, region = (None if part is None else part.to(device) for part in (targets, given.region))
        return Batch(images, labels, targets, region), predicted.cpu(), correct.cpu()

    def _searches(self) -> list[tuple[int, slice]]:
        """For each search: its attack's number, and the budgets that it serves."""
        searches = []
        for number, attack in enumerate(self.attacks):
            minimising = self.minimize or can_minimise(attack, self.prepared.judge)
            shared = minimising and (self.passes is None or self.passes >= LEAST_SHARED_PASSES)
            first = 0
            for place, (budget, following) in enumerate(pairwise(self.budgets), 1):
                if not (shared and _differ_in_k_alone(budget, following)):
                    searches.append((number, slice(first, place)))
                    first = place
            searches.append((number, slice(first, len(self.budgets))))
        return searches

    def _search(
        self,
        batch: Batch,
        wanted: Tensor,
        attack: Attack,
        served: slice,
        on_progress: Callable[[float], None],
    ) -> Ledger:
        """It starts at the largest of the budgets, and lets an image go once it meets the smallest."""
        largest, down_to = self.budgets[served][-1], self.budgets[served.start].k
        if self.minimize and served.start:
            down_to = (self.budgets[served.start - 1].k or 0) + 1
        runner = Runner(
            batch,
            largest,
            self.optimised,
            self.prepared.judge,
            attack,
            fallback_for(attack),
            self.passes,
            self.seed,
            on_progress,
        )
        ks = [] if self.minimize else [budget.k for budget in self.budgets[served] if budget.k]
        return runner.run(wanted, None if down_to == largest.k else down_to, ks)


def _differ_in_k_alone(budget: Budget, other: Budget) -> bool:
    """A free count, k=None, always gets a search of its own."""
    return None not in (budget.k, other.k) and (budget.eps, budget.unit) == (other.eps, other.unit)
