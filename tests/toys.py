"""Small models and images with known answers."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fewpixels as fp

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data is not beside this checkout")
# Generators have tests of their own, since they need training first.
SEARCHES = [name for name, method in fp.attacks.METHODS.items() if not method.needs_generator]


def images(count=16, shape=(3, 8, 8), seed=0):
    """On the 8-bit grid."""
    return torch.randint(0, 256, (count, *shape), generator=torch.Generator().manual_seed(seed)) / 255


def linear(shape=(3, 8, 8), classes=3, seed=0):
    """Centred on mid-grey, so that every class occurs."""
    layer = nn.Linear(torch.Size(shape).numel(), classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(seed)))
        layer.bias.copy_(-layer.weight.sum(1) / 2)
    return nn.Sequential(nn.Flatten(), layer).eval()


def convnet(channels=3, classes=4):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = nn.Sequential(
            nn.Conv2d(channels, 8, 3, 2, 1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(128, classes),
            nn.BatchNorm1d(classes),
        )
        # Real statistics, so that every class occurs and folding has something to fold.
        with torch.no_grad():
            for _ in range(30):
                model(torch.rand(64, channels, 8, 8))
    return model.eval()


class Then(nn.Module):
    """A model with something done to its input or its output."""

    def __init__(self, model, after=lambda scores: scores, before=lambda images: images):
        super().__init__()
        self.model, self.after, self.before = model, after, before
        self.eval()

    def forward(self, images):
        return self.after(self.model(self.before(images)))


def predictions(model, images):
    with torch.no_grad():
        return model(images).argmax(1)


def codes(result):
    return {finding.code.value for finding in result.findings}


def faults(result):
    """Its findings, less those that any short search or single method gets."""
    return codes(result) - {"no-full-search", "short-search"}


def breakable(model, images, labels, budget):
    """In closed form, for a `linear` model: which images some example within the budget fools."""
    weight = model[1].weight.detach().double()
    reach = round(budget.eps * 255) / 255
    flat = images.flatten(1).double().unsqueeze(1)
    towards = weight.unsqueeze(0) - weight[labels].unsqueeze(1)
    gains = torch.maximum(towards * (1 - flat).clamp(max=reach), -towards * flat.clamp(max=reach))
    if budget.unit == "pixel":
        gains = gains.view(*gains.shape[:2], images.shape[1], -1).sum(2)
    scores = model(images).detach().double()
    k = min(budget.k or gains.shape[2], gains.shape[2])
    return (scores - scores.gather(1, labels[:, None]) + gains.topk(k).values.sum(2) > 0).any(1)


def fewest(model, images, labels, eps, unit, region=None):
    """In closed form, for a `linear` model: the fewest units that fool each image, or 0 if none do."""
    weight, scores = model[1].weight.detach().double(), model(images).detach().double()
    reach = round(eps * 255) / 255 * (1 if region is None else region.expand_as(images).flatten(1)[:, None])
    flat, reach = images.flatten(1).double().unsqueeze(1), torch.as_tensor(reach)
    towards = weight.unsqueeze(0) - weight[labels].unsqueeze(1)
    gains = torch.maximum(towards * (1 - flat).minimum(reach), -towards * flat.minimum(reach))
    if unit == "pixel":
        gains = gains.view(*gains.shape[:2], images.shape[1], -1).sum(2)
    clean_margins = (scores - scores.gather(1, labels[:, None])).unsqueeze(2)
    fooled = (clean_margins + gains.sort(descending=True)[0].cumsum(2) > 0).any(1)
    return torch.where(fooled.any(1), (~fooled).sum(1) + 1, 0)


def binary(score, level):
    """Class 1 where `score` of the images passes `level`."""
    return lambda x: torch.stack([torch.full((len(x),), float(level)), score(x)], 1)


def recording(model, seen):
    """Appends every batch that gets a gradient to `seen`."""

    def recorded(images):
        if images.requires_grad:
            seen.append(images.detach().clone())
        return model(images)

    return recorded
