"""SAIF: Frank-Wolfe on a sparse mask s and a bounded perturbation p. The image is x + s * p.

Imtiaz et al., "SAIF: Sparse Adversarial and Imperceptible Attack Framework", TMLR 2025.

`_frank_wolfe_step` is the paper's Algorithm 2, and `_keep_or_halve` is its equation 6. The rounding to k
units, the restarts and the fixed mask are additions. docs/reference/attacks.md lists every departure.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.attacks.common.box import box_at
from fewpixels.attacks.common.settings import CheckedSettings, Count, CountOrZero, LossName
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# A restart draws its k units from the best SHORTLIST * k.
SHORTLIST = 4
# Rounding a mask of many units undoes most of the work, so from this k on the mask is fixed before a restart.
FIX_FROM_K = 16
# It is also fixed once the unrounded iterate fools the model, though not before so many steps.
FIX_AFTER_STEPS = 10


@dataclass(frozen=True)
class SAIF(CheckedSettings):
    """Frank-Wolfe on a sparse mask and a bounded perturbation (Imtiaz et al., 2025).

    A step costs three passes: two for the gradient at the iterate, and one to try the next iterate, rounded
    to k units. Only a rounded one can be a success.
    """

    steps: Count | None = None
    """The most steps to take. By default, as many as the passes allow."""
    loss: LossName = "ce"
    """The loss to minimise: "ce" (cross-entropy) or "cw" (the Carlini-Wagner margin)."""
    restart_after: CountOrZero | None = 2
    """Restart once the step size has been halved more often than this. None never does, as in the paper."""

    def run(self, search: Search) -> None:
        state = _State(search)
        for step in search.steps(state, cost=3, most=self.steps, diagnostics=_diagnostics):
            image = search.clean.addcmul(state.trial_s, state.trial_p)
            loss, gradient, fooled = search.gradient(image, self.loss)
            _record_relaxed(state, fooled)
            _keep_or_halve(state, loss, gradient)
            # The first step only measures the clean image, from which every image then starts.
            start = torch.ones_like(fooled) if step == 0 else self._fix_or_restart(search, state, fooled)
            _frank_wolfe_step(search, state, start, randomise=step > 0)
            _propose_rounded(search, state)

    def _fix_or_restart(self, search: Search, state: "_State", fooled: Tensor) -> Tensor:
        """Fix the masks that are due for it, and return which images start afresh."""
        if self.restart_after is None:
            return torch.zeros_like(fooled)
        stalled = state.r > self.restart_after
        if search.k < FIX_FROM_K:
            return stalled
        fix = ~state.fixed & (stalled | (fooled & (state.t >= FIX_AFTER_STEPS)))
        _fix_mask(state, fix)
        state.fixed = fix | (state.fixed & ~stalled)
        return stalled & ~fix


class _State:
    """One row for each image. s is N x 1 x U, and p is N x G x U."""

    def __init__(self, search: Search) -> None:
        x, zeros = search.clean, torch.zeros_like(search.passes.left)
        self.image_size = search.image_shape[1:]
        # The box in which p lies.
        self.centre = (search.upper + search.lower) / 2 - x
        self.radius = (search.upper - search.lower) / 2
        # The iterate, with the loss and its gradient by the image.
        self.s, self.p = torch.zeros_like(x[:, :1]), torch.zeros_like(x)
        self.loss, self.g = zeros + torch.inf, torch.zeros_like(x)
        # The next iterate, if it lowers the loss.
        self.trial_s, self.trial_p = torch.zeros_like(self.s), torch.zeros_like(self.p)
        self.t = zeros  # Steps kept since the last start.
        self.r = zeros  # Halvings of the step size since then.
        self.units = zeros.unsqueeze(1).repeat(1, search.k)  # Those of the last proposal.
        self.fixed = zeros.bool()  # Whether the mask is fixed on them.
        # Only for the diagnostics.
        self.relaxed_success = zeros.bool()
        self.relaxed_changed = self.trial_changed = zeros


def _frank_wolfe_step(search: Search, state: _State, start: Tensor, *, randomise: bool) -> None:
    """Algorithm 2: the trial is a step from p towards the vertex v, and from s towards the vertex z."""
    # Lines 2 and 4: v is the corner of the box that lies down the gradient.
    v = torch.addcmul(state.centre, state.radius, state.g.sign(), value=-1)

    # At a start, p = v and t = r = 0, so the trial lies on both vertices. It is kept whatever its loss.
    _copy_where(start, v, into=state.p)
    state.t, state.r = state.t.masked_fill(start, 0), state.r.masked_fill(start, 0)
    state.loss = state.loss.masked_fill(start, torch.inf)

    # Lines 3 and 5: the gradient by s is p * g, and z is 1 on its k most negative entries.
    descent = _per_unit(state.p * state.g).neg_()
    descent, units = top(descent, min(SHORTLIST * search.k, descent.shape[1]))
    if randomise:
        randomised = descent * search.random(descent.shape[1]).square()
        descent = torch.where(start.unsqueeze(1), randomised, descent)
    descent, columns = descent.topk(search.k)
    fixed = state.fixed.unsqueeze(1)
    units = torch.where(fixed, state.units, units.gather(1, columns)).unsqueeze(1)
    z = (fixed | (descent > 0)).unsqueeze(1)  # On those units. It is 0 on the others.

    # Lines 6 and 7, with the step size of equation 6.
    eta = (0.5**state.r * (state.t + 1.0).rsqrt()).view(-1, 1, 1).to(v.dtype)
    torch.lerp(state.p, v, eta, out=state.trial_p)
    torch.mul(state.s, 1 - eta, out=state.trial_s)
    state.trial_s.scatter_(2, units, state.trial_s.gather(2, units) + eta * z)


def _keep_or_halve(state: _State, loss: Tensor, gradient: Tensor) -> None:
    """Equation 6: the trial becomes the iterate if it lowered the loss. Otherwise the step size halves."""
    better = loss < state.loss
    _copy_where(better, state.trial_s, into=state.s)
    _copy_where(better, state.trial_p, into=state.p)
    _copy_where(better, gradient, into=state.g)
    state.loss = torch.minimum(loss, state.loss)
    state.t = state.t + better
    state.r = state.r + ~better


def _propose_rounded(search: Search, state: _State) -> None:
    """The mask is bounded only in L1, so propose the k units of largest s * |p|, each pushed to its corner.

    With a fixed mask the trial is within k, and is proposed as it is.
    """
    sizes = _per_unit(state.trial_p.abs()).mul_(state.trial_s.squeeze(1))
    largest, units = top(sizes, search.k)
    state.trial_changed = sizes.sign_().sum(1).long()
    state.units = torch.where(state.fixed.unsqueeze(1), state.units, units)

    lower, x, upper = box_at(search, state.units)
    p = search.at(state.trial_p, state.units)
    direction = p * (largest > 0).unsqueeze(1)
    corners = torch.where(direction > 0, upper, torch.where(direction < 0, lower, x))
    search.propose(torch.where(state.fixed.view(-1, 1, 1), x + p, corners), state.units)


def _fix_mask(state: _State, fix: Tensor) -> None:
    """Set s to 1 on the last proposal's units and to 0 elsewhere. On those units, s * p stays as it was."""
    state.loss = state.loss.masked_fill(fix, torch.inf)
    state.r = state.r.masked_fill(fix, 0)
    fix, units = fix.view(-1, 1, 1), state.units.unsqueeze(1)
    s, p = Search.at(state.s, state.units), Search.at(state.p, state.units)
    state.p.scatter_(2, units.expand_as(p), torch.where(fix, s * p, p))
    state.s.mul_(~fix).scatter_(2, units, s.masked_fill(fix, 1))


def _record_relaxed(state: _State, fooled: Tensor) -> None:
    """Note the first unrounded iterate that fools the model, which is what the paper counts as a success."""
    state.relaxed_changed = torch.where(state.relaxed_success, state.relaxed_changed, state.trial_changed)
    state.relaxed_success |= fooled


def _diagnostics(state: _State, changed: Tensor) -> dict[str, Tensor]:
    # An example within k ends the search, and is a point of the relaxed problem too.
    rounded_first = (changed > 0) & ~state.relaxed_success
    return {
        "saif.mask": state.trial_s.view(len(changed), -1, *state.image_size),
        "saif.relaxed_success": state.relaxed_success | rounded_first,
        "saif.relaxed_changed": torch.where(rounded_first, changed, state.relaxed_changed),
    }


def _copy_where(images: Tensor, source: Tensor, *, into: Tensor) -> None:
    # With weights of 0 and 1, lerp selects exactly, and on a CPU it is faster than `where`.
    into.lerp_(source, images.view(-1, 1, 1).to(into.dtype))


def _per_unit(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)
