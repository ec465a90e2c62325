"""`fp.plan_saif`: the jobs behind the SAIF paper's tables and pictures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from fewpixels.attacks import SAIF, SAMOO, Attack, resolve
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare, usable_device
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.files import hash_of
from fewpixels.core.images import LEVELS
from fewpixels.data.dataset import ImageData
from fewpixels.data.loading import load_data
from fewpixels.data.readers import cifar
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.models.architectures import build
from fewpixels.models.loading import load_model
from fewpixels.runs.analysis.localise import localise
from fewpixels.runs.run import StoredRun
from fewpixels.training.classifier.train import train_classifier
from fewpixels.training.generator.train import train_generator
from fewpixels.workflows.papers.folder import Folder, fingerprint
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
from fewpixels.workflows.papers.saif import protocols as names
from fewpixels.workflows.papers.saif import published as paper
from fewpixels.workflows.papers.saif.protocols import SAIFProtocol, Scale
from fewpixels.workflows.papers.saif.published import CIFAR, INCEPTION, RESNET, TARGETED, UNTARGETED, Goal
from fewpixels.workflows.papers.saif.tables import results

IMAGENET_MODELS = {RESNET: "timm:resnet50.tv_in1k", INCEPTION: "timm:inception_v3.tv_in1k"}
CIFAR_CLASSES = 10
# For Figure 4: the classes of animals, two targets, a k, and how many images. In ImageNet the targets are
# forklift and tabby, and in CIFAR-10 truck and cat.
ANIMALS = {RESNET: range(398), CIFAR: range(2, 8)}
TARGETS = {RESNET: {"inanimate": 561, "animate": 281}, CIFAR: {"inanimate": 9, "animate": 3}}
TARGET_K, TARGET_IMAGES = {RESNET: 600, CIFAR: 30}, 4


def plan_saif(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    protocol: str | SAIFProtocol = "quick",
    cifar_model: Model | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> Plan:
    """Plan the SAIF paper's study on CIFAR-10, ImageNet or both. `run` the plan, and again to resume it.

    Args:
        data: A CIFAR-10 folder, and ImageNet validation images. Table 3 needs those as a CSV with boxes.
        protocol: "quick", "medium" or "full".
        cifar_model: By default one is trained on the folder's training batches.
    """
    chosen, seed = chosen_protocol(protocol, names.PROTOCOLS), whole_number("seed", seed, 0)
    folder, where = Folder(Path(out).expanduser()), usable_device(device)
    common = Common(seed=seed, device=where, progress=progress)
    paths = as_paths(data)
    kinds = {_is_cifar(path): path for path in paths}
    if len(kinds) < len(paths):
        raise InputError(
            "Give one path for CIFAR-10, in its binary or Python batches, and one for ImageNet at most."
        )
    if cifar_model is not None and True not in kinds:
        raise InputError("The model is for CIFAR-10, but the data holds none of its batches.")
    settings: dict[str, Any] = {"paper": "saif", "protocol": asdict(chosen), "seed": seed}
    jobs: list[Job] = []
    if True in kinds:
        jobs += _cifar_jobs(kinds[True], cifar_model, chosen, folder, common, settings)
    if False in kinds:
        benches = {name: _imagenet_bench(name, kinds[False], folder, common) for name in IMAGENET_MODELS}
        settings["ImageNet data"] = fingerprint(benches[RESNET].data)
        # A bad box should stop the study now, not after hours.
        photos = benches[RESNET].data
        for index in Selection(photos, chosen.imagenet.images, seed).indices.tolist():
            if photos.has_box(index):
                photos.box_mask(index)
        jobs += _imagenet_jobs(benches, chosen)
    return Plan(folder, settings, jobs, partial(results, folder, chosen), where, progress)


def _is_cifar(path: Path) -> bool:
    return bool(cifar.splits_in(path)) or (
        path.is_file()
        and path.suffix.lower() not in (".csv", ".tsv", ".txt", ".npz")
        and cifar.is_batch(path)
    )


def _cifar_jobs(
    path: Path,
    given: Model | None,
    protocol: SAIFProtocol,
    folder: Folder,
    common: Common,
    settings: dict[str, Any],
) -> Iterator[Job]:
    """Also adds what they depend on to `settings`."""
    test = load_data(path, given)
    train = load_data(path, given, split="train") if "train" in cifar.splits_in(path) else None
    settings["CIFAR-10 data"] = fingerprint(test)

    @cache
    def model() -> Model:
        if given is not None:
            return given
        out, epochs = folder.model(CIFAR), protocol.classifier_epochs
        return train_classifier(protocol.classifier, train, out, epochs=epochs, **common)

    shape = tuple(test[0][0].shape)
    network = Network(
        model if given is not None else partial(build, protocol.classifier, shape, CIFAR_CLASSES), shape
    )
    if given is not None:
        with prepare(given, test[0][0][None], common["seed"], common["device"]) as prepared:
            settings["CIFAR-10 model"] = hash_of(prepared.weights)
    elif train is None:
        raise InputError(f"{path} has no training batches to train a classifier on. Give a --model.")
    else:
        settings["CIFAR-10 model"] = protocol.classifier
        cost = len(train) * protocol.classifier_epochs * TRAINING_PASSES
        yield Job(f"{CIFAR}/train/classifier", folder.model(CIFAR), {network: cost}, model)

    bench, scale = Bench(folder, network, model, test, common), protocol.cifar
    for eps in scale.epsilons:
        yield from _rows(CIFAR, bench, scale, eps)
    yield from _target_classes(CIFAR, bench, scale)
    generator = generator_network(protocol.generator, shape, CIFAR_CLASSES)
    for eps in protocol.further_epsilons:
        yield from (
            _row(CIFAR, bench, scale, UNTARGETED, eps, each)
            for each in names.FURTHER_METHODS
            if each != "tsaa-he"
        )
        if train is not None:
            out, seen = folder.model(f"{CIFAR}-tsaa-he-{eps}"), len(train) * protocol.generator_epochs
            trained = cache(partial(_tsaa, model, train, eps, out, protocol, common))
            costs = {network: 2 * seen, generator: TRAINING_PASSES * seen}
            yield Job(f"{CIFAR}/train/eps-{eps}/tsaa-he", out, costs, trained)
            yield _row(CIFAR, bench, scale, UNTARGETED, eps, "tsaa-he", trained)


def _tsaa(
    model: Callable[[], Model], train: ImageData, eps: int, out: Path, protocol: SAIFProtocol, common: Common,
) -> Attack:  # fmt: skip
    """One generator for each eps, as in the paper. It is trained for the largest k, and cut to the others."""
    return train_generator(
        model(), train, _budget(paper.ks(CIFAR, UNTARGETED, eps)[-1], eps), out=out, method="tsaa-he",
        architecture=protocol.generator, epochs=protocol.generator_epochs, **common,
    )  # fmt: skip


def _imagenet_bench(name: str, path: Path, folder: Folder, common: Common) -> Bench:
    model = load_model(IMAGENET_MODELS[name])
    data = load_data(path, model)
    network = Network(lambda: model, tuple(data[0][0].shape))
    return Bench(folder, network, lambda: model, data, common)


def _imagenet_jobs(benches: dict[str, Bench], protocol: SAIFProtocol) -> Iterator[Job]:
    scale, resnet, inception = protocol.imagenet, benches[RESNET], benches[INCEPTION]
    for eps in scale.epsilons:
        for name, bench in benches.items():
            yield from _rows(name, bench, scale, eps)

    for eps, k in paper.CARLINI_WAGNER:
        if eps in scale.epsilons:
            job = names.row_job(INCEPTION, TARGETED, eps, "saif-cw")
            passes = scale.passes_of("saif")
            yield inception.attack(job, SAIF(loss="cw"), [_budget(k, eps)], passes, scale.images, "random")
            for goal in (UNTARGETED, TARGETED):
                job, budgets = names.row_job(INCEPTION, goal, eps, "frank-wolfe"), [_budget(None, eps)]
                yield inception.attack(
                    job, resolve("frank-wolfe"), budgets, passes, scale.images, _targets(goal)
                )

    def score(job: str, run: StoredRun) -> None:
        resnet.folder.save_measure(job, localise(run, resnet.data)[0].to_dict())

    # Each k has a run of its own, or the examples of the smaller would stand for the larger.
    for k in paper.LOCALISATION_KS if resnet.data.has_boxes else ():
        for method, goal in paper.LOCALISATION:
            if method != "tsaa-he":
                job, passes = names.localisation_job(goal, k, method), scale.passes_of(method)
                yield resnet.attack(
                    job,
                    _method(method),
                    [_budget(k, 255)],
                    passes,
                    scale.images,
                    _targets(goal),
                    partial(score, job),
                )
    yield from _target_classes(RESNET, resnet, scale)
    for method in paper.SECONDS:
        if method != "tsaa-he":
            budgets, passes = [names.TIMED_BUDGET], scale.passes_of(method)
            yield resnet.attack(
                names.time_job(method), _method(method), budgets, passes, protocol.timed_images
            )


def _rows(name: str, bench: Bench, scale: Scale, eps: int) -> Iterator[Job]:
    """The paper's own rows at one eps. TSAA is left out, since on ImageNet it takes GPU-days to train."""
    for goal in (UNTARGETED, TARGETED):
        for method in reversed(paper.SUCCESS[name, goal, eps]):
            if method == "saif" or (method != "tsaa-he" and eps in scale.baseline_epsilons):
                yield _row(name, bench, scale, goal, eps, method)


