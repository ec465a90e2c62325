"""`fp.load_model`: pick the loader for a name or a file, and apply any weights, mean and std."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from fewpixels.classifier.graphs.packaged import Packaged
from fewpixels.classifier.isolation import seeded
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.models.architectures import build, canonical_architecture
from fewpixels.models.checkpoints import Checkpoint, entries_of, is_averaged
from fewpixels.models.code import absolute_spec, from_function
from fewpixels.models.formats import Format, format_of, require_trust
from fewpixels.models.graphs.onnx_graphs import from_onnx
from fewpixels.models.graphs.torch_graphs import from_exported, from_torchscript
from fewpixels.models.hugging_face import from_hugging_face
from fewpixels.models.model import Model, ModelSource, Network, per_channel
from fewpixels.models.model_file import Card, has_card, read_card, read_model_file
from fewpixels.models.weights import load_weights
from fewpixels.models.zoo import from_timm, from_torchvision
from fewpixels.voting.model import Voting
from fewpixels.voting.views import Views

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
    """Load a classifier, together with what is known of its preprocessing and classes.

    A published name, or a file from `fp.train_classifier`, brings its weights, preprocessing, standardisation
    and class names. An ONNX, torch.export or traced file brings its input size.

    Args:
        spec: `timm:NAME`, `torchvision:NAME`, `hf:NAME` or `hf:FOLDER`; `file.py:function` or
            `module:function`, which is called with no arguments and returns the model; or a model file, whose
            format is told from its content.
        weights: A safetensors or `torch.save` checkpoint to load into the network. Where it has several sets
            of weights, "FILE#ENTRY" chooses one.
        mean: What to subtract from images in [0, 1]: one number, or one for each channel. It overrides what
            the model brings.
        std: What to divide them by after that, in the same form.
        trust: Allows TorchScript, torch.export and pickled files, which can run any code as they load.

    Returns:
        A `torch.nn.Module` that takes float N x C x H x W images in [0, 1].

    Raises:
        InputError: If the model cannot be loaded, or if any layer of the checkpoint is missing or stray.
    """
    spec = _absolute(str(spec))
    checkpoint = None
    if weights is not None:
        checkpoint = Checkpoint.named(weights, trust)
        if not checkpoint.path.is_file():
            raise InputError(f"{checkpoint.path} does not exist, or is not a file.")
        weights = str(checkpoint)
    source = ModelSource(spec, weights, per_channel("mean", mean), per_channel("std", std), trust)
    # Building a network draws its initial weights from the caller's generator.
    with seeded(0, torch.device("cpu")):
        network = _network(source, checkpoint)
    model = Model(_with_standardisation(network, source), source)
    model.hash_as_loaded = model.own_hash()
    return model


def architecture_of(source: ModelSource) -> str | None:
    """The name under which a model file could hold it; None for the user's own code."""
    if source.spec.partition(":")[0] in ZOOS:
        return canonical_architecture(source.spec.partition(".")[0])
    path = Path(source.spec)
    return read_card(path).architecture if has_card(path) else None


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


def _network(source: ModelSource, checkpoint: Checkpoint | None) -> Network:
    spec = source.spec
    zoo, _, name = spec.partition(":")
    card = None
    if checkpoint is not None and has_card(checkpoint.path):
        card, _ = read_model_file(checkpoint.path, "classifier")
        if "views" in card.settings:
            raise InputError(
                f"{checkpoint.path} holds a certified model. Give it as the MODEL, not as weights."
            )

    if zoo not in ZOOS:
        network = from_function(spec) if runs_code(spec) else _from_file(spec, source.trusted)
        if checkpoint is not None:
            _load_checkpoint(network, checkpoint, source)
    elif checkpoint is not None and card is not None and card.architecture:
        network = _from_model_file(checkpoint.path, canonical_architecture(spec))
    else:
        network = ZOOS[zoo](name, checkpoint)

    if checkpoint is not None:
        checkpoint.check_entry_found()
    # Weights that fewpixels trained bring their own preprocessing and classes.
    return network if card is None else replace(_as_trained(network.function, card), code=network.code)


