"""Data that the caller holds in Python, in any of its usual forms, as images and labels by their places."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.prepared import classes_on
from fewpixels.core.batch import from_one_hot
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.images import as_tensor, is_channels_last
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.data.dataset import NO_LABEL
from fewpixels.data.formats.image_files import pixels_of
from fewpixels.data.readers.arrays import IMAGE_KEYS, LABEL_KEYS

MOST_LAST_CHANNELS = 16


@dataclass(frozen=True)
class Items:
    """Any form of data, by place."""

    count: int
    item: Callable[[int], tuple[Any, Any]]
    """An image, and its label or None."""


@as_input_error("The data is in no form that is known")
def as_items(data: Any) -> Items:
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        return _from_loader(data)
    if isinstance(data, Mapping):
        data = _image_and_label(data)
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if isinstance(data, str | IterableDataset) or not indexed:
        raise InputError(
            "data must be a Dataset or a DataLoader, a pair (images, labels), or images alone; not "
            f"{type(data).__name__}. fp.load_data opens a path. Put a stream of (image, label) in a list."
        )
    if not _is_pair(data):
        check_several(data, None)
        return Items(len(data), lambda index: _image_and_label(data[index]))
    images, labels = data
    check_several(images, labels)
    if labels is not None and len(labels) != len(images):
        raise InputError(f"There are {len(images)} images, but {len(labels)} labels.")
    # By place, whatever a pandas column's own index.
    labels = getattr(labels, "iloc", labels)
    return Items(len(images), lambda index: (images[index], None if labels is None else labels[index]))


def check_several(images: Any, labels: Any) -> None:
    """Refuses an array of three axes that may be one colour image, unless the labels show it to be many."""
    shape = tuple(images.shape) if _is_array(images) else ()
    if len(shape) == 3 and 3 in (shape[0], shape[2]) and np.shape(labels)[:1] != shape[:1]:
        raise InputError(
            f"Images of shape {shape} could be one colour image or several grey ones. Give images[None] for "
            "the first, or images[:, None] for the second."
        )


class Arranger:
    """Brings images to N x C x H x W. An array is the model's input, and a PIL image a stored one."""

    def __init__(self, model: object) -> None:
        steps = getattr(model, "preprocessing", None)
        self._model = model
        self._steps = steps if isinstance(steps, Preprocessing) else Preprocessing()
        self._has_channels_last = cache(self._needs_permuting)

    def one(self, image: Any) -> Tensor:
        if isinstance(image, Image.Image):
            return as_tensor(self._steps.apply(pixels_of(image, self._steps.channels)), "An image")[None]
        if not _is_array(image):
            raise InputError(
                f"An image must be a tensor, an array or a PIL image, not {type(image).__name__}."
            )
        return self.batch(as_tensor(image, "An image")[None].cpu())

    def batch(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            return images.unsqueeze(1)
        if images.ndim == 4 and self._has_channels_last(images.shape[1:]):
            return images.permute(0, 3, 1, 2)
        return images

    def _needs_permuting(self, shape: torch.Size) -> bool:
        """Where the shape does not tell, the model does."""
        if is_channels_last((1, *shape)):
            return True
        if not (callable(self._model) and 0 < shape[2] < min(shape[:2]) and shape[2] <= MOST_LAST_CHANNELS):
            return False
        blank = torch.full((2, *shape), 0.5)
        if classes_on(self._model, blank):
            return False
        return bool(classes_on(self._model, blank.permute(0, 3, 1, 2).contiguous()))


def as_label(label: Any, index: int) -> int:
    rule = f"The label of image {index} must be a class number, or one-hot"
    with as_input_error(rule):
        if np.ndim(label):
            label = from_one_hot(as_tensor(label, "A label").cpu().double().reshape(1, -1).numpy()).item()
        number = float(NO_LABEL if label is None else label)
    if not number.is_integer():
        raise InputError(f"{rule}, not {number}.")
    return int(number)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "ndim")


def _is_pair(data: Any) -> bool:
    """Whether it is images and their labels, and not two items of a data set."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    first, second = data
    if _is_array(first):
        return bool(first.ndim == 4 or (first.ndim == 3 and getattr(second, "ndim", 1) < 3))
    return isinstance(first, list) and len(first) > 0 and _is_image(first[-1]) and not _is_image(second)


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or (_is_array(value) and value.ndim >= 2)


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    names = {str(key).lower(): key for key in item}
    image, label = (
        next((names[key] for key in keys if key in names), None) for keys in (IMAGE_KEYS, LABEL_KEYS)
    )
    if image is None or (label is None and len(item) > 1):
        raise InputError(
            f"The data has the keys {', '.join(names)}. Name them 'image' and 'label'; or, for unlabelled "
            "images, keep 'image' alone."
        )
    return item[image], None if label is None else item[label]


def _from_loader(loader: DataLoader[Any]) -> Items:
    """What its sampler can draw, once each and unshuffled, so that a repeated run meets the same data."""
    batched = loader.batch_sampler is not None
    # The sampler inside the batches also has the last few, which `drop_last` leaves out.
    sampler = loader.batch_sampler if batched else loader.sampler
    sampler = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
    if isinstance(sampler, WeightedRandomSampler):
        places = sampler.weights.nonzero().flatten().tolist()
    elif isinstance(sampler, RandomSampler):
        places = list(range(len(sampler.data_source)))
    elif (places := _drawn(sampler, 0)) != _drawn(sampler, 1):
        raise InputError(
            "The DataLoader's sampler draws other images each time. Give a Dataset of those to use."
        )

    def item(index: int) -> tuple[Any, Any]:
        example = loader.dataset[places[index]]
        if loader.collate_fn is torch.utils.data.default_collate or not batched:
            return _image_and_label(example)
        images, labels = _image_and_label(loader.collate_fn([example]))
        return images[0], None if labels is None else labels[0]

    return Items(len(places), item)


def _drawn(sampler: Any, seed: int) -> list[int]:
    with seeded(seed, torch.device("cpu")):
        return sorted({int(place) for drawn in sampler for place in np.ravel(drawn)})
