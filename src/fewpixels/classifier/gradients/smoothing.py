"""Gradients for large changes: the same outputs, with smoother slopes in the backward pass.

A large change carries many activations across their bend, so the exact slope is a poor guide to its effect.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# ReLU's slope is sigmoid(SHARPNESS * z / std z), with the deviation taken for each image and layer.
SHARPNESS = 5.0
# Any other activation's is its mean slope within so many deviations.
WIDTH = 0.5
# Attention saturates, so the gradient through its queries and keys overstates. This share of it is kept.
ATTENTION_SHARE = 0.5
# About this many rows of a feature map tell its deviation well enough.
SAMPLED_ROWS = 6

_aten = torch.ops.aten
_RELUS = {F.relu, torch.relu, Tensor.relu, _aten.relu.default}
_IN_PLACE_RELUS = {torch.relu_, Tensor.relu_, _aten.relu_.default}
_CURVES = {F.gelu, F.silu, _aten.gelu.default, _aten.silu.default}
_ATTENTIONS = {
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
    _aten.scaled_dot_product_attention.default,
}


class _SmoothSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, curve: Callable[[Tensor], Tensor] | None, in_place: bool) -> Tensor:
        """With no `curve` it is ReLU."""
        deviation = _deviation(z)
        if curve is None:
            ctx.slope = (z * (SHARPNESS / deviation).to(z.dtype)).sigmoid_()
            output = z.relu_() if in_place else z.relu()
        else:
            width = (WIDTH * deviation).to(z.dtype)
            ctx.slope = curve(z + width).sub_(curve(z - width)).div_(2 * width)
            output = z.copy_(curve(z)) if in_place else curve(z)
        if in_place:
            ctx.mark_dirty(z)
        # Each saves one tensor. A checkpointed model recomputes it with the plain function, and compares.
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.slope.mul_(gradient), None, None


def _deviation(z: Tensor) -> Tensor:
    # In a sequence the images may lie along either of the first two dimensions.
    within = tuple(range(1, z.ndim)) if z.ndim >= 4 else (-1,)
    sample = (z[:, :, :: max(1, z.shape[2] // SAMPLED_ROWS)] if z.ndim >= 4 else z).float()
    variance = sample.square().mean(within, keepdim=True) - sample.mean(within, keepdim=True).square()
    # The floor keeps its inverse within float16.
    return variance.nan_to_num().clamp(min=1e-8).sqrt()


class _Damped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ATTENTION_SHARE * gradient


class _SmoothSlopes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ATTENTIONS:
            return func(*map(_Damped.apply, args[:2]), *args[2:], **kwargs)
        is_relu = func in _RELUS or func in _IN_PLACE_RELUS
        if (is_relu or func in _CURVES) and args and args[0].requires_grad and args[0].ndim > 1:
            settings = {name: value for name, value in kwargs.items() if name != "inplace"}
            in_place = func in _IN_PLACE_RELUS or kwargs.get("inplace", False)
            return _SmoothSlope.apply(args[0], None if is_relu else partial(func, **settings), in_place)
        return func(*args, **kwargs)


@contextmanager
def smooth_slopes() -> Iterator[None]:
    """Applies to ReLU, GELU, SiLU and attention, where Python code calls them inside the block."""
    # The compiler cannot trace this.
    with uncompiled(), _SmoothSlopes():
        yield


def uncompiled() -> AbstractContextManager[None]:
    # If the compiler was never imported, which takes seconds, nothing is compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
