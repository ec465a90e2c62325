"""`fp.plan_saif`: the jobs behind the SAIF paper's tables and pictures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch

from fewpixels.attacks import SAIF, SAMOO, Attack, resolve
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.core.files import hash_of
from fewpixels.core.images import LEVELS
from fewpixels.data.dataset import ImageData
from fewpixels.data.loading import load_data
from fewpixels.data.readers import cifar
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.models.loading import load_model
from fewpixels.runs.analysis.localise import localise
from fewpixels.runs.run import StoredRun
from fewpixels.training.generator.train import train_generator
from fewpixels.workflows.papers.plan import Job, Plan
from fewpixels.workflows.papers.saif import protocols
from fewpixels.workflows.papers.saif import published as paper
from fewpixels.workflows.papers.saif.protocols import SAIFProtocol, Workload
from fewpixels.workflows.papers.saif.published import CIFAR, INCEPTION, RESNET, TARGETED, UNTARGETED
from fewpixels.workflows.papers.saif.tables import results
from fewpixels.workflows.papers.study import Study, Victim, data_paths, fingerprint, resolve_protocol

IMAGENET_MODELS = {RESNET: "timm:resnet50.tv_in1k", INCEPTION: "timm:inception_v3.tv_in1k"}
# The one generator among the baselines. It runs on CIFAR-10 alone: on ImageNet it takes GPU-days to train.
TSAA = "tsaa-he"
TARGETS_BY_GOAL = {UNTARGETED: None, TARGETED: "random"}
# Figure 4 sends a few animals towards a forklift and a tabby, or in CIFAR-10 towards a truck and a cat.
ANIMAL_CLASSES = {RESNET: range(398), CIFAR: range(2, 8)}
FIGURE_4_TARGETS = {RESNET: {"inanimate": 561, "animate": 281}, CIFAR: {"inanimate": 9, "animate": 3}}
FIGURE_4_K = {RESNET: 600, CIFAR: 30}
FIGURE_4_IMAGES = 4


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
    """Plan the SAIF paper's study on CIFAR-10, ImageNet or both: its Tables 1 to 8 and Figures 2 to 6.

    Args:
        data: The path of a CIFAR-10 folder, that of ImageNet validation images, or a list of both.
            Table 3 needs the ImageNet images as a CSV with boxes.
        out: The folder for models, runs, tables and pictures. It is new, empty, or holds this same study.
        protocol: How much to run: "quick" (minutes), "medium" (hours on a CPU) or "full" (the paper's).
        cifar_model: The CIFAR-10 classifier to attack. By default one is trained on the training batches.
        seed: For the training, the samples of images, the targets and the searches.
        device: "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one.
        progress: Whether to show the estimated cost and the progress on standard error.

    Returns:
        A plan that has written nothing yet. Call its `run()`, and again to resume.
    """
    protocol = resolve_protocol(protocol, protocols.PROTOCOLS)
    study = Study("saif", protocol, out, seed, device, progress)
    paths = data_paths(data)
    cifar_paths = [path for path in paths if _is_cifar(path)]
    imagenet_paths = [path for path in paths if path not in cifar_paths]
    if len(cifar_paths) > 1 or len(imagenet_paths) > 1:
        raise InputError(
            "Give one path for CIFAR-10, in its binary or Python batches, and one for ImageNet at most."
        )
    if cifar_model is not None and not cifar_paths:
        raise InputError("The model is for CIFAR-10, but the data holds none of its batches.")
    jobs: list[Job] = []
    if cifar_paths:
        jobs += _cifar_jobs(study, protocol, cifar_paths[0], cifar_model)
    if imagenet_paths:
        jobs += _imagenet_jobs(study, protocol, imagenet_paths[0])
    return study.plan(jobs, partial(results, study.folder, protocol))


def _is_cifar(path: Path) -> bool:
    if cifar.splits_in(path):
        return True
    may_be_batch = path.is_file() and path.suffix.lower() not in (".csv", ".tsv", ".txt", ".npz")
    return may_be_batch and cifar.is_batch(path)


def _cifar_jobs(study: Study, protocol: SAIFProtocol, path: Path, model: Model | None) -> Iterator[Job]:
    """Tables 7 and 8."""
    test = load_data(path, model)
    train = load_data(path, model, split="train") if "train" in cifar.splits_in(path) else None
    study.settings["CIFAR-10 data"] = fingerprint(test)
    if model is not None:
        with prepare(model, test[0][0][None], study.seed, study.device) as prepared:
            study.settings["CIFAR-10 model"] = hash_of(prepared.weights)
        victim = study.given_victim(model, test)
    elif train is not None:
        study.settings["CIFAR-10 model"] = protocol.classifier
        epochs = protocol.classifier_epochs
        victim, training = study.trained_victim(CIFAR, protocol.classifier, train, test, epochs=epochs)
        yield training
    else:
        raise InputError(f"{path} has no training batches to train a classifier on. Give a --model.")

    for eps in protocol.cifar.epsilons:
        yield from _published_rows(CIFAR, victim, protocol.cifar, eps)
    yield from _figure_4_jobs(CIFAR, victim, protocol.cifar)
    for eps in protocol.further_epsilons:
        for method in protocols.FURTHER_METHODS:
            if method != TSAA:
                yield _row_job(CIFAR, victim, protocol.cifar, UNTARGETED, eps, method)
        if train is not None:
            yield from _tsaa_jobs(victim, protocol, train, eps)


def _tsaa_jobs(victim: Victim, protocol: SAIFProtocol, train: ImageData, eps: int) -> Iterator[Job]:
    """One generator for each eps, as in the paper. It is trained for the largest k, and cut to the others."""
    out = victim.study.folder.model_path(f"{CIFAR}-{TSAA}-{eps}")
    budget = _budget(paper.ks(CIFAR, UNTARGETED, eps)[-1], eps)
    fit = partial(train_generator, out=out, architecture=protocol.generator, epochs=protocol.generator_epochs)

    @cache
    def generator() -> Attack:
        return fit(victim.model(), train, budget, method=TSAA, **victim.study.options)

    cost = victim.generator_cost(protocol.generator, len(train) * protocol.generator_epochs, gradients=1)
    yield Job(f"{CIFAR}/train/eps-{eps}/{TSAA}", out, cost, generator)
    yield _row_job(CIFAR, victim, protocol.cifar, UNTARGETED, eps, TSAA, generator)


def _imagenet_jobs(study: Study, protocol: SAIFProtocol, path: Path) -> Iterator[Job]:
    """Tables 1 to 6."""
    victims = {}
    for name, spec in IMAGENET_MODELS.items():
        model = load_model(spec)
        victims[name] = study.given_victim(model, load_data(path, model))
    resnet, workload = victims[RESNET], protocol.imagenet
    study.settings["ImageNet data"] = fingerprint(resnet.data)

    for eps, (name, victim) in product(workload.epsilons, victims.items()):
        yield from _published_rows(name, victim, workload, eps)
    yield from _ablation_jobs(victims[INCEPTION], workload)
    if resnet.data.has_boxes:
        yield from _localisation_jobs(resnet, workload)
    yield from _figure_4_jobs(RESNET, resnet, workload)
    for method in paper.SECONDS:
        if method != TSAA:
            name, budgets = protocols.timing_name(method), [protocols.TIMED_BUDGET]
            passes = workload.passes_of(method)
            yield resnet.attack_job(name, _attack(method), budgets, passes, protocol.timed_images)


def _published_rows(model: str, victim: Victim, workload: Workload, eps: int) -> Iterator[Job]:
    """The rows that the paper's tables of success have at one eps, SAIF's first."""
    for goal in (UNTARGETED, TARGETED):
        for method in reversed(paper.SUCCESS[model, goal, eps]):
            if method == "saif" or (method != TSAA and eps in workload.baseline_epsilons):
                yield _row_job(model, victim, workload, goal, eps, method)


def _row_job(
    model: str,
    victim: Victim,
    workload: Workload,
    goal: str,
    eps: int,
    method: str,
    generator: Callable[[], Attack] | None = None,
) -> Job:
    name, attack = protocols.row_name(model, goal, eps, method), generator or _attack(method)
    budgets = [_budget(paper.ks(model, goal, eps)[column], eps) for column in workload.columns]
    passes = 1 if generator else workload.passes_of(method)
    return victim.attack_job(name, attack, budgets, passes, workload.images, TARGETS_BY_GOAL[goal])


def _ablation_jobs(inception: Victim, workload: Workload) -> Iterator[Job]:
    """SAIF with the Carlini-Wagner loss, for Table 6, and with no limit on k, for Table 5."""
    attack_job = partial(inception.attack_job, passes=workload.passes_of("saif"), limit=workload.images)
    for eps, k in paper.CARLINI_WAGNER:
        if eps in workload.epsilons:
            name = protocols.row_name(INCEPTION, TARGETED, eps, "saif-cw")
            yield attack_job(name, SAIF(loss="cw"), [_budget(k, eps)], targets="random")
            for goal, targets in TARGETS_BY_GOAL.items():
                name = protocols.row_name(INCEPTION, goal, eps, "frank-wolfe")
                yield attack_job(name, resolve("frank-wolfe"), [_budget(None, eps)], targets=targets)


def _localisation_jobs(resnet: Victim, workload: Workload) -> Iterator[Job]:
    """Table 3. Each k has a run of its own, or the examples of the smaller would stand for the larger."""
    # A bad box should stop the study now, not after hours.
    for index in Selection(resnet.data, workload.images, resnet.study.seed).indices.tolist():
        if resnet.data.has_box(index):
            resnet.data.box_mask(index)

    def write_score(name: str, run: StoredRun) -> None:
        resnet.study.folder.write_measure(name, localise(run, resnet.data)[0].to_dict())

    for k, (method, goal) in product(paper.LOCALISATION_KS, paper.LOCALISATION):
        if method != TSAA:
            name = protocols.localisation_name(goal, k, method)
            yield resnet.attack_job(
                name,
                _attack(method),
                [_budget(k, 255)],
                workload.passes_of(method),
                workload.images,
                TARGETS_BY_GOAL[goal],
                afterwards=partial(write_score, name),
            )


def _figure_4_jobs(model: str, victim: Victim, workload: Workload) -> Iterator[Job]:
    """The same few animals, sent towards a thing and towards another animal."""
    labels, targets = victim.data.labels, FIGURE_4_TARGETS[model]
    assert labels is not None
    is_animal = torch.isin(labels, torch.tensor(ANIMAL_CLASSES[model]))
    rows = (is_animal & (labels != targets["animate"])).nonzero().squeeze(1)
    if not len(rows):
        return
    count = min(FIGURE_4_IMAGES, workload.images, len(rows))
    animals = victim.data.select(rows[sample_across_classes(labels[rows], count, victim.study.seed)].tolist())
    # With the path on record, `verify` would read the whole data set.
    animals.origin = replace(animals.origin, path=None)
    victim, budgets = replace(victim, data=animals), [_budget(FIGURE_4_K[model], 255)]
    for kind, target in targets.items():
        name = protocols.figure_4_name(model, kind)
        yield victim.attack_job(name, SAIF(), budgets, workload.passes_of("saif"), None, target)


def _attack(method: str) -> Attack:
    # The tables count successes, which refining does not change.
    return SAMOO(refine=0) if method == "sa-moo" else resolve(method)


def _budget(k: int | None, eps: int) -> Budget:
    """The paper counts values, and gives eps in grey levels."""
    return Budget(k, eps / LEVELS, "value")
