"""A model that came as a finished graph, which takes its input in one form only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fewpixels.classifier.batch_sizes import padded
from fewpixels.classifier.outputs import Model, scores_in
from fewpixels.core.images import LEVELS

Layout = Literal["NCHW", "NHWC", "NHW", "flat"]


@dataclass(frozen=True)
class Signature:
    """The form in which a graph takes its images."""

    layout: Layout = "NCHW"
    dtype: torch.dtype = torch.float32
    least: int = 1
    """The smallest batch that it takes."""
    most: int | None = None
    """The largest, if there is a limit."""
    flat_shape: tuple[int, ...] = (-1,)
    """The shape of one image in the flat layout, which may have axes of length 1."""
    differentiable: bool = False
    """Whether 8-bit levels come as floats with a gradient, as a converted graph takes them."""

    def arrange(self, images: Tensor) -> Tensor:
        """From N x C x H x W in [0, 1] to this layout and type."""
        if self.layout == "NHWC":
            images = images.permute(0, 2, 3, 1).contiguous()
        elif self.layout == "NHW":
            images = images.squeeze(1)
        elif self.layout == "flat":
            images = images.reshape(len(images), *self.flat_shape)
        if self.dtype != torch.uint8:
            return images.to(self.dtype)
        levels = images * LEVELS
        rounded = levels.round().clamp(0, LEVELS)
        if self.differentiable:
            # The straight-through estimator.
            return levels + (rounded - levels).detach()
        return rounded.to(torch.uint8)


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
        """Wrap a graph.

        Args:
            graph: Runs it on one batch in its own form.
            signatures: That form. Where the file leaves a doubt there are several, and the first call keeps
                the first of them that works.
            sha256: A hash of the file and its weights.
            convert: Gives the graph with gradients, if it has none itself.
            runtime: The version of what runs the graph, if that is not torch.
            scripted: Whether it is TorchScript.
            quantised: Whether `convert` leaves out the graph's rounding.
        """
        super().__init__()
        self.graph = graph
        self.signatures = signatures
        self.convert = convert
        self.runtime = runtime or {}
        self.scripted = scripted
        self.quantised = quantised
        # It stands for the weights, which a graph may hold as constants.
        self.register_buffer("sha256", torch.tensor(list(sha256), dtype=torch.uint8))

    @property
    def signature(self) -> Signature:
        return self.signatures[0]

    def converted(self) -> "Packaged":
        """The same graph with gradients, fed in the same way."""
        if self.convert is None:
            return self
        return Packaged(self.convert(), [replace(self.signature, differentiable=True)], sha256=b"")

    def run_batch(self, images: Tensor) -> Any:
        """On a batch on the CPU, of a size that the graph takes."""
        return self.graph(self.signature.arrange(images))

    def forward(self, images: Tensor) -> Any:
        if len(self.signatures) > 1:
            self.signatures = [self._first_that_works(images)]
        least, most = self.signature.least, self.signature.most or len(images)
        if least <= len(images) <= most:
            return self.run_batch(images.cpu())
        outputs, parts = [], []
        for batch in images.cpu().split(most):
            full = padded(batch, least)
            outputs.append(self.run_batch(full))
            parts.append(scores_in(outputs[-1], len(full))[: len(batch)])
        scores = torch.cat(parts)
        first = outputs[0]
        if isinstance(first, tuple | list) and first[0] is not None:
            # The other tensors are only counted, to warn that the choice among them was a guess.
            return (scores, *first[1:])
        return scores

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
