"""The kinds of setting that attacks have. Each type carries its own check."""

from dataclasses import fields
from functools import partial
from types import NoneType
from typing import Annotated, Union, get_args, get_origin

from fewpixels.core.errors import check_positive, check_share, whole_number
from fewpixels.core.losses import Loss, check_loss

Count = Annotated[int, whole_number]
"""A whole number of at least 1."""
CountOrZero = Annotated[int, partial(whole_number, least=0)]
"""A whole number of at least 0."""
Positive = Annotated[float, check_positive]
"""A finite number above 0."""
Share = Annotated[float, check_share]
"""A number above 0, and at most 1."""
LossName = Annotated[Loss, lambda _, name: check_loss(name)]
"""Either "ce" or "cw"."""


class CheckedSettings:
    """The base of a dataclass that refuses a value which does not suit its field's type."""

    def __post_init__(self) -> None:
        for setting in fields(self):  # type: ignore[arg-type]
            value = getattr(self, setting.name)
            kinds = get_args(setting.type) if get_origin(setting.type) is Union else [setting.type]
            if value is not None or NoneType not in kinds:
                for check in getattr(kinds[0], "__metadata__", ()):
                    check(setting.name, value)
