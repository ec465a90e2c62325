"""Bringing a run folder from whatever state it is in to complete."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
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


def fill(
    folder: RunFolder,
    wanted: Manifest,
    read_shard_input: Callable[[int, int], ShardInput],
    executor_for: Callable[[Manifest, int], AbstractContextManager[Executor]],
    bars: Bars,
    any_shard_size: bool,
) -> None:
    """`read_part` takes a shard's number and the shard size; `executor_for`, the count of missing shards."""
    manifest = _resumed(folder, wanted, any_shard_size) if folder.started else wanted
    damaged = _damaged(folder, manifest)
    missing = [
        each for each in range(manifest.shards) if each in damaged or not folder.shard_path(each).exists()
    ]
    if missing:
        with executor_for(manifest, len(missing)) as executor:
            manifest = _with_recipe(folder, manifest, executor)
            for number, cause in damaged.items():
                bars.say(f"{cause} It is kept as {folder.set_aside(number).name}, and computed again.")
            # Until the run is whole again, these would describe another.
            for name in (SUMMARY, TIMING):
                (folder.path / name).unlink(missing_ok=True)
            _compute(folder, manifest, missing, read_shard_input, executor, bars)


def _resumed(folder: RunFolder, wanted: Manifest, any_shard_size: bool) -> Manifest:
    stored = folder.read_manifest()
    if stored.versions["fewpixels"] != __version__ or stored.format != wanted.format:
        # Its figures would pass for today's, and shards of two different searches must not be added up.
        raise InputError(
            f"{folder.path} was begun by fewpixels {stored.versions['fewpixels']}, and this is "
            f"{__version__}, whose search may find more. Nothing was changed, and its report still opens. "
            "Choose another folder, or delete this one."
        )
    differences = stored.differences(wanted)
    if not any_shard_size and wanted.shard_size != stored.shard_size:
        differences.append("shard size")
    if differences:
        raise InputError(
            f"{folder.path} holds a different run, with other {', '.join(differences)}. Nothing was changed. "
            "Choose another folder for this run. Only the same command, model and data resume the stored one."
        )
    return stored


def _damaged(folder: RunFolder, manifest: Manifest) -> dict[int, str]:
    found = {}
    for number in range(manifest.shards):
        try:
            if folder.shard_path(number).exists():
                folder.read_shard(manifest, number)
        except DamagedShardError as error:
            found[number] = error.cause
    return found


def _with_recipe(folder: RunFolder, manifest: Manifest, executor: Executor) -> Manifest:
    if not folder.started:
        return folder.write_manifest(replace(manifest, recipe=executor.recipe(None)))
    if executor.recipe(manifest.recipe) != manifest.recipe:
        raise InputError(
            f"{folder.path} searched on {manifest.recipe}, which fails its check here. Choose another folder."
        )
    return manifest


def _compute(
    folder: RunFolder,
    manifest: Manifest,
    missing: list[int],
    read_shard_input: Callable[[int, int], ShardInput],
    executor: Executor,
    bars: Bars,
) -> None:
    size, images = manifest.shard_size, manifest.data.images
    done = images - sum(min(size, images - number * size) for number in missing)
    show = bars.add("Attacking", images, done)
    running: dict[int, float] = {}
    names: dict[int, str] = {}
    failures: list[Exception] = []

    queue, in_a_row = deque(missing), 0

    def parts() -> Iterator[ShardInput]:
        """After a fatal error, the shards that are under way still finish."""
        while queue and in_a_row < MOST_FAILURES_IN_A_ROW and all(map(_confined, failures)):
            try:
                part = read_shard_input(number := queue.popleft(), size)
            except Exception as error:  # The user's own Dataset may raise anything.
                failures.append(error)
                return
            running[number], names[number] = (
                0,
                " to ".join(dict.fromkeys([part.sources[0], part.sources[-1]])),
            )
            yield part

    def advance(number: int, part: float) -> None:
        if number in running:
            running[number] = part
        show(done + sum(running.values()))

    with closing(executor.outcomes(parts(), manifest.recipe, advance)) as outcomes:
        for outcome in outcomes:
            number, result = outcome.number, outcome.result
            running.pop(number)
            name = names.pop(number)
            if isinstance(result, Exception):
                failures.append(result)
                in_a_row += 1
                # Bad images often lie together, and must not keep every repeat from those behind them.
                queue.rotate(-len(queue) // 2)
                if _confined(result):
                    bars.say(
                        f"Shard {number} ({name}) failed, and its images are left out: {one_line(result)}"
                    )
            else:
                folder.write_shard(manifest, number, result)
                done, in_a_row = done + len(result.indices), 0
            advance(number, 0)
    if failures:
        if queue:
            bars.say(f"The run stops here, with {len(queue):,} shards not yet tried.")
        raise min(failures, key=_confined)


def _confined(error: Exception) -> bool:
    """Whether other shards may yet succeed."""
    return isinstance(error, WorkerDiedError) or RAISED_BY_MODEL in getattr(error, "__notes__", ())
