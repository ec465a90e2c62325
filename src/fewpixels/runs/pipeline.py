"""The one pipeline behind `attack` and `evaluate`: every attack at every budget, on a few images."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fewpixels.attacks import Attack, Trained, fallback_for
from fewpixels.checks.certificate import Certifier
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
from fewpixels.runs.shard_input import ShardInput, Targets, part_of
from fewpixels.runs.store.shard import Shard
from fewpixels.runs.tally import Tally
from fewpixels.runs.tasks import Task, limit_for, start_of, tasks_for
from fewpixels.search.protocol import is_anytime
from fewpixels.search.runner import Runner, can_minimise
from fewpixels.voting.radius import proved_at

# With fewer passes, one search may end before it has come down to the small k, so each k gets its own.
LEAST_SHARED_PASSES = 60
# The seeded share of a small run may hold no image, so the shards of so many first images audit at least one.
ALWAYS_AUDITED = 16
# The columns of a shard that the clean images decide.
_ABOUT_IMAGES = (
    "labels",
    "targets",
    "clean_predicted",
    "clean_correct",
    "attacked",
    "radius",
    "radius_with_ties",
)

logger = logging.getLogger("fewpixels")


def findings_before_search(
    prepared: PreparedModel, attacks: Iterable[Attack], steps: Preprocessing | None
) -> set[Code]:
    """The findings about the model and the choice of attacks."""
    codes, attacks = set(prepared.health.codes), list(attacks)
    if not attacks:
        # The proof needs no gradients, and has checks of its own.
        codes.clear()
    generators = [attack for attack in attacks if isinstance(attack, Trained)]
    own_steps = getattr(prepared.health.classifier.model, "preprocessing", None)
    if steps is None and getattr(own_steps, "bgr", False):
        codes.add(Code.TAKES_BGR)
    if generators and len(generators) == len(attacks):
        codes.add(Code.GENERATOR_ONLY)
    return codes


def details_before_search(
    prepared: PreparedModel,
    attacks: Iterable[Attack],
    budgets: list[Budget],
    steps: Preprocessing | None,
    region: str | None,
) -> dict[Code, str]:
    """The findings whose message needs more words: here, what a generator was trained for."""
    shape = tuple(prepared.health.probe.shape[1:])
    differences = [
        difference
        for attack in attacks
        if isinstance(attack, Trained)
        for difference in attack.differences(hash_of(prepared.weights), budgets, shape, steps, region)
    ]
    text = f"It was trained {'; and '.join(dict.fromkeys(differences))}."
    return {Code.GENERATOR_MISMATCH: text} if differences else {}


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
    certifier: Certifier | None
    minimize: bool = False
    """As in `fp.attack`: look for each image's sparsest example, and not just one within each budget."""
    keeps_diagnostics: bool = False
    """Only for one attack and one unit, since others give them other shapes."""

    def compute(
        self, given: ShardInput, on_progress: Callable[[float], None] = lambda done: None
    ) -> ShardOutput:
        """`on_progress` is told how many of the images are done, with a part for each under way."""
        began, clean, earlier = time.perf_counter(), unpacked(given.images), given.earlier
        with seeded(self.seed + given.number, self.prepared.device):
            images = self._about_images(clean, given)
            targets = None if given.targets is None else images["targets"]
            radius = None if self.certifier is None else images["radius_with_ties"]
            on_cpu = Batch(clean, images["labels"], targets, given.region, radius)
            batch, proved = (
                on_cpu.to(self.prepared.device),
                proved_at(images["radius_with_ties"], self.budgets),
            )
            tally = Tally(on_cpu, len(self.attacks), self.budgets, self.keeps_diagnostics)
            if earlier is not None:
                tally.take_over(earlier, [limit_for(attack, self.passes) for attack in self.attacks])
            tally.flag(Code.NAN_OUTPUTS, images["clean_predicted"] < 0)

            families = self._families()
            for finished, (number, family) in enumerate(families):
                # An example counts for every budget that allows it, so its image is not searched again.
                wanted = images["attacked"].unsqueeze(1) & ~tally.fooled[:, number]
                tasks = tasks_for(self.attacks[number], number, self.passes, family, wanted, proved, earlier)
                for turn, task in enumerate(tasks):
                    before = len(clean) * (finished + turn / len(tasks)) / len(families)
                    report = _scaled(on_progress, before, len(families) * len(tasks))
                    self._search(batch, task, given, tally, report)
            if self.prepared.restore():
                tally.flag(Code.WEIGHTS_DRIFTED, images["attacked"])

        columns = tally.columns()
        fooled = columns["example_row"].unique()
        seconds = time.perf_counter() - began + (0 if earlier is None else earlier.notes["seconds"])
        shard = Shard(
            indices=given.indices,
            **images,
            **columns,
            example_ssim=torch.zeros(0, 2),
            clean_images=packed(clean[fooled]),
            regions=torch.zeros(0, dtype=torch.bool) if given.region is None else given.region[fooled],
            notes={
                "sources": given.sources,
                "findings": tally.findings(),
                "faults": tally.faults(),
                "seconds": round(seconds, 3),
                "search_seconds": tally.seconds.tolist(),
                "device": self.prepared.device.type,
                "threads": torch.get_num_threads(),
            },
        )
        return ShardOutput(shard, tally.diagnostics)

    def _about_images(self, clean: Tensor, given: ShardInput) -> dict[str, Tensor]:
        """An image that was classified before keeps that class, since its examples rest on it."""
        parts, known = [], 0
        if given.earlier is not None:
            parts.append([getattr(given.earlier, name) for name in _ABOUT_IMAGES])
            known = len(given.earlier.indices)
        if known < len(clean):
            new = slice(known, None)
            parts.append(self._classify_clean(clean[new], given.labels[new], part_of(given.targets, new)))
        return dict(zip(_ABOUT_IMAGES, map(torch.cat, zip(*parts, strict=True)), strict=True))

    def _classify_clean(self, clean: Tensor, labels: Tensor, targets: Targets) -> list[Tensor]:
        """As in `_ABOUT_IMAGES`, on the CPU."""
        device, classes = self.prepared.device, self.prepared.classes
        if self.certifier is None:
            verdict = self.prepared.judge.classify_clean(
                clean.to(device), labels.to(device) if self.labelled else None
            )
            predicted, correct = (part.cpu() for part in verdict)
            radii = [torch.full_like(predicted, -1)] * 2
        else:
            predicted, *radii = self.certifier.certify(clean)
            correct = predicted == (labels.cpu() if self.labelled else predicted)
        # Unlabelled images take the model's prediction as their label.
        labels = labels.cpu() if self.labelled else predicted.clamp(min=0)
        if targets is None:
            targets = torch.full_like(labels, -1)
        elif isinstance(targets, str):
            # Any class but the label, by a stream of draws that no search uses.
            draws = randomness.uniform(randomness.branch(randomness.image_keys(clean, self.seed), -2))
            offsets = (draws * (classes - 1)).long().clamp(max=classes - 2)
            targets = (labels + 1 + offsets) % classes
        radii = [radius.where(correct, -1) for radius in radii]
        return [labels, targets, predicted, correct, correct & (targets != labels), *radii]

    def _families(self) -> list[tuple[int, slice]]:
        """Each attack's number, with each group of budgets that one of its searches can serve."""
        families = []
        for number, attack in enumerate(self.attacks):
            minimising = self.minimize or can_minimise(attack, self.prepared.judge)
            shared = minimising and (self.passes is None or self.passes >= LEAST_SHARED_PASSES)
            first = 0
            for place, (budget, following) in enumerate(pairwise(self.budgets), 1):
                if not (shared and _differ_in_k_alone(budget, following)):
                    families.append((number, slice(first, place)))
                    first = place
            families.append((number, slice(first, len(self.budgets))))
        return families

    def _search(
        self,
        batch: Batch,
        task: Task,
        given: ShardInput,
        tally: Tally,
        on_progress: Callable[[float], None],
    ) -> None:
        """It starts at the widest of the budgets, and lets an image go once it meets the smallest."""
        began, attack, served = time.perf_counter(), self.attacks[task.attack], task.served
        widest, down_to = self.budgets[task.widest], self.budgets[served[0]].k
        if self.minimize and served[0]:
            down_to = (self.budgets[served[0] - 1].k or 0) + 1
        earlier = given.earlier
        start = start_of(task, earlier, widest, batch.images) if earlier and task.continues else None
        runner = Runner(
            batch,
            widest,
            self.optimised,
            self.prepared.judge,
            attack,
            fallback_for(attack, widest),
            self.passes,
            self.seed,
            on_progress,
            earlier=start,
            must_audit=given.number * len(batch) < ALWAYS_AUDITED,
            by_view=None if self.certifier is None else self.certifier.by_view,
        )
        ks = [] if self.minimize else [k for place in served if (k := self.budgets[place].k)]
        ledger = runner.run(task.wanted, None if down_to == widest.k else down_to, ks)
        tally.add(task, start, ledger, time.perf_counter() - began)
        if is_anytime(attack):
            tally.keep_misses(task, runner.nearest)


def _scaled(on_progress: Callable[[float], None], before: float, parts: int) -> Callable[[float], None]:
    """For a search that is one of so many equal parts of the work."""
    return lambda done: on_progress(before + done / parts)


def _differ_in_k_alone(budget: Budget, other: Budget) -> bool:
    """A free count, k=None, always gets a search of its own."""
    return None not in (budget.k, other.k) and (budget.eps, budget.unit) == (other.eps, other.unit)
