"""`fp.train_classifier`."""

import copy
import logging
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.classifier.identity import hash_of_operations
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.outputs import scores_in
from fewpixels.classifier.prepared import classes_on, usable_device
from fewpixels.core.batch import Batch, as_classes
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.files import hash_of
from fewpixels.core.preprocessing import Preprocessing, Size
from fewpixels.core.progress import Bars
from fewpixels.data.class_lists import Classes, read_classes
from fewpixels.data.dataset import ImageData, for_training
from fewpixels.data.formats.chips import standard_part
from fewpixels.models.architectures import build, canonical_architecture
from fewpixels.models.code import absolute_spec, from_function
from fewpixels.models.loading import load_model, runs_code
from fewpixels.models.model import Model, ModelSource, Network
from fewpixels.models.model_file import Card, check_dimensions
from fewpixels.training import distributed
from fewpixels.training.augmentation import augmentation_for
from fewpixels.training.classifier.confusion import count_pairs
from fewpixels.training.classifier.input_size import input_steps
from fewpixels.training.examples import Examples
from fewpixels.training.loop import Schedule, Task
from fewpixels.training.loop import fit as run_loop
from fewpixels.training.output import claimed, output_path
from fewpixels.training.precision import mixed_precision

EPOCHS, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, LABEL_SMOOTHING = 30, 32, 3e-3, 0.05, 0.1
PRETRAINED_LEARNING_RATE = 5e-4
PAPER_EPOCHS, PAPER_LEARNING_RATE, PAPER_SIDE = 50, 1e-3, 128

logger = logging.getLogger("fewpixels.training")


