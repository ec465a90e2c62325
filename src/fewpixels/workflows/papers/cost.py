"""What the jobs of a plan will cost: their passes, times the measured seconds of one pass."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewpixels.classifier.batch_sizes import chunk_size
from fewpixels.classifier.health import probe_loss
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare
from fewpixels.core.budget import Budget
from fewpixels.models.generators import build_generator

# What one image costs besides its search.
JUDGE_PASSES = 4
# What one image costs in a step of training.
TRAINING_PASSES = 3
# CIFAR-10 and MSTAR both have ten.
TIMED_CLASSES = 10


class TimedNetwork(NamedTuple):
    """A network that is as costly as a job's own, but need not be trained."""

    build: Callable[[], Model]
    input_shape: tuple[int, ...]

    def seconds_per_pass(self, device: torch.device) -> float:
        largest_batch = 4 if device.type == "cpu" else 64
        batch = min(chunk_size(torch.Size(self.input_shape).numel(), device), largest_batch)
        with seeded(0, torch.device("cpu")):
            model, images = self.build(), torch.rand(batch, *self.input_shape)
        with prepare(model, images[:2], 0, device) as prepared:
            classifier = prepared.health.searched.classifier
            images, labels = images.to(device), torch.zeros(batch, dtype=torch.long, device=device)
            seconds = median_seconds(lambda: classifier.gradient(images, labels, probe_loss)[1], calls=3)
        # A gradient is two passes.
        return seconds / 2 / batch


@dataclass(frozen=True)
class Estimate:
    """An upper estimate of the time that a plan still needs."""

    seconds: dict[str, float]
    """For each unfinished job, by its name."""
    finished: int
    """How many jobs are finished."""
    device: torch.device
    """Where the networks were timed."""

    def text(self, each_job: bool = False) -> str:
        """The estimate in words.

        Args:
            each_job: Whether to list every unfinished job with its time, above the total.
        """
        total = (
            f"{len(self.seconds)} jobs to do, and {self.finished} finished. Estimated cost on {self.device}: "
            f"up to {_duration(sum(self.seconds.values()))}. That is if every search spends all its "
            "passes on the plain model, so it usually takes much less."
        )
        jobs = [f"{_duration(seconds):>12}  {name}" for name, seconds in self.seconds.items()]
        return "\n".join([*jobs, total]) if each_job else total


class _GeneratorAsClassifier(nn.Module):
    """Gives two scores, so that a generator can be timed as a classifier is."""

    def __init__(self, architecture: str, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.generator = build_generator(architecture, input_shape, TIMED_CLASSES, Budget())

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([output.mean((1, 2, 3)) for output in self.generator(images)[:2]], 1)


@cache
def timed_generator(architecture: str, input_shape: tuple[int, ...]) -> TimedNetwork:
    """Cached, so that the jobs which train the same network share one timing."""
    return TimedNetwork(partial(_GeneratorAsClassifier, architecture, input_shape), input_shape)


def median_seconds(compute: Callable[[], Tensor], calls: int) -> float:
    # Fetching the result waits for a GPU to finish.
    return statistics.median(timeit.repeat(lambda: compute().cpu(), number=1, repeat=calls))


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
