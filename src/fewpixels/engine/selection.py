"""Choosing the best few of many units."""

import torch
from torch import Tensor

_BLOCK = 32


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest of N x U scores and their distinct indices. Ties never add to the count."""
    count, units = scores.shape
    if scores.device.type != "cpu" or units < 8 * _BLOCK * k:
        return scores.topk(k)
    # The CPU's topk is scalar code. The k best lie in the k blocks with the highest maxima, and
    # those maxima are vectorised.
    blocks = units // _BLOCK
    best = scores[:, : blocks * _BLOCK].view(count, _BLOCK, blocks).amax(1).topk(k).indices
    members = (best.unsqueeze(2) + torch.arange(_BLOCK) * blocks).flatten(1)
    shortlist = torch.cat([members, torch.arange(blocks * _BLOCK, units).expand(count, -1)], 1)
    values, places = scores.gather(1, shortlist).topk(k)
    return values, shortlist.gather(1, places)
