"""The driver: it finds the shards that are not finished, hands them out, and writes what comes back."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import torch

from fewpixels.core.errors import RAISED_BY_MODEL, CertificateError, InputError, WorkerDiedError, one_line
from fewpixels.core.progress import Bars
from fewpixels.runs.executors.worker import Executor
from fewpixels.runs.shard_input import ShardInput
from fewpixels.runs.store.folder import SUMMARY, TIMING, RunFolder
from fewpixels.runs.store.manifest import Manifest
from fewpixels.runs.store.shard import DamagedShardError
from fewpixels.runs.store.widening import widened

# One bad image should not hold up the rest of a long run, but a model that always fails should stop it.
MOST_FAILURES_IN_A_ROW = 3


class Driver:
    """Brings a folder up to a manifest. The folder does not change until one of the methods is called."""

    def __init__(self, folder: RunFolder, manifest: Manifest, bars: Bars) -> None:
        self._folder, self._bars, self.manifest = folder, bars, manifest
        self._damaged: dict[int, str] = {}
        """What is wrong with each shard that cannot be read."""
        for number in folder.stored_shards(self.manifest):
            try:
                folder.read_shard(self.manifest, number)
            except DamagedShardError as error:
                self._damaged[number] = error.cause
        whole = set(folder.finished_shards(self.manifest)) - self._damaged.keys()
        self.missing = [number for number in range(self.manifest.shards) if number not in whole]

    def compute_missing(self, read: Callable[[int], ShardInput], executor: Executor) -> None:
        """If some shards fail, the others are still written, and then the gravest error is raised."""
        self._prepare_folder(executor)
        images = self.manifest.data.images
        images_done = images - sum(map(self.manifest.images_in, self.missing))
        move_bar = self._bars.add(
            "Attacking" if self.manifest.settings.attacks else "Certifying", images, images_done
        )
        queue = ShardQueue(self.missing, lambda number: self._with_earlier(read(number)))
        last_reported: dict[int, float] = {}

        def show_progress(number: int, done_in_shard: float) -> None:
            last_reported[number] = done_in_shard
            move_bar(images_done + sum(last_reported.get(shard, 0) for shard in queue.handed_out))

        with closing(executor.outcomes(iter(queue), self.manifest.recipe, show_progress)) as outcomes:
            for outcome in outcomes:
                number, result = outcome.number, outcome.result
                if isinstance(result, CertificateError):
                    self._folder.mark_disproved(str(result))
                if isinstance(result, Exception):
                    if _spares_other_shards(result):
                        self._bars.say(
                            f"Shard {number} ({queue.handed_out[number]}) failed, and its images are left "
                            f"out: {one_line(result)}"
                        )
                    queue.failed(number, result)
                else:
                    self._folder.write_shard(self.manifest, number, result)
                    images_done += len(result.indices)
                    queue.succeeded(number)
                show_progress(number, 0)

        if queue.errors:
            if queue.waiting:
                self._bars.say(f"The run stops here, with {len(queue.waiting):,} shards not yet tried.")
            fatal = (error for error in queue.errors if not _spares_other_shards(error))
            raise next(fatal, queue.errors[0])

    def store_manifest(self) -> None:
        """If the folder has another. From then on, the shards that fall short of it count as missing."""
        if self._folder.read_manifest().identity != self.manifest.identity:
            # First, so that no crash leaves the old figures beside the new manifest.
            self._remove_figures()
            self._folder.write_manifest(self.manifest)

    def _with_earlier(self, given: ShardInput) -> ShardInput:
        """With what the shard held before the run was extended, if anything."""
        folder, number = self._folder, given.number
        if not folder.shard_path(number).exists():
            return given
        shard, own = folder.read_shard(self.manifest, number), folder.made_under(self.manifest, number)
        if not torch.equal(shard.indices, given.indices[: len(shard.indices)]):
            raise InputError(f"The data is in another order than when {folder.path} was begun.")
        return replace(given, earlier=widened(shard, own.settings, self.manifest.settings))

    def _prepare_folder(self, executor: Executor) -> None:
        folder, recipe = self._folder, self.manifest.recipe
        # The workers choose how the model is optimised at the start, and every later shard keeps to that.
        if not folder.started:
            self.manifest = folder.write_manifest(replace(self.manifest, recipe=executor.recipe(None)))
        elif executor.recipe(recipe) != recipe:
            raise InputError(
                f"{folder.path} searched on {recipe}, which fails its check here. Choose another folder."
            )
        for number, cause in self._damaged.items():
            self._bars.say(f"{cause} It is kept as {folder.set_aside(number).name}, and computed again.")
        if self.manifest.extends is not None:
            self._bars.say(f"Extending the run in {folder.path}. Its examples and finished work are kept.")
        self._remove_figures()
        self.store_manifest()

    def _remove_figures(self) -> None:
        """Until the run is whole again, these would describe another."""
        for name in (SUMMARY, TIMING):
            (self._folder.path / name).unlink(missing_ok=True)


class ShardQueue:
    """Reads each shard's input when a worker asks for one, until none is left or going on is pointless."""

    def __init__(self, numbers: list[int], read: Callable[[int], ShardInput]) -> None:
        self._read = read
        self._failures_in_a_row = 0
        self.waiting = deque(numbers)
        self.handed_out: dict[int, str] = {}
        """The shards that workers have now, each with the names of its first and last image."""
        self.errors: list[Exception] = []

    def __iter__(self) -> Iterator[ShardInput]:
        while (
            self.waiting
            and self._failures_in_a_row < MOST_FAILURES_IN_A_ROW
            and all(map(_spares_other_shards, self.errors))
        ):
            try:
                shard_input = self._read(self.waiting.popleft())
            except Exception as error:  # The user's own Dataset may raise anything.
                self.errors.append(error)
                return
            first, last = shard_input.sources[0], shard_input.sources[-1]
            self.handed_out[shard_input.number] = first if first == last else f"{first} to {last}"
            yield shard_input

    def succeeded(self, number: int) -> None:
        del self.handed_out[number]
        self._failures_in_a_row = 0

    def failed(self, number: int, error: Exception) -> None:
        del self.handed_out[number]
        self._failures_in_a_row += 1
        self.errors.append(error)
        # Bad images often lie together. Jump ahead, or each repeat would stop short of those behind them.
        self.waiting.rotate(-len(self.waiting) // 2)


def _spares_other_shards(error: Exception) -> bool:
    return isinstance(error, WorkerDiedError) or RAISED_BY_MODEL in getattr(error, "__notes__", ())
