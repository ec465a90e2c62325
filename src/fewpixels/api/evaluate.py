"""`fp.evaluate`: several attacks and budgets on a data set, into a run folder that can resume."""

import math
import platform
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from fewpixels import __version__
from fewpixels.api.run import Run
from fewpixels.attacks import Attack, check_supported, name_of, resolve
from fewpixels.checks.assess import DEFAULT_PASSES
from fewpixels.checks.labels import check_labels
from fewpixels.classifier.batch_sizes import group_size
from fewpixels.classifier.graphs.packaged import Packaged
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.optimise.recipes import Recipe, Tuning, check_tuning
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.code_hash import hash_of_code
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Code
from fewpixels.core.progress import Bars
from fewpixels.core.units import UNITS
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from fewpixels.models.model import Model as Loaded
from fewpixels.runs.command import command_for
from fewpixels.runs.driver import fill
from fewpixels.runs.executors.placement import placed
from fewpixels.runs.executors.worker import Executor, Worker
from fewpixels.runs.executors.worker_spec import worker_spec_for
from fewpixels.runs.goals import Targets, as_targets
from fewpixels.runs.pipeline import announce, health_of
from fewpixels.runs.shard_input import read_shard_input
from fewpixels.runs.store.folder import RunFolder
from fewpixels.runs.store.manifest import DataRecord, Manifest, ModelRecord, Settings, settings_of


@torch.inference_mode(False)
def evaluate(
    model: Model,
    data: Any,
    budgets: Budget | Iterable[Budget],
    out: str | Path,
    *,
    method: str | Attack | Sequence[str | Attack] = "auto",
    passes: int = DEFAULT_PASSES,
    seed: int = 0,
    targets: Any = None,
    region: Any = None,
    limit: int | None = None,
    tuning: Tuning = "auto",
    device: str | torch.device | None = None,
    shard_size: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    threads: int | None = None,
    allow_low_accuracy: bool = False,
    progress: bool = True,
) -> Run:
    """Attack `data` under each budget, and store the results in the folder `out`. Repeat the call to resume.

    Arguments are as for `fp.attack`, and:
        data: A Dataset or a DataLoader of (image, label), a pair (images, labels), or unlabelled images.
        method: One attack or several. The worst case over them is always reported too.
        passes: The most per image and attack; and per budget, unless one search serves every k.
        region: Also "box", for the boxes of a CSV, or a folder with a mask for each image.
        limit: Attack only a seeded sample, drawn across all classes.
        shard_size: Images searched and saved together; by default set by their size and the device.
        workers: Compute shards in so many processes, one for each GPU where there are GPUs.
        ray: The address of a Ray cluster, to compute them there; by default with all its GPUs, or else CPUs.
        threads: For each worker. By default torch's threads are divided among them, and with Ray each has 1.
        allow_low_accuracy: Go on even if clean accuracy is near chance.
    """
    attacks, ladder = _named(method), _smallest_first(budgets)
    passes, seed = whole_number("passes", passes), whole_number("seed", seed, 0)
    shard_size = None if shard_size is None else whole_number("shard_size", shard_size)
    check_tuning(tuning)
    folder = RunFolder(Path(out).expanduser())
    folder.check_usable()
    images = Selection(data, limit, seed, model)
    for attack in attacks.values():
        check_supported(attack, images.shape, targets is not None)
    regions = as_regions(region, images, model)
    probe = images.read(images.indices[:PROBE_IMAGES].tolist())[0]

    with (
        placed(workers, ray, threads, device) as placement,
        prepare(model, probe, seed, placement.driver_device) as prepared,
        Bars(progress) as bars,
    ):
        targets = as_targets(targets, images.available, prepared.classes)
        data_hash, labels = images.scan(bars.add("Reading images", len(images)))
        codes = check_labels(prepared, images, labels, allow_low_accuracy)
        settings = Settings(
            budgets=ladder,
            attacks={name: settings_of(attack) for name, attack in attacks.items()},
            passes=passes,
            seed=seed,
            targets=_describe(targets),
            region=None if regions is None else regions.identity,
            limit=len(images) if len(images) < images.available else None,
            tuning=tuning,
        )
        steps = None if images.files is None else images.files.origin.preprocessing
        methods = list(attacks.values())
        codes |= health_of(prepared, methods, steps, settings.region)
        kind = placement.cluster_device or prepared.device.type
        size = shard_size or group_size(math.prod(images.shape), torch.device(kind))
        command = command_for(
            model, images.files, settings, attacks, region=region, shard_size=shard_size,
            allow_low_accuracy=allow_low_accuracy, device=kind, workers=workers,
            threads=placement.threads if workers or ray or threads else None,
        )  # fmt: skip
        wanted = _manifest(settings, model, prepared, images, data_hash, methods, codes, size)

        def executor_for(manifest: Manifest, shards: int) -> AbstractContextManager[Executor]:
            brief = partial(worker_spec_for, manifest, model, methods, probe, placement.threads)
            return placement.executor(
                Worker(manifest, prepared, methods), brief, prepared.device, shards, bars.say
            )

        reader = partial(read_shard_input, images=images, targets=targets, regions=regions)
        with folder.locked():
            fill(
                folder,
                replace(wanted, command=command, device=kind),
                reader,
                executor_for,
                bars,
                not shard_size,
            )
            run = Run(folder.path)
            run.write_summary()
    announce(run.figures.assessment)
    return run


