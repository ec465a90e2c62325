"""Gradients for large changes: the same outputs, with a smooth slope for ReLU in the backward pass.

A large change carries many activations across the kink, so the exact slope is a poor guide to its effect.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# The slope is sigmoid(SHARPNESS * z / std z), with the deviation taken for each image and layer.
SHARPNESS = 5.0
# About this many rows of a feature map tell its deviation well enough.
SAMPLED_ROWS = 6

_IN_PLACE = {F.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True}


class _SmoothSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, in_place: bool) -> Tensor:
        sample = (z[:, :, :: max(1, z.shape[2] // SAMPLED_ROWS)] if z.ndim == 4 else z).float()
        within = tuple(range(1, z.ndim))
        variance = sample.square().mean(within, keepdim=True) - sample.mean(within, keepdim=True).square()
        scale = (SHARPNESS * variance.clamp(min=1e-20).rsqrt()).clamp(max=torch.finfo(z.dtype).max)
        ctx.save_for_backward((z * scale.to(z.dtype)).sigmoid_())
        if in_place:
            ctx.mark_dirty(z)
        return z.relu_() if in_place else z.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradient, None


class SmoothSlopes(TorchFunctionMode):
    """Applies to every ReLU that Python code calls inside the block. All else keeps its exact gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _IN_PLACE and args and args[0].requires_grad and args[0].ndim > 1:
            return _SmoothSlope.apply(args[0], _IN_PLACE[func] or kwargs.get("inplace", False))
        return func(*args, **kwargs)
