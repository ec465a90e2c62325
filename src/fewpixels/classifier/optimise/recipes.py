"""The optimised model that the search runs on. A fixed rule chooses it, and it is checked before use."""

import copy
import logging
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.classifier.health import Health, probe_loss
from fewpixels.classifier.internals import cpu_has_bfloat16, may_have_hooks
from fewpixels.classifier.optimise.rewrites import rewritten
from fewpixels.classifier.wrapper import Classifier
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code
from fewpixels.core.judge import magnitude

Tuning = Literal["auto", "float32", "bfloat16", "compiled", "off"]

# Below this, a network's time goes to memory traffic and dispatch, which bfloat16 does not help.
BFLOAT16_LEAST_WEIGHTS = 2_000_000
# A copy's logits may be off by this share of their range, and its gradients must have this cosine.
FLOAT32_AGREEMENT = 1e-3, 0.99
TF32_AGREEMENT = 1e-2, 0.98
BFLOAT16_AGREEMENT = 0.05, 0.8

logger = logging.getLogger("fewpixels")


@dataclass(frozen=True)
class Recipe:
    """What is done to the copy. A run's manifest records it."""

    copied: bool = False
    folded: bool = False
    channels_last: bool = False
    bfloat16: bool = False
    compiled: bool = False
    converted: bool = False
    """Whether it starts from a surrogate."""

    def __str__(self) -> str:
        if not self.copied:
            return "a surrogate" if self.converted else "the original model"
        steps = {
            "converted": self.converted,
            "folded batch norm": self.folded,
            "channels-last": self.channels_last,
            "bfloat16": self.bfloat16,
            "compiled": self.compiled,
        }
        done = ", ".join(["frozen weights", *(name for name, on in steps.items() if on)])
        return f"an optimised copy ({done})"


@dataclass(frozen=True)
class OptimisedModel:
    classifier: Classifier
    recipe: Recipe
    error: float = 0.0
    """The largest gap between its logits and the original's on the probe."""


def check_tuning(tuning: Tuning) -> None:
    if tuning not in get_args(Tuning):
        raise InputError(f"tuning must be one of {', '.join(get_args(Tuning))}, not {tuning!r}.")


def recipes_for(health: Health, tuning: Tuning) -> list[Recipe]:
    """What to try, fastest first. It depends on the model and the kind of device, never on a timing."""
    check_tuning(tuning)
    if health.surrogate and not (tuning == "off" and health.classifier.differentiable):
        return [replace(each, converted=True) for each in (*recipes_for(health.surrogate, tuning), Recipe())]
    model, device = health.classifier.model, health.probe.device
    unfit = health.codes & {Code.RANDOM_OUTPUTS, Code.BATCH_DEPENDENT, Code.ADAPTS}
    if tuning == "off" or unfit or not isinstance(model, nn.Module):
        return []
    # Hooks belong to the original: a copy would call them with the wrong module, and folding skips them.
    if may_have_hooks(model):
        return []
    if health.classifier.dtype != torch.float32 or not any(p.ndim > 1 for p in model.parameters()):
        return []
    channels_last = any(isinstance(each, nn.Conv2d) for each in model.modules()) and device.type != "mps"
    bfloat16_gains = (
        has_bfloat16(device)
        and sum(weight.numel() for weight in model.parameters()) >= BFLOAT16_LEAST_WEIGHTS
        and not has_depthwise(model)
    )
    recipes = [Recipe(copied=True, folded=folded, channels_last=channels_last) for folded in (True, False)]
    if tuning == "bfloat16" or (tuning != "float32" and bfloat16_gains):
        recipes = [replace(recipe, bfloat16=True) for recipe in recipes] + recipes
    # Only on request: it takes up to a minute, and no rule that we know tells which models gain.
    if tuning == "compiled":
        recipes = [replace(recipe, compiled=True) for recipe in recipes] + recipes
    return recipes


def has_bfloat16(device: torch.device) -> bool:
    """In hardware; torch also emulates it, slowly."""
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and cpu_has_bfloat16()


def has_depthwise(model: nn.Module) -> bool:
    """Such convolutions are slower in bfloat16."""
    return any(
        isinstance(each, nn.Conv2d) and each.groups == each.in_channels > 1 for each in model.modules()
    )


def optimise(health: Health, recipes: list[Recipe]) -> OptimisedModel:
    """The first recipe whose copy agrees with the original, or else the original."""
    for recipe in recipes:
        base = health.surrogate if recipe.converted else health
        if base is None:
            continue
        if not recipe.copied:
            return OptimisedModel(base.classifier, recipe, base.error)
        try:
            classifier = _build(base, recipe)
            return OptimisedModel(classifier, recipe, base.error + _checked_error(classifier, base, recipe))
        except Exception as error:  # Copying and tracing run the user's code, which may raise anything.
            logger.debug("Not searching on %s: %r", recipe, error)
    return OptimisedModel(health.classifier, Recipe())


def _build(health: Health, recipe: Recipe) -> Classifier:
    model: Any = copy.deepcopy(health.classifier.model).requires_grad_(False)  # type: ignore[attr-defined]
    if recipe.folded:
        model = rewritten(model, health.probe.device).requires_grad_(False)
    layout = torch.channels_last if recipe.channels_last else torch.contiguous_format
    if recipe.channels_last:
        model = model.to(memory_format=layout)
    if recipe.bfloat16:
        model = _InBfloat16(model, health.logits.shape[1])
    if recipe.compiled:
        model = torch.compile(model, dynamic=True)
    return replace(health.classifier, model=model, layout=layout)


def _checked_error(optimised: Classifier, health: Health, recipe: Recipe) -> float:
    """Raises unless logits and gradients match the original's on the probe."""
    logits, gradient = optimised.gradient(health.probe, health.logits.argmax(1), probe_loss)
    error = float((logits - health.logits).abs().max())
    spread = float(
        torch.minimum(health.logits.amax(1) - health.logits.amin(1), 2 * magnitude(health.logits)).max()
    )
    # CUDA's float32 convolutions keep 10 bits by default, and the search may use them.
    in_float32 = TF32_AGREEMENT if health.probe.is_cuda else FLOAT32_AGREEMENT
    largest_error, least_cosine = BFLOAT16_AGREEMENT if recipe.bfloat16 else in_float32
    if not error <= largest_error * spread:
        raise ValueError(f"logits differ by {error:.3g} where they span {spread:.3g}")
    ours, theirs = (
        F.normalize(each.flatten(1).nan_to_num(0, 0, 0), eps=1e-30) for each in (gradient, health.gradient)
    )
    # Half the squared distance of unit vectors is 1 - cosine, and is also 0 where both gradients vanish.
    if not float((ours - theirs).square().sum(1).mean()) / 2 <= 1 - least_cosine:
        raise ValueError("gradients differ")
    return error


class _InBfloat16(nn.Module):
    """Convolutions and linear layers in bfloat16. Standardisation and the logits stay float32."""

    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__()
        self.model = model
        for name, module in list(model.named_modules()):
            if name and isinstance(module, nn.Linear) and module.out_features in (classes, 1):
                model.set_submodule(name, _InFloat32(module))
            elif isinstance(module, nn.Conv2d | nn.Linear):
                module.to(torch.bfloat16)

    def forward(self, images: Tensor) -> Any:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.model(images)


class _InFloat32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Any:
        with torch.autocast(features.device.type, enabled=False):
            return self.layer(features.float())