def _named(method: str | Attack | Sequence[str | Attack]) -> dict[str, Attack]:
    """The same method under other settings gets a number after its name."""
    named: dict[str, Attack] = {}
    several = isinstance(method, Sequence) and not isinstance(method, str)
    for attack in map(resolve, cast(Sequence[str | Attack], method if several else [method])):
        twins = [other for other in named.values() if name_of(other) == name_of(attack)]
        if attack not in twins:
            named[name_of(attack) + (f"-{len(twins) + 1}" if twins else "")] = attack
    if not named:
        raise InputError("Name at least one attack.")
    return named


def _smallest_first(budgets: Budget | Iterable[Budget]) -> list[Budget]:
    given = list(budgets) if isinstance(budgets, Iterable) else [budgets]
    if not given:
        raise InputError("Give at least one budget.")
    for budget in given:
        check_budget(budget)
    return sorted(
        set(given), key=lambda budget: (budget.eps, UNITS.index(budget.unit_type), budget.k or math.inf)
    )


def _describe(targets: Targets) -> str | None:
    if not isinstance(targets, Tensor):
        return targets
    return str(int(targets[0])) if (targets == targets[0]).all() else hash_of([targets])


def _manifest(
    settings: Settings,
    model: Model,
    prepared: PreparedModel,
    images: Selection,
    data_hash: str,
    attacks: list[Attack],
    codes: set[Code],
    size: int,
) -> Manifest:
    loaded = model if isinstance(model, Loaded) else None
    files = images.files
    names = (files and files.classes) or (loaded and loaded.classes)
    return Manifest(
        settings=settings,
        model=ModelRecord(
            name=Path(loaded.source.spec).name
            if loaded
            else getattr(model, "__name__", type(model).__name__),
            source=loaded.source if loaded else None,
            sha256=hash_of(prepared.weights),
            fingerprint=prepared.fingerprint(),
            classes=prepared.classes,
            operations=prepared.operations(),
            code=loaded.code if loaded else None,
            standardisation=loaded.standardisation if loaded else None,
        ),
        data=DataRecord(
            source=None if files is None else files.origin,
            sha256=data_hash,
            images=len(images),
            shape=list(images.shape),
            labelled=Code.UNLABELLED not in codes,
            class_names=names or None,
        ),
        shard_size=size,
        recipe=Recipe(),
        health=sorted(codes),
        device=prepared.device.type,
        attack_code=" ".join(map(hash_of_code, attacks)),
        versions={
            "fewpixels": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "numpy", "pillow")},
            **(graph.runtime if isinstance(graph := getattr(model, "network", None), Packaged) else {}),
        },
    )
