"""`fp.load_model`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.core.errors import InputError
from fewpixels.engine.isolation import seeded
from fewpixels.engine.packaged import Packaged
from fewpixels.models.architectures import build, canonical_architecture
from fewpixels.models.code import absolute_spec, from_function
from fewpixels.models.formats import Format, format_of, require_trust
from fewpixels.models.model import Model, ModelSource, Network, per_channel
from fewpixels.models.model_file import Card, has_card, read_model_file
from fewpixels.models.onnx_graphs import from_onnx
from fewpixels.models.torch_graphs import from_exported, from_torchscript
from fewpixels.models.weights import load_weights, read_weights, unpickled
from fewpixels.models.zoo import from_timm, from_torchvision

ZOOS = {"timm": from_timm, "torchvision": from_torchvision}
_MODELS = "A model is timm:NAME, torchvision:NAME, file.py:function, module:function or a model file."


def load_model(
    spec: str | Path,
    *,
    weights: str | Path | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    trust: bool = False,
) -> Model:
    """Load `timm:NAME`, `torchvision:NAME`, `file.py:function`, `module:function` or a model file.

    A name or a file from `fp.train_classifier` brings its weights, preprocessing, standardisation and class
    names. `weights`, `mean` and `std` override those. The result takes images in [0, 1].

    A file may also be ONNX, which brings its input size. TorchScript, torch.export and pickled files can run
    code as they load, so they need `trust=True`.
    """
    spec = str(spec)
    zoo, _, name = spec.partition(":")
    path = None if weights is None else Path(weights).expanduser().absolute()
    if path is not None and not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file.")
    means, stds = per_channel("mean", mean), per_channel("std", std)
    # Building a network draws its initial weights from the caller's generator.
    with seeded(0, torch.device("cpu")):
        card = read_model_file(path, "classifier")[0] if path and has_card(path) else None
        if runs_code(spec):
            network = from_function(spec := absolute_spec(spec), path, trust)
        elif zoo not in ZOOS or not name:
            network = _from_file(Path(spec := str(Path(spec).expanduser().absolute())), trust)
            if path is not None:
                if not isinstance(network.function, nn.Module) or network.declared:
                    raise InputError(f"Weights go with a name or a function, and {spec} is neither.")
                load_weights(network.function, read_weights(path, trust), path)
        elif path and card and card.architecture:
            network = _from_card(path, canonical_architecture(spec))
        else:
            network = ZOOS[zoo](name, path, trust)
        network = replace(_as_trained(network.function, card), code=network.code) if card else network
    network = replace(network, mean=means or network.mean, std=stds or network.std)
    takes_levels = isinstance(graph := network.function, Packaged) and graph.signature.dtype == torch.uint8
    if takes_levels and (means or stds):
        raise InputError(f"{spec} takes 8-bit images and standardises them itself, so give no mean or std.")
    widths = {len(values) for values in (network.mean, network.std) if values and len(values) > 1}
    if len(widths | {network.preprocessing.channels or max(widths, default=1)}) > 1:
        raise InputError("mean and std must each be one number, or one for each of the model's channels.")
    if widths:
        network = replace(network, preprocessing=replace(network.preprocessing, channels=max(widths)))
    model = Model(network, ModelSource(spec, None if path is None else str(path), means, stds, trust))
    model.hash_as_loaded = model.own_hash()
    return model


def architecture_of(source: ModelSource) -> str | None:
    """The name under which a model file could hold it; None for the user's own code."""
    if source.spec.partition(":")[0] in ZOOS:
        return canonical_architecture(source.spec.partition(".")[0])
    return (
        read_model_file(Path(source.spec), "classifier")[0].architecture
        if has_card(Path(source.spec))
        else None
    )


def runs_code(spec: str) -> bool:
    """Whether it is file.py:function or module:function."""
    place, _, function = spec.rpartition(":")
    named = bool(place) and function.isidentifier()
    return named and spec.partition(":")[0] not in ZOOS and not Path(spec).is_file()


def _from_file(path: Path, trust: bool) -> Network:
    if has_card(path):
        return _from_card(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file. {_MODELS}")
    kind = format_of(path)
    if kind is Format.ONNX:
        return from_onnx(path)
    if kind in (Format.TORCHSCRIPT, Format.EXPORTED):
        require_trust(path, f"is a {kind} file", trust, "ONNX")
        return from_torchscript(path) if kind is Format.TORCHSCRIPT else from_exported(path)
    whole = unpickled(path, trust) if kind is Format.PICKLE else None
    networks = [
        each
        for each in (whole.values() if isinstance(whole, dict) else [whole])
        if isinstance(each, nn.Module)
    ]
    # A checkpoint may keep its loss function beside the network.
    networks = [each for each in networks if each.state_dict()] or networks
    if len(networks) > 1:
        raise InputError(f"{path} holds several networks. Save the one to use: torch.save(model, FILE).")
    if networks:
        return Network(networks[0].module if isinstance(networks[0], nn.DataParallel) else networks[0])
    # It names the cause if the file is cut off.
    read_weights(path, trust)
    raise InputError(
        f"{path} holds weights, but not the network. Give it as --weights, and name the network as "
        "timm:NAME, torchvision:NAME or file.py:function."
    )


def _from_card(path: Path, named: str | None = None) -> Network:
    card, state = read_model_file(path, "classifier")
    if card.architecture is None:
        raise InputError(
            f"{path} was trained with your own code. Name that MODEL, with this as its --weights."
        )
    if named and named.partition(".")[0] != card.architecture.partition(".")[0]:
        raise InputError(f"{path} holds {card.architecture}, not {named}. It is a MODEL by itself.")
    network = build(str(card.architecture), card.shape, card.outputs)
    load_weights(network, state, path)
    return _as_trained(network, card)


def _as_trained(function: Callable[[Tensor], Any], card: Card) -> Network:
    mean, std = (per_channel(name, card.settings.get(name)) for name in ("mean", "std"))
    return Network(function, card.preprocessing, card.classes, mean, std, card.training)
