"""`fp.train_classifier`."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.classifier.identity import hash_of_operations
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.outputs import scores_in
from fewpixels.classifier.prepared import classes_on, usable_device
from fewpixels.core.batch import Batch
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import hash_of
from fewpixels.core.preprocessing import Size
from fewpixels.core.progress import Bars
from fewpixels.data.class_lists import Classes
from fewpixels.data.dataset import for_training
from fewpixels.models.architectures import build, canonical_architecture
from fewpixels.models.code import absolute_spec, from_function
from fewpixels.models.loading import load_model, runs_code
from fewpixels.models.model import Model, ModelSource, Network
from fewpixels.models.model_file import Card
from fewpixels.training import distributed, loop
from fewpixels.training.augmentation import augmentation_for
from fewpixels.training.classifier.card import card_for, class_names, with_input_size
from fewpixels.training.classifier.confusion import count_pairs
from fewpixels.training.data import TrainingData
from fewpixels.training.output import locked_output, output_path
from fewpixels.training.precision import mixed_precision


@dataclass(frozen=True)
class _Defaults:
    epochs: int = 30
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    augment: str | None = None


FROM_SCRATCH = _Defaults()
PRETRAINED = _Defaults(learning_rate=5e-4)
PAPER = _Defaults(epochs=50, learning_rate=1e-3, weight_decay=0.0, label_smoothing=0.0, augment="none")


@torch.inference_mode(False)
def train_classifier(
    architecture: str,
    data: Any,
    out: str | Path,
    *,
    epochs: int | None = None,
    batch_size: int = 32,
    learning_rate: float | None = None,
    augment: str | None = None,
    paper: bool = False,
    pretrained: bool = False,
    bfloat16: bool = False,
    size: Size | None = None,
    fit: str | None = None,
    classes: Classes | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> Model:
    """Train a classifier on nine tenths of `data`, and keep the epoch that is most accurate on the rest.

    Args:
        architecture: chip, densenet121, googlenet, inception_v3, resnet50, shufflenet, vgg16, timm:NAME,
            torchvision:NAME or file.py:function.
        data: Labelled images: from `fp.load_data`, any Dataset of (image, label), or a pair (images, labels).
        out: The model file to write. Repeat the call to resume. Any other file there is refused.
        epochs: Passes over the training images; 30 by default.
        batch_size: Images in a step.
        learning_rate: The peak rate of AdamW; 0.003 by default, or 0.0005 if pretrained.
        augment: "chips", "photos" or "none". By default, colour images are photos and the rest are chips.
        paper: Use the FSAA paper's recipe: resize to 128, 50 epochs at a constant 0.001, no augmentation.
        pretrained: Start from timm's published weights. A name with a tag, as resnet18.tv_in1k, implies it.
        bfloat16: Train in mixed precision, which speeds up large networks on a device that has it.
        size: The input's side, or (height, width), for data from `fp.load_data`. By default, chips are
            cropped to the smallest, and photos of mixed sizes are scaled and cropped to 224.
        fit: How such data is brought to that size: resize, crop, resize-crop or resize-crop:FRACTION.
        classes: Names for the class numbers of data that has none.
        limit: Use a sample of so many images, across all classes.
        seed: Decides the first weights, the sample, the holdout, the order and the augmentation.
        device: Where to train. "auto" takes a GPU if there is one.
        progress: Show progress and each epoch's accuracy on standard error.

    Returns:
        The classifier, loaded from `out`. Its `record` holds the settings and the held-out accuracy.
    """
    device = distributed.initialise(device)
    path, train_device = output_path(out), usable_device(device)
    if not isinstance(architecture, str):
        raise InputError(
            f"The architecture is a name or file.py:function, not {type(architecture).__name__}."
        )
    name = None if runs_code(architecture) else canonical_architecture(architecture)
    pretrained = pretrained or (name is not None and "." in name)
    defaults = PRETRAINED if pretrained else FROM_SCRATCH
    if paper:
        defaults = PAPER
    data = with_input_size(for_training(data), size, fit, paper)

    with Bars(progress and distributed.is_main_process()) as bars:
        images = TrainingData(data, limit, seed, bars)
        card = card_for(name, images, class_names(data, classes))
        schedule = loop.Schedule(
            epochs=defaults.epochs if epochs is None else epochs,
            batch_size=batch_size,
            learning_rate=defaults.learning_rate if learning_rate is None else learning_rate,
            augmentation=augmentation_for(augment or defaults.augment, images),
            seed=seed,
            anneal=not paper,
            weight_decay=defaults.weight_decay,
        )
        with seeded(schedule.seed, torch.device("cpu")):
            network, code_hash = _build_network(architecture, card, pretrained)
        if device == "auto" and name is None and not _runs_on(network, card.shape, train_device):
            train_device = torch.device("cpu")
        steps = card.preprocessing
        scale = f", scale {steps.scale}" if steps.scale else ""
        bars.say(f"{card.outputs} classes; input {' x '.join(map(str, card.shape))}, fit {steps.fit}{scale}")
        task = _ClassifierTask(network, card, defaults.label_smoothing, train_device, bfloat16)

        # The card does not name the user's own network, so hashes identify it.
        hashes = None
        if name is None:
            weights = list(network.state_dict().values())
            weights_hash = hash_of(weights)
            operations = hash_of_operations(task.logits, network, card.shape, torch.device("cpu"), weights)
            hashes = weights_hash, code_hash, operations
        precision = {"precision": "bfloat16"} if bfloat16 else {}

        def load(file: Path) -> Model:
            return load_model(file) if name else load_model(architecture, weights=file)

        with locked_output(
            path, card, schedule, paper, pretrained, hashes, images.identity, *precision.keys()
        ) as output:
            if not output.is_finished():
                holdout = images.split()[1]
                record = loop.fit(task, images, holdout, schedule, train_device, output, bars)
                record["accuracy_by_epoch"] = [metrics["accuracy"] for metrics in record.pop("held_out")]
                record["confusion"] = task.confusion(images.batches(holdout, train_device))
                sample = next(images.batches(holdout, train_device)).images
                output.save_model(
                    network,
                    record | {"pretrained": pretrained} | precision,
                    lambda: task.logits(sample),
                    lambda file: scores_in(load(file).to(train_device)(sample), len(sample)),
                )
    return load(path)


class _ClassifierTask(loop.Task):
    def __init__(
        self, network: nn.Module, card: Card, label_smoothing: float, device: torch.device, bfloat16: bool
    ) -> None:
        super().__init__()
        self.network = Model(Network(network, **card.settings), ModelSource("in training"))
        self.label_smoothing, self.use_bfloat16 = label_smoothing, bfloat16
        # The user's own code may call `view`, which refuses channels-last tensors.
        channels_last = card.architecture is not None and device.type != "mps"
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.to(memory_format=self.layout)
        shape = " x ".join(map(str, card.shape))
        with as_input_error(f"The network cannot take images of {shape}"), torch.no_grad():
            outputs = self.eval().cpu().logits(torch.zeros(2, *card.shape)).shape[1]
        if outputs != card.outputs:
            raise InputError(f"The network has {outputs} outputs, but the data has {card.outputs} classes.")

    def forward(self, batch: Batch, progress: float) -> Tensor:
        with mixed_precision(batch.images.device) if self.use_bfloat16 else nullcontext():
            logits = self.logits(batch.images)
        return F.cross_entropy(logits.float(), batch.labels, label_smoothing=self.label_smoothing)

    def validate(self, batches: Iterable[Batch]) -> loop.Metrics:
        pairs = self.confusion(batches)
        correct = sum(count for label, predicted, count in pairs if label == predicted)
        return {"accuracy": correct / sum(count for _, _, count in pairs), "merit": correct}

    def describe(self, metrics: loop.Metrics) -> str:
        return f"held-out accuracy {metrics['accuracy']:.1%}"

    @torch.no_grad()
    def confusion(self, batches: Iterable[Batch]) -> list[list[int]]:
        columns = [torch.stack([batch.labels, self.logits(batch.images).argmax(1)]) for batch in batches]
        labels, predicted = torch.cat(columns, 1)
        return count_pairs(labels, predicted)

    def logits(self, images: Tensor) -> Tensor:
        return scores_in(self.network(images.contiguous(memory_format=self.layout)), len(images))


def _build_network(spec: str, card: Card, pretrained: bool) -> tuple[nn.Module, str | None]:
    """The network, and the hash of its code if that is the user's."""
    if card.architecture:
        return build(card.architecture, card.shape, card.outputs, pretrained), None
    if pretrained:
        raise InputError("Only timm's models have a pretrained start. Load yours inside its function.")
    built = from_function(absolute_spec(spec))
    network = built.function
    if not isinstance(network, nn.Module) or not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(f"{spec} must return a torch.nn.Module with weights to train.")
    return network, built.code


def _runs_on(network: nn.Module, shape: tuple[int, ...], device: torch.device) -> bool:
    return device.type == "cpu" or bool(classes_on(copy.deepcopy(network).to(device), torch.zeros(2, *shape)))
