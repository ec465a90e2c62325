"""Gradients for a model that rounds, compresses or filters its input in a step that has none.

The step is treated as the identity in the backward pass: Athalye, Carlini and Wagner's BPDA (ICML 2018).
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class StraightThrough(TorchFunctionMode):
    """Sends the gradient at the first learnt layer that takes something of the images' size to the images."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._images = images.flatten(1)
        self.reached: Tensor | None = None
        """What that layer was given."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        learnt = func in (F.conv2d, F.linear) and len(args) > 1 and isinstance(args[1], nn.Parameter)
        if learnt and self.reached is None and args[0].numel() == self._images.numel():
            given, images = args[0].detach(), self._images
            self.reached = given.reshape_as(images).float()
            # The step usually standardises too, which scales the gradient.
            scale = self.reached.std(1, keepdim=True) / images.detach().std(1, keepdim=True)
            zero_with_gradient = scale.nan_to_num(1, 1) * (images - images.detach())
            args = (given + zero_with_gradient.view_as(given).to(given.dtype), *args[1:])
        return func(*args, **(kwargs or {}))
