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
from fewpixels.core.preprocessing import Fit, Preprocessing, Size, fit_fields, height_and_width
from fewpixels.core.scaling import DEFAULT_SCALE
from fewpixels.data.class_lists import Classes, read_classes
from fewpixels.data.dataset import Arguments, DataSource, ImageData, Numbering, ReadOptions, Stored
from fewpixels.data.labels import IMAGENET_CLASSES, check_count, imagenet_names, is_number, number_labels
from fewpixels.data.model_fit import tried_on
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
    """Open class folders, a list of files, NumPy arrays, CIFAR, MNIST, SVHN or raw radar chips, lazily.

    A model from `fp.load_model` brings its preprocessing and class names; the other arguments override
    them. With neither, images stay as stored. Any other model is called on blank images, to learn whether it
    takes grey or colour and how many classes it has.

    Args:
        fit: resize, crop, resize-crop, or resize-crop:FRACTION to keep so much of the shorter side.
        channels: 1 or 3 converts to grey or colour; "bgr" gives the model blue first.
        scale: For magnitudes: peak (the default for raw chips), gain:FACTOR, quarter-power, decibel:RANGE,
            or none.
        split: "train", "val" or "test". By default the test images, but a training takes the training images.
            Of raw chips, it chooses MSTAR's standard vehicles at 17 or 15 degrees.
        depression: For raw chips: keep only these angles, in whole degrees.
    """
    path = Path(path).expanduser().absolute()
    brought = preprocessing or getattr(model, "preprocessing", None)
    brought = brought if isinstance(brought, Preprocessing) else Preprocessing()
    unscaled = scale is not None and str(scale).lower() == "none"
    steps = replace(
        brought,
        scale=None if unscaled else scale or brought.scale,
        size=brought.size if size is None else height_and_width(size),
        **fit_fields(fit),
        **_channel_fields(channels),
    )
    if fit is not None and steps.size is None:
        raise InputError(f"The fit {fit!r} needs a size: add --size, such as --size 224.")

    angles = (
        None if depression is None else [whole_number("depression", each, 0) for each in np.ravel(depression)]
    )
    choosing = split is not None or angles is not None
    # Preprocessing that was recorded with no scale was recorded for pictures.
    pictures = unscaled or preprocessing is not None
    raw = True if choosing or steps.scale else False if pictures else None
    reader = dispatch.reader_for(path)
    stored = dispatch.read(reader, path, ReadOptions(split, steps.channels, raw), angles)
    splits = reader.splits_in(path)
    if stored.kind == "raw":
        if unscaled:
            raise InputError(f"{path} holds raw radar data, which needs a scale.")
        # Chip size differs by class, so a resize would give the label away.
        default_fit: Fit = (
            "crop" if brought.size is None or getattr(model, "declared", False) else brought.fit
        )
        steps = replace(steps, scale=steps.scale or DEFAULT_SCALE, fit=steps.fit if fit else default_fit)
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
    unknown = callable(model) and not (steps.channels and of_model)
    needed, outputs = tried_on(cast(Model, model), stored, steps) if unknown else (None, None)
    stored = stored.for_channels(needed)
    numbers, names, numbering = _numbered(stored, given, of_model, outputs)
    data = ImageData(stored, numbers, DataSource(str(path), steps, names, split, angles, needed), numbering)
    if preprocessing is None:
        options: dict[str, Any] = {
            "size": size and steps.size,
            "fit": fit,
            "channels": channels,
            "scale": scale,
        }
        options |= {"classes": classes, "split": split, "depression": angles}
        data.arguments = Arguments((brought, of_model), options)
    if split is None and None not in splits and (len(splits) > 1 or (splits and path.is_dir())):
        data.training_split = partial(
            load_data, path, model, size=size, fit=fit, channels=channels, classes=classes, scale=scale,
            split="train", preprocessing=preprocessing,
        )  # fmt: skip
    return data


def _numbered(
    stored: Stored, given: list[str] | None, of_model: Sequence[str] | None, outputs: int | None
) -> tuple[Tensor | None, list[str] | None, Numbering]:
    """Class numbers, the names of the classes, and how the one came from the other."""
    labels, names, order = stored.labels, given, None
    if stored.legend is not None and labels is not None:
        names = given or list(stored.legend)
        if set(names) == set(stored.legend):
            labels = [stored.legend[int(label)] for label in labels]
    numbers = None
    if labels is not None:
        numbers, order = number_labels(labels, stored.classes, names, of_model)
        if order and len(order) < IMAGENET_CLASSES == outputs:
            # Exported ImageNet models name no classes. If it is another, its accuracy will tell.
            of_model = imagenet_names()
            numbers, order = number_labels(labels, stored.classes, None, of_model)
    if (listed := given or order) and outputs:
        check_count(listed, outputs)
    by_name = of_model is not None and names is None and not all(map(is_number, labels or ()))
    return (
        None if numbers is None else torch.tensor(numbers),
        names or order or (None if of_model is None else list(of_model)),
        "listed" if listed else "the model's names" if by_name else "given",
    )


def _may_be_scaled(stored: Stored, scale: str | None) -> bool:
    """Scaling to the peak a second time does little harm."""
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
