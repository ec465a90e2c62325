"""How well changes coincide with an object's box: equation 7 of the SAIF paper."""

from torch import Tensor


def localisation(changed: Tensor, boxes: Tensor) -> Tensor:
    """Per image, from bool N x H x W masks: changed pixels in the box, over all that are in either."""
    return (changed & boxes).sum((1, 2)).double() / (changed | boxes).sum((1, 2))


def highest_localisation(boxes: Tensor, k: int | None) -> Tensor:
    """The score if k different pixels change, all in the box."""
    sizes = boxes.sum((1, 2)).double()
    return sizes.clamp(max=k or boxes[0].numel()) / sizes
