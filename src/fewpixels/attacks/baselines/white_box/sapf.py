"""SAPF: a change is magnitudes times a binary mask, and ADMM finds the mask.

Fan et al., "Sparse Adversarial Attack via Perturbation Factorization", ECCV 2020.
docs/baselines.md lists the departures.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from skimage.segmentation import slic
from torch import Tensor

from fewpixels.core.errors import positive_number, whole_number
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# The authors' schedule: up to six solves of three phases, with so many steps in each of the first two.
MOST_SOLVES, PHASE_STEPS = 6, 2000
# A shorter one keeps its shape, and drops the first solves to leave the others so many steps.
LEAST_STEPS = 250
# For the box, the sphere, the groups and the count.
FIRST_RHOS, LAST_RHOS = (5e-3, 5e-3, 5e-3, 1e-4), (20, 20, 100, 0.01)


@dataclass
class _Iterate:
    """In the paper's letters, the change is e * G."""

    e: Tensor
    mask: Tensor
    duals: Tensor
    """N x 3 x U: for the box, the sphere and the groups."""
    count_dual: Tensor
    groups: Tensor
    aim: Tensor


@dataclass(frozen=True)
class SAPF:
    """A solve fits the magnitudes, then the mask, then the magnitudes again. Each step is two passes."""

    last_weight: float = 100.0
    """Of the margin beside the squared L2 norm, in the last solve. It grows tenfold with each."""
    group_weight: float = 1e-3
    groups: int = 150
    """About so many superpixels."""

    def __post_init__(self) -> None:
        positive_number("last_weight", self.last_weight)
        positive_number("group_weight", self.group_weight)
        whole_number("groups", self.groups)

    def run(self, search: Search) -> None:
        aim = search.aim()
        steps = search.most_passes // 2
        solves = min(MOST_SOLVES, max(1, steps // LEAST_STEPS))
        length = max(1, steps // solves)
        phase, free = min(PHASE_STEPS, max(1, 2 * (length - 2) // 5)), search.k == search.clean.shape[2]
        groups, none = self._superpixels(search), torch.zeros_like(search.clean)
        it, group_count = _Iterate(none, none, none, none, groups, aim), int(groups.max()) + 1

        for step in search.steps(it, cost=2, most=solves * length):
            solve, now = divmod(step, length)
            if now == 0:
                it.e, it.mask = torch.zeros_like(search.clean), torch.ones_like(search.clean[:, :1])
                it.duals, it.count_dual = it.mask.repeat(1, 3, 1) * 0, torch.zeros_like(it.mask[:, :, :1])
            if now == 2 * phase:
                movable = (search.lower < search.upper).any(1)
                units = top(it.mask[:, 0].masked_fill(~movable, -torch.inf), search.k)[1]
                it.mask = torch.zeros_like(it.mask).scatter_(2, units.unsqueeze(1), 1)
            image = (search.clean + it.e * it.mask).clamp(search.lower, search.upper)
            slope = search.attempt(image, loss="cw", rival=it.aim, offer=now >= 2 * phase or free).gradient
            weight = self.last_weight / 10 ** (solves - 1 - solve) * ~search.clear.view(-1, 1, 1)

            # The authors' step number at this point of the phase.
            number = PHASE_STEPS * (
                now % phase / phase if now < 2 * phase else (now - 2 * phase) / (length - 2 * phase) / 2
            )
            rate = max(0.1 * 0.9 ** (number / 50), 1e-3)
            if now < phase:
                # A short phase has no time to come back from far beyond the boundary.
                gap = (search.tolerance - search.margin).view(-1, 1, 1).clamp(min=0)
                weight = weight.minimum(
                    2 * gap / rate / slope.square().sum((1, 2), keepdim=True).clamp(min=1e-12)
                )
            slope = 2 * it.e * it.mask + weight * slope
            if phase <= now < 2 * phase:
                by_mask = (slope * it.e).sum(1, keepdim=True)
                self._admm(it, by_mask, search.k, rate * PHASE_STEPS / phase, number, group_count)
            else:
                it.e = (it.e - rate * slope * it.mask).clamp(
                    search.lower - search.clean, search.upper - search.clean
                )

    def _admm(self, it: _Iterate, slope: Tensor, k: int, rate: float, number: float, groups: int) -> None:
        """A binary mask is a point of the unit box that lies on the sphere through its corners."""
        *rhos, count_rho = (
            min(first * 1.01**number, last) for first, last in zip(FIRST_RHOS, LAST_RHOS, strict=True)
        )
        rho, units = torch.cat([it.mask.new_full((1, 1, 1), each) for each in rhos], 1), it.mask.shape[2]
        box, sphere, grouped = (it.mask + it.duals / rho).unbind(1)
        radius = (sphere - 0.5).norm(dim=1, keepdim=True).clamp(min=1e-12)
        norms = grouped.new_zeros(len(box), groups).scatter_add_(1, it.groups, grouped.square()).sqrt()
        shrink = (1 - self.group_weight / (rhos[2] * norms.clamp(min=1e-12))).clamp(min=0)
        copies = torch.stack(
            [
                box.clamp(0, 1),
                0.5 + (sphere - 0.5) * math.sqrt(units) / 2 / radius,
                grouped * shrink.gather(1, it.groups),
            ],
            1,
        )
        # The penalties are solved for, since a gradient step on them diverges on large images.
        pull = it.mask / rate - slope + (rho * copies - it.duals).sum(1, keepdim=True)
        pull, stiffness = pull - it.count_dual + count_rho * k, 1 / rate + sum(rhos)
        total = pull.sum(2, keepdim=True) / (stiffness + count_rho * units)
        it.mask = (pull - count_rho * total) / stiffness
        it.duals, it.count_dual = it.duals + rho * (it.mask - copies), it.count_dual + count_rho * (total - k)

    def _superpixels(self, search: Search) -> Tensor:
        """N x U group numbers. SLIC takes one image at a time."""
        images = search.clean.view(-1, *search.image_shape).cpu().numpy()
        labels = torch.from_numpy(np.stack([slic(image, self.groups, channel_axis=0) for image in images]))
        labels = search.budget.by_unit(labels.unsqueeze(1).expand(images.shape))[:, 0]
        return labels.long().to(search.clean.device)
