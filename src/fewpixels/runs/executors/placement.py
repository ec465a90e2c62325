"""How many workers there are, where, and with how many threads each."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from fewpixels.core.errors import InputError, whole_number
from fewpixels.runs.executors.cluster import Actors, connected
from fewpixels.runs.executors.local import Processes
from fewpixels.runs.executors.worker import Executor, Worker
from fewpixels.runs.executors.worker_spec import WorkerSpec

MAX_WORKERS = 1024

Device = str | torch.device | None


@dataclass(frozen=True)
class Placement:
    workers: int
    threads: int
    """For each worker."""
    driver_device: Device
    """Where this process puts its own copy of the model."""
    cluster_device: str | None = None
    """With Ray, "cpu" or "cuda". Otherwise None."""

    @contextmanager
    def executor(
        self,
        local: Worker,
        make_spec: Callable[[], WorkerSpec],
        device: torch.device,
        shards: int,
        say: Callable[[str], None],
    ) -> Iterator[Executor]:
        """For so many `shards`. `local` is the worker in this process, whose model is on `device`."""
        count = min(self.workers, shards)
        if count < self.workers:
            say(f"Only {count} of {self.workers} workers get a shard. A smaller --shard-size gives more.")
        if self.cluster_device:
            with closing(Actors(make_spec(), count, self.cluster_device, say)) as actors:
                yield actors
        elif self.workers > 1:
            # Unless a GPU was named, as in "cuda:1", the workers take one each in turn.
            spread = device.type == "cuda" and ":" not in str(self.driver_device)
            gpus = torch.cuda.device_count() if spread else 0
            devices = [f"cuda:{number % gpus}" if gpus else str(device) for number in range(count)]
            yield Processes(local, make_spec(), devices, say)
        else:
            yield local


@contextmanager
def placement_for(
    workers: int | None, ray: str | None, threads: int | None, device: Device
) -> Iterator[Placement]:
    """Fill in the defaults of these arguments of `evaluate`. A cluster stays connected for the block."""
    if workers is not None and whole_number("workers", workers) > MAX_WORKERS:
        raise InputError(f"The limit is {MAX_WORKERS:,} workers, not {workers:,}.")
    threads = None if threads is None else whole_number("threads", threads)
    if ray is not None:
        with connected(ray) as resources:
            yield _on_cluster(resources, workers, threads or 1, device)
        return
    workers, torch_threads = workers or 1, torch.get_num_threads()
    threads = threads or max(1, torch_threads // workers)
    if device is None and workers > 1 and torch.cuda.is_available():
        device = "auto"
    with ExitStack() as stack:
        # A single worker is this very process.
        if workers == 1 and threads != torch_threads:
            stack.callback(torch.set_num_threads, torch_threads)
            torch.set_num_threads(threads)
        yield Placement(workers, threads, device)


def _on_cluster(resources: dict[str, float], workers: int | None, threads: int, device: Device) -> Placement:
    gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
    kind = str(device)
    if device in (None, "auto"):
        kind = "cuda" if gpus else "cpu"
    if kind not in ("cpu", "cuda"):
        raise InputError(
            f"With Ray the device is cpu, cuda or auto, not {kind!r}. Ray chooses among the GPUs."
        )
    room = min(cpus // threads, gpus) if kind == "cuda" else cpus // threads
    if not (workers or room):
        raise InputError(
            f"The cluster has {cpus} CPUs and {gpus} GPUs, too few for one worker. If it grows on demand, "
            "say how many with --workers."
        )
    # The driver only checks the model, and may have no GPU.
    driver_device = "auto" if kind == "cuda" else "cpu"
    return Placement(workers or room, threads, None if device is None else driver_device, cluster_device=kind)
