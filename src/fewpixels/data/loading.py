"""`fp.load_data`: pick the reader for a path, and join it to a model's preprocessing and classes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.preprocessing import Fit, Preprocessing, Size, height_and_width
from fewpixels.core.scaling import DEFAULT_SCALE
from fewpixels.data import chips, cifar
from fewpixels.data.dataset import DataSource, ImageData, Stored
from fewpixels.data.folders import read_folder
from fewpixels.data.image_files import SUFFIXES, read_image, stored_files
from fewpixels.data.labels import number_labels, read_classes
from fewpixels.data.npz import read_npz
from fewpixels.data.table import read_table


def load_data(
    path: str | Path,
    model: object = None,
    *,
    size: Size | None = None,
    fit: Fit | None = None,
    channels: int | None = None,
    classes: Sequence[str] | str | Path | None = None,
    scale: str | None = None,
    split: str | None = None,
    depression: int | Sequence[int] | None = None,
    preprocessing: Preprocessing | None = None,
) -> ImageData:
    """Open class folders, a CSV, an .npz, a CIFAR-10 batch or raw radar chips, to be read lazily.

    A model from `fp.load_model` brings its preprocessing and class names; the other arguments override
    them. With neither, images stay as stored.

    Args:
        scale: For magnitudes: peak (the default for raw chips), gain:FACTOR, quarter-power, decibel:RANGE,
            or none.
        split: "train" or "test": MSTAR's standard vehicles at 17 or 15 degrees, or CIFAR-10's batches.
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
        fit=brought.fit if fit is None else fit,
        channels=brought.channels if channels is None else channels,
    )
    if fit is not None and steps.size is None:
        raise InputError(f"The fit {fit!r} needs a size.")

    angles = (
        None if depression is None else [whole_number("depression", each, 0) for each in np.ravel(depression)]
    )
    choosing = split is not None or angles is not None
    if angles is None and (batches := cifar.batches_in(path, split or "test")):
        stored = cifar.read_batches(batches)
    elif split == "train" and cifar.batches_in(path, "test"):
        raise InputError(f"{path} has CIFAR-10's test batch, but no training batches.")
    else:
        # Preprocessing that was recorded with no scale was recorded for pictures.
        pictures = unscaled or preprocessing is not None
        stored = _read(path, steps.channels, True if choosing or steps.scale else False if pictures else None)
        stored = chips.chosen(stored, split, angles, path) if choosing else stored
    if stored.kind == "raw":
        if unscaled:
            raise InputError(f"{path} holds raw radar data, which needs a scale.")
        # Chip size differs by class, so a resize would give the label away.
        default_fit = "crop" if brought.size is None else brought.fit
        steps = replace(steps, scale=steps.scale or DEFAULT_SCALE, fit=fit or default_fit)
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
    given = None if classes is None else read_classes(classes)
    of_model = getattr(model, "classes", None)
    labels, names, order = stored.labels, given, None
    if stored.legend is not None and labels is not None:
        names = given or list(stored.legend)
        if set(names) == set(stored.legend):
            labels = [stored.legend[int(label)] for label in labels]
    numbers = None
    if labels is not None:
        listed, order = number_labels(labels, stored.classes, names, of_model)
        numbers = torch.tensor(listed)
    names = names or order or (None if of_model is None else list(of_model))
    return ImageData(
        stored,
        numbers,
        DataSource(str(path), steps, names, split, angles),
        lists_all_classes=bool(given or order),
    )


def _may_be_scaled(stored: Stored, scale: str | None) -> bool:
    """Scaling to the peak a second time does little harm."""
    if scale in (None, DEFAULT_SCALE):
        return False
    first = stored.read(0)
    return bool(first.dtype.kind == "f" and first.max() <= 1)


def _read(path: Path, channels: int | None, raw: bool | None) -> Stored:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        return read_folder(path, channels, raw)
    if chips.is_chip(path):
        return stored_files([path], None, channels)
    if suffix in (".csv", ".tsv", ".txt"):
        return read_table(path, channels)
    if suffix == ".npz":
        return read_npz(path, channels)
    if suffix in SUFFIXES:
        return stored_files([path], None, channels)
    if cifar.is_batch(path):
        return cifar.read_batch(path)
    if chips.named_like_a_chip(path):
        read_image(path)
    raise InputError(f"{path} is not a folder, an image, a radar chip, a CSV, an .npz or a CIFAR-10 batch.")
