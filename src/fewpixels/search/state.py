"""Per-image state: any object whose tensor attributes have one row per image."""

import copy
from typing import TypeVar

from torch import Tensor

State = TypeVar("State")


def keep_rows(state: object, keep: Tensor) -> None:
    """Shrink `state` to the rows where the CPU mask `keep` is true."""
    rows = keep.nonzero().squeeze(1)
    # Attributes that are one tensor stay one tensor, which saves copying it twice.
    kept: dict[int, Tensor] = {}
    for name, value in list(vars(state).items()):
        if isinstance(value, Tensor):
            rows = rows.to(value.device)
            if id(value) not in kept:
                kept[id(value)] = value.index_select(0, rows)
            setattr(state, name, kept[id(value)])


def rows_of(state: State, rows: Tensor) -> State:
    part = copy.copy(state)
    keep_rows(part, rows)
    return part
