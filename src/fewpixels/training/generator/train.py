"""`fp.train_generator`."""

import logging
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.attacks import TRAINED, Trained, TSAAHe, load_generator
from fewpixels.attacks.fsaa import Rule
from fewpixels.checks.labels import check_labels
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.optimise.recipes import optimise, recipes_for
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.files import hash_of
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.core.progress import Bars
from fewpixels.models.generators import build_generator
from fewpixels.models.model_file import Card, check_dimensions
from fewpixels.training import distributed
from fewpixels.training.augmentation import augmentation_for
from fewpixels.training.examples import Examples
from fewpixels.training.generator.fsaa_loss import Fooling
from fewpixels.training.generator.loss_weights import LossWeightScheduler, Weights
from fewpixels.training.generator.task import GeneratorTask
from fewpixels.training.generator.tsaa_loss import Quantising
from fewpixels.training.loop import Schedule, fit
from fewpixels.training.output import Output, claimed, output_path

DEFAULT_BUDGET = Budget(7)
FOOLING_RATE = 0.95
# The default length: so many images in all, within so many epochs.
IMAGES_SEEN, MOST_EPOCHS = 55_000, 100
BATCH_SIZE, LEARNING_RATE, PAPER_LEARNING_RATE, WEIGHT_DECAY = 16, 3e-3, 1e-3, 0.01
THRESHOLD = 0.5
CLEAN_SAMPLE = 500
# The share of its clean accuracy that a model keeps against a weak generator.
WEAK_ABOVE = 0.9
# Wider shifts would blur the positions that the generator has to learn.
MOST_SHIFT = 0.02


@torch.inference_mode(False)
def train_generator(
    model: Model,
    data: Any,
    budget: Budget = DEFAULT_BUDGET,
    *,
    out: str | Path,
    method: str = "fsaa",
    architecture: str = "compact",
    region: Any = None,
    fooling_rate: float = FOOLING_RATE,
    attack_weight: float = 1.0,
    amplitude_weight: float | None = None,
    sparsity_weight: float | None = None,
    threshold: float | None = None,
    epochs: int | None = None,
    batch_size: int = BATCH_SIZE,
    learning_rate: float | None = None,
    augment: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    allow_low_accuracy: bool = False,
    progress: bool = True,
) -> Trained:
    """Train a generator against `model`, and write it to `out`. Repeat the call to resume.

    The result is a `method` for `fp.attack` and `fp.evaluate`, with this model or another.

    Args:
        method: "fsaa", or "tsaa-he" for He et al.'s loss on the same networks.
        architecture: "compact"; "paper", the FSAA paper's network and loss; or "fixed", one pattern for all.
        fooling_rate: Once this share of the training images is fooled, the changes are made fainter.
        amplitude_weight, sparsity_weight: Fixed weights in place of steered ones; 0 is the paper's ablation.
        threshold: The paper's gamma, 0.5. The compact generator uses all k units unless this or
            a `sparsity_weight` above 0 is given.
    """
    check_budget(budget)
    if method not in TRAINED:
        raise InputError(f"There is no generator method named {method!r}. They are {' and '.join(TRAINED)}.")
    kind = TRAINED[method]
    if kind is TSAAHe and (amplitude_weight is not None or fooling_rate != FOOLING_RATE):
        raise InputError(
            "tsaa-he has no amplitude term, so it takes no amplitude weight and no fooling rate."
        )
    device = distributed.join(device)
    path, seed, paper = output_path(out), whole_number("seed", seed, 0), architecture == "paper"
    weights = Weights(attack_weight, amplitude_weight, sparsity_weight, fooling_rate)
    usual_rate = PAPER_LEARNING_RATE if paper else LEARNING_RATE
    gated = paper or budget.k is None or bool(sparsity_weight) or kind is TSAAHe
    rule = kind.rule_kind(budget, THRESHOLD if threshold is None and gated else threshold)

    with Bars(progress and distributed.leads()) as bars:
        examples = Examples(data, limit, seed, bars, region, model)
        augmentation = augmentation_for(augment, examples)
        schedule = Schedule(
            epochs=min(MOST_EPOCHS, math.ceil(IMAGES_SEEN / len(examples))) if epochs is None else epochs,
            batch_size=batch_size,
            learning_rate=usual_rate if learning_rate is None else learning_rate,
            augmentation=replace(augmentation, shift=min(augmentation.shift, MOST_SHIFT)),
            seed=seed,
            weight_decay=WEIGHT_DECAY,
        )
        probe = examples.batch(torch.arange(min(PROBE_IMAGES, len(examples))), torch.device("cpu")).images
        with prepare(model, probe, seed, device) as prepared:
            _check_trainable(prepared, examples, budget, allow_low_accuracy)
            files = examples.selection.files
            card = Card(
                kind="generator",
                architecture=architecture,
                shape=examples.shape,
                outputs=prepared.classes,
                classes=None if files is None else files.classes,
                preprocessing=Preprocessing() if files is None else files.origin.preprocessing,
                settings={"budget": asdict(budget), "threshold": rule.threshold, "method": method},
                training={},
            )
            target = hash_of(prepared.weights), prepared.operations(), getattr(model, "code", None)
            # With no weights to hash, a function is known by what it predicts.
            predictions = prepared.judge.predict(prepared.health.probe).tolist()
            with claimed(path, card, schedule, weights, target, predictions, examples.identity) as output:
                if not output.finished(card.kind):
                    _train(prepared, examples, card, rule, weights, schedule, output, bars)
    return _announced(kind(path)) if distributed.leads() else kind(path)


