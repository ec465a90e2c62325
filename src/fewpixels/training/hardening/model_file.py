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
from fewpixels.training.data import TrainingData


def unwrap(model: Any) -> Any:
    """The network without standardisation or torch's wrappers, so that its weights have the user's names."""
    if isinstance(model, Model):
        return unwrap(model.network)
    if isinstance(model, nn.DataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model


def card_for(model: nn.Module, prepared: PreparedModel, data: TrainingData) -> Card:
    architecture, names, steps, settings = None, None, Preprocessing(), {}
    if isinstance(model, Model):
        architecture = _architecture_name(model, prepared, data.shape)
        names, steps, settings = model.classes, model.preprocessing, model.standardisation
    if files := data.selection.files:
        names, steps = names or files.classes, files.origin.preprocessing
    if names is not None and len(names) != prepared.classes:
        names = None
    channels, height, width = data.shape
    steps = replace(steps, size=(height, width), channels=channels)
    return Card("classifier", architecture, data.shape, prepared.classes, names, steps, settings, training={})


def _architecture_name(model: Model, prepared: PreparedModel, shape: tuple[int, ...]) -> str | None:
    """None unless the name alone builds this very network."""
    with suppress(InputError, RuntimeError), seeded(0, torch.device("cpu")):
        if name := architecture_of(model.source):
            network: Any = model.network
            rebuilt = build(name, shape, prepared.classes).eval()
            rebuilt.load_state_dict(network.state_dict())
            images = prepared.health.probe.cpu()
            if agree(rebuilt(images), copy.deepcopy(network).cpu().eval()(images), 1e-4):
                return name
    return None


def load_like(original: nn.Module, path: Path) -> Model:
    """Load the file as its user will: into the original's own code, unless it names an architecture."""
    card, weights = read_model_file(path, "classifier")
    device = next(original.parameters()).device
    if card.architecture:
        return load_model(path).to(device)
    template, source = Network(unwrap(original)), ModelSource(type(unwrap(original)).__name__, str(path))
    if unmodified := isinstance(original, Model) and original.own_hash() == original.hash_as_loaded:
        source = ModelSource(original.source.spec, str(path), trusted=original.source.trusted)
        if runs_code(source.spec):
            with seeded(0, torch.device("cpu")):
                template = from_function(source.spec)
    # A copy, since the function may give the very same network every time.
    module = copy.deepcopy(unwrap(template.function))
    load_weights(module, weights, Checkpoint(path))
    network = Network(
        module, card.preprocessing, card.classes, record=card.training, code=template.code, **card.settings
    )
    model = Model(network, source)
    model.hash_as_loaded = model.own_hash() if unmodified else None
    return model.to(device)
