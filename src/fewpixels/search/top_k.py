"""Choosing the best few of many units."""

import math

import torch
from torch import Tensor

_LEAST_BLOCK = 4


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest of N x U scores and their distinct indices. Ties never add to the count."""
    count, units = scores.shape
    block = min(32, math.isqrt(units // k))
    if scores.device.type != "cpu" or block < _LEAST_BLOCK or units < 256:
        return scores.topk(k)
    # The CPU's topk is scalar code. The k best lie in the k blocks with the highest maxima, and
    # those maxima are vectorised.
    blocks = units // block
    best = scores[:, : blocks * block].view(count, block, blocks).amax(1).topk(k).indices
    members = (best.unsqueeze(2) + torch.arange(block) * blocks).flatten(1)
    shortlist = torch.cat([members, torch.arange(blocks * block, units).expand(count, -1)], 1)
    values, places = scores.gather(1, shortlist).topk(k)
    return values, shortlist.gather(1, places)
