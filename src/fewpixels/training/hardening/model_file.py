"""What a hardened model's file says of itself, and the model that it gives back."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fewpixels.classifier.health import agree
from fewpixels.classifier.isolation import seeded
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.errors import InputError
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.models.architectures import build
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.code import from_function
from fewpixels.models.loading import architecture_of, load_model, runs_code
from fewpixels.models.model import Model, ModelSource, Network
from fewpixels.models.model_file import Card, read_model_file
from fewpixels.models.weights import load_weights
from fewpixels.training.examples import Examples


def bare(model: Any) -> Any:
    """Without standardisation or torch's wrappers, so that its weights have the user's own names."""
    if isinstance(model, Model):
        return bare(model.network)
    if isinstance(model, nn.DataParallel):
        return bare(model.module)
    return bare(model._orig_mod) if hasattr(model, "_orig_mod") else model


def card_for(model: nn.Module, prepared: PreparedModel, examples: Examples) -> Card:
    loaded, files = model if isinstance(model, Model) else None, examples.selection.files
    steps = files.origin.preprocessing if files else loaded.preprocessing if loaded else Preprocessing()
    channels, height, width = examples.shape
    names = (loaded and loaded.classes) or (files and files.classes) or None
    return Card(
        "classifier",
        _rebuildable(loaded, prepared, examples.shape) if loaded else None,
        examples.shape,
        prepared.classes,
        names if names and len(names) == prepared.classes else None,
        replace(steps, size=(height, width), channels=channels),
        loaded.standardisation if loaded else {},
        {},
    )


def _rebuildable(model: Model, prepared: PreparedModel, shape: tuple[int, ...]) -> str | None:
    """Its architecture's name, if that alone gives this very network."""
    with suppress(InputError, RuntimeError), seeded(0, torch.device("cpu")):
        if name := architecture_of(model.source):
            network: Any = model.network
            (twin := build(name, shape, prepared.classes).eval()).load_state_dict(network.state_dict())
            images = prepared.health.probe.cpu()
            if agree(twin(images), copy.deepcopy(network).cpu().eval()(images), 1e-4):
                return name
    return None


def loaded_like(original: nn.Module, path: Path) -> Model:
    """As its user will load it, on the original's device."""
    card, weights = read_model_file(path, "classifier")
    device = next(original.parameters()).device
    if card.architecture:
        return load_model(path).to(device)
    blank, source = Network(bare(original)), ModelSource(type(bare(original)).__name__, str(path))
    if as_loaded := isinstance(original, Model) and original.own_hash() == original.hash_as_loaded:
        source = ModelSource(original.source.spec, str(path), trusted=original.source.trusted)
        if runs_code(source.spec):
            with seeded(0, torch.device("cpu")):
                blank = from_function(source.spec)
    # A copy, since the function may give the very same network every time.
    load_weights(twin := copy.deepcopy(bare(blank.function)), weights, Checkpoint(path))
    network = Network(
        twin, card.preprocessing, card.classes, record=card.training, code=blank.code, **card.settings
    )
    model = Model(network, source)
    model.hash_as_loaded = model.own_hash() if as_loaded else None
    return model.to(device)
