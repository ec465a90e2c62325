"""Workers as processes on this machine.

They are plain subprocesses. multiprocessing would run the user's script again in each, and lose every
worker's shard when one dies.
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
    def __init__(
        self, own: Worker, brief: WorkerSpec, devices: list[str], say: Callable[[str], None]
    ) -> None:
        self.recipe = own.recipe
        self._brief, self._devices, self._say = brief, devices, say

    def outcomes(
        self, parts: Iterable[ShardInput], recipe: Recipe, on_progress: Progress
    ) -> Generator[Outcome]:
        children = [_Child(self._brief, device, self._say) for device in self._devices]
        free, waiting = list(children), iter(parts)
        busy: dict[Future[Outcome], _Child] = {}
        with ThreadPoolExecutor(len(children)) as threads:
            try:
                while True:
                    while free and (part := next(waiting, None)):
                        busy[threads.submit(free[-1].outcome, part, recipe)] = free[-1]
                        free.pop()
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
    def __init__(self, brief: WorkerSpec, device: str, say: Callable[[str], None]) -> None:
        self._brief, self._device, self._say = brief, device, say
        self._process: subprocess.Popen[bytes] | None = None
        self._closed, self._starting = False, Lock()
        self.progress: tuple[int, float] | None = None

    def outcome(self, part: ShardInput, recipe: Recipe) -> Outcome:
        for left in range(RETRIES, -1, -1):
            try:
                outcome = self._ask(part, recipe)
                if isinstance(outcome.result, Exception):
                    # After some CUDA errors, every later call in that process fails too.
                    self._reap(wait=0)
                return outcome
            # On Windows a closed pipe raises EINVAL, not BrokenPipeError.
            except (EOFError, OSError, pickle.UnpicklingError):
                death = f"A worker {self._reap()} during shard {part.number}"
            finally:
                self.progress = None
            if self._closed:
                break
            if left:
                self._say(f"{death}. A new one starts that shard again.")
        advice = " If memory ran out, use fewer workers or a smaller --shard-size." * ("SIGKILL" in death)
        return Outcome(part.number, WorkerDiedError(f"{death}, {RETRIES + 1} times.{advice}"))

    def _ask(self, part: ShardInput, recipe: Recipe) -> Outcome:
        with self._starting:
            if self._closed:
                raise EOFError
            greeting = [] if self._process else [(self._brief, self._device)]
            process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        for message in (*greeting, (part, recipe)):
            pickle.dump(message, process.stdin)
        process.stdin.flush()
        while not isinstance(reply := pickle.load(process.stdout), Outcome):
            self.progress = reply
        return reply

    def _start(self) -> "subprocess.Popen[bytes]":
        paths = os.pathsep.join(map(str, self._brief.import_paths))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "fewpixels.runs.executors.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(self._brief.threads), "PYTHONPATH": paths},
            # Ctrl-C is for the driver, which then ends its workers.
            start_new_session=True,
        )

    def _reap(self, wait: float = 5) -> str:
        """How the process ended, if it did within so many seconds."""
        with self._starting:
            process, self._process = self._process, None
        if process is None:
            return "was stopped"
        with suppress(subprocess.TimeoutExpired):
            process.wait(wait)
        process.kill()
        if sys.platform != "win32":
            # What the model forked would keep the pipes open.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(OSError), process:
            pass
        status = process.wait()
        return (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )

    def close(self) -> None:
        self._closed = True
        self._reap(wait=0)
