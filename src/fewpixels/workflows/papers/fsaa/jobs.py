"""`fp.plan_fsaa`: the jobs behind the FSAA paper's tables and pictures."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import torch

from fewpixels.attacks import Trained, resolve
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ImageData
from fewpixels.data.labels import class_name
from fewpixels.data.loading import load_data
from fewpixels.data.selection import Selection
from fewpixels.models.model import Model
from fewpixels.training.classifier.confusion import load_test_images
from fewpixels.training.generator.train import train_generator
from fewpixels.workflows.papers.cost import median_seconds
from fewpixels.workflows.papers.fsaa.protocols import (
    CHIP_COUNTS,
    PROTOCOLS,
    VARIANTS,
    FSAAProtocol,
    attack_name,
    timing_name,
)
from fewpixels.workflows.papers.fsaa.tables import results
from fewpixels.workflows.papers.plan import Job, Plan
from fewpixels.workflows.papers.study import Study, Victim, data_paths, fingerprint, resolve_protocol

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
    """Plan the FSAA paper's study on MSTAR: its Tables 2 to 7, confusion matrices and grid of examples.

    Args:
        data: A folder with train and test in it; those two folders, in that order; or a folder of raw chips.
        out: The folder for models, runs, tables and pictures. It is new, empty, or holds this same study.
        protocol: How much to run: "quick" (minutes), "medium" (hours on a CPU) or "full" (the paper's).
        scale: How raw chips become images, as in `fp.load_data`.
        seed: For the training, the samples of chips and the searches.
        device: "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one.
        progress: Whether to show the estimated cost and the progress on standard error.

    Returns:
        A plan that has written nothing yet. Call its `run()`, and again to resume.
    """
    protocol = resolve_protocol(protocol, PROTOCOLS)
    study = Study("fsaa", protocol, out, seed, device, progress)
    train, test = _load_splits(data_paths(data), protocol.side, scale)
    study.settings["data"] = [fingerprint(train), fingerprint(test)]
    jobs = [_counting_job(study, {"Training": train, "Test": test})]
    for name in protocol.recipes:
        jobs += _classifier_jobs(study, protocol, name, train, test)
    # Times come last and together, so that they can be taken alone on an idle machine.
    jobs.sort(key=lambda job: job.name.startswith("time/"))
    return study.plan(jobs, partial(results, study.folder, protocol))


def _load_splits(paths: list[Path], side: int, scale: str | None) -> tuple[ImageData, ImageData]:
    """The training chips and the test chips."""
    load = partial(load_data, size=side, fit="resize", scale=scale)
    if len(paths) == 1 and paths[0].is_dir():
        folders = {path.name.lower(): path for path in paths[0].iterdir() if path.is_dir()}
        if "train" in folders and "test" in folders:
            paths = [folders["train"], folders["test"]]
    if [path.name.lower() for path in paths] == ["test", "train"]:
        paths = paths[::-1]
    train = load(paths[0])
    if train.headers is not None:
        # Raw chips, which their depression angles split.
        train = load(paths[0], split="train")
    elif len(paths) == 1:
        raise InputError(
            f"{paths[0]} has neither the folders train and test nor raw chips. Give the training images and "
            "then the test images."
        )
    return train, load_test_images(paths[-1], train)


def _counting_job(study: Study, splits: dict[str, ImageData]) -> Job:
    def count() -> None:
        counts = {
            split: Counter(class_name(label, data.classes) for label in data.labels.tolist())
            for split, data in splits.items()
            if data.labels is not None
        }
        study.folder.write_measure(CHIP_COUNTS, counts)

    return Job(CHIP_COUNTS, study.folder.measure_path(CHIP_COUNTS), {}, count)


def _classifier_jobs(
    study: Study, protocol: FSAAProtocol, name: str, train: ImageData, test: ImageData
) -> Iterator[Job]:
    """Train one classifier and its generators, attack it with those and the baselines, and time them all."""
    config = protocol.recipes[name]
    victim, training = study.trained_victim(name, config.architecture, train, test, **config.options)
    yield training

    def train_variant(variant: str, out: Path) -> Trained:
        model = victim.model()
        assert isinstance(model, Model)
        budget, weights = VARIANTS[variant]
        # As `train generator` would read them, so that either command finds the other's work done.
        chips = train.with_preprocessing(model.preprocessing)
        options = {"architecture": protocol.generator, "epochs": config.generator_epochs, **weights}
        return train_generator(model, chips, budget, out=out, **options, **study.options)

    cost = victim.generator_cost(protocol.generator, len(train) * config.generator_epochs, gradients=2)
    for variant in VARIANTS if config.ablate else ["fsaa"]:
        out, budgets = study.folder.model_path(f"{name}-{variant}"), [VARIANTS[variant][0]]
        generator = cache(partial(train_variant, variant, out))
        yield Job(f"{name}/train/{variant}", out, cost, generator)
        yield victim.attack_job(attack_name(name, variant), generator, budgets, 1, protocol.test_images)
        yield _timing_job(timing_name(name, variant), victim, generator, protocol.timed_images)
    for method, passes in protocol.passes.items():
        attack, budgets = resolve(method), [Budget()]
        yield victim.attack_job(attack_name(name, method), attack, budgets, passes, protocol.baseline_images)
        yield victim.attack_job(timing_name(name, method), attack, budgets, passes, protocol.timed_images)


def _timing_job(name: str, victim: Victim, generator: Callable[[], Trained], limit: int) -> Job:
    """The generator alone, as in the paper, on the batch of chips that the baselines are timed on."""
    folder = victim.study.folder

    def measure() -> None:
        if folder.read_measure(name) is None:
            sample = Selection(victim.data, limit, victim.study.seed)
            images = sample.read(sample.indices.tolist())[0].to(victim.study.device)
            seconds = median_seconds(partial(generator().perturb, images), TIMED_CALLS)
            folder.write_measure(name, {"seconds": seconds / len(images), "images": len(images)})

    return Job(name, folder.measure_path(name), {}, measure)
