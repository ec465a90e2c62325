"""The dense Frank-Wolfe attack: SAIF's ablation with no mask (its equations 8 to 11)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.core.errors import whole_number
from fewpixels.core.findings import Code
from fewpixels.core.losses import Loss, check_loss
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# Past this many halvings the image no longer moves, so the step is reset and taken whatever it does.
MOST_HALVINGS = 8


@dataclass
class _Iterate:
    image: Tensor
    loss: Tensor
    gradient: Tensor
    trial: Tensor
    t: Tensor
    r: Tensor


@dataclass(frozen=True)
class FrankWolfe:
    """Bounded by eps alone, so meant for `k=None`. Under a k it proposes its k most useful units."""

    steps: int | None = None
    loss: Loss = "ce"

    def __post_init__(self) -> None:
        check_loss(self.loss)
        if self.steps is not None:
            whole_number("steps", self.steps)

    def run(self, search: Search) -> None:
        clean = search.clean
        cut = search.k < clean.shape[2]
        if cut:
            search.warn(Code.DENSE_METHOD_CUT)
        zeros = clean.new_zeros(len(clean), 1, 1)
        it = _Iterate(clean, zeros + torch.inf, torch.zeros_like(clean), clean, t=zeros - 1, r=zeros)

        for _ in search.steps(it, cost=3, most=self.steps):
            loss, gradient, _ = search.gradient(it.trial, self.loss)
            better = loss.view(-1, 1, 1) < it.loss
            it.image = torch.where(better, it.trial, it.image)
            it.gradient = torch.where(better, gradient, it.gradient)
            it.t, it.r = it.t + better, it.r + ~better
            stuck = it.r > MOST_HALVINGS
            it.loss = torch.where(better, loss.view(-1, 1, 1), it.loss).masked_fill(stuck, torch.inf)
            it.r = it.r * ~stuck

            vertex = torch.where(it.gradient < 0, search.upper, search.lower)
            vertex = torch.where(it.gradient == 0, it.image, vertex)
            it.trial = it.image.lerp(vertex, 0.5**it.r * (it.t.clamp(min=0) + 1).rsqrt())
            if cut:
                _, units = top(((search.clean - it.trial) * it.gradient).sum(1), search.k)
                search.propose(search.at(it.trial, units), units)
            else:
                search.propose(it.trial)
