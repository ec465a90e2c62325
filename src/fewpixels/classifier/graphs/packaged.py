"""A model that came as a finished graph, which takes its input in one form only."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fewpixels.classifier.outputs import Model, scores_in
from fewpixels.core.images import LEVELS

Layout = Literal["NCHW", "NHWC", "NHW", "flat"]


@dataclass(frozen=True)
class Signature:
    layout: Layout = "NCHW"
    dtype: torch.dtype = torch.float32
    least: int = 1
    most: int | None = None
    """Images in one call."""
    axes: tuple[int, ...] = (-1,)
    """The shape of one flat image, which may have axes of length 1."""

    def arrange(self, images: Tensor, differentiable: bool = False) -> Tensor:
        if self.layout == "NHWC":
            images = images.permute(0, 2, 3, 1).contiguous()
        elif self.layout != "NCHW":
            images = images.squeeze(1) if self.layout == "NHW" else images.reshape(len(images), *self.axes)
        if self.dtype != torch.uint8:
            return images.to(self.dtype)
        levels = images * LEVELS
        whole = levels.round().clamp(0, LEVELS)
        return levels + (whole - levels).detach() if differentiable else whole.to(torch.uint8)

    def calls(self, images: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Batches of a size that the graph takes, each with the number of real images in it."""
        for part in images.split(self.most or len(images)):
            spare = part[-1:].expand(max(0, self.least - len(part)), *part.shape[1:])
            yield torch.cat([part, spare]) if len(spare) else part, len(part)


class Packaged(nn.Module):
    """Takes any number of N x C x H x W images.

    The graph stays on the CPU, since an exported one may name its device. It is held as a plain function, so
    moving or copying this module leaves it alone.
    """

    def __init__(
        self,
        graph: Model,
        signatures: Sequence[Signature],
        sha256: bytes,
        convert: Callable[[], Model] | None = None,
        *,
        runtime: dict[str, str] | None = None,
        scripted: bool = False,
        quantised: bool = False,
    ) -> None:
        """Of several `signatures`, the first that works is kept.

        Args:
            convert: Gives the graph with gradients.
            runtime: The version of what runs the graph, if that is not torch.
            quantised: Whether `convert` leaves out the graph's rounding.
        """
        super().__init__()
        self.graph, self.signatures, self.convert = graph, signatures, convert
        self.runtime, self.scripted, self.quantised = runtime or {}, scripted, quantised
        # It stands for the weights, which a graph may hold as constants.
        self.register_buffer("sha256", torch.tensor(list(sha256), dtype=torch.uint8))

    @property
    def signature(self) -> Signature:
        return self.signatures[0]

    def forward(self, images: Tensor) -> Any:
        if len(self.signatures) > 1:
            self.signatures = [self._first_that_works(images)]
        return in_batches(lambda part: self.graph(self.signature.arrange(part)), self.signature, images)

    def _first_that_works(self, images: Tensor) -> Signature:
        errors = []
        for signature in self.signatures:
            try:
                # Two sizes, since one could be the very size that the graph is fixed to.
                for count in {signature.least, signature.most or 2}:
                    trial = images[:1].detach().cpu().repeat(count, 1, 1, 1)
                    scores_in(self.graph(signature.arrange(trial)), count)
            except Exception as error:  # The graph may raise anything.
                errors.append(error)
            else:
                return signature
        raise errors[0]


class Converted(nn.Module):
    """A graph's differentiable twin, fed as the graph is."""

    def __init__(self, packaged: Packaged) -> None:
        super().__init__()
        graph = packaged.graph if packaged.convert is None else packaged.convert()
        self.signature = signature = packaged.signature
        self.call = lambda images: graph(signature.arrange(images, packaged.convert is not None))

    def forward(self, images: Tensor) -> Any:
        return in_batches(self.call, self.signature, images)


def in_batches(call: Model, signature: Signature, images: Tensor) -> Any:
    outputs = [(call(part), len(part), real) for part, real in signature.calls(images.cpu())]
    if len(outputs) == 1 and outputs[0][1] == len(images):
        return outputs[0][0]
    scores = torch.cat([scores_in(output, count)[:real] for output, count, real in outputs])
    first = outputs[0][0]
    # The other tensors are only counted, to warn that the choice among them was a guess.
    return (scores, *first[1:]) if isinstance(first, tuple | list) and first[0] is not None else scores
