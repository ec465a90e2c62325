"""Fine-tuning a copy of the user's model against a budget, into a new model file."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.attacks import check_supported
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.budget import check_fit
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import hash_of
from fewpixels.core.judge import Judge
from fewpixels.core.progress import Bars
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.model import Model
from fewpixels.training.augmentation import augmentation_for, image_kind
from fewpixels.training.data import TrainingData
from fewpixels.training.hardening.adversaries import AttackAdversary
from fewpixels.training.hardening.config import HardeningConfig
from fewpixels.training.hardening.model_file import card_for, load_like, unwrap
from fewpixels.training.hardening.task import HardeningTask, is_correct
from fewpixels.training.loop import Schedule, fit
from fewpixels.training.output import locked_output
from fewpixels.voting.model import votings_in

# The default length: so many images in all, within these bounds.
IMAGES_SEEN = 60_000
MIN_EPOCHS, MAX_EPOCHS = 3, 50
# Learning rates. A white pixel is an outlier in a dark chip, and a small network must change much to ignore
# it. One for photos knows more than its data can teach it again, and a large one was probably pretrained.
CHIP_RATE, PHOTO_RATE, LARGE_NETWORK_RATE = 1e-2, 2e-3, 2e-4
LARGE_NETWORK_WEIGHTS = 5_000_000


def check_hardenable(model: Any, path: Path) -> None:
    network = unwrap(model)
    if votings_in(network):
        raise InputError(
            "A certified model cannot be hardened, since votes have no gradient. Train it for a larger k."
        )
    is_graph = getattr(model, "declared", False) or isinstance(network, torch.jit.ScriptModule)
    if is_graph or not isinstance(network, nn.Module) or not list(network.parameters()):
        raise InputError(
            "Hardening needs the network as Python code with weights: a name, file.py:function or an "
            "nn.Module. ONNX, TorchScript and exported files cannot be trained; harden their source."
        )
    if not all(isinstance(value, Tensor) for value in network.state_dict().values()):
        raise InputError("The model's state holds more than tensors, which a safetensors file cannot store.")
    sources = (model.source.spec, model.source.weights) if isinstance(model, Model) else ()
    files = [Checkpoint.named(source, trust=False).path for source in sources if source]
    if path.exists() and any(file.exists() and path.samefile(file) for file in files):
        raise InputError(f"{path} is the original model, which is never overwritten. Choose another file.")


def schedule_for(
    model: nn.Module,
    data: TrainingData,
    epochs: int | None,
    batch_size: int,
    learning_rate: float | None,
    augment: str | None,
) -> Schedule:
    """With a default for each setting that is None."""
    if epochs is None:
        epochs = min(max(round(IMAGES_SEEN / len(data)), MIN_EPOCHS), MAX_EPOCHS)
    if learning_rate is None:
        # Without batch norm, the rate for chips may diverge.
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
        learning_rate = CHIP_RATE if has_batch_norm and image_kind(data) == "chips" else PHOTO_RATE
        if sum(weight.numel() for weight in model.parameters()) >= LARGE_NETWORK_WEIGHTS:
            learning_rate = LARGE_NETWORK_RATE
    augmentation = augmentation_for(augment, data)
    return Schedule(epochs, batch_size, learning_rate, augmentation, data.seed, weight_decay=0.05)


def fine_tune(
    original: nn.Module,
    data: TrainingData,
    validation_rows: Tensor,
    config: HardeningConfig,
    schedule: Schedule,
    path: Path,
    device: str | torch.device | None,
    allow_low_accuracy: bool,
    bars: Bars,
) -> tuple[Model, float]:
    """Returns the hardened model, and the original's clean accuracy on the validation rows."""
    with as_input_error("The model cannot be copied"):
        model = copy.deepcopy(original if isinstance(original, Model) else unwrap(original))
        model.float().requires_grad_().eval()
        if isinstance(model, Model):
            model.network = unwrap(model)
    with prepare(model, data.probe(), schedule.seed, device) as prepared:
        _check_independent_copy(prepared, original)
        data.require_labels()
        if not prepared.health.has_gradients:
            raise InputError("The model gives no gradients, so it cannot be trained.")
        data.check_attackable(prepared, config.budget, allow_low_accuracy)
        check_fit([config.budget], data.shape)
        if isinstance(adversary := config.adversary(), AttackAdversary):
            check_supported(adversary.attack, config.budget, data.shape, targeted=False)
        card, original_hash = card_for(model, prepared, data), hash_of(prepared.weights)
        code_hashes = [] if card.architecture else [prepared.operations(), getattr(original, "code", None)]
        accuracy = float(is_correct(prepared, data.batches(validation_rows, prepared.device)).float().mean())
    # Training changes the weights on purpose, so they are not put back even if the model adapts by itself.
    classifier = replace(prepared.health.classifier, after_call=lambda: None)
    judge = Judge(classifier.scores, prepared.judge.random)
    prepared = replace(prepared, health=replace(prepared.health, classifier=classifier), judge=judge)

    settings = config.record()
    depends_on = [original_hash, repr(config.method), settings, data.identity, validation_rows.tolist()]
    with locked_output(path, card, schedule, *depends_on, *code_hashes) as output:
        if not output.is_finished():
            task = HardeningTask(prepared, config, schedule.epochs)
            record = fit(task, data, validation_rows, schedule, prepared.device, output, bars)
            record |= {"hardening": settings, "precision": task.precision, "original_sha256": original_hash}
            sample = next(data.batches(validation_rows, prepared.device)).images

            def reloaded_scores(file: Path) -> Tensor:
                reloaded = load_like(original, file).to(prepared.device).float()
                return replace(classifier, model=reloaded).scores(sample)

            network = unwrap(task.network)
            output.save_model(network, record, lambda: classifier.scores(sample), reloaded_scores)
    return load_like(original, path), accuracy


def _check_independent_copy(prepared: PreparedModel, original: nn.Module) -> None:
    """A deep copy keeps a lambda or a hook as it is, and so may still call the original's layers."""
    addresses = {weight.data_ptr() for weight in original.parameters() if weight.numel()}
    if any(weight.data_ptr() in addresses for weight in prepared.weights):
        raise InputError(
            "A copy of the model still calls the original's layers, probably through a lambda or a hook, "
            "so it cannot be trained. Call the layers from forward."
        )
