"""Workers as actors on a Ray cluster. Ray places them, restarts them and retries their shards."""

import logging
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from fewpixels.core.errors import InputError, WorkerDiedError, blamed_on, one_line
from fewpixels.engine.tuning import Recipe
from fewpixels.runs.executors.brief import Brief, RemoteWorker
from fewpixels.runs.executors.worker import RETRIES, SECONDS_BETWEEN_REPORTS, Outcome, Progress
from fewpixels.runs.parts import Part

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
    with blamed_on(f"No Ray cluster answers at {address}"):
        if address != "auto":
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise InputError(
                    f"--ray takes HOST:PORT or auto, not {address!r}. Without a cluster, use --workers."
                )
            # Ray itself keeps trying for many minutes.
            socket.create_connection((place.hostname, place.port), SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield ray.cluster_resources()
    finally:
        ray.shutdown()


class _Actor(RemoteWorker):
    def __init__(self, brief: list[Any], device: str, on_progress: Progress) -> None:
        import ray

        super().__init__(ray.get(brief[0]), device, on_progress)


class Actors:
    def __init__(self, brief: Brief, count: int, device: str, say: Callable[[str], None]) -> None:
        import ray
        from ray.util.queue import Queue

        self._say = say
        self._reports: Any = Queue(actor_options={"num_cpus": 0, "max_restarts": -1})
        kind: Any = ray.remote(
            num_cpus=brief.threads, num_gpus=int(device == "cuda"), max_restarts=-1, max_task_retries=RETRIES
        )(_Actor)
        # Held for as long as the actors live, since a restarted one fetches it again.
        self._brief = [ray.put(brief)]
        inbox: Any = self._reports.actor
        self._new_actor = partial(
            kind.remote, self._brief, device, lambda number, done: inbox.put_nowait.remote((number, done))
        )
        self._actors = [self._new_actor() for _ in range(count)]
        self._starting: dict[Any, Any] = {}

    def close(self) -> None:
        import ray

        for actor in (*self._actors, self._reports.actor):
            ray.kill(actor)

    def recipe(self, fixed: Recipe | None) -> Recipe:
        import ray

        self._starting = {actor.recipe.remote(fixed): actor for actor in self._actors}
        while not (ready := ray.wait(list(self._starting), timeout=SECONDS_BEFORE_A_HINT)[0]):
            self._say("No worker has started yet. `ray status` shows whether the cluster has room for one.")
        with _deaths_named():
            answer: Recipe | Exception = ray.get(ready[0])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def outcomes(self, parts: Iterable[Part], recipe: Recipe, on_progress: Progress) -> Generator[Outcome]:
        import ray

        # An actor gets a shard only once it has started, since the cluster may have no room for all of them.
        calls: dict[Any, tuple[Any, int | None]] = {
            call: (actor, None) for call, actor in self._starting.items()
        }
        waiting = iter(parts)
        upcoming = next(waiting, None)
        while calls and (upcoming or any(number is not None for _, number in calls.values())):
            for call in ray.wait(list(calls), timeout=SECONDS_BETWEEN_REPORTS)[0]:
                actor, number = calls.pop(call)
                outcome = None if number is None else _outcome_of(call, number)
                if outcome:
                    yield outcome
                if upcoming and outcome and isinstance(outcome.result, Exception):
                    # After some CUDA errors, every later call in that process fails too.
                    ray.kill(actor)
                    self._actors.append(fresh := self._new_actor())
                    calls[fresh.recipe.remote(recipe)] = fresh, None
                elif upcoming:
                    calls[actor.outcome.remote(upcoming, recipe)] = actor, upcoming.number
                    upcoming = next(waiting, None)
                else:
                    # Its room may be needed by an actor that has lost its node.
                    ray.kill(actor)
            # Progress is not worth a run: its queue may be on a node that has just gone.
            with suppress(ray.exceptions.RayError):
                for report in self._reports.get_nowait_batch(self._reports.size()):
                    on_progress(*report)


def _outcome_of(call: Any, number: int) -> Outcome:
    import ray

    try:
        with _deaths_named():
            outcome: Outcome = ray.get(call)
    except WorkerDiedError as error:
        return Outcome(number, error)
    return outcome


@contextmanager
def _deaths_named() -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        raise WorkerDiedError(
            f"Ray gave up on a worker ({one_line(error)}). Each node needs this fewpixels, and enough memory."
        ) from error
