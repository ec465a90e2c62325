"""One copy of the model, made ready once, that computes one shard after another."""

import pickle
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Protocol

from fewpixels.attacks import Attack
from fewpixels.classifier.optimise.recipes import OptimisedModel, Recipe, optimise, recipes_for
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.errors import RAISED_BY_MODEL, InputError, one_line
from fewpixels.runs.pipeline import Pipeline
from fewpixels.runs.shard_input import ShardInput
from fewpixels.runs.store.manifest import Manifest
from fewpixels.runs.store.shard import Shard

SECONDS_BETWEEN_REPORTS = 0.5
# How often a shard is given to a new worker after its own has died.
RETRIES = 2

Progress = Callable[[int, float], None]
"""Is given a shard's number, and how many of its images are done."""


@dataclass(frozen=True)
class Outcome:
    number: int
    result: Shard | Exception


class Executor(Protocol):
    def recipe(self, fixed: Recipe | None) -> Recipe:
        """What the workers search on: `fixed` if it passes its check, or else what their device suits."""

    def outcomes(
        self, parts: Iterable[ShardInput], recipe: Recipe, on_progress: Progress
    ) -> Generator[Outcome]:
        """In any order. Parts are taken as workers come free, so only a few are in memory."""


class Worker:
    """Also the executor that stays in this process."""

    def __init__(self, manifest: Manifest, prepared: PreparedModel, attacks: list[Attack]) -> None:
        self._manifest, self._engine, self._attacks = manifest, prepared, attacks
        self._tuned: OptimisedModel | None = None

    def recipe(self, fixed: Recipe | None) -> Recipe:
        health = self._engine.health
        if self._tuned is None or self._tuned.recipe != fixed:
            self._tuned = optimise(
                health, [fixed] if fixed else recipes_for(health, self._manifest.settings.tuning)
            )
        return self._tuned.recipe

    def outcomes(
        self, parts: Iterable[ShardInput], recipe: Recipe, on_progress: Progress
    ) -> Generator[Outcome]:
        return (self.outcome(part, recipe, on_progress) for part in parts)

    def outcome(self, part: ShardInput, recipe: Recipe, on_progress: Progress) -> Outcome:
        reported = time.monotonic()

        def report(done: float) -> None:
            nonlocal reported
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                reported = time.monotonic()
                on_progress(part.number, done)

        try:
            if self.recipe(recipe) != recipe or self._tuned is None:
                raise InputError(f"The run searches on {recipe}, which fails its check on a worker.")
            settings, labelled = self._manifest.settings, self._manifest.data.labelled
            work = Pipeline(
                self._engine,
                self._tuned,
                self._attacks,
                settings.budgets,
                settings.passes,
                settings.seed,
                labelled,
            )
            return Outcome(part.number, work.compute(part, report).shard.with_ssim())
        except Exception as error:  # The driver decides whether the run goes on.
            return Outcome(part.number, error)


def portable(error: Exception) -> Exception:
    """The error as another process can raise it, with its traceback as a note."""
    notes = [
        *getattr(error, "__notes__", ()),
        "In a worker:\n" + "".join(traceback.format_tb(error.__traceback__)),
    ]
    try:
        copied: Exception = pickle.loads(pickle.dumps(error))
    except Exception:  # The user's own exception may not survive pickling.
        copied = RuntimeError(one_line(error))
    # Its class may be one that only this process can import.
    if RAISED_BY_MODEL in notes and type(copied).__module__.partition(".")[0] not in ("builtins", "torch"):
        copied = RuntimeError(one_line(error))
    copied.__notes__ = notes
    return copied
