"""Gradients through steps that are differentiable, but that torch refuses to differentiate as they stand."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class Unblocked(TorchFunctionMode):
    """Autograd cannot save a weight made in inference mode. cuDNN's recurrent layers need training mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not name.startswith("__get"):
            args, kwargs = _ordinary(args), {key: _ordinary(each) for key, each in (kwargs or {}).items()}
        enabled = torch.backends.cudnn.enabled
        try:
            torch.backends.cudnn.enabled = enabled and name not in _RECURRENT
            return func(*args, **kwargs or {})
        finally:
            torch.backends.cudnn.enabled = enabled


def _ordinary(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_ordinary, value))
    return value.detach().clone() if isinstance(value, Tensor) and value.is_inference() else value
