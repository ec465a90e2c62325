"""Random numbers that belong to the image: the same in any batch, at any position, on any device."""

import math
from typing import Any

import torch
from torch import Tensor

# SplitMix64's constants, as signed integers. Integer products wrap around.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def _mix(bits: Tensor) -> Tensor:
    # A step draws many small tensors, on which an operation costs NumPy a fraction of what it costs torch.
    mixed: Any = bits.numpy() if bits.is_cpu else bits
    for shift, factor in _ROUNDS:
        mixed = (mixed ^ ((mixed >> shift) & (2 ** (64 - shift) - 1))) * factor
    return torch.as_tensor(mixed)


def _sequence(length: int, device: torch.device) -> Tensor:
    return torch.arange(1, length + 1, device=device) * _STEP


def image_keys(images: Tensor, seed: int) -> Tensor:
    """One key per image, from its content and the seed."""
    content = (images.flatten(1) * 65535).round().long()
    return branch((content * _mix(_sequence(content.shape[1], images.device))).sum(1), seed)


def branch(keys: Tensor, number: int) -> Tensor:
    """Independent keys for each `number`."""
    return _mix(keys + (((number + 1) * _STEP + 2**63) % 2**64 - 2**63))


def uniform(keys: Tensor, *shape: int) -> Tensor:
    """N x shape floats in [0, 1)."""
    bits = _mix(keys.unsqueeze(1) + _sequence(math.prod(shape), keys.device))
    return ((bits & (2**24 - 1)).float() / 2**24).view(len(keys), *shape)
