"""timm's and torchvision's models, by name."""

import re
from dataclasses import replace
from typing import Any

from torch import nn

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.preprocessing import Fit, Preprocessing
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.model import Network
from fewpixels.models.weights import State, load_weights, matched

_TIMM_FITS: dict[str, Fit] = {"center": "resize-crop", "squash": "squash", "border": "border"}


def from_timm(name: str, weights: Checkpoint | None) -> Network:
    import timm

    with as_input_error(f"timm cannot load {name!r}"):
        network: Any = timm.create_model(name, pretrained=weights is None)
        config = dict(network.pretrained_cfg)
        channels, height, width = config["input_size"]
    if weights is not None:
        found = matched(network.state_dict(), weights.read(), weights)
        first_layer = found.state.get(f"{config.get('first_conv')}.weight")
        if first_layer is not None and first_layer.ndim == 4:
            channels = first_layer.shape[1]
        classes = _classes_in(found.state, network, network.num_classes)
        with as_input_error(f"timm cannot load {name!r}"):
            network = timm.create_model(name, num_classes=classes, in_chans=channels)
        load_weights(network, found.state, weights)
        config |= found.standardisation

    fit, fraction = _TIMM_FITS[config.get("crop_mode") or "center"], config.get("crop_pct") or 0.875
    if fit == "squash" and fraction == 1:
        fit = "resize"
    preprocessing = Preprocessing((height, width), fit, channels, fraction, config["interpolation"])
    if fit == "border":
        preprocessing = replace(preprocessing, fill=tuple(config["mean"]))
    names = _imagenet_names(network, config)
    if names is None and weights is None:
        names = config.get("label_names")
    # The published standardisation says nothing about a network with other channels.
    mean, std = (config[key] if len(config[key]) in (1, channels) else None for key in ("mean", "std"))
    return Network(network, preprocessing, names, mean, std)


def _imagenet_names(network: Any, config: dict[str, Any]) -> list[str] | None:
    """If a timm network has the classes of some version of ImageNet."""
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    if config.get("label_names") or network.num_classes != config.get("num_classes"):
        return None
    if not (subset := infer_imagenet_subset(network)):
        return None
    info: Any = ImageNetInfo(subset)
    return [info.index_to_description(index) for index in range(info.num_classes())]


def from_torchvision(name: str, weights: Checkpoint | None) -> Network:
    """`name` is an architecture, perhaps with a version of its weights: resnet50.IMAGENET1K_V1."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture.lower() not in models.list_models(module=models):
        raise InputError(f"torchvision has no classifier named {architecture!r}.")
    with as_input_error(f"torchvision cannot load {name!r}"):
        published = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    names = list(published.meta["categories"])
    transform = published.transforms()
    side = transform.crop_size[0]
    fraction = min(side / transform.resize_size[0], 1.0)
    preprocessing = Preprocessing((side, side), "resize-crop", 3, fraction, transform.interpolation.value)
    if weights is None:
        with as_input_error(f"torchvision cannot load {name!r}"):
            network = models.get_model(architecture, weights=published)
        return Network(network, preprocessing, names, transform.mean, transform.std)

    state = weights.read()
    options = {}
    if architecture.lower() in ("googlenet", "inception_v3"):
        # As torchvision builds these two for its published weights, and so for any fine-tuned from them.
        auxiliary = any(re.search(r"(^|\.)aux", key.lower()) for key in state)
        options = {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    network = models.get_model(architecture, num_classes=len(names), **options)
    found = matched(network.state_dict(), state, weights)
    classes = _classes_in(found.state, network, len(names))
    if classes != len(names):
        network = models.get_model(architecture, num_classes=classes, **options)
    load_weights(network, found.state, weights)
    mean = found.standardisation.get("mean", transform.mean)
    std = found.standardisation.get("std", transform.std)
    return Network(network, preprocessing, names if classes == len(names) else None, mean, std)


def _classes_in(state: State, network: nn.Module, usual: int) -> int:
    """The checkpoint's number of classes, read from the last layer that has the `usual` number here."""
    heads = [
        key for key, tensor in network.state_dict().items() if tensor.shape[:1] == (usual,) and key in state
    ]
    return len(state[heads[-1]]) if heads and state[heads[-1]].ndim else usual
