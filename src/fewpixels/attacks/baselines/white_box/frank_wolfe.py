"""The dense Frank-Wolfe attack: the SAIF paper's ablation with no mask, its equations 8 to 11."""

from dataclasses import dataclass

import torch

from fewpixels.attacks.common.settings import CheckedSettings, Count, LossName
from fewpixels.core.findings import Code
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# Past this many halvings the image no longer moves, so the step is reset and taken whatever it does.
MOST_HALVINGS = 8


@dataclass(frozen=True)
class FrankWolfe(CheckedSettings):
    """SAIF with no mask. It is bounded by eps alone, and so is meant for `k=None`.

    Under a k it proposes the k units that lower the loss most. A step costs three passes.
    """

    steps: Count | None = None
    """The most steps to take. By default, as many as the passes allow."""
    loss: LossName = "ce"
    """The loss to minimise: "ce" (cross-entropy) or "cw" (the Carlini-Wagner margin)."""

    def run(self, search: Search) -> None:
        cut = search.k < search.clean.shape[2]
        if cut:
            search.warn(Code.DENSE_METHOD_CUT)
        state = _State(search)

        for _ in search.steps(state, cost=3, most=self.steps):
            # Keep the trial if it lowered the loss. Otherwise the step size halves.
            loss, gradient, _ = search.gradient(state.trial, self.loss)
            loss = loss.view(-1, 1, 1)
            better = loss < state.loss
            state.x = torch.where(better, state.trial, state.x)
            state.g = torch.where(better, gradient, state.g)
            state.t, state.r = state.t + better, state.r + ~better
            stuck = state.r > MOST_HALVINGS
            state.loss = torch.where(better, loss, state.loss).masked_fill(stuck, torch.inf)
            state.r = state.r.masked_fill(stuck, 0)

            v = torch.where(state.g < 0, search.upper, search.lower).where(state.g != 0, state.x)
            eta = 0.5**state.r * (state.t.clamp(min=0) + 1).rsqrt()
            state.trial = state.x.lerp(v, eta)
            if cut:
                _, units = top(((search.clean - state.trial) * state.g).sum(1), search.k)
                search.propose(search.at(state.trial, units), units)
            else:
                search.propose(state.trial)


class _State:
    def __init__(self, search: Search) -> None:
        zeros = torch.zeros_like(search.clean[:, :1, :1])
        self.x = self.trial = search.clean
        self.loss, self.g = zeros + torch.inf, torch.zeros_like(search.clean)
        self.t = zeros - 1  # Steps kept. The first only measures the clean image.
        self.r = zeros  # Halvings of the step size.
