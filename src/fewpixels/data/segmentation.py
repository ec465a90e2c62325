"""Where the bright target lies in a radar chip.

Both recipes are reconstructions; see docs/how-to/radar-chips.md.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import fft, ndimage
from skimage.filters import gabor_kernel
from torch import Tensor

BINS = 256
SPECKLE_WINDOW = 5
WAVELENGTHS = (4, 8, 16)
ORIENTATIONS = 4
CLUSTERING_ROUNDS = 20
_PIXELS_AT_ONCE = 2**19


def segment(images: Tensor, method: str) -> Tensor:
    """Bool N x 1 x H x W: one connected piece of each image, or nothing of a constant one."""
    return target_by(SEGMENTERS[method], images)


def target_by(cut: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The same for any `cut` from N x H x W grey images to masks."""
    batches = images.cpu().split(max(1, _PIXELS_AT_ONCE // images[0, 0].numel()))
    greys = (batch.double().mean(1) for batch in batches)
    return torch.cat([_largest_piece(cut(grey) & _varies(grey)) for grey in greys]).unsqueeze(1)


def above_otsu(grey: Tensor) -> Tensor:
    """Per image of N x H x W: the bright side of the cut that maximises the variance between the sides."""
    flat = grey.flatten(1)
    low, high = flat.aminmax(dim=1, keepdim=True)
    bins = ((flat - low) / (high - low).clamp(min=1e-30) * BINS).long().clamp(max=BINS - 1)
    shares = flat.new_zeros(len(flat), BINS).scatter_add_(1, bins, torch.ones_like(flat)) / flat.shape[1]
    dark, moment = shares.cumsum(1), (shares * torch.arange(BINS)).cumsum(1)
    between = (moment[:, -1:] * dark - moment).square() / (dark * (1 - dark))
    return (bins > between[:, :-1].nan_to_num(0, 0, 0).argmax(1, keepdim=True)).view_as(grey)


def brightest(grey: Tensor, share: float) -> Tensor:
    """That share of each image's pixels, once its speckle is smoothed."""
    smooth = _despeckled(grey)
    least = smooth.flatten(1).topk(math.ceil(share * grey[0].numel())).values[:, -1]
    return smooth >= least.view(-1, 1, 1)


def _otsu(grey: Tensor) -> Tensor:
    return above_otsu(_despeckled(grey))


def _gabor(grey: Tensor) -> Tensor:
    """The brighter of two clusters of texture, by k-means on the responses of Gabor filters."""
    features = _textures(grey).flatten(2)
    spread, mean = torch.std_mean(features, 2, correction=0, keepdim=True)
    features = (features - mean) / spread.clamp(min=1e-12)
    inside = above_otsu(features.mean(1).view_as(grey)).flatten(1)
    for _ in range(CLUSTERING_ROUNDS):
        near, far = (_mean_over(features, side) for side in (inside, ~inside))
        # A pixel is nearer to the centre `near` if it lies on that side of the plane halfway between the two.
        inside = ((near - far).mT @ features - (near - far).mT @ (near + far) / 2).squeeze(1) > 0
    near, far = (_mean_over(grey.flatten(1).unsqueeze(1), side) for side in (inside, ~inside))
    return (inside == (near >= far).squeeze(1)).view_as(grey)


def _textures(grey: Tensor) -> Tensor:
    """N x filters x H x W magnitudes."""
    kernels = [
        gabor_kernel(1 / wavelength, math.pi * turn / ORIENTATIONS)
        for wavelength in WAVELENGTHS
        for turn in range(ORIENTATIONS)
    ]
    margin = max(max(kernel.shape) for kernel in kernels) // 2
    centred = (grey - grey.mean((1, 2), keepdim=True)).numpy()
    padded = torch.from_numpy(np.pad(centred, [(0, 0), (margin, margin), (margin, margin)], "symmetric"))
    spectrum = torch.fft.fft2(padded, [fft.next_fast_len(side, real=True) for side in padded.shape[1:]])
    magnitudes = []
    for kernel in kernels:
        response = torch.fft.ifft2(spectrum * torch.fft.fft2(torch.from_numpy(kernel), spectrum.shape[1:]))
        top, left = (margin + side // 2 for side in kernel.shape)
        magnitudes.append(
            _despeckled(response[:, top : top + grey.shape[1], left : left + grey.shape[2]].abs())
        )
    return torch.stack(magnitudes, 1)


def _mean_over(features: Tensor, members: Tensor) -> Tensor:
    return features @ members.double().unsqueeze(2) / members.sum(1).clamp(min=1).view(-1, 1, 1)


def _despeckled(grey: Tensor) -> Tensor:
    return torch.from_numpy(ndimage.uniform_filter(grey.numpy(), (1, SPECKLE_WINDOW, SPECKLE_WINDOW)))


def _varies(grey: Tensor) -> Tensor:
    return grey.amax((1, 2), keepdim=True) > grey.amin((1, 2), keepdim=True)


def _largest_piece(masks: Tensor) -> Tensor:
    """The largest connected component of each mask, after closing small gaps."""
    closed = ndimage.grey_closing(masks.numpy(), (1, 3, 3))
    within_one_image = np.pad(np.ones((1, 3, 3)), [(1, 1), (0, 0), (0, 0)])
    pieces = torch.from_numpy(ndimage.label(closed, within_one_image)[0]).long().flatten(1)
    sizes = pieces.flatten().bincount()
    sizes[0] = 0
    largest = pieces.gather(1, sizes[pieces].argmax(1, keepdim=True))
    return ((pieces == largest) & (pieces > 0)).view_as(masks)


SEGMENTERS: dict[str, Callable[[Tensor], Tensor]] = {"otsu": _otsu, "gabor": _gabor}
