"""`fp.train_certified`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fewpixels.checks.certificate import voting_of
from fewpixels.checks.labels import check_labels
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.optimise.recipes import has_bfloat16, has_depthwise, optimise, recipes_for
from fewpixels.classifier.outputs import Model as AnyModel
from fewpixels.classifier.prepared import prepare, usable_device
from fewpixels.core.errors import InputError, as_input_error, whole_number
from fewpixels.core.files import hash_of
from fewpixels.core.preprocessing import Size
from fewpixels.core.progress import Bars
from fewpixels.core.units import unit_named
from fewpixels.data.class_lists import Classes
from fewpixels.data.dataset import for_training
from fewpixels.models.architectures import VIEW, build, canonical_architecture
from fewpixels.models.loading import load_model, runs_code
from fewpixels.models.model import Model
from fewpixels.models.model_file import Card
from fewpixels.training import distributed, loop
from fewpixels.training.augmentation import AUGMENTATIONS, Augmentation, augmentation_for, image_kind
from fewpixels.training.certified.layouts import layouts_for
from fewpixels.training.certified.task import VIEWS_PER_IMAGE, CertifiedTask, Teacher
from fewpixels.training.classifier.card import card_for, class_names, with_input_size
from fewpixels.training.data import TrainingData
from fewpixels.training.output import Output, locked_output, output_path
from fewpixels.voting.model import score_views
from fewpixels.voting.views import Views

# The default length: so many views, or fewer if their forward passes would take more operations than this.
TRAINING_VIEWS, TRAINING_FLOPS = 1.2e6, 4.5e13
MIN_EPOCHS, MAX_EPOCHS = 30, 1000
# Classifying every view of the held-out images costs most of an epoch. It is done so many times at most,
# and so many epochs apart at least.
VALIDATIONS, LEAST_EPOCHS_APART = 12, 10
CHIP_SHIFT = 0.025
LEARNING_RATE, PRETRAINED_RATE, WEIGHT_DECAY = 4e-3, 5e-4, 0.05


@torch.inference_mode(False)
def train_certified(
    data: Any,
    k: int,
    out: str | Path,
    *,
    unit: str = "pixel",
    teacher: AnyModel | None = None,
    architecture: str = VIEW,
    pretrained: bool = False,
    stride: Size | None = None,
    window: float | None = None,
    epochs: int | None = None,
    batch_size: int = 64,
    learning_rate: float | None = None,
    augment: str | None = None,
    size: Size | None = None,
    fit: str | None = None,
    classes: Classes | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    allow_low_accuracy: bool = False,
    progress: bool = True,
) -> Model:
    """Train a classifier that votes over disjoint views of an image, which `fp.certify` can prove robust.

    It trains on nine tenths of `data`. The rest chooses the number of views, and the epoch that is kept.

    Args:
        data: Labelled images: from `fp.load_data`, any Dataset of (image, label), or a pair (images, labels).
        k: The changed pixels that it should withstand. It is certified at every other count too.
        out: The model file to write. Repeat the call to resume. Any other file there is refused.
        unit: What `k` counts. With "patch:3", it is trained for the 9 pixels of each patch.
        teacher: A classifier for the same images and classes, whose answers it learns from too.
        architecture: The network that classifies a view: "view", or a name as in `fp.train_classifier`.
        pretrained: Start from timm's published weights. A name with a tag, as resnet18.tv_in1k, implies it.
        stride: A view takes every so-manyth row and column: one number, or (rows, columns). Their product is
            the number of views. By default, up to three are tried.
        window: The share of each side that the views cover, in the middle. By default 0.75 for grey images
            from 112 pixels up, and otherwise 1.
        epochs: Passes over the training images, with two views of each. By default, enough for 1.2
            million views, or fewer if those are large; but from 30 to 1,000.
        batch_size: Images in a step.
        learning_rate: The peak rate; 0.004 by default, or 0.0005 if pretrained.
        augment: "chips", "photos" or "none". By default, colour images are photos and the rest are chips.
        size: The input's side, or (height, width), as in `fp.train_classifier`.
        fit: How data from `fp.load_data` is brought to that size, as in `fp.train_classifier`.
        classes: Names for the class numbers of data that has none.
        limit: Use a sample of so many images, across all classes.
        seed: Decides the first weights, the sample, the holdout, the order, the views and the augmentation.
        device: Where to train. "auto" takes a GPU if there is one.
        allow_low_accuracy: Go on even if the teacher is near chance on these images.
        progress: Show progress and the held-out figures on standard error.

    Returns:
        The classifier, loaded from `out`. Its scores are counts of votes, and its `record` holds the settings
        and the held-out figures.
    """
    device = distributed.initialise(device)
    path, train_device, k = output_path(out), usable_device(device), whole_number("k", k)
    k *= unit_named(unit).area
    if not isinstance(architecture, str) or runs_code(architecture):
        raise InputError("A certified model's architecture is a name, such as view or timm:resnet18.")
    name = canonical_architecture(architecture)
    pretrained = pretrained or "." in name
    data = with_input_size(for_training(data), size, fit)

    with Bars(progress and distributed.is_main_process()) as bars:
        images = TrainingData(data, limit, seed, bars, model=teacher)
        card = card_for(name, images, class_names(data, classes), teacher)
        channels, height, width = card.shape
        layouts = layouts_for(k, (height, width), image_kind(images) == "chips", stride, window)
        with seeded(whole_number("seed", seed, 0), torch.device("cpu")):
            network = build(name, (channels, *layouts[-1].size), card.outputs, pretrained)
        flops = _flops_per_view(network, channels, layouts)
        default_rate = PRETRAINED_RATE if pretrained else LEARNING_RATE
        schedule = loop.Schedule(
            epochs=_default_epochs(flops, len(images)) if epochs is None else epochs,
            batch_size=batch_size,
            learning_rate=default_rate if learning_rate is None else learning_rate,
            augmentation=_for_views(augmentation_for(augment, images)),
            seed=seed,
            weight_decay=WEIGHT_DECAY,
        )
        if train_device.type != "mps":
            network.to(memory_format=torch.channels_last)

        with _teaching(teacher, images, card, train_device, allow_low_accuracy) as (logits, teacher_hashes):
            settings = {"k": k, "pretrained": pretrained, "teacher": teacher_hashes}
            with locked_output(path, card, schedule, layouts, settings, images.identity) as output:
                if not output.is_finished():
                    bfloat16 = has_bfloat16(train_device) and not has_depthwise(network)
                    task = CertifiedTask(network, card, layouts, k, logits, bfloat16, pretrained)
                    holdout = images.split()[1]
                    every = max(ceil(schedule.epochs / VALIDATIONS), LEAST_EPOCHS_APART)
                    record = loop.fit(task, images, holdout, schedule, train_device, output, bars, every)
                    record |= settings | {"precision": "bfloat16" if bfloat16 else "float32"}
                    _save(output, task, record, images.batch(holdout[:2], train_device).images)
    return load_model(path)


def _for_views(augmentation: Augmentation) -> Augmentation:
    """Each view is a shifted copy already, and a chip's target lies in the middle."""
    return replace(augmentation, shift=CHIP_SHIFT) if augmentation == AUGMENTATIONS["chips"] else augmentation


