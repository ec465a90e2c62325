"""Per-image state: any object whose tensor attributes have one row for each image."""

import copy
from collections.abc import Iterable

from torch import Tensor


def keep_rows(states: Iterable[object], keep: Tensor) -> None:
    """Shrink each state to the rows where the CPU mask `keep` is true."""
    tensors = [
        (state, name, value)
        for state in states
        for name, value in vars(state).items()
        if isinstance(value, Tensor)
    ]
    rows = {
        device: keep.nonzero().squeeze(1).to(device) for device in {value.device for *_, value in tensors}
    }
    # A tensor that several attributes share is copied once.
    shrunk: dict[int, Tensor] = {}
    for state, name, value in tensors:
        if id(value) not in shrunk:
            shrunk[id(value)] = value.index_select(0, rows[value.device])
        setattr(state, name, shrunk[id(value)])


def rows_of(state: object, keep: Tensor) -> object:
    part = copy.copy(state)
    keep_rows([part], keep)
    return part
