"""Per-image state: any object or dict whose tensors have one row for each image."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor


def keep_rows(states: Iterable[object], keep: Tensor) -> None:
    """Shrink each state to the rows where the CPU mask `keep` is true."""
    rows = keep.nonzero().squeeze(1)
    rows_on: dict[torch.device, Tensor] = {}
    # A tensor that several attributes share is copied once. Tensors hash by identity.
    shrunk: dict[Tensor, Tensor] = {}
    for state in states:
        members = state if isinstance(state, dict) else vars(state)
        for name, value in members.items():
            if isinstance(value, Tensor):
                if value.device not in rows_on:
                    rows_on[value.device] = rows.to(value.device)
                if value not in shrunk:
                    shrunk[value] = value.index_select(0, rows_on[value.device])
                members[name] = shrunk[value]


def rows_of(state: object, keep: Tensor) -> object:
    part = copy.copy(state)
    keep_rows([part], keep)
    return part
