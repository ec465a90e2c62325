"""Training in bfloat16, with the weights in float32."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@contextmanager
def mixed_precision(device: torch.device) -> Iterator[None]:
    with (
        # Within any outer autocast, even a disabled one, the cache would keep the first step's weights.
        torch.autocast(device.type, torch.bfloat16, cache_enabled=False),
        _TinyMapsInFloat32() if device.type == "cpu" else nullcontext(),
    ):
        yield


class _TinyMapsInFloat32(TorchFunctionMode):
    """On a map smaller than its kernel, torch 2.14's bfloat16 weight gradient can hold stale memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 1 and _is_smaller(args[0], args[1]):
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})


def _is_smaller(maps: Tensor, kernels: Tensor) -> bool:
    return maps.shape[-1] < kernels.shape[-1] or maps.shape[-2] < kernels.shape[-2]
