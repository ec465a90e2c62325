"""A trained network in one safetensors file, with a card that says how to build and feed it.

docs/reference/model-file.md describes the format.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewpixels.core.errors import InputError, as_input_error, whole_number
from fewpixels.core.files import checksum, read_tensors, write_tensors
from fewpixels.core.images import check_size
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.core.stored import Json, Steps, migrated, unchanged

FORMAT = 4
MAX_CHANNELS = 4096
MAX_CLASSES = 100_000
_CARD = "fewpixels"


@dataclass(frozen=True)
class Card:
    kind: Literal["classifier", "generator"]
    architecture: str | None
    """None for the user's own code, which a file never names."""
    shape: tuple[int, ...]
    """C x H x W of the input."""
    outputs: int
    """How many classes."""
    classes: list[str] | None
    preprocessing: Preprocessing
    settings: dict[str, Any]
    """A classifier's `mean`, `std` and any `views`; a generator's `budget`, `threshold` and `method`."""
    training: dict[str, Any]
    """How it was trained and how it did. Loading depends on none of it."""
    mode: Literal["train", "eval"] = field(default="train", repr=False)
    """The network's mode when its weights were taken. Some layers, such as LoRA's, merge theirs in `eval`."""


def _with_method(stored: Json) -> Json:
    """Up to format 2, a generator that names no method is FSAA's."""
    settings = stored.get("settings")
    if stored.get("kind") == "generator" and isinstance(settings, dict) and "method" not in settings:
        return stored | {"settings": settings | {"method": "fsaa"}}
    return stored


# By the format that each step starts from.
_STEPS: Steps = {1: unchanged, 2: lambda stored: _with_method(stored) | {"mode": "eval"}, 3: unchanged}


def write_model_file(path: Path, card: Card, state: dict[str, Tensor]) -> None:
    text = json.dumps({"format": FORMAT, **asdict(card)})
    write_tensors(path, state, _CARD, text)


def has_card(path: Path) -> bool:
    with suppress(SafetensorError, OSError):
        return _CARD in _metadata(path)
    return False


def read_card(path: Path) -> Card:
    """Of a file that `has_card`, without reading its weights."""
    return _parsed(_metadata(path)[_CARD], path)


def read_model_file(path: Path, kind: str) -> tuple[Card, dict[str, Tensor]]:
    """The card and the weights, once their checksum and sizes have passed."""
    foreign = f"{path} is damaged, or is not a file from `fewpixels train {kind}`"
    with as_input_error(foreign):
        state, metadata = read_tensors(path)
    if _CARD not in metadata:
        raise InputError(f"{foreign}.")
    card = _parsed(metadata[_CARD], path)
    if checksum(metadata[_CARD], state) != metadata.get("sha256"):
        raise InputError(f"{path} fails its checksum: it was damaged or altered.")
    if len(card.shape) != 3:
        raise InputError(f"{path} is damaged: its input is {card.shape}, not C x H x W.")
    check_dimensions(card.shape, card.outputs)
    if card.kind != kind:
        raise InputError(f"{path} holds a {card.kind}, but a {kind} is needed here.")
    return card, state


def check_dimensions(shape: tuple[int, ...], classes: int) -> None:
    channels, height, width = (whole_number("A side of the input", side) for side in shape)
    check_size(channels * height * width)
    if channels > MAX_CHANNELS or whole_number("The number of classes", classes, 2) > MAX_CLASSES:
        raise InputError(
            f"There are {channels:,} channels and {classes:,} classes; the limits are {MAX_CHANNELS:,} and "
            f"{MAX_CLASSES:,}."
        )


def _parsed(text: str, path: Path) -> Card:
    with as_input_error(f"{path} is damaged"):
        stored = msgspec.convert(json.loads(text), dict)
    if "format" not in stored:
        raise InputError(f"{path} is damaged: its card names no format.")
    current = migrated(stored, stored["format"], _STEPS, path)
    with as_input_error(f"{path} is damaged"):
        return msgspec.convert(current, Card)


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return dict(file.metadata() or {})
