"""Bringing a stored record from the format that it was written in to today's."""

from collections.abc import Callable, Mapping
from typing import Any

from fewpixels.core.errors import InputError

Json = dict[str, Any]
Steps = Mapping[int, Callable[[Json], Json]]
"""For each earlier format, what turns a record of it into one of the next."""


def migrated(stored: Json, version: object, steps: Steps, name: object) -> Json:
    """The record in the newest format. `version` is the format that it has, and `name` is for the error."""
    newest = len(steps) + 1
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise InputError(f"{name} has format {version!r}. Upgrade fewpixels to open it.")
    for number in range(version, newest):
        stored = steps[number](stored)
    return stored


def unchanged(stored: Json) -> Json:
    return stored
