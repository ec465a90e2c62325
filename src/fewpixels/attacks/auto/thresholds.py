"""From a defence's threshold at a few values to its threshold at every value.

A defence allows some distance from an *anchor*: the values nearby, the clean value, or a fixed level. From
the right anchor, the thresholds that the size search has found are all equally far.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from fewpixels.core.images import LEVELS
from fewpixels.search.search import Search

# So many probes must agree. The rest may have been unlucky.
AGREEING = 3
# The windows of the filters that are tried as anchors.
MEDIAN_SIDES = 3, 5
MEAN_SIDES = 3, 5, 7, 11
# An anchor fits if its distances spread by under this many times the least, plus so many grey levels.
AS_GOOD = 2
AS_GOOD_LEVELS = 0.5


def extend_to_image(
    search: Search, places: Tensor, thresholds: Tensor, found: Tensor, sure: Tensor, up: bool
) -> Tensor:
    """N x G x U: the highest values that get through, or the lowest if not `up`.

    The other arguments are N x probes. A threshold counts where it was `found`; one that is `sure` needs no
    other to agree.
    """
    # With the signs turned, a lower threshold is an upper one.
    sign = 1 if up else -1
    anchors = [sign * anchor.flatten(1) for anchor in _anchors(search, up)]
    distances = [sign * thresholds - anchor.gather(1, places) for anchor in anchors]
    fits = [_tightest_group(distance.where(found, torch.inf)) for distance in distances]
    least_spread = torch.cat([spread for _, spread in fits], 1).amin(1, keepdim=True)

    # Where several anchors fit, the shortest reach wins: a move that stops short loses a little, and one
    # that crosses the threshold loses all.
    reach = sign * (search.upper if up else search.lower).flatten(1)
    for anchor, (distance, spread) in zip(anchors, fits, strict=True):
        anchor_fits = spread < AS_GOOD * least_spread + AS_GOOD_LEVELS / LEVELS
        reach = torch.where(anchor_fits, reach.minimum(anchor + distance - spread), reach)
    # Few values have room to reach a high threshold, so too few may agree. Then the first anchor is trusted.
    distance = distances[0].where(sure, torch.inf).amin(1, keepdim=True)
    reach = torch.where(least_spread.isinf(), reach.minimum(anchors[0] + distance), reach)
    return (sign * reach).view_as(search.clean)


def _tightest_group(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Of the AGREEING distances that lie closest together: the least, and their spread."""
    distances = distances.sort(1).values
    spreads = distances[:, AGREEING - 1 :] - distances[:, : 1 - AGREEING]
    spread, first = spreads.nan_to_num(torch.inf, torch.inf).min(1, keepdim=True)
    return distances.gather(1, first), spread


def _anchors(search: Search, up: bool) -> Iterator[Tensor]:
    images = search.clean.view(-1, *search.image_shape)
    for side in MEDIAN_SIDES:
        windows = pad(images, (side // 2,) * 4, mode="replicate").unfold(2, side, 1).unfold(3, side, 1)
        # One image at a time, since the windows take 25 times its memory.
        yield torch.stack([_median(image.flatten(3), centre=float(up)) for image in windows])
    yield torch.zeros_like(images)
    yield images
    for side in MEAN_SIDES:
        total = avg_pool2d(pad(images, (side // 2,) * 4, mode="replicate"), side, 1, divisor_override=1)
        yield (total - images) / (side**2 - 1)


def _median(windows: Tensor, centre: float) -> Tensor:
    """The changed value is part of its own window."""
    middle = torch.tensor([windows.shape[3] // 2], device=windows.device)
    return windows.index_fill(3, middle, centre).median(3).values
