"""Workers as processes on this machine.

They are plain subprocesses. multiprocessing would run the user's script again in each. A pool from loky
loses every worker's shard when one dies, and leaves its workers running when the driver is killed.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Lock

from fewpixels.classifier.optimise.recipes import Recipe
from fewpixels.core.errors import WorkerDiedError
from fewpixels.runs.executors.worker import (
    RETRIES,
    SECONDS_BETWEEN_REPORTS,
    Outcome,
    Progress,
    Worker,
)
from fewpixels.runs.executors.worker_spec import WorkerSpec
from fewpixels.runs.shard_input import ShardInput


class Processes:
    """One child process for each of `devices`, and a thread here that waits for each."""

    def __init__(
        self, local: Worker, spec: WorkerSpec, devices: list[str], say: Callable[[str], None]
    ) -> None:
        self._local, self._spec, self._devices, self._say = local, spec, devices, say

    def recipe(self, fixed: Recipe | None) -> Recipe:
        # The children are on the same kind of device as this process.
        return self._local.recipe(fixed)

    def outcomes(
        self, shard_inputs: Iterable[ShardInput], recipe: Recipe, on_progress: Progress
    ) -> Generator[Outcome]:
        children = [_Child(self._spec, device, self._say) for device in self._devices]
        free, waiting = list(children), iter(shard_inputs)
        busy: dict[Future[Outcome], _Child] = {}
        with ThreadPoolExecutor(len(children)) as threads:
            try:
                while True:
                    while free and (shard_input := next(waiting, None)):
                        child = free.pop()
                        busy[threads.submit(child.outcome, shard_input, recipe)] = child
                    if not busy:
                        return
                    finished = wait(busy, SECONDS_BETWEEN_REPORTS, FIRST_COMPLETED).done
                    for future in finished:
                        free.append(busy.pop(future))
                        yield future.result()
                    for child in busy.values():
                        if child.progress:
                            on_progress(*child.progress)
            finally:
                for child in children:
                    child.close()


class _Child:
    """The driver's end of one worker. Its process starts on demand, and so does one that replaces it."""

    def __init__(self, spec: WorkerSpec, device: str, say: Callable[[str], None]) -> None:
        self._spec, self._device, self._say = spec, device, say
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        # `close` is called from another thread, perhaps while a process is being started.
        self._lock = Lock()
        self.progress: tuple[int, float] | None = None

    def outcome(self, shard_input: ShardInput, recipe: Recipe) -> Outcome:
        for retries_left in range(RETRIES, -1, -1):
            try:
                outcome = self._ask(shard_input, recipe)
                if isinstance(outcome.result, Exception):
                    # After some CUDA errors, every later call in that process fails too.
                    self._end_process(patience=0)
                return outcome
            # On Windows a closed pipe raises EINVAL, not BrokenPipeError.
            except (EOFError, OSError, pickle.UnpicklingError):
                death = f"A worker {self._end_process(patience=5)} during shard {shard_input.number}"
            finally:
                self.progress = None
            if self._closed:
                break
            if retries_left:
                self._say(f"{death}. A new one starts that shard again.")
        message = f"{death}, {RETRIES + 1} times."
        if "SIGKILL" in death:
            message += " If memory ran out, use fewer workers or a smaller --shard-size."
        return Outcome(shard_input.number, WorkerDiedError(message))

    def _ask(self, shard_input: ShardInput, recipe: Recipe) -> Outcome:
        """Send one shard, and note the worker's progress until its outcome comes."""
        requests: list[object] = [(shard_input, recipe)]
        with self._lock:
            if self._closed:
                raise EOFError
            if self._process is None:
                self._process = self._start()
                requests.insert(0, (self._spec, self._device))
            process = self._process
        assert process.stdin and process.stdout
        for request in requests:
            pickle.dump(request, process.stdin)
        process.stdin.flush()
        while not isinstance(reply := pickle.load(process.stdout), Outcome):
            self.progress = reply
        return reply

    def _start(self) -> "subprocess.Popen[bytes]":
        paths = os.pathsep.join(map(str, self._spec.import_paths))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "fewpixels.runs.executors.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(self._spec.threads), "PYTHONPATH": paths},
            # Ctrl-C is for the driver, which then ends its workers.
            start_new_session=True,
        )

    def _end_process(self, patience: float) -> str:
        """Kill it, unless it ends within `patience` seconds. Returns how it ended, in words."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return "was stopped"
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.kill()
        if sys.platform != "win32":
            # What the model forked would keep the pipes open.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()
        status = process.wait()
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        return f"exited with status {status}"

    def close(self) -> None:
        self._closed = True
        self._end_process(patience=0)
