"""Faster ways to call a user's network while it trains. Each is used only if its logits stay the same."""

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


def quick_calls(health: Health) -> tuple[Classifier, str]:
    """A classifier on the very same weights, which stay float32; and the precision that it computes in."""
    classifier, device = health.classifier, health.probe.device
    network: Any = classifier.model
    last = torch.channels_last
    if device.type != "mps" and all(each.ndim < 5 for each in network.state_dict().values()):
        trial = replace(classifier, model=copy.deepcopy(network).to(memory_format=last), layout=last)
        if _works(trial, health, 1e-2):
            classifier = replace(trial, model=network.to(memory_format=last))
    mixed = replace(classifier, read_logits=partial(_in_bfloat16, classifier.read_logits))
    if has_bfloat16(device) and not has_depthwise(network) and _works(mixed, health, 5e-2):
        return mixed, "bfloat16"
    return classifier, "float32"


def _works(classifier: Classifier, health: Health, tolerance: float) -> bool:
    try:
        logits = classifier.gradient(health.probe, health.logits.argmax(1), probe_loss)[0]
    except Exception:  # The user's code may raise anything, as `view` does on channels-last.
        return False
    return agree(health.logits, logits, tolerance)


def _in_bfloat16(read_logits: Callable[[Model, Tensor], Tensor], model: Model, images: Tensor) -> Tensor:
    with mixed_precision(images.device):
        return read_logits(model, images)
