"""Drop-in operations for the optimised model: the same function, computed faster."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHANNELS_LAST = torch.channels_last


def add_into(fresh: Tensor, other: Any) -> Tensor:
    """A sum that reuses the memory of a tensor that nothing else reads."""
    fits = isinstance(other, Tensor) and (other.shape, other.dtype) == (fresh.shape, fresh.dtype)
    total: Tensor = fresh.add_(other) if fits else fresh + other
    return total


class _Interleave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, even: Tensor, odd: Tensor) -> Tensor:
        halves = even.permute(0, 2, 3, 1), odd.permute(0, 2, 3, 1)
        # Pairing two tensors as complex numbers is torch's quickest interleaving copy.
        pairs = torch.view_as_real(torch.complex(*halves))
        return pairs.flatten(3).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        # ReLU's backward pass is several times slower on a strided gradient.
        return gradient[:, 0::2], gradient[:, 1::2].contiguous(memory_format=CHANNELS_LAST)


def join_and_shuffle(first: Tensor, second: Tensor) -> Tensor:
    """ShuffleNet's concatenation and channel shuffle as one copy that stays channels-last."""
    joined: Tensor = _Interleave.apply(first, second)
    return joined


class _ChannelsLastGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous(memory_format=CHANNELS_LAST) if gradient.ndim == 4 else gradient


def keep_layout(features: Tensor) -> Tensor:
    """Stop a mean's backward pass from sending a channels-first gradient down the network."""
    same: Tensor = _ChannelsLastGradient.apply(features)
    return same


class _StemGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, stem: "Stem") -> Tensor:
        ctx.stem, ctx.size = stem, images.shape[2:]
        features: Tensor = stem.conv(images)
        return features

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        conv, phases = ctx.stem.conv, ctx.stem.phases
        reach = phases.shape[2] - 1, phases.shape[3] - 1
        full = F.pixel_shuffle(F.conv2d(gradient, phases.to(gradient.dtype), padding=reach), conv.stride[0])
        (top, left), (height, width) = conv.padding, ctx.size
        return F.pad(full, (-left, width + left - full.shape[3], -top, height + top - full.shape[2])), None


class Stem(nn.Module):
    """A strided first convolution whose input gradient is one plain convolution per phase of the stride.

    The CPU's own kernel vectorises over input channels, and an image has only one or three.
    """

    phases: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        stride, (height, width) = conv.stride[0], conv.kernel_size
        weight = F.pad(conv.weight.detach(), (0, -width % stride, 0, -height % stride))
        self.register_buffer(
            "phases", F.pixel_unshuffle(weight, stride).transpose(0, 1).flip(2, 3).contiguous()
        )

    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
        strided = conv.stride[0] == conv.stride[1] > 1 and not isinstance(conv.padding, str)
        return plain and strided and conv.in_channels <= 4

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = _StemGradient.apply(images, self)
        return features
