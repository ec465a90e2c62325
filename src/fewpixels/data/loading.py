"""`fp.load_data`: pick the reader for a path, and join it to a model's preprocessing and classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fewpixels.classifier.outputs import Model
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.preprocessing import Preprocessing, Size, fit_fields, height_and_width
from fewpixels.core.scaling import DEFAULT_SCALE
from fewpixels.data.class_lists import Classes, read_classes
from fewpixels.data.dataset import DataSource, ImageData, Numbering, ReadOptions, Stored
from fewpixels.data.labels import IMAGENET_CLASSES, check_count, imagenet_names, is_number, number_labels
from fewpixels.data.model_fit import channels_and_classes
from fewpixels.data.readers import dispatch


def load_data(
    path: str | Path,
    model: object = None,
    *,
    size: Size | None = None,
    fit: str | None = None,
    channels: int | str | None = None,
    classes: Classes | None = None,
    scale: str | None = None,
    split: str | None = None,
    depression: int | Sequence[int] | None = None,
    preprocessing: Preprocessing | None = None,
) -> ImageData:
    """Open a data set, with its images prepared for a model. Each image is read when it is asked for.

    Args:
        path: Class folders, a CSV or list of files, NumPy arrays, CIFAR, MNIST, SVHN, raw radar chips or one
            image.
        model: The classifier that the images are for. One from `fp.load_model` brings its preprocessing and
            class names, and the other arguments override them. Any other is called on blank images, to learn
            whether it takes grey or colour and how many classes it has. With no model and no other
            arguments, images stay as stored.
        size: The model's input size: one side, or (height, width).
        fit: How images are brought to that size: "resize", "crop", "resize-crop", "squash" or "border". The
            last three may add how much of the image to keep, as in "resize-crop:0.875".
        channels: 1 or 3 converts to grey or colour; "bgr" gives the model blue first.
        classes: All the model's class names, in order: a list, a dict between names and numbers, a
            comma-separated string, or a file.
        scale: How radar magnitudes are brought into [0, 1]: "peak" (the default for raw chips),
            "gain:FACTOR", "quarter-power", "decibel:RANGE" or "none".
        split: "train", "val" or "test". By default the test images, but a training takes the training images.
            Of raw chips, it chooses MSTAR's standard vehicles at 17 or 15 degrees.
        depression: For raw chips: keep only these angles, in whole degrees.
        preprocessing: Used in place of the model's, such as the one that a run recorded.

    Returns:
        A `torch.utils.data.Dataset` of (image, label).

    Raises:
        InputError: If the path is in no known format, or its labels cannot be matched to the model's classes.
    """
    path = Path(path).expanduser().absolute()
    base = preprocessing or getattr(model, "preprocessing", None)
    if not isinstance(base, Preprocessing):
        base = Preprocessing()
    unscaled = scale is not None and str(scale).lower() == "none"
    steps = replace(
        base,
        scale=None if unscaled else scale or base.scale,
        size=base.size if size is None else height_and_width(size),
        **fit_fields(fit),
        **_channel_fields(channels),
    )
    if fit is not None and steps.size is None:
        raise InputError(f"The fit {fit!r} needs a size: add --size, such as --size 224.")
    angles = None
    if depression is not None:
        angles = [whole_number("depression", angle, 0) for angle in np.ravel(depression)]

    raw = None
    if steps.scale or split is not None or angles is not None:
        raw = True
    elif unscaled or preprocessing is not None:
        # Preprocessing that was recorded with no scale was recorded for pictures.
        raw = False
    reader = dispatch.reader_for(path)
    stored = dispatch.read(reader, path, ReadOptions(split, steps.channels, raw), angles)

    if stored.kind == "raw":
        if unscaled:
            raise InputError(f"{path} holds raw radar data, which needs a scale.")
        steps = replace(steps, scale=steps.scale or DEFAULT_SCALE)
        if not fit and (base.size is None or getattr(model, "declared", False)):
            # Chip size differs by class, so a resize would give the label away.
            steps = replace(steps, fit="crop")
    elif stored.kind == "rendered":
        if scale is not None and not unscaled:
            raise InputError(
                f"The images in {path} are already scaled, so the scale {scale!r} does not apply."
            )
        steps = replace(steps, scale=None)
    elif scale is None and preprocessing is None and _may_be_scaled(stored, steps.scale):
        raise InputError(
            f"The model scales magnitudes by {steps.scale}, but the values in {path} already lie in [0, 1]. "
            f"Pass --scale none if they are scaled, or --scale {steps.scale} if they are magnitudes."
        )

    given = None if classes is None else read_classes(classes, {*stored.classes, *(stored.labels or ())})
    of_model = getattr(model, "classes", None)
    needed_channels = outputs = None
    if callable(model) and not (steps.channels and of_model):
        needed_channels, outputs = channels_and_classes(cast(Model, model), stored, steps)
    if needed_channels and (read_as := stored.read_as):
        stored = replace(stored, read=lambda row: read_as(row, needed_channels))
    labels, names, numbering = _numbered(stored, given, of_model, outputs)
    origin = DataSource(str(path), steps, names, split, angles, needed_channels)
    data = ImageData(stored, labels, origin, numbering)

    data.fit_is_default = preprocessing is None and fit is None
    if split is None and _is_one_split_of_several(path, reader):
        data.training_split = partial(
            load_data,
            path,
            model,
            size=size,
            fit=fit,
            channels=channels,
            classes=classes,
            scale=scale,
            split="train",
            preprocessing=preprocessing,
        )
    return data


def _is_one_split_of_several(path: Path, reader: dispatch.Reader) -> bool:
    """Whether the default took test images from a set with splits. A file of one split is itself a choice."""
    splits = reader.splits_in(path)
    return None not in splits and len(splits) >= (1 if path.is_dir() else 2)


def _numbered(
    stored: Stored, given: list[str] | None, of_model: Sequence[str] | None, outputs: int | None
) -> tuple[Tensor | None, list[str] | None, Numbering]:
    """Each image's class number, the names of the classes, and how the numbers came from the names.

    `given` is the caller's list of classes, `of_model` the model's own, and `outputs` how many it has.
    """
    labels, names = stored.labels, given
    if stored.legend is not None and labels is not None:
        names = given or list(stored.legend)
        if set(names) == set(stored.legend):
            labels = [stored.legend[int(label)] for label in labels]
    numbers = sorted_names = None
    if labels is not None:
        numbers, sorted_names = number_labels(labels, stored.classes, names, of_model)
        if sorted_names and len(sorted_names) < IMAGENET_CLASSES and outputs == IMAGENET_CLASSES:
            # Exported ImageNet models name no classes. If it is another, its accuracy will tell.
            of_model = imagenet_names()
            numbers, sorted_names = number_labels(labels, stored.classes, None, of_model)

    numbering: Numbering = "given"
    if listed := given or sorted_names:
        numbering = "listed"
        if outputs:
            check_count(listed, outputs)
    elif of_model is not None and names is None and not all(map(is_number, labels or ())):
        numbering = "the model's names"
    names = names or sorted_names
    if names is None and of_model is not None:
        names = list(of_model)
    return None if numbers is None else torch.tensor(numbers), names, numbering


def _may_be_scaled(stored: Stored, scale: str | None) -> bool:
    """Whether the values look scaled already. Scaling to the peak a second time does little harm."""
    if scale in (None, DEFAULT_SCALE):
        return False
    first = stored.read(0)
    return bool(first.dtype.kind == "f" and first.max() <= 1)


def _channel_fields(channels: int | str | None) -> dict[str, Any]:
    """What `channels` sets in a `Preprocessing`."""
    if not isinstance(channels, str):
        return {} if channels is None else {"channels": channels}
    if (name := channels.strip().lower()) not in ("rgb", "bgr"):
        raise InputError(f"channels must be a number, rgb or bgr, not {channels!r}.")
    return {"channels": 3, "bgr": name == "bgr"}
