"""Fine-tuning the user's own model against a budget, into a new model file."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.attacks import Trained, check_supported
from fewpixels.checks.labels import check_labels
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.files import hash_of
from fewpixels.core.judge import Judge
from fewpixels.core.progress import Bars
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.model import Model
from fewpixels.models.model_file import check_dimensions
from fewpixels.training.augmentation import augmentation_for, usual_kind
from fewpixels.training.examples import Examples
from fewpixels.training.hardening.config import HardeningConfig
from fewpixels.training.hardening.model_file import bare, card_for, loaded_like
from fewpixels.training.hardening.task import Hardening, rightly_classified
from fewpixels.training.loop import Schedule, fit
from fewpixels.training.output import claimed

BATCH_SIZE = 32
WEIGHT_DECAY = 0.05
IMAGES_SEEN, LEAST_EPOCHS, MOST_EPOCHS = 60_000, 3, 50
# A white pixel is an outlier in a dark chip, and a small network must change much to ignore it. One for
# photos knows more than its data can teach it again, and a large one was probably pretrained.
CHIP_RATE, PHOTO_RATE, LARGE_RATE, LARGE_FROM_WEIGHTS = 1e-2, 2e-3, 2e-4, 5_000_000
MOST_ACCURACY_LOST = 0.15
WHAT_TO_TRY = "Try more epochs, a lower learning rate or a smaller k."


def check_hardenable(model: Any, path: Path) -> None:
    network = bare(model)
    graph = getattr(model, "declared", False) or isinstance(network, torch.jit.ScriptModule)
    if graph or not isinstance(network, nn.Module) or not list(network.parameters()):
        raise InputError(
            "Hardening needs the network as Python code with weights: a name, file.py:function or an "
            "nn.Module. ONNX, TorchScript and exported files cannot be trained; harden their source."
        )
    if not all(isinstance(each, Tensor) for each in network.state_dict().values()):
        raise InputError("The model's state holds more than tensors, which a safetensors file cannot store.")
    sources = (model.source.spec, model.source.weights) if isinstance(model, Model) else ()
    files = [Checkpoint.named(each, trust=False).path for each in sources if each]
    if path.exists() and any(each.exists() and path.samefile(each) for each in files):
        raise InputError(f"{path} is the original model, which is never overwritten. Choose another file.")


def fine_tune(
    model: nn.Module,
    examples: Examples,
    checked: Tensor,
    path: Path,
    regimen: HardeningConfig,
    bars: Bars,
    *,
    epochs: int | None,
    batch_size: int,
    learning_rate: float | None,
    augment: str | None,
    seed: int,
    device: str | torch.device | None,
    allow_low_accuracy: bool,
) -> tuple[Model, list[str]]:
    """The hardened model, and any warning about it. `checked` are the held-out rows that choose the epoch."""
    with blamed_on("The model cannot be copied"):
        own = (
            copy.deepcopy(model if isinstance(model, Model) else bare(model)).float().requires_grad_().eval()
        )
        if isinstance(own, Model):
            own.network = bare(own)
    schedule = Schedule(
        min(max(round(IMAGES_SEEN / len(examples)), LEAST_EPOCHS), MOST_EPOCHS) if epochs is None else epochs,
        batch_size,
        _usual_rate(own, examples) if learning_rate is None else learning_rate,
        augmentation_for(augment, examples),
        seed,
        weight_decay=WEIGHT_DECAY,
    )
    probe = examples.batch(torch.arange(min(PROBE_IMAGES, len(examples))), torch.device("cpu")).images
    with prepare(own, probe, seed, device) as prepared:
        _check_copy(prepared, model)
        _check(prepared, examples, regimen, allow_low_accuracy)
        card, start = card_for(own, prepared, examples), hash_of(prepared.weights)
        code = [] if card.architecture else [prepared.operations(), getattr(model, "code", None)]
        accuracy = float(
            rightly_classified(prepared, examples.batches(checked, prepared.device)).float().mean()
        )
    # Training changes the weights on purpose, so they are not put back even if the model adapts by itself.
    classifier = replace(prepared.health.classifier, after_call=lambda: None)
    health, judge = (
        replace(prepared.health, classifier=classifier),
        Judge(classifier.scores, prepared.judge.random),
    )
    prepared, settings = replace(prepared, health=health, judge=judge), regimen.record()
    with claimed(
        path,
        card,
        schedule,
        start,
        repr(regimen.method),
        settings,
        examples.identity,
        checked.tolist(),
        *code,
    ) as output:
        if not output.finished(card.kind):
            task = Hardening(prepared, regimen, schedule.epochs)
            record = fit(task, examples, schedule, prepared.device, output, bars, checked)
            training = {
                **asdict(schedule),
                "hardening": settings,
                "precision": task.precision,
                "original_sha256": start,
                "images": len(examples),
                "seconds": round(record.seconds, 1),
                "kept_epoch": record.kept_epoch,
                "held_out": record.history,
            }
            images = next(iter(examples.batches(checked, prepared.device))).images
            output.finish(
                replace(card, training=training),
                bare(task.network),
                lambda: classifier.scores(images),
                lambda file: replace(
                    classifier, model=loaded_like(model, file).to(prepared.device).float()
                ).scores(images),
            )
    hardened = loaded_like(model, path)
    return hardened, _lost_accuracy(accuracy, hardened.record or {})


def _lost_accuracy(before: float, record: dict[str, Any]) -> list[str]:
    after = record["held_out"][record["kept_epoch"] - 1]["accuracy"]
    if before - after <= MOST_ACCURACY_LOST:
        return []
    return [
        f"Hardening took clean accuracy on held-out images from {before:.0%} to {after:.0%}. {WHAT_TO_TRY}"
    ]


def _usual_rate(model: nn.Module, examples: Examples) -> float:
    if sum(weight.numel() for weight in model.parameters()) >= LARGE_FROM_WEIGHTS:
        return LARGE_RATE
    # Without batch norm, so high a rate may diverge.
    normalised = any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
    return CHIP_RATE if normalised and usual_kind(examples) == "chips" else PHOTO_RATE


def _check(
    prepared: PreparedModel, examples: Examples, regimen: HardeningConfig, allow_low_accuracy: bool
) -> None:
    if not examples.labelled:
        raise InputError("The images have no labels. Put them in class folders, or list them in a CSV.")
    if not prepared.health.has_gradients:
        raise InputError("The model gives no gradients, so it cannot be trained.")
    check_dimensions(examples.shape, prepared.classes)
    check_labels(prepared, examples.selection, examples.labels, allow_low_accuracy)
    if isinstance(regimen.method, Trained):
        check_supported(regimen.method, examples.shape, targeted=False)
    lower, upper = regimen.budget.box(prepared.health.probe[:1])
    if not (lower < upper).any():
        raise InputError("The budget allows no change at all. Check that eps is at least 1/255.")


def _check_copy(prepared: PreparedModel, original: nn.Module) -> None:
    """A deep copy keeps a lambda or a hook as it is, and so may still call the original's layers."""
    addresses = {each.data_ptr() for each in original.parameters() if each.numel()}
    if any(each.data_ptr() in addresses for each in prepared.weights):
        raise InputError(
            "A copy of the model still calls the original's layers, probably through a lambda or a hook, "
            "so it cannot be trained. Call the layers from forward."
        )
