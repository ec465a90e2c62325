"""How many images are worked on together. Fixed rules, so that runs repeat."""

import torch
from torch import Tensor


def chunk_size(values: int, device: torch.device) -> int:
    """Images per call of the model, for images of so many values."""
    if device.type == "cpu":
        # Larger calls are hardly faster, and their ever-changing sizes fragment the heap over a long run.
        return _fitting(5 * 2**18, values, most=64)
    return _fitting(2**25 if device.type == "cuda" else 2**22, values, most=2048)


def voting_chunk_size(pixels: int, device: torch.device) -> int:
    """The same for a model that votes. Each image is a batch of views, and a CPU's cache holds few."""
    return _fitting(2**15 if device.type == "cpu" else 2**22, pixels, most=2048)


def call_size(images: int, device: torch.device) -> int:
    """The batch that so many images are padded to: 1, 2, 3, 4, 6, 8, 12, ... on an accelerator.

    cuDNN plans every convolution anew for each size, and a shrinking batch would meet hundreds of them.
    """
    if device.type == "cpu":
        return images
    power = 1 << (images - 1).bit_length()
    return power if 4 * images > 3 * power else 3 * power // 4


def padded(batch: Tensor, size: int) -> Tensor:
    """With its last row repeated until it has at least `size`."""
    spare = size - len(batch)
    return torch.cat([batch, batch[-1:].expand(spare, *batch.shape[1:])]) if spare > 0 else batch


def group_size(values: int, device: torch.device) -> int:
    """Images per search, and per shard of a run.

    Small images go several chunks at a time, so that calls stay full as finished images leave. Large ones
    gain nothing from that, and a small shard loses less work when a run is stopped.
    """
    return max(chunk_size(values, device), _fitting(2**22, values, most=256) if values <= 2**15 else 1)


def _fitting(room: int, values: int, most: int) -> int:
    return max(1, min(most, room // values))
