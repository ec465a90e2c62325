"""Gradients for large changes: the same outputs, with a smooth slope for ReLU in the backward pass.

A large change carries many activations across the kink, so the exact slope is a poor guide to its effect.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# The slope is sigmoid(SHARPNESS * z / std z), with the deviation taken for each image and layer.
SHARPNESS = 5.0
# About this many rows of a feature map tell its deviation well enough.
SAMPLED_ROWS = 6

_RELUS = {F.relu, torch.relu, Tensor.relu, torch.ops.aten.relu.default}
_IN_PLACE_RELUS = {torch.relu_, Tensor.relu_, torch.ops.aten.relu_.default}


class _SmoothSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, in_place: bool) -> Tensor:
        # In a sequence the images may lie along either of the first two dimensions.
        within = tuple(range(1, z.ndim)) if z.ndim >= 4 else (-1,)
        sample = (z[:, :, :: max(1, z.shape[2] // SAMPLED_ROWS)] if z.ndim >= 4 else z).float()
        variance = sample.square().mean(within, keepdim=True) - sample.mean(within, keepdim=True).square()
        # The floor keeps the scale within float16.
        scale = SHARPNESS * variance.nan_to_num().clamp(min=1e-8).rsqrt()
        ctx.slope = (z * scale.to(z.dtype)).sigmoid_()
        if in_place:
            ctx.mark_dirty(z)
        output = z.relu_() if in_place else z.relu()
        # What ReLU itself saves. A checkpointed model recomputes that with a plain ReLU, and compares.
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.slope * gradient, None


class _SmoothSlopes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, in_place = kwargs or {}, func in _IN_PLACE_RELUS
        if (in_place or func in _RELUS) and args and args[0].requires_grad and args[0].ndim > 1:
            return _SmoothSlope.apply(args[0], in_place or kwargs.get("inplace", False))
        return func(*args, **kwargs)


@contextmanager
def smooth_slopes() -> Iterator[None]:
    """Applies to every ReLU that Python code calls inside the block. All else keeps its exact gradient."""
    # The compiler cannot trace this.
    with uncompiled(), _SmoothSlopes():
        yield


def uncompiled() -> AbstractContextManager[None]:
    # If the compiler was never imported, which takes seconds, nothing is compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