def _train(
    prepared: PreparedModel,
    examples: Examples,
    card: Card,
    rule: Rule,
    weights: Weights,
    schedule: Schedule,
    output: Output,
    bars: Bars,
) -> None:
    network = build_generator(card.architecture, card.shape, card.outputs, rule.budget)
    if prepared.device.type != "mps":
        network.to(memory_format=torch.channels_last)
    classifier = optimise(prepared.health, recipes_for(prepared.health, "auto")).classifier
    rows, held_out = examples.split(schedule.seed)
    sample = rows[:: math.ceil(len(rows) / CLEAN_SAMPLE)]
    usual, clean = (_clean_accuracy(prepared, examples, each) for each in (sample, held_out))
    bars.say(f"Held-out accuracy when clean: {clean:.1%}")
    task: GeneratorTask
    if card.settings["method"] == TSAAHe.method:
        task = Quantising(network, classifier, rule, weights.attack_weight, weights.sparsity_weight)
    else:
        steering = LossWeightScheduler(weights, rule.budget.k is not None, usual)
        task = Fooling(network, classifier, rule, steering, footprint=card.architecture != "paper")
    record = fit(task, examples, schedule, prepared.device, output, bars)
    if not record.history[record.kept_epoch - 1]["merit"]:
        output.checkpoint.unlink(missing_ok=True)
        raise InputError(
            "The generator changed next to nothing after every epoch, so it was not saved. "
            "Leave the loss weights to be steered, or train for longer."
        )
    training = {
        **asdict(schedule),
        **asdict(weights),
        "model_sha256": hash_of(prepared.weights),
        "region": examples.regions and examples.regions.identity,
        "images": len(examples),
        "seconds": round(record.seconds, 1),
        **task.remarks(),
        "kept_epoch": record.kept_epoch,
        "held_out_clean_accuracy": clean,
        "held_out": record.history,
    }
    images = next(iter(examples.batches(held_out, prepared.device))).images

    def outputs(generator: nn.Module) -> Tensor:
        maps = generator.to(images.device)(images.float())
        return torch.cat([maps.amplitude.flatten(1), maps.scores.flatten(1)], 1)

    output.finish(
        replace(card, training=training),
        network,
        lambda: outputs(network),
        lambda file: outputs(load_generator(file).network),
    )


def _announced(generator: Trained) -> Trained:
    record = generator.record
    if (
        record["held_out"][record["kept_epoch"] - 1]["accuracy"]
        > WEAK_ABOVE * record["held_out_clean_accuracy"]
    ):
        logging.getLogger("fewpixels.training").warning(
            "fewpixels: The generator fools few held-out images. That does not show that the model is "
            "robust: train for longer or with a larger k, and try the attack 'auto'."
        )
    return generator


def _clean_accuracy(prepared: PreparedModel, examples: Examples, rows: Tensor) -> float:
    batches = examples.batches(rows, prepared.device)
    return sum(int((prepared.judge.predict(batch.images) == batch.labels).sum()) for batch in batches) / len(
        rows
    )


def _check_trainable(
    prepared: PreparedModel, examples: Examples, budget: Budget, allow_low_accuracy: bool
) -> None:
    """Also gives unlabelled images the model's own predictions."""
    check_dimensions(examples.shape, prepared.classes)
    if not prepared.health.searched.has_gradients:
        raise InputError(
            "A generator learns from the model's gradients, and this model gives none. Train it against a "
            "similar model that does, and then use it on this one."
        )
    check_labels(
        prepared, examples.selection, examples.labels if examples.labelled else None, allow_low_accuracy
    )
    rows = torch.arange(len(examples))
    boxes = (budget.box(batch.images, batch.region) for batch in examples.batches(rows, torch.device("cpu")))
    if not any((lower < upper).any() for lower, upper in boxes):
        raise InputError(
            "The budget allows no change at all. Check the region, and that eps is at least 1/255."
        )
    if not examples.labelled:
        guesses = [prepared.judge.predict(batch.images) for batch in examples.batches(rows, prepared.device)]
        examples.labels = torch.cat(guesses).clamp(min=0).cpu()
