"""Small models that vote, with random weights."""

import torch
from torch import nn

from fewpixels.voting.model import Voting
from fewpixels.voting.views import Views

SHAPE = (1, 6, 6)


def voting(shape=SHAPE, stride=(3, 3), classes=3, window=None, seed=0):
    """A view's class follows mostly from its brightness, so that the views of `images` mostly agree."""
    views = Views(shape[1:], window or shape[1:], stride)
    values = shape[0] * views.size[0] * views.size[1]
    layer, centres = nn.Linear(values, classes), (torch.arange(classes) + 0.5) / classes
    noise = torch.randn(classes, values, generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        layer.weight.copy_((40 * centres.unsqueeze(1) + noise) / values)
        layer.bias.copy_(-20 * centres.square())
    return Voting(views, nn.Sequential(nn.Flatten(), layer)).eval()


def images(count=24, shape=SHAPE, seed=0):
    """Noise around a grey level of each image's own, on the 8-bit grid."""
    generator = torch.Generator().manual_seed(seed)
    levels = torch.randint(40, 216, (count, 1, 1, 1), generator=generator)
    return (levels + torch.randint(-40, 41, (count, *shape), generator=generator)).clamp(0, 255) / 255
