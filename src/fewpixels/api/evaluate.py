"""`fp.evaluate`: several attacks and budgets on a data set, into a run folder that can resume and grow."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.api.run import Run
from fewpixels.attacks import Attack, by_name, check_supported
from fewpixels.attacks.settings import settings_of
from fewpixels.checks.certificate import Certifier, certifier_for, certifier_if_any, voting_of
from fewpixels.checks.labels import check_labels
from fewpixels.classifier.batch_sizes import group_size
from fewpixels.classifier.graphs.packaged import Packaged
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.optimise.recipes import Recipe, Tuning, check_tuning
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.budget import Budget, check_budget, check_fit
from fewpixels.core.code_hash import hash_of_code
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Code
from fewpixels.core.progress import Bars
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from fewpixels.models.model import Model as LoadedModel
from fewpixels.models.model import name_of_model
from fewpixels.runs.driver import Driver
from fewpixels.runs.executors.placement import placement_for
from fewpixels.runs.executors.worker import Worker
from fewpixels.runs.executors.worker_spec import worker_spec_for
from fewpixels.runs.extension import first_sample, images_in_turn, manifest_for
from fewpixels.runs.pipeline import announce, details_before_search, findings_before_search
from fewpixels.runs.shard_input import Targets, as_targets, read_shard_input
from fewpixels.runs.store.folder import RunFolder
from fewpixels.runs.store.manifest import (
    DataRecord,
    Manifest,
    ModelRecord,
    Settings,
    installed_versions,
)


@torch.inference_mode(False)
def evaluate(
    model: Model,
    data: Any,
    budgets: Budget | Iterable[Budget],
    out: str | Path,
    *,
    method: str | Attack | Sequence[str | Attack] = "auto",
    passes: int | None = None,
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
    command: Sequence[str] | None = None,
) -> Run:
    """Attack a data set under each budget, and store the results in a folder.

    Repeat the call to resume. Repeat it with more `passes`, a larger `limit`, or further budgets or attacks
    to extend the run: its examples are kept, and only the new work is done.

    Args:
        model: Any callable from float N x C x H x W images in [0, 1] to class scores, such as the result
            of `fp.load_model`.
        data: The result of `fp.load_data`, a Dataset or a DataLoader of (image, label), a pair
            (images, labels), or images alone. Without labels, the model's predictions take their place.
        budgets: One `fp.Budget` or several. Each gets its own figures.
        out: The run folder. It must be new, empty, or hold this same run or a smaller form of it.
        method: One attack or several, each as `fp.attacks.resolve` takes it: "saif", "saif:steps=50" or an
            attack object. The worst case over them is always reported too. With `[]` a certified model is
            only certified.
        passes: The most forward plus backward passes for each image and attack. Each budget gets as many
            again, unless one search serves every k. By default `auto` decides for itself: it stops on a
            hopeless image, and goes on for longer with a promising one. Other attacks get 2,000, but for
            `sparse-autoattack`.
        seed: For the search, the sample that `limit` draws, and random targets.
        targets: The class to reach: one for all, one per image, or "random". By default any wrong class
            counts.
        region: Where changes may fall: a bool array of H x W or N x 1 x H x W, a mask file, a folder with a
            mask for each image, "otsu" or "gabor" to segment each image, or "box" for the boxes of a CSV.
        limit: Attack only a sample of so many images, in which each class has its share. A larger
            sample contains a smaller one.
        tuning: How the model is optimised for the search: "auto", "float32", "bfloat16", "compiled" or
            "off". Examples are always judged on the original.
        device: Where to work. By default where the model is, though several workers take the GPUs if there
            are any. The caller's model is never moved.
        shard_size: How many images are searched and saved together. By default it follows from their size
            and the device.
        workers: Compute shards in so many processes. Where there are GPUs, they take one each in turn.
        ray: The address of a Ray cluster, or "auto", to compute the shards there. By default there is a
            worker for each of its GPUs, or else of its CPUs.
        threads: CPU threads for each worker. By default they share torch's, and with Ray each has one.
        allow_low_accuracy: Go on even if clean accuracy is near chance, which usually means that the labels
            or the preprocessing do not suit the model.
        progress: Show progress on standard error.
        command: The words after `fewpixels evaluate` that repeat this run, for the report to show. The
            command line passes them, and a script leaves them out.

    Returns:
        The finished run.

    Raises:
        InputError: If an argument cannot be used, or `out` holds something else.
    """
    # Check all that can be checked without running the model.
    named_attacks, budgets = by_name(method), _smallest_first(budgets)
    attacks = list(named_attacks.values())
    passes = None if passes is None else whole_number("passes", passes)
    seed = whole_number("seed", seed, 0)
    shard_size = None if shard_size is None else whole_number("shard_size", shard_size)
    check_tuning(tuning)
    if not attacks:
        voting_of(model)
    folder = RunFolder(Path(out).expanduser())
    folder.check_usable()
    folder.check_not_disproved()
    images = Selection(data, limit, seed, model)
    check_fit(budgets, images.shape)
    for attack in attacks:
        check_supported(attack, budgets[0], images.shape, targets is not None)
    regions = as_regions(region, images, model)
    probe = images.read(first_sample(folder, images).indices[:PROBE_IMAGES].tolist())[0]

    with (
        placement_for(workers, ray, threads, device) as placement,
        prepare(model, probe, seed, placement.driver_device) as prepared,
        Bars(progress) as bars,
    ):
        certifier = certifier_if_any(prepared) if attacks else certifier_for(prepared)

        # Read every image once, and see whether the model and the data suit each other.
        targets = as_targets(targets, images.available, prepared.classes)
        data_hash, labels = images.scan(bars.add("Reading images", len(images)))
        preprocessing = None if images.files is None else images.files.origin.preprocessing
        region_identity = None if regions is None else regions.identity
        health = check_labels(prepared, images, labels, allow_low_accuracy)
        details = details_before_search(prepared, attacks, budgets, preprocessing, region_identity)
        health |= findings_before_search(prepared, attacks, preprocessing) | set(details)

        # Write down all that the results depend on.
        device_type = placement.cluster_device or prepared.device.type
        requested = Manifest(
            settings=Settings(
                budgets=budgets,
                attacks={name: settings_of(attack) for name, attack in named_attacks.items()},
                passes=passes,
                seed=seed,
                targets=_targets_record(targets),
                region=region_identity,
                limit=len(images) if len(images) < images.available else None,
                tuning=tuning,
            ),
            model=_model_record(model, prepared, certifier),
            data=_data_record(images, data_hash, model, labelled=Code.UNLABELLED not in health),
            shard_size=shard_size or group_size(math.prod(images.shape), torch.device(device_type)),
            recipe=Recipe(),  # The driver has the workers choose it.
            health=sorted(health),
            details=details,
            device=device_type,
            versions=installed_versions() | _runtime_versions(model),
            attack_code=" ".join(map(hash_of_code, attacks)),
            command=None if command is None else list(command),
        )

        def sample_hashes(limit: int) -> tuple[str, str | None]:
            sample = images.with_limit(limit)
            masks = as_regions(region, sample, model)
            return sample.scan()[0], None if masks is None else masks.identity

        # Compute the shards that are not finished, and add them all up.
        with folder.locked():
            manifest = manifest_for(folder, requested, sample_hashes, any_shard_size=shard_size is None)
            driver = Driver(folder, manifest, bars)
            if driver.missing:
                # A resumed run keeps its attacks in their stored order.
                attacks = [named_attacks[name] for name in manifest.settings.attacks]
                worker = Worker(manifest, prepared, attacks)
                make_spec = partial(worker_spec_for, manifest, model, attacks, probe, placement.threads)
                by_shard = images_in_turn(images, manifest).split(manifest.shard_size)
                read = partial(read_shard_input, images, targets, regions, by_shard)
                shards = len(driver.missing)
                with placement.executor(worker, make_spec, prepared.device, shards, bars.say) as executor:
                    driver.compute_missing(read, executor)
            else:
                driver.store_manifest()
            run = Run(folder.path)
            run.write_summary()
    announce(run.figures.assessment)
    return run


def _smallest_first(budgets: Budget | Iterable[Budget]) -> list[Budget]:
    budgets = list(budgets) if isinstance(budgets, Iterable) else [budgets]
    if not budgets:
        raise InputError("Give at least one budget.")
    for budget in budgets:
        check_budget(budget)
    return sorted(set(budgets), key=lambda budget: (budget.eps, budget.unit_type.rank, budget.k or math.inf))


def _targets_record(targets: Targets) -> str | None:
    if not isinstance(targets, Tensor):
        return targets
    return str(int(targets[0])) if (targets == targets[0]).all() else hash_of([targets])


def _model_record(model: Model, prepared: PreparedModel, certifier: Certifier | None) -> ModelRecord:
    loaded = model if isinstance(model, LoadedModel) else None
    return ModelRecord(
        name=name_of_model(model),
        source=loaded.source if loaded else None,
        sha256=hash_of(prepared.weights),
        fingerprint=prepared.fingerprint(),
        classes=prepared.classes,
        operations=prepared.operations(),
        code=loaded.code if loaded else None,
        standardisation=loaded.standardisation if loaded else None,
        views=None if certifier is None else certifier.voting.views,
    )


def _data_record(images: Selection, data_hash: str, model: Model, labelled: bool) -> DataRecord:
    class_names = None if images.files is None else images.files.classes
    if not class_names and isinstance(model, LoadedModel):
        class_names = model.classes
    return DataRecord(
        source=None if images.files is None else images.files.origin,
        sha256=data_hash,
        images=len(images),
        shape=list(images.shape),
        labelled=labelled,
        class_names=class_names or None,
        nested_sample=True,
    )


def _runtime_versions(model: Model) -> dict[str, str]:
    """Of what runs an exported model, such as onnxruntime."""
    network = getattr(model, "network", None)
    return network.runtime if isinstance(network, Packaged) else {}
