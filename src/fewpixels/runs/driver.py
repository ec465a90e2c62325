"""The driver: it finds the shards that a run folder lacks, hands them out, and writes what comes back."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from fewpixels import __version__
from fewpixels.core.errors import RAISED_BY_MODEL, InputError, WorkerDiedError, one_line
from fewpixels.core.progress import Bars
from fewpixels.runs.executors.worker import Executor
from fewpixels.runs.shard_input import ShardInput
from fewpixels.runs.store.folder import SUMMARY, TIMING, RunFolder
from fewpixels.runs.store.manifest import Manifest
from fewpixels.runs.store.shard import DamagedShardError

# One bad image should not hold up the rest of a long run, but a model that always fails should stop it.
MOST_FAILURES_IN_A_ROW = 3


class Driver:
    """Starts or resumes one run. The folder does not change until `compute_missing` is called."""

    def __init__(self, folder: RunFolder, requested: Manifest, bars: Bars, *, any_shard_size: bool) -> None:
        self._folder, self._bars = folder, bars
        self.manifest = (
            _manifest_to_resume(folder, requested, any_shard_size) if folder.started else requested
        )
        self._damaged: dict[int, str] = {}
        """What is wrong with each shard that cannot be read."""
        for number in folder.stored_shards(self.manifest):
            try:
                folder.read_shard(self.manifest, number)
            except DamagedShardError as error:
                self._damaged[number] = error.cause
        whole = set(folder.stored_shards(self.manifest)) - self._damaged.keys()
        self.missing = [number for number in range(self.manifest.shards) if number not in whole]

    def compute_missing(self, read: Callable[[int], ShardInput], executor: Executor) -> None:
        """If some shards fail, the others are still written, and then the gravest error is raised."""
        self._prepare_folder(executor)
        size, images = self.manifest.shard_size, self.manifest.data.images
        images_done = images - sum(min(size, images - number * size) for number in self.missing)
        move_bar = self._bars.add("Attacking", images, images_done)
        queue = ShardQueue(self.missing, read)
        last_reported: dict[int, float] = {}

        def show_progress(number: int, done_in_shard: float) -> None:
            last_reported[number] = done_in_shard
            move_bar(images_done + sum(last_reported.get(shard, 0) for shard in queue.handed_out))

        with closing(executor.outcomes(iter(queue), self.manifest.recipe, show_progress)) as outcomes:
            for outcome in outcomes:
                number, result = outcome.number, outcome.result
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
        # Until the run is whole again, these would describe another.
        for name in (SUMMARY, TIMING):
            (folder.path / name).unlink(missing_ok=True)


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


def _manifest_to_resume(folder: RunFolder, requested: Manifest, any_shard_size: bool) -> Manifest:
    """The stored manifest, if it describes the run that is requested."""
    stored = folder.read_manifest()
    if stored.versions["fewpixels"] != __version__ or stored.format != requested.format:
        # Its figures would pass for today's, and shards of two different searches must not be added up.
        raise InputError(
            f"{folder.path} was begun by fewpixels {stored.versions['fewpixels']}, and this is "
            f"{__version__}, whose search may find more. Nothing was changed, and its report still opens. "
            "Choose another folder, or delete this one."
        )
    differences = stored.differences(requested)
    if not any_shard_size and requested.shard_size != stored.shard_size:
        differences.append("shard size")
    if differences:
        raise InputError(
            f"{folder.path} holds a different run, with other {', '.join(differences)}. Nothing was changed. "
            "Choose another folder for this run. Only the same command, model and data resume the stored one."
        )
    return stored
