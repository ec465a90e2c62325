"""What a new classifier takes and returns, as its data decides: the card of its model file."""

from dataclasses import replace
from typing import Any

from fewpixels.core.batch import as_classes
from fewpixels.core.errors import InputError, notes
from fewpixels.core.preprocessing import Preprocessing, Size
from fewpixels.data.class_lists import Classes, read_classes
from fewpixels.data.dataset import ImageData
from fewpixels.data.formats.chips import standard_part
from fewpixels.models.model import Model
from fewpixels.models.model_file import Card, check_dimensions
from fewpixels.training.classifier.input_size import choose_preprocessing
from fewpixels.training.data import TrainingData

PAPER_SIDE = 128


def with_input_size(data: Any, size: Size | None, fit: str | None, paper: bool = False) -> Any:
    if not isinstance(data, ImageData):
        if size is not None or fit is not None:
            raise InputError("size and fit apply to data from fp.load_data. Resize other data yourself.")
        return data
    if paper and data.origin.preprocessing.size is None:
        size, fit = size or PAPER_SIDE, fit or "resize"
    if {"train", "test"} <= set(map(standard_part, data.headers or ())):
        notes.warning(
            "fewpixels: The data holds MSTAR's standard test chips (15 degrees) too, so accuracy on those "
            "will be overstated. Choose the split 'train'."
        )
    return data.with_preprocessing(choose_preprocessing(data, size, fit))


def class_names(data: Any, classes: Classes | None) -> list[str] | None:
    names_in_data = getattr(data, "classes", None)
    if classes is not None and names_in_data:
        raise InputError("The data names its classes already. To reorder them, give classes to fp.load_data.")
    names = names_in_data if classes is None else read_classes(classes)
    return None if names is None else [str(name) for name in names]


def card_for(
    architecture: str | None, data: TrainingData, names: list[str] | None, teacher: object = None
) -> Card:
    """Images that are held in memory were prepared for the `teacher`, so its steps and names are theirs."""
    steps = Preprocessing()
    if isinstance(teacher, Model):
        steps, names = teacher.preprocessing, names or teacher.classes
    data.require_labels()
    if len(data.labels.unique()) < 2:
        raise InputError("All images have the same label, and a classifier needs at least two classes.")
    outputs = len(names) if names else int(data.labels.max()) + 1
    check_dimensions(data.shape, outputs)
    as_classes(data.labels, "The labels", len(data), outputs)
    channels, height, width = data.shape
    files = data.selection.files
    steps = steps if files is None else files.origin.preprocessing
    steps = replace(steps, size=(height, width), channels=channels)
    settings = {"mean": data.mean.tolist(), "std": data.std.clamp(min=1e-3).tolist()}
    return Card("classifier", architecture, data.shape, outputs, names, steps, settings, training={})
