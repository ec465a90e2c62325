"""Workers as actors on a Ray cluster."""

import logging
import socket
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, cast
from urllib.parse import urlsplit

from fewpixels.classifier.optimise.recipes import Recipe
from fewpixels.core.errors import InputError, WorkerDiedError, as_input_error, one_line
from fewpixels.runs.executors.worker import RETRIES, SECONDS_BETWEEN_REPORTS, Outcome, Progress
from fewpixels.runs.executors.worker_spec import RemoteWorker, WorkerSpec
from fewpixels.runs.shard_input import ShardInput

SECONDS_TO_CONNECT = 10
SECONDS_BEFORE_A_HINT = 60


@contextmanager
def connected(address: str) -> Iterator[dict[str, float]]:
    """Gives the cluster's resources. A connection that the caller made is used, and left open."""
    try:
        import ray
    except ImportError as error:
        raise InputError(f"--ray needs the extra 'ray': pip install ray ({error}).") from error
    if ray.is_initialized():
        yield ray.cluster_resources()
        return
    with as_input_error(f"No Ray cluster answers at {address}"):
        if address != "auto":
            url = urlsplit(address if "://" in address else f"//{address}")
            if not (url.hostname and url.port):
                raise InputError(
                    f"--ray takes HOST:PORT or auto, not {address!r}. Without a cluster, use --workers."
                )
            # Ray itself keeps trying for many minutes.
            socket.create_connection((url.hostname, url.port), SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield ray.cluster_resources()
    finally:
        ray.shutdown()


class Actors:
    """A failed worker is replaced here. Ray's own retries would all be spent on a node that has just gone."""

    def __init__(self, spec: WorkerSpec, count: int, device: str, say: Callable[[str], None]) -> None:
        import ray
        from ray.util.queue import Queue
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._count, self._say = count, say
        # On the driver's node, since asking a queue on a lost one would hold up the run.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self._reports: Any = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        actor_class: Any = ray.remote(num_cpus=spec.threads, num_gpus=int(device == "cuda"))(RemoteWorker)
        inbox: Any = self._reports.actor

        def report(number: int, done: float) -> None:
            inbox.put_nowait.remote((number, done))

        self._new_actor = partial(actor_class.remote, ray.put(spec), device, report)
        # Each actor has one call under way: for a shard, or the one that shows that it has started.
        self._calls: dict[Any, tuple[Any, ShardInput | None]] = {}

    def close(self) -> None:
        import ray

        for actor, _ in self._calls.values():
            ray.kill(actor)
        ray.kill(self._reports.actor)

    def _start(self, recipe: Recipe | None) -> None:
        actor = self._new_actor()
        self._calls[actor.recipe.remote(recipe)] = actor, None

    def recipe(self, fixed: Recipe | None) -> Recipe:
        """It starts the actors, and gives the answer of the first that is ready."""
        import ray

        for _ in range(RETRIES + 1):
            while len(self._calls) < self._count:
                self._start(fixed)
            while not (ready := ray.wait(list(self._calls), timeout=SECONDS_BEFORE_A_HINT)[0]):
                self._say(
                    "No worker has started yet. `ray status` shows whether the cluster has room for one."
                )
            answer = _answer_to(ready[0])
            if not isinstance(answer, WorkerDiedError):
                break
            ray.kill(self._calls.pop(ready[0])[0])
        if isinstance(answer, Exception):
            raise answer
        return cast(Recipe, answer)

    def outcomes(
        self, shard_inputs: Iterable[ShardInput], recipe: Recipe, on_progress: Progress
    ) -> Generator[Outcome]:
        import ray

        waiting, deaths = iter(shard_inputs), Counter[int]()
        # The next input, read ahead, and any that lost their worker.
        upcoming = list(islice(waiting, 1))
        while upcoming or any(shard_input for _, shard_input in self._calls.values()):
            for call in ray.wait(list(self._calls), timeout=SECONDS_BETWEEN_REPORTS)[0]:
                actor, shard_input = self._calls[call]
                failed = False
                if shard_input is not None:
                    answer = _answer_to(call)
                    outcome = answer if isinstance(answer, Outcome) else Outcome(shard_input.number, answer)
                    failed = isinstance(outcome.result, Exception)
                    if isinstance(answer, WorkerDiedError) and deaths[outcome.number] < RETRIES:
                        deaths[outcome.number] += 1
                        upcoming.append(shard_input)
                        self._say(
                            f"A worker was lost during shard {outcome.number}. Another starts it again."
                        )
                    else:
                        yield outcome
                del self._calls[call]
                # An actor gets a shard only once it has started, since there may be no room for all of them.
                if upcoming and not failed:
                    shard_input = upcoming.pop()
                    self._calls[actor.outcome.remote(shard_input, recipe)] = actor, shard_input
                    upcoming = upcoming or list(islice(waiting, 1))
                    continue
                # After some CUDA errors every later call fails too. And another actor may need its room.
                ray.kill(actor)
                if upcoming:
                    self._start(recipe)
            # Progress is not worth a run: its queue may have gone.
            with suppress(ray.exceptions.RayError):
                for report in self._reports.get_nowait_batch(self._reports.size()):
                    on_progress(*report)


def _answer_to(call: Any) -> Any:
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayError as error:
        return WorkerDiedError(
            f"Ray gave up on a worker ({one_line(error)}). Each node needs this fewpixels, and enough memory."
        )
