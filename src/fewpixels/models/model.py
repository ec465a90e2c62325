"""A network together with everything needed to feed it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.core.errors import InputError
from fewpixels.core.files import hash_of
from fewpixels.core.preprocessing import Preprocessing


@dataclass(frozen=True)
class ModelSource:
    """The arguments of `load_model`, with absolute paths."""

    spec: str
    """The model's name or file."""
    weights: str | None = None
    """The checkpoint, with any `#ENTRY`."""
    mean: Sequence[float] | None = None
    """The mean that the caller gave, if any."""
    std: Sequence[float] | None = None
    """The standard deviation that the caller gave, if any."""
    trusted: bool = False
    """Only for the record. A run folder cannot vouch for a file."""


@dataclass(frozen=True)
class Network:
    """What the loader of one format returns: a function on standardised images, and how to feed it."""

    function: Callable[[Tensor], Any]
    preprocessing: Preprocessing = Preprocessing()  # noqa: RUF009, it is frozen
    classes: list[str] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    record: dict[str, Any] | None = None
    """How it was trained, if by fewpixels."""
    declared: bool = False
    """Whether its size is only what a graph takes, which says nothing of how images were brought to it."""
    code: str | None = None
    """A hash of the user's function that built it."""


class Model(nn.Module):
    """A classifier from `fp.load_model`, in evaluation mode.

    Call it on float N x C x H x W images in [0, 1]; it standardises them itself. Give it to `fp.load_data`,
    which then prepares the images and numbers the labels as this model needs.

    Attributes:
        network: The module or function inside, which takes standardised images.
        preprocessing: How a stored image becomes its input: the size, fit, channels and scale.
        classes: The class names in the order of its scores, or None if it has none.
        source: The arguments of `fp.load_model`, which a run records.
        record: How it was trained and how it did, for a file from `fp.train_classifier` or `fp.harden`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: Network, source: ModelSource) -> None:
        super().__init__()
        self.network = network.function
        self.preprocessing = network.preprocessing
        self.classes = network.classes
        self.source = source
        self.record = network.record
        self.declared = network.declared
        self.code = network.code
        self.hash_as_loaded: str | None = None
        self.standardises = network.mean is not None or network.std is not None
        for name, values in (("mean", network.mean or (0.0,)), ("std", network.std or (1.0,))):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1))
        # A module from torch.export has its mode built in, and refuses.
        with suppress(NotImplementedError):
            self.eval()

    @property
    def standardisation(self) -> dict[str, list[float]]:
        """Its `mean` and `std`, if it applies any."""
        pair = {"mean": self.mean.flatten().tolist(), "std": self.std.flatten().tolist()}
        return pair if self.standardises else {}

    def own_hash(self) -> str:
        """A hash of the weights. While it equals `hash_as_loaded`, `source` gives this same model."""
        values = self.state_dict().values()
        return hash_of(
            value for value in values if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        )

    def forward(self, images: Tensor) -> Any:
        """Classify a batch.

        Args:
            images: Float N x C x H x W, in [0, 1].

        Returns:
            What the network returns, usually N x classes logits.
        """
        return self.network(self.standardised(images))

    def standardised(self, images: Tensor) -> Tensor:
        """What `network` takes.

        Args:
            images: Float N x C x H x W, in [0, 1].
        """
        return (images - self.mean) / self.std if self.standardises else images


def name_of_model(model: object, with_weights: bool = False) -> str:
    """A short one, for reports."""
    if not isinstance(model, Model):
        return str(getattr(model, "__name__", type(model).__name__))
    weights = model.source.weights
    return Path(model.source.spec).name + (f" with {Path(weights).name}" if weights and with_weights else "")


def per_channel(name: str, values: float | Sequence[float] | None) -> tuple[float, ...] | None:
    """Checks a "mean" or a "std": one number, or one for each channel."""
    if values is None:
        return None
    numbers = (float(values),) if isinstance(values, int | float) else tuple(map(float, values))
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{name} must be finite numbers, not {values!r}.")
    if name == "std" and min(numbers) <= 0:
        raise InputError(f"std must be finite numbers, above 0, not {values!r}.")
    if name == "mean" and max(numbers) > 1:
        raise InputError(
            f"Images are in [0, 1], so a mean of {max(numbers):g} is too large. Divide mean and std by 255."
        )
    return numbers
