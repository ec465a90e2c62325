"""`fp.plan_fsaa`: the jobs behind the FSAA paper's tables and pictures."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import torch

from fewpixels.attacks import Trained, resolve
from fewpixels.classifier.prepared import usable_device
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError, whole_number
from fewpixels.data.dataset import ImageData
from fewpixels.data.labels import class_name
from fewpixels.data.loading import load_data
from fewpixels.data.selection import Selection
from fewpixels.models.architectures import build
from fewpixels.models.model import Model
from fewpixels.training.classifier.confusion import unseen_images
from fewpixels.training.classifier.train import train_classifier
from fewpixels.training.generator.train import train_generator
from fewpixels.workflows.papers.folder import Folder, fingerprint
from fewpixels.workflows.papers.fsaa import protocols as names
from fewpixels.workflows.papers.fsaa.protocols import FSAAProtocol, Recipe
from fewpixels.workflows.papers.fsaa.tables import CHIP_COUNTS, results
from fewpixels.workflows.papers.plan import (
    TRAINING_PASSES,
    Bench,
    Common,
    Job,
    Network,
    Plan,
    as_paths,
    chosen_protocol,
    generator_network,
)

# A step of FSAA's training takes two gradients of the classifier.
GENERATOR_PASSES = 4
TIMED_CALLS = 9


def plan_fsaa(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    protocol: str | FSAAProtocol = "quick",
    scale: str | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> Plan:
    """Plan the FSAA paper's study on MSTAR. `run` the plan, and again to resume it.

    Args:
        data: A folder with train and test in it; those two folders, in that order; or a folder of raw chips.
        protocol: "quick", "medium" or "full".
        scale: For raw chips, as in `fp.load_data`.
    """
    chosen, seed = chosen_protocol(protocol, names.PROTOCOLS), whole_number("seed", seed, 0)
    folder, where = Folder(Path(out).expanduser()), usable_device(device)
    common = Common(seed=seed, device=where, progress=progress)
    train, test = _split(as_paths(data), chosen.side, scale)
    study = _Study(folder, chosen, train, test, common)
    settings = {
        "paper": "fsaa",
        "protocol": asdict(chosen),
        "seed": seed,
        "data": [*map(fingerprint, (train, test))],
    }
    jobs = [job for name, recipe in chosen.recipes.items() for job in study.jobs(name, recipe)]
    # Times come last and together, so that they can be taken alone on an idle machine.
    jobs.sort(key=lambda job: job.name.startswith("time/"))
    counting = Job(CHIP_COUNTS, folder.measure_path(CHIP_COUNTS), {}, study.count_chips)
    return Plan(folder, settings, [counting, *jobs], partial(results, folder, chosen), where, progress)


def _split(paths: list[Path], side: int, scale: str | None) -> tuple[ImageData, ImageData]:
    load = partial(load_data, size=side, fit="resize", scale=scale)
    if len(paths) == 1 and paths[0].is_dir():
        inside = {each.name.lower(): each for each in paths[0].iterdir() if each.is_dir()}
        paths = [inside["train"], inside["test"]] if {"train", "test"} <= set(inside) else paths
    if [path.name.lower() for path in paths] == ["test", "train"]:
        paths = paths[::-1]
    train = load(paths[0])
    if train.headers is not None:
        train = load(paths[0], split="train")
    elif len(paths) == 1:
        raise InputError(
            f"{paths[0]} has neither the folders train and test nor raw chips. Give the training images and "
            "then the test images."
        )
    return train, unseen_images(paths[-1], train)


@dataclass(frozen=True)
class _Study:
    folder: Folder
    protocol: FSAAProtocol
    train: ImageData
    test: ImageData
    common: Common

    def count_chips(self) -> None:
        counts = {
            split: Counter(class_name(label, data.classes) for label in data.labels.tolist())
            for split, data in (("Training", self.train), ("Test", self.test))
            if data.labels is not None
        }
        self.folder.save_measure(CHIP_COUNTS, counts)

    def jobs(self, name: str, recipe: Recipe) -> Iterator[Job]:
        folder, protocol, shape = self.folder, self.protocol, tuple(self.train[0][0].shape)

        @cache
        def model() -> Model:
            return train_classifier(
                recipe.architecture, self.train, folder.model(name), **self.common,
                **recipe.options,
            )  # fmt: skip

        classes = len(self.train.classes or range(10))
        network = Network(partial(build, recipe.architecture, shape, classes), shape)
        bench = Bench(folder, network, model, self.test, self.common)
        cost = len(self.train) * recipe.options["epochs"] * TRAINING_PASSES
        yield Job(f"{name}/train/classifier", folder.model(name), {network: cost}, model)

        seen = len(self.train) * recipe.generator_epochs
        costs = {
            network: seen * GENERATOR_PASSES,
            generator_network(protocol.generator, shape, classes): seen * TRAINING_PASSES,
        }
        for variant in list(names.VARIANTS) if recipe.ablate else ["fsaa"]:
            out, timed = folder.model(f"{name}-{variant}"), names.time_job(name, variant)
            trained = cache(partial(self._trained, model, variant, recipe.generator_epochs, out))
            yield Job(f"{name}/train/{variant}", out, costs, trained)
            budgets = [names.VARIANTS[variant][0]]
            yield bench.attack(names.attack_job(name, variant), trained, budgets, 1, protocol.test_images)
            yield Job(timed, folder.measure_path(timed), {}, partial(self._time, timed, trained))
        for method, passes in protocol.passes.items():
            for job, images in (
                (names.attack_job, protocol.baseline_images),
                (names.time_job, protocol.timed_images),
            ):
                yield bench.attack(job(name, method), resolve(method), [Budget()], passes, images)

    def _trained(self, model: Callable[[], Model], variant: str, epochs: int, out: Path) -> Trained:
        budget, options = names.VARIANTS[variant]
        # As `train generator` would read them, so that either command finds the other's work done.
        chips = self.train.with_preprocessing(model().preprocessing)
        return train_generator(
            model(), chips, budget, out=out, architecture=self.protocol.generator, epochs=epochs,
            **self.common, **options,
        )  # fmt: skip

    def _time(self, job: str, trained: Callable[[], Trained]) -> None:
        """The generator alone, as in the paper, on the batch of chips that the baselines are timed on."""
        if self.folder.measure(job) is None:
            sample, generator = (
                Selection(self.test, self.protocol.timed_images, self.common["seed"]),
                trained(),
            )
            images, times = sample.read(sample.indices.tolist())[0].to(self.common["device"]), []
            for _ in range(TIMED_CALLS):
                began = time.perf_counter()
                generator.perturb(images).cpu()
                times.append((time.perf_counter() - began) / len(images))
            self.folder.save_measure(job, {"seconds": statistics.median(times), "images": len(images)})