def _default_epochs(flops_per_view: int, images: int) -> int:
    epochs = round(min(TRAINING_VIEWS, TRAINING_FLOPS / flops_per_view) / (VIEWS_PER_IMAGE * images))
    return min(max(epochs, MIN_EPOCHS), MAX_EPOCHS)


@torch.no_grad()
def _flops_per_view(network: nn.Module, channels: int, layouts: list[Views]) -> int:
    """With the most views, which are the smallest. It also checks that the network takes every size."""
    for views in layouts:
        height, width = views.size
        refusal = f"The network cannot take views of {height} x {width}. Choose a stride, or another network"
        with as_input_error(refusal), FlopCounterMode(display=False) as counter:
            network.eval()(torch.zeros(1, channels, height, width))
    return max(1, counter.get_total_flops())


@contextmanager
def _teaching(
    teacher: AnyModel | None, images: TrainingData, card: Card, device: torch.device, allow_low_accuracy: bool
) -> Iterator[tuple[Teacher | None, dict[str, str | None] | None]]:
    """The teacher's logits, and the hashes that identify it."""
    if teacher is None:
        yield None, None
        return
    with prepare(teacher, images.probe(), images.seed, device) as prepared:
        if prepared.classes != card.outputs:
            raise InputError(f"The teacher has {prepared.classes} classes, but the data has {card.outputs}.")
        check_labels(prepared, images.selection, images.labels, allow_low_accuracy)
        hashes = {"sha256": hash_of(prepared.weights), "operations": prepared.operations()}
        yield optimise(prepared.health, recipes_for(prepared.health, "auto")).classifier.logits, hashes


def _save(output: Output, task: CertifiedTask, record: dict[str, Any], sample: Tensor) -> None:
    """The card can name the views only now that they are chosen."""
    (views,) = task.in_use
    settings = output.card.settings | {"views": {"window": views.window, "stride": views.stride}}

    def reloaded_scores(file: Path) -> Tensor:
        model = load_model(file).to(sample.device)
        voting = voting_of(model)
        return score_views(voting.views, voting.network, model.standardised(sample)).flatten(0, 1)

    replace(output, card=replace(output.card, settings=settings)).save_model(
        task.view_network, record, lambda: task.scores(views, sample).flatten(0, 1), reloaded_scores
    )