def _row(
    name: str, bench: Bench, scale: Scale, goal: Goal, eps: int, method: str,
    trained: Callable[[], Attack] | None = None,
) -> Job:  # fmt: skip
    budgets = [_budget(paper.ks(name, goal, eps)[column], eps) for column in scale.columns]
    job, passes = names.row_job(name, goal, eps, method), 1 if trained else scale.passes_of(method)
    return bench.attack(job, trained or _method(method), budgets, passes, scale.images, _targets(goal))


def _target_classes(name: str, bench: Bench, scale: Scale) -> Iterator[Job]:
    """The same few animals, sent towards a thing and towards another animal."""
    data = bench.data
    assert data.labels is not None
    animals = torch.isin(data.labels, torch.tensor(ANIMALS[name])) & (data.labels != TARGETS[name]["animate"])
    rows = animals.nonzero().squeeze(1)
    if len(rows):
        count = min(TARGET_IMAGES, scale.images, len(rows))
        few = data.select(
            rows[sample_across_classes(data.labels[rows], count, bench.common["seed"])].tolist()
        )
        # The path would lead `verify` to the whole data set.
        few.origin = replace(few.origin, path=None)
        small, budgets = replace(bench, data=few), [_budget(TARGET_K[name], 255)]
        for kind, target in TARGETS[name].items():
            yield small.attack(
                names.target_job(name, kind), SAIF(), budgets, scale.passes_of("saif"), None, target
            )


def _method(name: str) -> Attack:
    # The tables count successes, which refining does not change.
    return SAMOO(refine=0) if name == "sa-moo" else resolve(name)


def _budget(k: int | None, eps: int) -> Budget:
    return Budget(k, eps / LEVELS, "value")


def _targets(goal: Goal) -> str | None:
    return "random" if goal == TARGETED else None