def _with_standardisation(network: Network, source: ModelSource) -> Network:
    """With the caller's mean and std in place of its own."""
    if network.declared and (source.mean or source.std):
        # A graph's pixel range is replaced as a whole.
        network = replace(network, mean=None, std=None)
    network = replace(network, mean=source.mean or network.mean, std=source.std or network.std)

    takes_bytes = isinstance(network.function, Packaged) and network.function.signature.dtype == torch.uint8
    if takes_bytes and (source.mean not in (None, (0,)) or source.std not in (None, (1,))):
        raise InputError(
            f"{source.spec} takes 8-bit images and standardises them itself, so give no mean or std."
        )
    # A mean or std of several numbers tells the channels.
    for values in (network.mean, network.std):
        if values and len(values) > 1:
            if network.preprocessing.channels not in (None, len(values)):
                raise InputError(
                    "mean and std must each be one number, or one for each of the model's channels."
                )
            network = replace(network, preprocessing=replace(network.preprocessing, channels=len(values)))
    return network


def _load_checkpoint(network: Network, checkpoint: Checkpoint, source: ModelSource) -> None:
    if not isinstance(network.function, nn.Module) or network.declared:
        raise InputError(f"Weights go with a name or a torch.nn.Module, and {source.spec} gives neither.")
    standardisation = load_weights(network.function, checkpoint.read(), checkpoint)
    if standardisation and not (source.mean or source.std):
        mean, std = (",".join(f"{value:.6g}" for value in standardisation[name]) for name in ("mean", "std"))
        raise InputError(
            f"{checkpoint} stores a standardisation beside the network. Give --mean {mean} --std {std} to "
            "apply it, or --mean 0 --std 1 if your code does that itself."
        )


def _from_file(spec: str, trust: bool) -> Network:
    source = Checkpoint.named(spec, trust)
    path = source.path
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, but has no config.json from transformers. Name the model's file in it; a "
            "TensorFlow SavedModel must be converted to ONNX."
        )
    if has_card(path):
        return _from_model_file(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file. {_MODELS}")
    kind = format_of(path)
    if kind is Format.ONNX:
        return from_onnx(path)
    if kind in (Format.TORCHSCRIPT, Format.EXPORTED):
        require_trust(path, f"is a {kind} file", trust, "ONNX")
        return from_torchscript(path) if kind is Format.TORCHSCRIPT else from_exported(path)
    if kind is Format.PICKLE and (module := _pickled_module(source)) is not None:
        return Network(module)
    # It names the cause if the file is cut off.
    source.read()
    raise InputError(
        f"{path} holds weights, but not the network. Give it as --weights, and name the network as "
        "timm:NAME, torchvision:NAME or file.py:function."
    )


def _pickled_module(source: Checkpoint) -> nn.Module | None:
    """The network that was saved whole, alone or within a checkpoint; with its averaged weights, if any."""
    content = source.unpickled()
    entries = {"model": content} if isinstance(content, nn.Module) else entries_of(content)
    modules = {name: entry for name, entry in entries.items() if isinstance(entry, nn.Module)}
    # A checkpoint may keep its loss function beside the network.
    modules = {name: module for name, module in modules.items() if list(module.parameters())} or modules
    if not modules:
        return None
    has_averaged = any(is_averaged(name) and entries_of(entry) for name, entry in entries.items())
    module = next(iter(modules.values())) if has_averaged else modules[source.choose(modules)]
    if isinstance(module, nn.DataParallel):
        module = module.module
    if has_averaged:
        load_weights(module, source.weights_in(content), source)
    source.check_entry_found()
    return module


def _from_model_file(path: Path, named: str | None = None) -> Network:
    """`named` is the architecture that the caller expects in it."""
    card, state = read_model_file(path, "classifier")
    if card.architecture is None:
        raise InputError(
            f"{path} was trained with your own code. Name that MODEL, with this as its --weights."
        )
    if named and named.partition(".")[0] != card.architecture.partition(".")[0]:
        raise InputError(f"{path} holds {card.architecture}, not {named}. It is a MODEL by itself.")
    views = _views_on(card, path)
    shape = card.shape if views is None else (card.shape[0], *views.size)
    network = build(card.architecture, shape, card.outputs)
    load_weights(network, state, Checkpoint(path))
    if views is not None:
        # A certificate comes from this very network, with no optimised copy, and this is a quarter faster.
        network = Voting(views, network).to(memory_format=torch.channels_last)
    return _as_trained(network, card)


def _views_on(card: Card, path: Path) -> Views | None:
    if "views" not in card.settings:
        return None
    with as_input_error(f"{path} is damaged"):
        return msgspec.convert(card.settings["views"] | {"image": card.shape[1:]}, Views)


def _as_trained(function: Callable[[Tensor], Any], card: Card) -> Network:
    mean, std = (per_channel(name, card.settings.get(name)) for name in ("mean", "std"))
    return Network(function, card.preprocessing, card.classes, mean, std, card.training)
