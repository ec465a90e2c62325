"""Bringing a stored record from the format that it was written in to today's."""

from collections.abc import Callable, Mapping
from typing import Any

from fewpixels.core.errors import InputError

Json = dict[str, Any]
Steps = Mapping[int, Callable[[Json], Json]]
"""For each earlier format, what turns a record of it into one of the next."""


def migrated(stored: Json, found: object, steps: Steps, name: object) -> Json:
    """`found` is the record's format."""
    newest = len(steps) + 1
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(f"{name} has format {found!r}. Upgrade fewpixels to open it.")
    for number in range(found, newest):
        stored = steps[number](stored)
    return stored


def unchanged(stored: Json) -> Json:
    return stored
