"""`fp.load_model`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fewpixels.core.errors import InputError
from fewpixels.engine.isolation import seeded
from fewpixels.models.code import absolute_spec, from_function
from fewpixels.models.model import Model, ModelSource, per_channel
from fewpixels.models.zoo import from_timm, from_torchvision

ZOOS = {"timm": from_timm, "torchvision": from_torchvision}


def load_model(
    spec: str,
    *,
    weights: str | Path | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
) -> Model:
    """Load `timm:NAME`, `torchvision:NAME`, `file.py:function` or `module:function`.

    A name brings its published weights, preprocessing, standardisation and class names. `weights`, `mean`
    and `std` override those. The result takes images in [0, 1].
    """
    spec = str(spec)
    zoo, colon, name = spec.partition(":")
    if not colon or not name or Path(spec).is_file():
        raise InputError(
            f"{spec} is not a model. Use timm:NAME, torchvision:NAME, file.py:function or module:function, "
            "and give a checkpoint as its weights."
        )
    path = None if weights is None else Path(weights).expanduser().absolute()
    if path is not None and not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file.")
    means, stds = per_channel("mean", mean), per_channel("std", std)
    spec = spec if zoo in ZOOS else absolute_spec(spec)
    # Building a network draws its initial weights from the caller's generator.
    with seeded(0, torch.device("cpu")):
        network = ZOOS[zoo](name, path) if zoo in ZOOS else from_function(spec, path)
    network = replace(network, mean=means or network.mean, std=stds or network.std)
    widths = {len(values) for values in (network.mean, network.std) if values and len(values) > 1}
    if len(widths | {network.preprocessing.channels or max(widths, default=1)}) > 1:
        raise InputError("mean and std must each be one number, or one for each of the model's channels.")
    if widths:
        network = replace(network, preprocessing=replace(network.preprocessing, channels=max(widths)))
    return Model(network, ModelSource(spec, None if path is None else str(path), means, stds))


def runs_code(spec: str) -> bool:
    return spec.partition(":")[0] not in ZOOS
