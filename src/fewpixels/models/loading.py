"""`fp.load_model`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.classifier.graphs.packaged import Packaged
from fewpixels.classifier.isolation import seeded
from fewpixels.core.errors import InputError
from fewpixels.models.architectures import build, canonical_architecture
from fewpixels.models.checkpoints import Checkpoint, entries_of, is_averaged
from fewpixels.models.code import absolute_spec, from_function
from fewpixels.models.formats import Format, format_of, require_trust
from fewpixels.models.graphs.onnx_graphs import from_onnx
from fewpixels.models.graphs.torch_graphs import from_exported, from_torchscript
from fewpixels.models.hugging_face import from_hugging_face
from fewpixels.models.model import Model, ModelSource, Network, per_channel
from fewpixels.models.model_file import Card, has_card, read_model_file
from fewpixels.models.weights import load_weights
from fewpixels.models.zoo import from_timm, from_torchvision

ZOOS = {"timm": from_timm, "torchvision": from_torchvision, "hf": from_hugging_face}
_MODELS = (
    "A model is timm:NAME, torchvision:NAME, hf:NAME, file.py:function, module:function or a model file."
)


def load_model(
    spec: str | Path,
    *,
    weights: str | Path | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    trust: bool = False,
) -> Model:
    """Load `timm:NAME`, `torchvision:NAME`, `hf:NAME`, `file.py:function`, `module:function` or a model file.

    A name or a file from `fp.train_classifier` brings its weights, preprocessing, standardisation and class
    names. `weights`, `mean` and `std` override those. The result takes images in [0, 1]. Where a checkpoint
    has several sets of weights, "FILE#ENTRY" chooses one.

    A file may also be ONNX, which brings its input size. TorchScript, torch.export and pickled files can run
    code as they load, so they need `trust=True`.
    """
    spec = _absolute(str(spec))
    zoo, _, name = spec.partition(":")
    checkpoint = None if weights is None else Checkpoint.named(weights, trust)
    path = None if checkpoint is None else checkpoint.path
    if path is not None and not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file.")
    means, stds = per_channel("mean", mean), per_channel("std", std)
    # Building a network draws its initial weights from the caller's generator.
    with seeded(0, torch.device("cpu")):
        card = read_model_file(path, "classifier")[0] if path and has_card(path) else None
        if zoo not in ZOOS:
            network = from_function(spec) if runs_code(spec) else _from_file(Checkpoint.named(spec, trust))
            if checkpoint is not None:
                _fill(network, checkpoint, spec, told=bool(means or stds))
        elif path and card and card.architecture:
            network = _from_card(path, canonical_architecture(spec))
        else:
            network = ZOOS[zoo](name, checkpoint)
        if checkpoint is not None:
            checkpoint.check_entry_found()
        network = replace(_as_trained(network.function, card), code=network.code) if card else network
    if network.declared and (means or stds):
        # A graph's pixel range is replaced as a whole.
        network = replace(network, mean=None, std=None)
    network = replace(network, mean=means or network.mean, std=stds or network.std)
    takes_levels = isinstance(graph := network.function, Packaged) and graph.signature.dtype == torch.uint8
    if takes_levels and (means or (0,), stds or (1,)) != ((0,), (1,)):
        raise InputError(f"{spec} takes 8-bit images and standardises them itself, so give no mean or std.")
    widths = {len(values) for values in (network.mean, network.std) if values and len(values) > 1}
    if len(widths | {network.preprocessing.channels or max(widths, default=1)}) > 1:
        raise InputError("mean and std must each be one number, or one for each of the model's channels.")
    if widths:
        network = replace(network, preprocessing=replace(network.preprocessing, channels=max(widths)))
    model = Model(
        network, ModelSource(spec, None if checkpoint is None else str(checkpoint), means, stds, trust)
    )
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


def _absolute(spec: str) -> str:
    """As it is recorded, so that it means the same from another folder."""
    zoo, _, name = spec.partition(":")
    if zoo in ZOOS and name:
        folder = Path(name).expanduser().absolute()
        return f"hf:{folder}" if zoo == "hf" and folder.is_dir() else spec
    if runs_code(spec):
        return absolute_spec(spec)
    path = Path(spec).expanduser().absolute()
    return f"hf:{path}" if (path / "config.json").is_file() else str(path)


def _fill(network: Network, checkpoint: Checkpoint, spec: str, told: bool) -> None:
    """`told` is whether the user has given a standardisation."""
    if not isinstance(network.function, nn.Module) or network.declared:
        raise InputError(f"Weights go with a name or a torch.nn.Module, and {spec} gives neither.")
    if (stored := load_weights(network.function, checkpoint.read(), checkpoint)) and not told:
        words = " ".join(f"--{name} {','.join(f'{x:.6g}' for x in each)}" for name, each in stored.items())
        raise InputError(
            f"{checkpoint} stores a standardisation beside the network. Give {words} to apply it, or "
            "--mean 0 --std 1 if your code does that itself."
        )


def _from_file(source: Checkpoint) -> Network:
    path, trust = source.path, source.trust
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, but has no config.json from transformers. Name the model's file in it; a "
            "TensorFlow SavedModel must be converted to ONNX."
        )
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
    whole = source.unpickled() if kind is Format.PICKLE else None
    entries = {"model": whole} if isinstance(whole, nn.Module) else entries_of(whole)
    networks = {name: each for name, each in entries.items() if isinstance(each, nn.Module)}
    # A checkpoint may keep its loss function beside the network.
    networks = {name: each for name, each in networks.items() if list(each.parameters())} or networks
    if networks:
        averaged = any(is_averaged(name) and entries_of(each) for name, each in entries.items())
        network = next(iter(networks.values())) if averaged else networks[source.choose(networks)]
        network = network.module if isinstance(network, nn.DataParallel) else network
        if averaged:
            load_weights(network, source.weights_in(whole), source)
        source.check_entry_found()
        return Network(network)
    # It names the cause if the file is cut off.
    source.read()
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
    load_weights(network, state, Checkpoint(path))
    return _as_trained(network, card)


def _as_trained(function: Callable[[Tensor], Any], card: Card) -> Network:
    mean, std = (per_channel(name, card.settings.get(name)) for name in ("mean", "std"))
    return Network(function, card.preprocessing, card.classes, mean, std, card.training)
