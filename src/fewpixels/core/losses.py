"""The losses that attacks minimise."""

from typing import Literal, get_args

import torch
from torch import Tensor

from fewpixels.core.errors import InputError
from fewpixels.core.judge import margin_of, own_and_others

Loss = Literal["ce", "cw"]


def check_loss(name: str) -> None:
    if name not in get_args(Loss):
        raise InputError(f"loss must be 'ce' (cross-entropy) or 'cw' (Carlini-Wagner), not {name!r}.")


def loss_of(logits: Tensor, classes: Tensor, *, name: Loss, targeted: bool) -> Tensor:
    """Per image; lower is nearer the goal.

    `cw` is the Carlini-Wagner margin, with no floor. `ce` is cross-entropy as log-odds. Cross-entropy is
    the softplus of that, so both rank images alike and their gradients point the same way, but log-odds
    do not round to zero on a confident model.
    """
    if name == "cw":
        return -margin_of(logits, classes, targeted)
    own, others = own_and_others(logits, classes)
    # Shifted first: the gradient of logsumexp loses its digits on very large logits.
    odds = (others - own.unsqueeze(1)).logsumexp(1)
    return odds if targeted else -odds


def aimed_loss(logits: Tensor, pairs: Tensor, *, name: Loss) -> Tensor:
    """Untargeted, but aimed at one rival class. `pairs` is N x 2: the label, and the rival or -1 for any."""
    own, rival = logits.gather(1, pairs.clamp(min=0)).unbind(1)
    return torch.where(pairs[:, 1] < 0, loss_of(logits, pairs[:, 0], name=name, targeted=False), own - rival)
