"""`fp.train_generator`."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.attacks import TRAINED, Trained, TSAAHe, load_generator
from fewpixels.attacks.common.patches import refuse_patches
from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.optimise.recipes import optimise, recipes_for
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.errors import InputError, notes, whole_number
from fewpixels.core.files import hash_of
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.core.progress import Bars
from fewpixels.models.generators import build_generator
from fewpixels.models.model_file import Card
from fewpixels.training import distributed
from fewpixels.training.augmentation import augmentation_for
from fewpixels.training.data import TrainingData
from fewpixels.training.generator.fsaa_loss import FSAATask
from fewpixels.training.generator.loss_weights import LossWeightScheduler, Weights
from fewpixels.training.generator.task import GeneratorTask
from fewpixels.training.generator.tsaa_loss import TSAATask
from fewpixels.training.loop import Schedule, fit, kept_metrics
from fewpixels.training.output import Output, locked_output, output_path

DEFAULT_BUDGET = Budget(7)
FOOLING_RATE = 0.95
# The default length: so many images in all, within so many epochs.
IMAGES_SEEN, MAX_EPOCHS = 55_000, 100
LEARNING_RATE, PAPER_LEARNING_RATE = 3e-3, 1e-3
THRESHOLD = 0.5
CLEAN_ACCURACY_SAMPLE = 500
# A generator is weak if the model keeps more than this share of its clean accuracy.
WEAK_ABOVE = 0.9
# Wider shifts would blur the positions that the generator has to learn.
MAX_SHIFT = 0.02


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
    batch_size: int = 16,
    learning_rate: float | None = None,
    augment: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    allow_low_accuracy: bool = False,
    progress: bool = True,
) -> Trained:
    """Train a generator that makes a sparse adversarial example in one step, from the image alone.

    Args:
        model: The classifier to fool. It must give gradients, and is left unchanged.
        data: Images, in any form that `fp.evaluate` takes. Unlabelled ones take the model's predictions.
        budget: What the generator may change; 7 pixels by default.
        out: The model file to write. Repeat the call to resume. Any other file there is refused.
        method: "fsaa", or "tsaa-he" for He et al.'s loss on the same networks.
        architecture: "compact"; "paper", the FSAA paper's network and loss; or "fixed", one pattern for all.
        region: Where changes may fall, as for `fp.evaluate`. Give the same there.
        fooling_rate: Once this share of the training images is fooled, the changes are made fainter.
            The default is 0.95.
        attack_weight: Lambda 1 of the paper's equation 2.
        amplitude_weight: Lambda 2. By default it adapts to hold `fooling_rate`. 0 is the paper's ablation.
        sparsity_weight: Lambda 3, which by default adapts too. 0 with `k=None` is the paper's ablation.
        threshold: The paper's gamma, 0.5. The compact generator uses all k units unless this or
            a `sparsity_weight` above 0 is given.
        epochs: Passes over the training images. By default, enough for 55,000 images, but at most 100.
        batch_size: Images in a step.
        learning_rate: The peak rate of AdamW; 0.003 by default, or 0.001 for the paper's network.
        augment: "chips", "photos" or "none", as for `fp.train_classifier`. Shifts are held to 2%.
        limit: Use a sample of so many images, across all classes.
        seed: Decides the first weights, the sample, the holdout, the order and the augmentation.
        device: Where to train; by default where the model is. "auto" takes a GPU if there is one.
        allow_low_accuracy: Go on even if the model's clean accuracy is near chance.
        progress: Show progress and each epoch's held-out figures on standard error.

    Returns:
        A `method` for `fp.attack` and `fp.evaluate`, with this model or another. Its `record` holds the
        settings, and each epoch's figures on the held-out tenth of `data`.
    """
    check_budget(budget)
    refuse_patches(method, budget)
    if method not in TRAINED:
        raise InputError(f"There is no generator method named {method!r}. They are {' and '.join(TRAINED)}.")
    attack_class = TRAINED[method]
    if attack_class is TSAAHe and (amplitude_weight is not None or fooling_rate != FOOLING_RATE):
        raise InputError(
            "tsaa-he has no amplitude term, so it takes no amplitude weight and no fooling rate."
        )
    device = distributed.initialise(device)
    path, seed = output_path(out), whole_number("seed", seed, 0)
    weights = Weights(attack_weight, amplitude_weight, sparsity_weight, fooling_rate)
    paper = architecture == "paper"
    if learning_rate is None:
        learning_rate = PAPER_LEARNING_RATE if paper else LEARNING_RATE
    if threshold is None and (paper or budget.k is None or sparsity_weight or attack_class is TSAAHe):
        threshold = THRESHOLD
    rule = attack_class.rule_kind(budget, threshold)

    with Bars(progress and distributed.is_main_process()) as bars:
        images = TrainingData(data, limit, seed, bars, region, model)
        if epochs is None:
            epochs = min(MAX_EPOCHS, math.ceil(IMAGES_SEEN / len(images)))
        augmentation = augmentation_for(augment, images)
        augmentation = replace(augmentation, shift=min(augmentation.shift, MAX_SHIFT))
        schedule = Schedule(epochs, batch_size, learning_rate, augmentation, seed, weight_decay=0.01)
        with prepare(model, images.probe(), seed, device) as prepared:
            if not prepared.health.searched.has_gradients:
                raise InputError(
                    "A generator learns from the model's gradients, and this model gives none. Train it "
                    "against a similar model that does, and then use it on this one."
                )
            images.check_attackable(prepared, budget, allow_low_accuracy)
            if not images.labelled:
                images.labels = _predictions(prepared, images, torch.arange(len(images))).clamp(min=0)
            files = images.selection.files
            card = Card(
                kind="generator",
                architecture=architecture,
                shape=images.shape,
                outputs=prepared.classes,
                classes=None if files is None else files.classes,
                preprocessing=Preprocessing() if files is None else files.origin.preprocessing,
                settings={"budget": asdict(budget), "threshold": threshold, "method": method},
                training={},
            )
            hashes = hash_of(prepared.weights), prepared.operations(), getattr(model, "code", None)
            # With no weights to hash, a function is known by what it predicts.
            predictions = prepared.judge.predict(prepared.health.probe).tolist()
            with locked_output(path, card, schedule, weights, hashes, predictions, images.identity) as output:
                if not output.is_finished():
                    _train(prepared, images, rule, weights, schedule, output, bars)
    generator = attack_class(path)
    record = generator.record
    weak = kept_metrics(record)["accuracy"] > WEAK_ABOVE * record["held_out_clean_accuracy"]
    if weak and distributed.is_main_process():
        notes.warning(
            "fewpixels: The generator fools few held-out images. That does not show that the model is "
            "robust: train for longer or with a larger k, and try the attack 'auto'."
        )
    return generator


def _train(
    prepared: PreparedModel,
    data: TrainingData,
    rule: Rule,
    weights: Weights,
    schedule: Schedule,
    output: Output,
    bars: Bars,
) -> None:
    card = output.card
    network = build_generator(card.architecture, card.shape, card.outputs, rule.budget)
    if prepared.device.type != "mps":
        network.to(memory_format=torch.channels_last)
    classifier = optimise(prepared.health, recipes_for(prepared.health, "auto")).classifier
    rows, holdout = data.split()
    training_accuracy = _accuracy(prepared, data, rows[:: math.ceil(len(rows) / CLEAN_ACCURACY_SAMPLE)])
    holdout_accuracy = _accuracy(prepared, data, holdout)
    bars.say(f"Held-out accuracy when clean: {holdout_accuracy:.1%}")
    task: GeneratorTask
    if card.settings["method"] == TSAAHe.method:
        task = TSAATask(network, classifier, rule, weights)
    else:
        scheduler = LossWeightScheduler(weights, rule.budget.k is not None, training_accuracy)
        task = FSAATask(network, classifier, rule, scheduler, ssim_term=card.architecture != "paper")

    record = fit(task, data, holdout, schedule, prepared.device, output, bars)
    if not kept_metrics(record)["merit"]:
        output.checkpoint.unlink(missing_ok=True)
        raise InputError(
            "The generator changed next to nothing after every epoch, so it was not saved. "
            "Leave the loss weights to adapt, or train for longer."
        )
    record |= asdict(weights) | {
        "model_sha256": hash_of(prepared.weights),
        "region": data.region_identity,
        "held_out_clean_accuracy": holdout_accuracy,
    }
    if isinstance(task, FSAATask):
        record["collapses"] = int(task.scheduler.collapses)
    sample = next(data.batches(holdout, prepared.device)).images

    def outputs(generator: nn.Module) -> Tensor:
        maps = generator.to(sample.device)(sample)
        return torch.cat([maps.amplitude.flatten(1), maps.scores.flatten(1)], 1)

    output.save_model(
        network, record, lambda: outputs(network), lambda file: outputs(load_generator(file).network)
    )


def _predictions(prepared: PreparedModel, data: TrainingData, rows: Tensor) -> Tensor:
    batches = data.batches(rows, prepared.device)
    return torch.cat([prepared.judge.predict(batch.images) for batch in batches]).cpu()


def _accuracy(prepared: PreparedModel, data: TrainingData, rows: Tensor) -> float:
    return int((_predictions(prepared, data, rows) == data.labels[rows]).sum()) / len(rows)
