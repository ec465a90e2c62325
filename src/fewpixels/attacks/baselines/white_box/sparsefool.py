"""SparseFool. From the sparse image x, DeepFool finds a dense step r to the boundary, whose normal is w.

Modas, Moosavi-Dezfooli and Frossard, "SparseFool: a few pixels make a big difference", CVPR 2019.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from fewpixels.attacks.common.box import clip
from fewpixels.attacks.common.rivals import runners_up
from fewpixels.attacks.common.settings import CheckedSettings, Count, Positive
from fewpixels.attacks.drafts import cut_after
from fewpixels.core.judge import own_and_others
from fewpixels.search.search import Search

OVERSHOOT = 1.02
# Of DeepFool, for one plane.
MOST_ROUNDS = 50
# Under a short limit, rivals are dropped to leave about so many steps.
LEAST_STEPS = 30
# DeepFool is then cut short, to leave so many planes.
LEAST_PLANES = 8
# Over the second half of the passes lambda doubles so many times, or a hard image would never get across.
DOUBLINGS = 6


@dataclass(frozen=True)
class SparseFool(CheckedSettings):
    """Find the nearest boundary with DeepFool, and cross its plane with few values (Modas et al., 2019).

    A step is one round of DeepFool, and costs `rivals` + 2 passes.
    """

    minimises = True

    lam: Positive = 3.0
    """The paper's lambda: how far beyond the boundary the plane lies. More is faster, and less sparse."""
    rivals: Count = 9
    """How many of the nearest classes DeepFool considers. A short pass limit gets fewer."""

    def run(self, search: Search) -> None:
        cut_after(search, self._cross)

    def _cross(self, search: Search) -> None:
        affordable = max(1, min(self.rivals, search.passes.most_left // LEAST_STEPS - 2))
        # The model may have fewer classes than that, which takes a pass to learn.
        rivals = 1 if search.targeted or affordable == 1 else runners_up(search, affordable).shape[1]
        most_rounds = min(MOST_ROUNDS, search.passes.most_left // (rivals + 2) // LEAST_PLANES)
        state = SimpleNamespace(
            x=search.clean, r=torch.zeros_like(search.clean), rounds=torch.zeros_like(search.passes.left)
        )

        for _ in search.steps(state, cost=rivals + 2, until_fooled=True):
            w, crossed = _deepfool_round(search, state, rivals)

            # Where DeepFool has ended, x crosses the plane through x + lambda * r, and DeepFool starts again.
            ended = crossed | (state.rounds >= most_rounds)
            state.rounds = state.rounds.masked_fill(ended, 0)
            lam = self.lam * 2 ** (DOUBLINGS * (2 * search.progress - 1).clamp(min=0))
            to_plane = lam.view(-1, 1, 1) * ((state.x + state.r).clamp(0, 1) - state.x)
            state.x = torch.where(ended.view(-1, 1, 1), _cross_plane(search, state.x, w, to_plane), state.x)
            state.r = state.r.masked_fill(ended.view(-1, 1, 1), 0)
            search.draft = clip(search, search.clean.lerp(state.x, OVERSHOOT))
            search.probe(search.draft)


def _deepfool_round(search: Search, state: SimpleNamespace, rivals: int) -> tuple[Tensor, Tensor]:
    """Extend r towards the nearest boundary. Returns its normal, and where r had crossed it already."""
    point = state.x.add(state.r, alpha=OVERSHOOT).clamp(0, 1)
    gaps, gradients = search.slopes(point, partial(_gaps, rivals=rivals, targeted=search.targeted), rivals)
    # Only the values that can follow the gradient within [0, 1] count.
    usable = gradients * torch.where(gradients > 0, point.unsqueeze(1) > 0, point.unsqueeze(1) < 1)
    norms = usable.norm(dim=(2, 3)).clamp(min=1e-12)
    distance, rival = ((gaps + search.tolerance) / norms).min(1)
    nearest = torch.arange(len(point), device=point.device), rival
    crossed = (distance < 0) & (state.rounds > 0)
    step_size = (distance.clamp(min=1e-4) / norms[nearest]).masked_fill(crossed, 0)
    state.r = state.r - step_size.view(-1, 1, 1) * usable[nearest]
    state.rounds = state.rounds + 1
    return -gradients[nearest], crossed


def _gaps(logits: Tensor, classes: Tensor, *, rivals: int, targeted: bool) -> Tensor:
    """The gaps in logits to the nearest classes. Each is below 0 beyond that boundary."""
    of_class, others = own_and_others(logits, classes)
    gaps = of_class.unsqueeze(1) - others.topk(rivals).values
    return -gaps if targeted else gaps


def _cross_plane(search: Search, x: Tensor, w: Tensor, to_plane: Tensor) -> Tensor:
    """The paper's linear solver: move values to their ends, steepest first, until the plane is passed."""
    w = w / w.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    distance = (w * to_plane).sum((1, 2)).clamp(min=0).unsqueeze(1) + 1e-3
    steepness, order = w.abs().flatten(1).sort(descending=True, stable=True)
    to_end = (torch.where(w > 0, search.upper, search.lower) - x).flatten(1)
    gain = steepness * to_end.abs().gather(1, order)
    # 1 for the first values, a fraction for the one that gets across, and 0 for the rest.
    share = ((distance - gain.cumsum(1) + gain) / gain.clamp(min=1e-30)).clamp(0, 1) * (gain > 0)
    return x + (to_end * torch.zeros_like(to_end).scatter_(1, order, share)).view_as(x)