@torch.inference_mode(False)
def train_classifier(
    architecture: str,
    data: Any,
    out: str | Path,
    *,
    epochs: int | None = None,
    batch_size: int = BATCH_SIZE,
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
    """Train on nine tenths of `data`, and write the best epoch to `out`. Repeat the call to resume.

    Args:
        architecture: chip, densenet121, googlenet, inception_v3, resnet50, shufflenet, vgg16, timm:NAME,
            torchvision:NAME or file.py:function.
        data: From `fp.load_data`; any Dataset of (image, label); or a pair (images, labels).
        augment: "chips", "photos" or "none"; by default by the number of channels.
        paper: The FSAA paper's recipe: resize to 128, 50 epochs at a constant 0.001, no augmentation.
        pretrained: Start from timm's published weights. A name with a tag, as resnet18.tv_in1k, implies it.
        bfloat16: Train in mixed precision, which speeds up large networks on a device that has it.
        size, fit: For data from `fp.load_data`. By default chips are cropped to the smallest.
        classes: Names for the class numbers of data that has none.
    """
    device = distributed.join(device)
    path, where = output_path(out), usable_device(device)
    known = _known_name(architecture)
    pretrained = pretrained or "." in (known or "")
    if isinstance(data := for_training(data), ImageData):
        stored = data.origin.preprocessing
        if paper and stored.size is None:
            size, fit = size or PAPER_SIDE, fit or "resize"
        data = data.with_preprocessing(input_steps(data, size, fit))
        _warn_of_test_chips(data)
    elif size is not None or fit is not None:
        raise InputError("size and fit apply to data from fp.load_data. Resize other data yourself.")

    with Bars(progress and distributed.leads()) as bars:
        examples = Examples(data, limit, seed, bars)
        if classes is not None and getattr(data, "classes", None):
            raise InputError(
                "The data names its classes already. To reorder them, give classes to fp.load_data."
            )
        names = read_classes(classes) if classes is not None else getattr(data, "classes", None)
        names = None if names is None else [str(name) for name in names]
        outputs = _count_classes(examples, names)
        default_rate = (
            PAPER_LEARNING_RATE if paper else PRETRAINED_LEARNING_RATE if pretrained else LEARNING_RATE
        )
        schedule = Schedule(
            epochs=(PAPER_EPOCHS if paper else EPOCHS) if epochs is None else epochs,
            batch_size=batch_size,
            learning_rate=default_rate if learning_rate is None else learning_rate,
            augmentation=augmentation_for(augment or ("none" if paper else None), examples),
            seed=seed,
            anneal=not paper,
            weight_decay=0.0 if paper else WEIGHT_DECAY,
        )
        with seeded(schedule.seed, torch.device("cpu")):
            network, code = _network(architecture, known, examples.shape, outputs, pretrained)
        if device == "auto" and not known and not _runs_on(network, examples.shape, where):
            where = torch.device("cpu")
        steps = data.origin.preprocessing if isinstance(data, ImageData) else Preprocessing()
        steps = replace(steps, size=(examples.shape[1], examples.shape[2]), channels=examples.shape[0])
        scale = f", scale {steps.scale}" if steps.scale else ""
        bars.say(f"{outputs} classes; input {' x '.join(map(str, examples.shape))}, fit {steps.fit}{scale}")
        settings = {"mean": examples.mean.tolist(), "std": examples.std.clamp(min=1e-3).tolist()}
        card = Card("classifier", known, examples.shape, outputs, names, steps, settings, {})
        task = _Classifying(network, card, 0.0 if paper else LABEL_SMOOTHING, where, bfloat16)
        start = None
        if not known:
            weights = list(network.state_dict().values())
            start = (
                hash_of(weights),
                code,
                hash_of_operations(task.logits, network, card.shape, torch.device("cpu"), weights),
            )

        def loaded(file: Path) -> Model:
            return load_model(file) if known else load_model(architecture, weights=file)

        precision = {"precision": "bfloat16"} if bfloat16 else {}

        with claimed(path, card, schedule, paper, pretrained, start, examples.identity, *precision) as output:
            if not output.finished(card.kind):
                record = run_loop(task, examples, schedule, where, output, bars)
                held_out = examples.split(schedule.seed)[1]
                training = {
                    **asdict(schedule),
                    "pretrained": pretrained,
                    **precision,
                    "images": len(examples),
                    "seconds": round(record.seconds, 1),
                    "kept_epoch": record.kept_epoch,
                    "accuracy_by_epoch": [figures["accuracy"] for figures in record.history],
                    "confusion": task.confusion(examples, held_out, where),
                }
                images = next(iter(examples.batches(held_out, where))).images.float()
                output.finish(
                    replace(card, training=training),
                    network,
                    lambda: task.logits(images),
                    lambda file: scores_in(loaded(file).to(where)(images), len(images)),
                )
    return loaded(path)


class _Classifying(Task):
    def __init__(
        self, network: nn.Module, card: Card, smoothing: float, device: torch.device, bfloat16: bool
    ) -> None:
        super().__init__()
        self.network = Model(Network(network, **card.settings), ModelSource("in training"))
        self.smoothing, self.mixed = smoothing, bfloat16
        # The user's own code may call `view`, which refuses channels-last tensors.
        last = card.architecture is not None and device.type != "mps"
        self.layout = torch.channels_last if last else torch.contiguous_format
        self.to(memory_format=self.layout)
        with (
            blamed_on(f"The network cannot take images of {' x '.join(map(str, card.shape))}"),
            torch.no_grad(),
        ):
            outputs = self.eval().cpu().logits(torch.zeros(2, *card.shape)).shape[1]
        if outputs != card.outputs:
            raise InputError(f"The network has {outputs} outputs, but the data has {card.outputs} classes.")

    def forward(self, batch: Batch, progress: float) -> Tensor:
        with mixed_precision(batch.images.device) if self.mixed else nullcontext():
            logits = self.logits(batch.images)
        return F.cross_entropy(logits.float(), batch.labels, label_smoothing=self.smoothing)

    def validate(self, examples: Examples, rows: Tensor, device: torch.device) -> dict[str, Any]:
        right = sum(count for label, guess, count in self.confusion(examples, rows, device) if label == guess)
        return {"accuracy": right / len(rows), "merit": right}

    def describe(self, figures: dict[str, Any]) -> str:
        return f"held-out accuracy {figures['accuracy']:.1%}"

    @torch.no_grad()
    def confusion(self, examples: Examples, rows: Tensor, device: torch.device) -> list[list[int]]:
        guesses = torch.cat([self.logits(batch.images).argmax(1) for batch in examples.batches(rows, device)])
        return count_pairs(examples.labels[rows], guesses)

    def logits(self, images: Tensor) -> Tensor:
        return scores_in(self.network(images.contiguous(memory_format=self.layout)), len(images))


def _runs_on(network: nn.Module, shape: tuple[int, ...], device: torch.device) -> bool:
    return device.type == "cpu" or bool(classes_on(copy.deepcopy(network).to(device), torch.zeros(2, *shape)))


def _known_name(architecture: str) -> str | None:
    """None for the user's own code."""
    if not isinstance(architecture, str):
        raise InputError(
            f"The architecture is a name or file.py:function, not {type(architecture).__name__}."
        )
    return None if runs_code(architecture) else canonical_architecture(architecture)


def _network(
    spec: str, known: str | None, shape: tuple[int, ...], classes: int, pretrained: bool
) -> tuple[nn.Module, str | None]:
    """With the hash of its code, if that is the user's."""
    if known:
        return build(known, shape, classes, pretrained), None
    if pretrained:
        raise InputError("Only timm's models have a pretrained start. Load yours inside its function.")
    built = from_function(absolute_spec(spec))
    network = built.function
    if not isinstance(network, nn.Module) or not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(f"{spec} must return a torch.nn.Module with weights to train.")
    return network, built.code


def _count_classes(examples: Examples, names: list[str] | None) -> int:
    if not examples.labelled:
        raise InputError("The images have no labels. Put them in class folders, or list them in a CSV.")
    if len(examples.labels.unique()) < 2:
        raise InputError("All images have the same label, and a classifier needs at least two classes.")
    outputs = len(names) if names else int(examples.labels.max()) + 1
    check_dimensions(examples.shape, outputs)
    as_classes(examples.labels, "The labels", len(examples), outputs)
    return outputs


def _warn_of_test_chips(data: ImageData) -> None:
    if {"train", "test"} <= set(map(standard_part, data.headers or ())):
        logger.warning(
            "fewpixels: The data holds MSTAR's standard test chips (15 degrees) too, so accuracy on those "
            "will be overstated. Choose the split 'train'."
        )
