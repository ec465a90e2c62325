"""A reproduction as a list of jobs, each of which resumes, and what they will cost."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict, TypeVar

import torch
from torch import Tensor, nn

from fewpixels.api.evaluate import evaluate
from fewpixels.attacks import Attack
from fewpixels.classifier.batch_sizes import chunk_size
from fewpixels.classifier.health import probe_loss
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.core.progress import Bars
from fewpixels.data.dataset import ImageData
from fewpixels.models.generators import build_generator
from fewpixels.runs.pipeline import LEAST_SHARED_PASSES
from fewpixels.runs.run import StoredRun
from fewpixels.search.search import minimises
from fewpixels.workflows.papers.folder import Folder, Results

Protocol = TypeVar("Protocol")

# What one image costs besides its search, and in a step of training.
JUDGE_PASSES, TRAINING_PASSES = 4, 3
# On a smaller sample, accuracy near chance may be bad luck, so it does not stop the study.
FEW_IMAGES = 10


class Common(TypedDict):
    """What every training and every run of a study is given."""

    seed: int
    device: torch.device
    progress: bool


class Network(NamedTuple):
    """A stand-in that is timed for the estimate."""

    build: Callable[[], Model]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Job:
    name: str
    output: Path
    """It exists once the job is finished."""
    passes: Mapping[Network, int]
    """At most."""
    do: Callable[[], object]


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]
    """For each unfinished job."""
    finished: int
    device: torch.device

    def text(self, each_job: bool = False) -> str:
        lines = [f"{_duration(seconds):>12}  {name}" for name, seconds in self.seconds.items()] * each_job
        total = (
            f"{len(self.seconds)} jobs to do, and {self.finished} finished. Estimated cost on {self.device}: "
            f"up to {_duration(sum(self.seconds.values()))}. That is if every search spends all its "
            "passes on the plain model, so it usually takes much less."
        )
        return "\n".join([*lines, total])


@dataclass(frozen=True)
class Plan:
    """From `fp.plan_saif` or `fp.plan_fsaa`. Nothing is written until it is run."""

    folder: Folder
    settings: Mapping[str, Any]
    jobs: list[Job]
    results: Callable[[], Results]
    device: torch.device
    progress: bool

    def only(self, *patterns: str) -> Self:
        """The jobs whose names match one of these, in which * stands for anything."""
        for pattern in patterns:
            if not any(fnmatchcase(job.name, pattern) for job in self.jobs):
                raise InputError(f"No job matches {pattern!r}. --estimate lists their names.")
        return replace(
            self, jobs=[job for job in self.jobs if any(fnmatchcase(job.name, each) for each in patterns)]
        )

    def estimate(self) -> Estimate:
        """From a few timed passes of each network."""
        timed = cache(lambda network: _seconds_per_pass(network, self.device))
        left = [job for job in self.jobs if not job.output.exists()]
        seconds = {job.name: sum(timed(each) * passes for each, passes in job.passes.items()) for job in left}
        return Estimate(seconds, len(self.jobs) - len(left), self.device)

    def run(self) -> Path:
        """Do the jobs, and write the tables and pictures of all that the folder holds. Returns the page."""
        self.folder.claim(self.settings)
        bars = Bars(self.progress)
        if self.progress:
            bars.say(self.estimate().text())
        try:
            for number, job in enumerate(self.jobs, 1):
                bars.say(f"Job {number} of {len(self.jobs)}: {job.name}")
                job.do()
        except BaseException:
            # A long study that fails or is stopped still shows what it has. Its own error matters more.
            with suppress(InputError, OSError):
                self.folder.write(self.results())
            raise
        return self.folder.write(self.results())


@dataclass(frozen=True)
class Bench:
    """Test images, and a classifier that is made when a job first needs it."""

    folder: Folder
    network: Network
    model: Callable[[], Model]
    data: ImageData
    common: Common

    def attack(
        self,
        name: str,
        method: Attack | Callable[[], Attack],
        budgets: Sequence[Budget],
        passes: int,
        images: int | None,
        targets: int | str | None = None,
        then: Callable[[StoredRun], object] = lambda run: None,
    ) -> Job:
        """`method` may be a function that gives a trained generator."""

        count = min(images or len(self.data), len(self.data))

        def do() -> None:
            run = evaluate(
                self.model(), self.data, budgets, self.folder.run_path(name),
                method=method if isinstance(method, Attack) else method(), passes=passes,
                targets=targets, limit=images, allow_low_accuracy=count < FEW_IMAGES, **self.common,
            )  # fmt: skip
            then(run)

        searches = 1 if minimises(method) and passes >= LEAST_SHARED_PASSES else len(budgets)
        cost = count * searches * (passes + JUDGE_PASSES)
        return Job(name, self.folder.summary_path(name), {self.network: cost}, do)


@cache
def generator_network(architecture: str, shape: tuple[int, ...], classes: int) -> Network:
    class Scores(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.generator = build_generator(architecture, shape, classes, Budget())

        def forward(self, images: Tensor) -> Tensor:
            return torch.stack([part.mean((1, 2, 3)) for part in self.generator(images)[:2]], 1)

    return Network(Scores, shape)


def chosen_protocol(protocol: str | Protocol, known: Mapping[str, Protocol]) -> Protocol:
    if not isinstance(protocol, str):
        return protocol
    if protocol.lower() not in known:
        raise InputError(f"The protocol is one of {', '.join(known)}, not {protocol!r}.")
    return known[protocol.lower()]


def as_paths(data: str | Path | Sequence[str | Path]) -> list[Path]:
    paths = [
        Path(each).expanduser().absolute() for each in ([data] if isinstance(data, str | Path) else data)
    ]
    if not 1 <= len(paths) <= 2:
        raise InputError(f"Give one or two data paths, not {len(paths)}.")
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
    return paths


def _seconds_per_pass(network: Network, device: torch.device) -> float:
    with seeded(0, torch.device("cpu")):
        count = min(chunk_size(torch.Size(network.shape).numel(), device), 4 if device.type == "cpu" else 64)
        model, images = network.build(), torch.rand(count, *network.shape)
    with prepare(model, images[:2], 0, device) as prepared:
        images, times = images.to(device), []
        for _ in range(3):
            began = time.perf_counter()
            classes = images.new_zeros(count, dtype=torch.long)
            prepared.health.searched.classifier.gradient(images, classes, probe_loss)[1].cpu()
            times.append(time.perf_counter() - began)
    return statistics.median(times) / 2 / count


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
