"""`fp.load_data`: pick the reader for a path, and join it to a model's preprocessing and classes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fewpixels.core.errors import InputError
from fewpixels.core.preprocessing import Fit, Preprocessing, Size, height_and_width
from fewpixels.data import cifar
from fewpixels.data.dataset import DataSource, ImageData, Stored
from fewpixels.data.folders import read_folder
from fewpixels.data.image_files import SUFFIXES, stored_files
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
    preprocessing: Preprocessing | None = None,
) -> ImageData:
    """Open class folders, a CSV, an .npz or a CIFAR-10 batch. Images are read only when asked for.

    A model from `fp.load_model` brings its preprocessing and class names; the other arguments override
    them. With neither, images stay as stored.
    """
    path = Path(path).expanduser().absolute()
    steps = preprocessing or getattr(model, "preprocessing", None)
    steps = steps if isinstance(steps, Preprocessing) else Preprocessing()
    steps = replace(
        steps,
        size=steps.size if size is None else height_and_width(size),
        fit=steps.fit if fit is None else fit,
        channels=steps.channels if channels is None else channels,
    )
    if fit is not None and steps.size is None:
        raise InputError(f"The fit {fit!r} needs a size.")

    stored = _read(path, steps.channels)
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
        stored, numbers, DataSource(str(path), steps, names), lists_all_classes=bool(given or order)
    )


def _read(path: Path, channels: int | None) -> Stored:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        batch = cifar.test_batch_in(path)
        return read_folder(path, channels) if batch is None else cifar.read_batch(batch)
    if suffix in (".csv", ".tsv", ".txt"):
        return read_table(path, channels)
    if suffix == ".npz":
        return read_npz(path, channels)
    if suffix in SUFFIXES:
        return stored_files([path], None, channels)
    if cifar.is_batch(path):
        return cifar.read_batch(path)
    raise InputError(f"{path} is not a folder of images, an image, a CSV, an .npz or a CIFAR-10 batch.")
