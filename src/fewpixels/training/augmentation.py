"""Random changes that leave an image's class as it is."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.errors import InputError
from fewpixels.training.data import TrainingData


@dataclass(frozen=True)
class Augmentation:
    shift: float = 0.0
    """The largest translation, as a share of the shorter side. The edge is mirrored."""
    gain: float = 0.0
    """Brightness is multiplied by exp(-gain) to exp(gain)."""
    flip: bool = False

    def __call__(self, batch: Batch) -> Batch:
        images = batch.images
        count, _, height, width = images.shape
        reach = round(self.shift * min(height, width))
        rows, columns = (_shifted_indices(count, side, reach, images.device) for side in (height, width))
        if self.flip:
            columns = torch.where(torch.rand(count, 1, device=images.device) < 0.5, columns.flip(1), columns)
        sources = (rows.unsqueeze(2) * width + columns.unsqueeze(1)).view(count, 1, -1)

        def moved(planes: Tensor) -> Tensor:
            return planes.flatten(2).gather(2, sources.expand(-1, planes.shape[1], -1)).view(planes.shape)

        gains = images.new_empty(count, 1, 1, 1).uniform_(-self.gain, self.gain).exp_()
        region = None if batch.region is None else moved(batch.region)
        return replace(batch, images=moved(images).mul_(gains).clamp_(0, 1), region=region)


AUGMENTATIONS = {
    # No flip: a radar sees a vehicle from one side, and its gain differs from flight to flight.
    "chips": Augmentation(shift=0.05, gain=0.6),
    "photos": Augmentation(shift=0.125, flip=True),
    "none": Augmentation(),
}


def image_kind(data: TrainingData) -> str:
    """Whether the images are photos or radar chips. Three channels mean photos, unless the files are raw."""
    files = data.selection.files
    return "photos" if data.shape[0] == 3 and not (files and files.raw) else "chips"


def augmentation_for(name: str | None, data: TrainingData) -> Augmentation:
    name = name or image_kind(data)
    if name not in AUGMENTATIONS:
        raise InputError(f"augment must be one of {', '.join(AUGMENTATIONS)}, not {name!r}.")
    return AUGMENTATIONS[name]


def _shifted_indices(count: int, side: int, reach: int, device: torch.device) -> Tensor:
    """For each image, the indices along one side after a random shift, reflected at both ends."""
    indices = torch.arange(side, device=device) + torch.randint(-reach, reach + 1, (count, 1), device=device)
    return side - 1 - (side - 1 - indices.abs()).abs()
