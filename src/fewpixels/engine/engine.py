"""A model made ready for attack, and one attack on one batch from start to end."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError, blamed_on, notes
from fewpixels.core.findings import Code
from fewpixels.core.judge import Judge
from fewpixels.engine import randomness
from fewpixels.engine.classifier import Chunks
from fewpixels.engine.health import Health, agree, check_health, probe_loss, scores_of
from fewpixels.engine.identity import hash_of_operations, hostile_images
from fewpixels.engine.isolation import Borrowed, seeded
from fewpixels.engine.job import Job
from fewpixels.engine.ledger import Ledger
from fewpixels.engine.outputs import Model
from fewpixels.engine.packaged import Packaged
from fewpixels.engine.precision import true_float32
from fewpixels.engine.protocols import FromSequences, follows_maite
from fewpixels.engine.search import Attack, minimises, run_stage
from fewpixels.engine.sizes import chunk_size
from fewpixels.engine.stand_in import with_stand_in
from fewpixels.engine.tuning import Tuned

FINGERPRINT_LOGITS = 16


@dataclass(frozen=True)
class Engine:
    health: Health
    judge: Judge
    weights: list[Tensor]
    restore: Callable[[], bool]
    """Puts the model's weights back as they were given, and says whether it had changed any."""

    @property
    def device(self) -> torch.device:
        return self.health.probe.device

    @property
    def classes(self) -> int:
        return self.health.logits.shape[1]

    def fingerprint(self) -> list[list[float]] | None:
        """Some logits on clean and on speckled images. None if a seed does not make them repeat."""
        images = torch.cat([self.health.probe, hostile_images(self.health.probe[0])])

        def take() -> Tensor:
            with seeded(0, self.device), true_float32():
                return self.health.classifier.logits(images)

        logits = take()
        if self.judge.random and not agree(logits, take(), 1e-5):
            return None
        logits = logits.nan_to_num()
        return torch.cat([logits.topk(2).values, logits[:, :FINGERPRINT_LOGITS]], 1).tolist()

    def operations(self) -> str | None:
        """A hash of what the model computes, apart from its weights."""
        classifier = replace(self.health.classifier, chunks=Chunks(1))
        return hash_of_operations(
            classifier.scores, classifier.model, self.health.probe.shape[1:], self.device, self.weights
        )

    def refreshed(self) -> "Engine":
        """For weights that have changed, since a tuned copy is checked against the probe's logits."""
        classifier, probe = self.health.classifier, self.health.probe
        logits = classifier.logits(probe)
        gradient = classifier.gradient(probe, logits.argmax(1), probe_loss)[1]
        return replace(self, health=replace(self.health, logits=logits, gradient=gradient))

    def descends(self, attack: Attack) -> bool:
        """Whether it can follow a success with a sparser one. On a random model, luck would pass for one."""
        return minimises(attack) and not self.judge.random

    def search(
        self,
        tuned: Tuned,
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

        native = down_to is not None and self.descends(attack)
        if native:
            # An attack with stages replaces this watch by its own.
            ledger.watch(
                {Code.STILL_RISING: 0.5}, torch.arange(len(batch)), torch.full((len(batch),), passes)
            )

        def report(enough: Budget) -> None:
            if on_progress is not None:
                done = ledger.meets(enough) | ~wanted
                on_progress(float(torch.where(done, passes, ledger.passes).sum()) / passes)

        def run(budget: Budget, among: Tensor, share: float) -> None:
            enough = replace(budget, k=down_to) if native else budget
            job = Job(batch, budget, enough, tuned, self.judge, ledger, partial(report, enough))
            allowed = ledger.passes + ((passes - ledger.passes) * share).long()
            ledger.nearest_lead.fill_(-torch.inf)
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
        rows = (ledger.found & (not self.judge.random)).nonzero().squeeze(1)
        while len(rows):
            again = self.judge.predict(ledger.examples[rows.to(self.device)])
            rows = rows[~batch.select(rows).is_goal(again).cpu()]
            ledger.withdraw(rows)
            rows = rows[ledger.found[rows]]
        for code in (Code.ONE_UNIT_ONLY, Code.NOT_EXHAUSTED):
            ledger.flags[code] &= ~ledger.found
        return ledger


@contextmanager
def prepared(
    model: Model, images: Tensor, seed: int, device: str | torch.device | None = None
) -> Iterator[Engine]:
    """Check the model on the first of `images`. Afterwards it and the generators are as before.

    The device "auto" is the CPU for a model that does not work on the accelerator.
    """
    if not callable(model):
        raise InputError(
            f"The model must be callable, not {type(model).__name__}. fp.load_model loads a name."
        )
    if follows_maite(model) and classes_on(adapted := FromSequences(model), images[:1]):
        model = adapted
    where = (_device_of(model) or images.device) if device is None else usable_device(device)
    with ExitStack() as held:
        try:
            engine = held.enter_context(_prepared_on(model, images, seed, where))
        except InputError as error:
            if device != "auto" or where.type == "cpu":
                raise
            engine = held.enter_context(_prepared_on(model, images, seed, torch.device("cpu")))
            notes.warning("fewpixels: Working on the CPU. %s", error)
        yield engine


@contextmanager
def _prepared_on(model: Model, images: Tensor, seed: int, where: torch.device) -> Iterator[Engine]:
    home = _device_of(model)
    if isinstance(model, nn.Module) and home not in (None, where):
        with blamed_on(
            f"The model cannot be copied to {where}; move it yourself, or choose the device {home}"
        ):
            model = copy.deepcopy(model).to(where)
    if where.type == "mps" and images.dtype == torch.float64:
        raise InputError("MPS has no float64. Convert the images with .float().")
    own_precision = torch.autocast(where.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), own_precision, seeded(seed, where):
        borrowed = Borrowed(model)
        # A graph runs on the CPU wherever its images are.
        pinned = any(isinstance(each, Packaged) for root in borrowed.roots for each in root.modules())
        size = chunk_size(images[0].numel(), torch.device("cpu") if pinned else where)
        try:
            health = check_health(model, borrowed, images, where, size)
            health = with_stand_in(health, images)
            judge = Judge(health.classifier.scores, Code.RANDOM_OUTPUTS in health.codes)
            yield Engine(health, judge, borrowed.tensors(), borrowed.restore)
        finally:
            borrowed.give_back()


def classes_on(model: Model, images: Tensor) -> int | None:
    """How many classes the model scores for these images; None if it cannot take them."""
    where = _device_of(model) or images.device
    with torch.inference_mode(False), seeded(0, where), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        borrowed = Borrowed(model)
        try:
            return scores_of(model, borrowed, images.to(where)).shape[1]
        except Exception:  # The user's code may raise anything. An attack reports it, if it matters.
            return None
        finally:
            borrowed.give_back()


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def usable_device(name: str | torch.device) -> torch.device:
    name = best_device() if name == "auto" else name
    with blamed_on(f"The device '{name}' cannot be used"):
        trial = torch.zeros(1, device=name)
        trial.item()
        return trial.device


def _device_of(model: Model) -> torch.device | None:
    owner = getattr(model, "__self__", model)
    tensors = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
    return tensors[0].device if tensors else None
