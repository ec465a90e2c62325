"""One copy of the model, made ready once, that computes one shard after another."""

import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Protocol

from fewpixels.attacks import Attack
from fewpixels.checks.certificate import certifier_for
from fewpixels.classifier.optimise.recipes import OptimisedModel, Recipe, optimise, recipes_for
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.errors import InputError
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
    """What became of the shard with this number."""

    number: int
    result: Shard | Exception


class Executor(Protocol):
    """What the driver hands shards to: one `Worker`, local `Processes`, or Ray `Actors`."""

    def recipe(self, fixed: Recipe | None) -> Recipe:
        """How the workers optimise the model: by `fixed` if that passes its check; if None, as suits them."""

    def outcomes(
        self, shard_inputs: Iterable[ShardInput], recipe: Recipe, on_progress: Progress
    ) -> Generator[Outcome]:
        """In any order. Inputs are taken as workers come free, so only a few are in memory."""


class Worker:
    """Also the executor that stays in this process."""

    def __init__(self, manifest: Manifest, prepared: PreparedModel, attacks: list[Attack]) -> None:
        self._manifest, self._prepared, self._attacks = manifest, prepared, attacks
        self._optimised: OptimisedModel | None = None
        # Each worker checks its own copy of the model.
        self._certifier = None if manifest.model.views is None else certifier_for(prepared)

    def recipe(self, fixed: Recipe | None) -> Recipe:
        health = self._prepared.health
        if self._optimised is None or self._optimised.recipe != fixed:
            recipes = [fixed] if fixed else recipes_for(health, self._manifest.settings.tuning)
            self._optimised = optimise(health, recipes)
        return self._optimised.recipe

    def outcomes(
        self, shard_inputs: Iterable[ShardInput], recipe: Recipe, on_progress: Progress
    ) -> Generator[Outcome]:
        return (self.outcome(shard_input, recipe, on_progress) for shard_input in shard_inputs)

    def outcome(self, shard_input: ShardInput, recipe: Recipe, on_progress: Progress) -> Outcome:
        reported = time.monotonic()

        def report(done: float) -> None:
            nonlocal reported
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                reported = time.monotonic()
                on_progress(shard_input.number, done)

        try:
            if self.recipe(recipe) != recipe or self._optimised is None:
                raise InputError(f"The run searches on {recipe}, which fails its check on a worker.")
            settings, labelled = self._manifest.settings, self._manifest.data.labelled
            pipeline = Pipeline(
                self._prepared,
                self._optimised,
                self._attacks,
                settings.budgets,
                settings.passes,
                settings.seed,
                labelled,
                self._certifier,
            )
            return Outcome(shard_input.number, pipeline.compute(shard_input, report).shard.with_ssim())
        except Exception as error:  # The driver decides whether the run goes on.
            return Outcome(shard_input.number, error)
