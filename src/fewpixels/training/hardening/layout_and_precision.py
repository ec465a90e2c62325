"""Channels-last and mixed precision for a user's network in training, each only if its logits still agree."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fewpixels.classifier.health import Health, agree, probe_loss
from fewpixels.classifier.optimise.recipes import has_bfloat16, has_depthwise
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.wrapper import Classifier
from fewpixels.training.precision import mixed_precision


def choose_layout_and_precision(health: Health) -> tuple[Classifier, str]:
    """A classifier on the very same weights, which stay float32; and the precision that it computes in."""
    classifier, device = health.classifier, health.probe.device
    network: Any = classifier.model
    layout = torch.channels_last
    if device.type != "mps" and all(tensor.ndim < 5 for tensor in network.state_dict().values()):
        trial = replace(classifier, model=copy.deepcopy(network).to(memory_format=layout), layout=layout)
        if _logits_agree(trial, health, 1e-2):
            classifier = replace(trial, model=network.to(memory_format=layout))
    mixed = replace(classifier, read_logits=partial(_in_bfloat16, classifier.read_logits))
    if has_bfloat16(device) and not has_depthwise(network) and _logits_agree(mixed, health, 5e-2):
        return mixed, "bfloat16"
    return classifier, "float32"


def _logits_agree(classifier: Classifier, health: Health, tolerance: float) -> bool:
    try:
        logits = classifier.gradient(health.probe, health.logits.argmax(1), probe_loss)[0]
    except Exception:  # The user's code may raise anything, as `view` does on channels-last.
        return False
    return agree(health.logits, logits, tolerance)


def _in_bfloat16(read_logits: Callable[[Model, Tensor], Tensor], model: Model, images: Tensor) -> Tensor:
    with mixed_precision(images.device):
        return read_logits(model, images)
