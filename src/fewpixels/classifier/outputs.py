"""From whatever a model returns to N x classes scores, and from probabilities back to logits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewpixels.core.errors import InputError

Model = Callable[[Tensor], Any]

SCORE_KEYS = ("logits", "logits_per_image", "scores", "out", "output", "probs", "probabilities")


def scores_in(output: Any, count: int) -> Tensor:
    """The scores within a tensor, array, tuple, dict or object with `.logits`, as N x outputs."""
    for name in SCORE_KEYS[:2]:
        if hasattr(output, name):
            return scores_in(getattr(output, name), count)
    if isinstance(output, Mapping):
        keys = [key for key in SCORE_KEYS if key in output] or list(output)
        if not keys or (len(keys) > 1 and keys[0] not in SCORE_KEYS):
            raise InputError(
                f"The model returns a dict with the keys {keys}. Name the class scores 'logits'."
            )
        return scores_in(output[keys[0]], count)
    if isinstance(output, tuple | list) and output:
        return scores_in(next((item for item in output if item is not None), None), count)
    if isinstance(output, np.ndarray):
        output = torch.from_numpy(output.copy())
    if not isinstance(output, Tensor):
        raise InputError(f"The model must return class scores, but it returns {type(output).__name__}.")
    # A model that ends in squeeze() drops the batch dimension of a single image.
    shape = (1, *output.shape) if count == 1 and output.ndim < 2 else tuple(output.shape)
    if shape[:1] != (count,) or sum(side > 1 for side in shape[1:]) > 1:
        raise InputError(
            f"The model must return N x classes scores, but for {count} images "
            f"it returns {tuple(output.shape)}."
        )
    if not output.is_floating_point() and output.numel() == count:
        raise InputError("The model returns class numbers. It must return a score for each class.")
    scores: Tensor = output.reshape(count, -1)
    return scores if scores.dtype == torch.float64 else scores.float()


def is_ambiguous(output: Any) -> bool:
    """Whether a tuple holds several tensors that could each be the class scores."""
    if any(hasattr(output, name) for name in SCORE_KEYS[:2]) or not isinstance(output, tuple | list):
        return False
    return sum(isinstance(item, Tensor) and item.ndim == 2 for item in output) > 1


def two_sided(scores: Tensor, boundary: float = 0.0) -> Tensor:
    """Give a binary model's single output a second column, so that argmax classifies it."""
    return torch.cat([torch.full_like(scores, boundary), scores], 1) if scores.shape[1] == 1 else scores


class LastSquash(TorchFunctionMode):
    """Remembers the input and output of the last softmax or sigmoid that ran."""

    seen: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in ("softmax", "sigmoid", "log_sigmoid", "special_softmax", "special_expit"):
            self.seen = (
                (args[0] if args else kwargs["input"]),
                output.exp() if name == "log_sigmoid" else output,
            )
        return output

    def made(self, scores: Tensor) -> bool:
        """Whether these are the probabilities that it made."""
        if self.seen is None or self.seen[1].numel() != scores.numel():
            return False
        return torch.allclose(self.seen[1].reshape_as(scores).to(scores), scores, 1e-5, 1e-7, equal_nan=True)


def plain_logits(model: Model, images: Tensor) -> Tensor:
    return scores_in(model(images), len(images))


def logits_before_squash(model: Model, images: Tensor) -> Tensor:
    """Exact even where the probabilities have saturated to 0 and 1."""
    with LastSquash() as squash:
        output = model(images)
    assert squash.seen is not None
    scores = scores_in(output, len(images))
    if squash.seen[0].numel() == scores.numel():
        return scores_in(squash.seen[0], len(images))
    # The model padded or split this batch. It may return the probabilities' logarithms.
    return _logarithms(torch.where(scores.amax(1, keepdim=True) > 0, scores, scores.exp()))


def logits_from_probabilities(model: Model, images: Tensor) -> Tensor:
    return _logarithms(plain_logits(model, images))


def _logarithms(probabilities: Tensor) -> Tensor:
    if probabilities.shape[1] == 1:
        probabilities = torch.cat([1 - probabilities, probabilities], 1)
    return probabilities.clamp_min(torch.finfo(torch.float32).tiny).log()
