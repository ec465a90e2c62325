"""What both papers' plans are built from: the user's arguments, and jobs that train or attack a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from fewpixels.api.evaluate import evaluate
from fewpixels.attacks import Attack
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import usable_device
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.files import hash_of
from fewpixels.data.dataset import ImageData
from fewpixels.models.architectures import build
from fewpixels.runs.pipeline import LEAST_SHARED_PASSES
from fewpixels.runs.run import StoredRun
from fewpixels.search.protocol import minimises
from fewpixels.training.classifier.train import train_classifier
from fewpixels.workflows.papers.cost import (
    JUDGE_PASSES,
    TIMED_CLASSES,
    TRAINING_PASSES,
    TimedNetwork,
    timed_generator,
)
from fewpixels.workflows.papers.folder import Results, StudyFolder
from fewpixels.workflows.papers.plan import Job, Plan

Protocol = TypeVar("Protocol")

# On a smaller sample, accuracy near chance may be bad luck, so it does not stop the study.
FEW_IMAGES = 10


class Study:
    """A plan in the making. A paper adds the hashes of its data and models to `settings`."""

    def __init__(
        self,
        paper: str,
        protocol: Any,
        out: str | Path,
        seed: int,
        device: str | torch.device,
        progress: bool,
    ) -> None:
        self.seed, self.device = whole_number("seed", seed, 0), usable_device(device)
        # Every training and every evaluation of the study is given these.
        self.options: dict[str, Any] = {"seed": self.seed, "device": self.device, "progress": progress}
        self.folder = StudyFolder(Path(out).expanduser())
        self.settings: dict[str, Any] = {"paper": paper, "protocol": asdict(protocol), "seed": self.seed}

    def plan(self, jobs: list[Job], results: Callable[[], Results]) -> Plan:
        return Plan(self.folder, self.settings, jobs, results, self.device, self.options["progress"])

    def given_victim(self, model: Model, test: ImageData) -> "Victim":
        return Victim(self, lambda: model, test, TimedNetwork(lambda: model, tuple(test[0][0].shape)))

    def trained_victim(
        self, name: str, architecture: str, train: ImageData, test: ImageData, **training: Any
    ) -> tuple["Victim", Job]:
        """A victim that the study trains itself, and the job that does so."""
        out, shape = self.folder.model_path(name), tuple(test[0][0].shape)
        model = cache(partial(train_classifier, architecture, train, out, **self.options, **training))
        network = TimedNetwork(partial(build, architecture, shape, TIMED_CLASSES), shape)
        passes = {network: len(train) * training["epochs"] * TRAINING_PASSES}
        return Victim(self, model, test, network), Job(f"{name}/train/classifier", out, passes, model)


@dataclass(frozen=True)
class Victim:
    """A classifier under attack, with its test images."""

    study: Study
    model: Callable[[], Model]
    """Trains the classifier, if need be, when a job first asks for it."""
    data: ImageData
    network: TimedNetwork

    def attack_job(
        self,
        name: str,
        attack: Attack | Callable[[], Attack],
        budgets: Sequence[Budget],
        passes: int,
        limit: int | None,
        targets: int | str | None = None,
        afterwards: Callable[[StoredRun], object] = lambda run: None,
    ) -> Job:
        """One `fp.evaluate`. For a generator, `attack` is the function that trains it."""
        images = min(limit or len(self.data), len(self.data))

        def run() -> None:
            finished = evaluate(
                self.model(),
                self.data,
                budgets,
                self.study.folder.run_path(name),
                method=attack if isinstance(attack, Attack) else attack(),
                passes=passes,
                targets=targets,
                limit=limit,
                allow_low_accuracy=images < FEW_IMAGES,
                **self.study.options,
            )
            afterwards(finished)

        searches = 1 if minimises(attack) and passes >= LEAST_SHARED_PASSES else len(budgets)
        cost = {self.network: images * searches * (passes + JUDGE_PASSES)}
        return Job(name, self.study.folder.summary_path(name), cost, run)

    def generator_cost(self, architecture: str, images_seen: int, gradients: int) -> dict[TimedNetwork, int]:
        """The passes that train a generator, if each step takes so many gradients of the victim."""
        generator = timed_generator(architecture, self.network.input_shape)
        return {self.network: images_seen * 2 * gradients, generator: images_seen * TRAINING_PASSES}


def resolve_protocol(protocol: str | Protocol, known: Mapping[str, Protocol]) -> Protocol:
    if not isinstance(protocol, str):
        return protocol
    if protocol.lower() not in known:
        raise InputError(f"The protocol is one of {', '.join(known)}, not {protocol!r}.")
    return known[protocol.lower()]


def data_paths(data: str | Path | Sequence[str | Path]) -> list[Path]:
    given = [data] if isinstance(data, str | Path) else data
    paths = [Path(path).expanduser().absolute() for path in given]
    if not 1 <= len(paths) <= 2:
        raise InputError(f"Give one or two data paths, not {len(paths)}.")
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
    return paths


def fingerprint(data: ImageData) -> str:
    """Enough to tell one data set from another at once. Each run checks its own images in full."""
    if data.labels is None:
        raise InputError(f"The images in {data.origin.path} have no labels.")
    return hash_of([data.labels, data[0][0], data[-1][0]])
