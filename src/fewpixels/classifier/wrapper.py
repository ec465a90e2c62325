"""Calling a model: in chunks that fit, on copies of the images, at its own precision."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from fewpixels.classifier.batch_sizes import call_size, padded
from fewpixels.classifier.gradients.smoothing import smooth_slopes, uncompiled
from fewpixels.classifier.gradients.straight_through import StraightThrough
from fewpixels.classifier.gradients.unblocking import Unblocked
from fewpixels.classifier.outputs import Model, plain_logits, scores_in, two_sided
from fewpixels.classifier.precision import true_float32
from fewpixels.core.errors import RAISED_BY_MODEL
from fewpixels.core.judge import HUGE

Objective = Callable[[Tensor, Tensor], Tensor]
"""From logits and the classes of each image to one loss per image, or to several."""


@dataclass
class Chunks:
    """Runs a function on a few images at a time, and on fewer once the device is out of memory."""

    size: int

    def map(self, function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        total, start, parts = len(tensors[0]), 0, []
        while start < total:
            # Equal chunks, since a short last one costs nearly as much as a full one.
            left = total - start
            size = ceil(left / ceil(left / self.size))
            called = min(self.size, call_size(size, tensors[0].device))
            try:
                outputs = function(*(padded(tensor[start : start + size], called) for tensor in tensors))
                parts.append(tuple(output[:size] for output in outputs) if called > size else outputs)
                start += size
            except Exception as error:
                # MPS reports it as a plain RuntimeError.
                full = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
                if called == 1 or not full:
                    error.add_note(RAISED_BY_MODEL)
                    raise
                self.size = called // 2
        if len(parts) == 1:
            return parts[0]
        return tuple(torch.cat(column) for column in zip(*parts, strict=True))


@dataclass(frozen=True)
class Classifier:
    """The user's model, or an optimised copy of it, with what the health check learnt about calling it."""

    model: Model
    dtype: torch.dtype
    chunks: Chunks
    read_logits: Callable[[Model, Tensor], Tensor] = plain_logits
    boundary: float = 0.0
    """Where a single output changes class: 0 for a logit, 0.5 for a probability, or its logarithm."""
    differentiable: bool = True
    layout: torch.memory_format = torch.contiguous_format
    straight_through: bool = False
    """Whether gradients are taken at the first layer, since a step before it has none."""
    unblocked: bool = False
    """Whether gradients need `Unblocked`."""
    after_call: Callable[[], object] = lambda: None
    """Puts back the weights of a model that adapts them."""

    def feed(self, images: Tensor) -> Tensor:
        """Always a copy, since some models standardise their input in place."""
        return images.to(self.dtype, memory_format=self.layout, copy=True)

    @torch.no_grad()
    def scores(self, images: Tensor) -> Tensor:
        """The model's own outputs, for the judge."""

        def run(chunk: Tensor) -> tuple[Tensor]:
            scores = scores_in(self.model(self.feed(chunk)), len(chunk))
            self.after_call()
            return (two_sided(scores, self.boundary).to(chunk.device),)

        with true_float32():
            return self.chunks.map(run, images)[0]

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return self.chunks.map(lambda chunk: (self._logits(chunk),), images)[0]

    def gradient(
        self, images: Tensor, classes: Tensor, objective: Objective, smooth: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Logits, and the gradient of the objective with respect to the images alone."""
        if not self.differentiable:
            return self.logits(images), torch.zeros_like(images)

        @torch.enable_grad()
        def run(chunk: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
            chunk = chunk.detach().requires_grad_()
            with smooth_slopes() if smooth else nullcontext():
                logits = self._logits(chunk)
            (gradient,) = torch.autograd.grad(objective(logits, classes).sum(), chunk)
            return logits.detach(), gradient.contiguous()

        logits, gradient = self.chunks.map(run, images, classes)
        return logits, gradient

    def gradients(self, images: Tensor, classes: Tensor, objective: Objective) -> tuple[Tensor, ...]:
        """Logits, the objective's N x m values, and a gradient for each of them, from one forward pass."""
        if not self.differentiable:
            logits = self.logits(images)
            values = objective(logits, classes)
            return logits, values, images.new_zeros(*values.shape, *images.shape[1:])

        @torch.enable_grad()
        def run(chunk: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            chunk = chunk.detach().requires_grad_()
            # A compiled backward pass overwrites what the forward pass saved, so it can run only once.
            with uncompiled():
                logits = self._logits(chunk)
            values = objective(logits, classes)
            parts = [torch.autograd.grad(total, chunk, retain_graph=True)[0] for total in values.sum(0)]
            return logits.detach(), values.detach(), torch.stack(parts, 1).contiguous()

        return self.chunks.map(run, images, classes)

    def _logits(self, images: Tensor) -> Tensor:
        bypass = self.straight_through and images.requires_grad
        with ExitStack() as modes:
            if self.unblocked and images.requires_grad:
                modes.enter_context(uncompiled())
                modes.enter_context(Unblocked())
            if bypass:
                modes.enter_context(StraightThrough(images))
            logits = self.read_logits(self.model, self.feed(images.detach() if bypass else images))
        self.after_call()
        return two_sided(logits).to(images.device).clamp(-HUGE, HUGE)
