"""A trained network in one safetensors file, with a card that says how to build and feed it.

docs/model-file.md describes the format.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from fewpixels.core.errors import InputError, blamed_on, whole_number
from fewpixels.core.files import checksum, write_tensors
from fewpixels.core.images import check_size
from fewpixels.core.preprocessing import Preprocessing

FORMAT = 2
MAX_CHANNELS = 4096
MAX_CLASSES = 100_000
_CARD = "fewpixels"


@dataclass(frozen=True)
class Card:
    kind: Literal["classifier", "generator"]
    architecture: str | None
    """None for the user's own code, which a file never names."""
    shape: tuple[int, ...]
    outputs: int
    """How many classes."""
    classes: list[str] | None
    preprocessing: Preprocessing
    settings: dict[str, Any]
    """A classifier's `mean` and `std`; a generator's `budget`, `threshold` and, unless fsaa, `method`."""
    training: dict[str, Any]
    """How it was trained and how it did. Loading depends on none of it."""


def write_model_file(path: Path, card: Card, state: dict[str, Tensor]) -> None:
    text = json.dumps({"format": FORMAT, **asdict(card)})
    write_tensors(path, state, _CARD, text)


def has_card(path: Path) -> bool:
    with suppress(SafetensorError, OSError):
        return _CARD in _metadata(path)
    return False


def read_model_file(path: Path, kind: str) -> tuple[Card, dict[str, Tensor]]:
    with blamed_on(f"{path} is damaged, or is not a file from `fewpixels train {kind}`"):
        metadata = _metadata(path)
        stored = json.loads(metadata[_CARD])
        if (found := stored.pop("format")) not in range(1, FORMAT + 1):
            raise InputError(f"{path} has format {found!r}. Upgrade fewpixels to open it.")
        state = load_file(path)
        if checksum(metadata[_CARD], state) != metadata["sha256"]:
            raise InputError(f"{path} fails its checksum: it was damaged or altered.")
        steps = Preprocessing(**stored["preprocessing"])
        card = Card(**stored | {"shape": tuple(stored["shape"]), "preprocessing": steps})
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


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return dict(file.metadata() or {})
