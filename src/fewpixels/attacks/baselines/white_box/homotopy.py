"""The homotopy attack. It minimises phi = loss + lambda * count, in runs between which lambda falls.

Zhu, Chen and Wang, "Sparse and Imperceptible Adversarial Attack via a Homotopy Algorithm", ICML 2021.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.box import clip_delta, project, unblocked
from fewpixels.attacks.common.settings import CheckedSettings, Count, Positive, Share
from fewpixels.attacks.drafts import cut_after, top_mask, units_due
from fewpixels.core.losses import Loss
from fewpixels.search.search import Search

# A run at one lambda has RUN_STEPS, or fewer, to leave LEAST_RUNS.
RUN_STEPS = 100
LEAST_RUNS = 40
# The step size by which the first lambda is set.
FIRST_STEP = 1e-3
# By the end of the passes, lambda has fallen to this share at least.
LAST_LAMBDA = 1e-6
# A step is accepted if it lowers phi by this multiple of its squared length.
DESCENT = 0.3
# The decay of the running average of phi.
MEMORY = 0.9
# A refused step multiplies the step size by BACKTRACK, down to LEAST_SCALE of it.
BACKTRACK = 0.5
LEAST_SCALE = 1e-3


@dataclass(frozen=True)
class Homotopy(CheckedSettings):
    """Accelerated proximal gradient on the loss plus a falling price for each unit (Zhu et al., 2021).

    A step costs three passes: two for the gradient at an extrapolated point, and one to try a step from it.
    """

    minimises = True

    first_price: Positive = 3.0
    """The first price, lambda, as a multiple of the one at which a small first step changes nothing."""
    decay: Share = 0.98
    """The factor on the price between runs. A short pass limit gets a smaller one."""
    growth: Count = 1
    """The units that a run may add. A short pass limit gets more."""
    faint: Share = 0.8
    """If the mean change is under this share of eps, the next run only refines the units in use."""

    def run(self, search: Search) -> None:
        cut_after(search, self._follow)

    def _follow(self, search: Search) -> None:
        steps_per_run = min(RUN_STEPS, max(1, search.passes.most_left // 3 // LEAST_RUNS))
        decay = min(self.decay, LAST_LAMBDA ** (3 * steps_per_run / max(3, search.passes.most_left)))
        loss_name: Loss = "ce" if search.targeted else "cw"
        state = _State(search)

        for step in search.steps(state, cost=3, until_fooled=True):
            momentum = (state.streak / (state.streak + 3)).view(-1, 1, 1)
            y = clip_delta(search, state.delta + momentum * (state.delta - state.last_delta))
            loss, g, _ = search.gradient(search.clean + y, loss_name)
            if step == 0:
                _, gain = project(search, -FIRST_STEP * g)
                state.lam = self.first_price * gain.amax(1) / (2 * FIRST_STEP)
            if step % steps_per_run == 0:
                self._start_run(search, state, decay, steps_per_run)
            phi = loss + state.lam * _support(y).sum(1)
            state.mean_phi = torch.where(state.mean_phi.isinf(), phi, state.mean_phi)

            # The proximal map keeps the units that gain more than their price.
            alpha = _step_size(search, state, y, g)
            trial, gain = project(search, y - alpha.view(-1, 1, 1) * g)
            profit = (gain - 2 * (alpha * state.lam).unsqueeze(1)) * state.allowed
            trial = trial * top_mask(profit, state.most_units, state.bound).unsqueeze(1)

            # If it succeeds, the image leaves with this draft.
            search.draft = search.clean + trial
            trial_phi = search.probe(search.clean + trial, loss_name) + state.lam * _support(trial).sum(1)
            length = (trial - y).square().sum((1, 2)) / alpha.clamp(min=1)
            accept = search.clear | (trial_phi <= torch.maximum(phi, state.mean_phi) - DESCENT * length)
            state.advance(accept, trial, trial_phi)
            state.last_y, state.last_g = y, g
            search.draft = search.clean + state.delta

    def _start_run(self, search: Search, state: "_State", decay: float, steps_per_run: int) -> None:
        support = _support(state.delta)
        mean_change = state.delta.abs().sum((1, 2)) / state.delta.count_nonzero((1, 2))
        # Two runs in a row never refine.
        refine = (mean_change <= self.faint * search.budget.eps) & state.allowed.all(1)
        state.allowed = support | ~refine.unsqueeze(1)
        due, bound = units_due(search)
        state.most_units = torch.maximum(support.sum(1) + self.growth, due)
        state.bound = max(state.bound + self.growth, bound)
        state.lam = state.lam * decay
        state.mean_phi = torch.full_like(state.mean_phi, torch.inf)
        state.scale = (state.scale / BACKTRACK ** min(steps_per_run - 1, 20)).clamp(max=1)


class _State:
    def __init__(self, search: Search) -> None:
        self.delta = self.last_delta = torch.zeros_like(search.clean)
        self.last_y = self.last_g = self.delta  # The last extrapolated point, and the gradient there.
        zeros = torch.zeros_like(search.clean[:, 0, 0])
        self.lam = self.mean_phi = zeros
        self.streak = zeros  # Steps accepted in a row, which set the momentum.
        self.scale = zeros + 1  # What the refused steps have left of the step size.
        # The units that this run may use, how many of them, and a bound on that which the host knows.
        self.allowed = torch.ones_like(search.clean[:, 0], dtype=torch.bool)
        self.most_units = zeros.long()
        self.bound = 0

    def advance(self, accept: Tensor, trial: Tensor, phi: Tensor) -> None:
        """Move to the trial where it is accepted. Elsewhere, shorten the step and drop the momentum."""
        self.last_delta, self.delta = self.delta, torch.where(accept.view(-1, 1, 1), trial, self.delta)
        self.mean_phi = torch.where(accept, phi.lerp(self.mean_phi, MEMORY), self.mean_phi)
        self.scale = torch.where(accept, self.scale / BACKTRACK**0.5, self.scale * BACKTRACK)
        self.scale = self.scale.clamp(LEAST_SCALE, 1)
        self.streak = torch.where(accept, self.streak + 1, 0)


def _step_size(search: Search, state: _State, y: Tensor, g: Tensor) -> Tensor:
    """Barzilai and Borwein's, but before any refusal long enough for a value to move by eps."""
    dy, dg = y - state.last_y, g - state.last_g
    secant = (dy * dg).sum((1, 2)).abs() / dg.square().sum((1, 2)).clamp(min=1e-30)
    steepness = unblocked(search, search.clean + y, g).abs().amax(1) * state.allowed
    return state.scale * torch.maximum(secant, search.budget.eps / steepness.amax(1).clamp(min=1e-12))


def _support(delta: Tensor) -> Tensor:
    return (delta != 0).any(1)
