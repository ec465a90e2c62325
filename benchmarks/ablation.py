"""Randomised ablation (Levine and Feizi, arXiv:1911.09272): the baseline in certified.py.

Departures: it sees the vote's window, and keeps as many pixels as one view has. Its network is `chip`,
trained by AdamW for a given time. An image's class is its commonest, with no abstention.
"""

import time

import torch
from scipy.stats import beta, hypergeom
from torch.nn.functional import cross_entropy

from fewpixels.core.batch import Batch
from fewpixels.models.architectures import build
from fewpixels.training.augmentation import AUGMENTATIONS
from fewpixels.training.loop import Schedule

BATCH, LEARNING_RATE = 128, 4e-3
# The samples that choose the class, those that bound its probability, and the chance that the bound is wrong.
CHOOSING, BOUNDING, ALPHA = 1000, 10_000, 0.05


def ablated(images, views):
    """A kept pixel becomes (x, 1 - x), and any other zeros."""
    inside = (views.owners() >= 0).to(images.device)
    window = images[:, :, inside]
    kept = torch.rand_like(window[:, 0]).topk(views.size[0] * views.size[1], sorted=False).indices
    mask = torch.zeros_like(window[:, 0]).scatter_(1, kept, 1).unsqueeze(1)
    return (torch.cat([window, 1 - window], 1) * mask).unflatten(2, views.window)


def radius_for(probability: float, pixels: int, kept: int) -> int:
    """The most changed pixels that the kept ones meet less often than the class leads a half by."""
    meets = hypergeom.sf(0, pixels, range(1, pixels + 1), kept)
    return int((probability - meets > 0.5).sum())


def train(images, labels, views, seconds: float, device: str):
    torch.manual_seed(0)
    network = build("chip", (2 * images.shape[1], *views.window), int(labels.max()) + 1)
    network.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    augmentation = AUGMENTATIONS["photos" if images.shape[1] == 3 else "chips"]
    schedule, began = Schedule(1, BATCH, LEARNING_RATE, augmentation, 0), time.perf_counter()
    while (progress := (time.perf_counter() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = schedule.learning_rate_at(progress)
        rows = torch.randint(len(images), (BATCH,))
        batch = augmentation(Batch(images[rows].to(device), labels[rows].to(device)))
        cross_entropy(network(ablated(batch.images, views)), batch.labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return network.eval()


@torch.no_grad()
def certify(network, images, labels, views, device: str):
    """Each image's radius, which holds with 95% confidence; -1 where its class is wrong."""
    radii = []
    for image, label in zip(images.to(device), labels.tolist(), strict=True):
        copies = image.expand(CHOOSING + BOUNDING, -1, -1, -1).split(BATCH)
        votes = torch.cat([network(ablated(batch, views)).argmax(1) for batch in copies]).cpu()
        wins = int((votes[CHOOSING:] == label).sum())
        probability = beta.ppf(ALPHA, wins, BOUNDING - wins + 1) if wins else 0
        radius = radius_for(probability, views.window[0] * views.window[1], views.size[0] * views.size[1])
        radii.append(radius if votes[:CHOOSING].mode().values == label else -1)
    return torch.tensor(radii)
