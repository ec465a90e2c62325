"""timm's and torchvision's models, by name."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.preprocessing import Fit, Preprocessing
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.model import Network
from fewpixels.models.weights import State, load_weights, matched

_TIMM_FITS: dict[str, Fit] = {"center": "resize-crop", "squash": "squash", "border": "border"}


def from_timm(name: str, weights: Checkpoint | None) -> Network:
    import timm
    from timm.data.dataset_info import DatasetInfo
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    state: State | None = None if weights is None else weights.read()
    with blamed_on(f"timm cannot load {name!r}"):
        network: Any = timm.create_model(name, pretrained=state is None)
        config = dict(network.pretrained_cfg)
        channels, height, width = config["input_size"]
        if weights is not None and state is not None:
            found = matched(network.state_dict(), state, weights)
            state, stored = found.state, found.standardisation
            first = state.get(f"{config.get('first_conv')}.weight")
            channels = channels if first is None or first.ndim != 4 else first.shape[1]
            classes = _classes_in(state, network, network.num_classes)
            network = timm.create_model(name, num_classes=classes, in_chans=channels)
            load_weights(network, state, weights)
            config |= stored

    subset = infer_imagenet_subset(network) if network.num_classes == config.get("num_classes") else None
    info: DatasetInfo | None = ImageNetInfo(subset) if subset and not config.get("label_names") else None
    names = (
        None if info is None else [info.index_to_description(index) for index in range(info.num_classes())]
    )
    fit, fraction = _TIMM_FITS[config.get("crop_mode") or "center"], config.get("crop_pct") or 0.875
    fit = "resize" if (fit, fraction) == ("squash", 1) else fit
    preprocessing = Preprocessing((height, width), fit, channels, fraction, config["interpolation"])
    if fit == "border":
        preprocessing = replace(preprocessing, fill=tuple(config["mean"]))
    # The published standardisation says nothing about a network with other channels.
    mean, std = (config[key] if len(config[key]) in (1, channels) else None for key in ("mean", "std"))
    return Network(
        network, preprocessing, names or (None if weights else config.get("label_names")), mean, std
    )


def from_torchvision(name: str, weights: Checkpoint | None) -> Network:
    """`name` is an architecture, perhaps with a version of its weights: resnet50.IMAGENET1K_V1."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture.lower() not in models.list_models(module=models):
        raise InputError(f"torchvision has no classifier named {architecture!r}.")
    state: State | None = None if weights is None else weights.read()
    stored: dict[str, tuple[float, ...]] = {}
    with blamed_on(f"torchvision cannot load {name!r}"):
        published = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
        names = list(published.meta["categories"])
        if weights is None or state is None:
            network = models.get_model(architecture, weights=published)
        else:
            build = _torchvision_builder(architecture.lower(), state)
            found = matched((network := build(len(names))).state_dict(), state, weights)
            state, stored = found.state, found.standardisation
            classes = _classes_in(state, network, len(names))
            network = network if classes == len(names) else build(classes)
            load_weights(network, state, weights)
            names = names if classes == len(names) else []
    steps = published.transforms()
    side = steps.crop_size[0]
    fraction = min(side / steps.resize_size[0], 1.0)
    preprocessing = Preprocessing((side, side), "resize-crop", 3, fraction, steps.interpolation.value)
    return Network(
        network, preprocessing, names or None, stored.get("mean", steps.mean), stored.get("std", steps.std)
    )


def _torchvision_builder(architecture: str, state: State) -> Callable[[int], nn.Module]:
    from torchvision import models

    options = {}
    if architecture in ("googlenet", "inception_v3"):
        # As torchvision builds these two for its published weights, and so for any fine-tuned from them.
        auxiliary = any(re.search(r"(^|\.)aux", key.lower()) for key in state)
        options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    return lambda classes: models.get_model(architecture, num_classes=classes, **options)


def _classes_in(state: State, network: nn.Module, usual: int) -> int:
    """The checkpoint's number of classes, read from the last layer that has the `usual` number here."""
    heads = [
        key for key, tensor in network.state_dict().items() if tensor.shape[:1] == (usual,) and key in state
    ]
    return len(state[heads[-1]]) if heads and state[heads[-1]].ndim else usual
