"""SAIF: Frank-Wolfe on a sparse mask and a bounded perturbation.

Imtiaz et al., "SAIF: Sparse Adversarial and Imperceptible Attack Framework", TMLR 2025, Algorithm 2.
docs/methods.md lists the departures from the paper.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewpixels.core.errors import whole_number
from fewpixels.core.losses import Loss, check_loss
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# A restart draws its k units from this many times k of the most promising.
SHORTLIST = 4
# Rounding a mask of many units undoes most of the work, so from this k on a run ends by fixing its mask and
# moving p alone. That starts when it stalls, or when the raw iterate succeeds after so many steps.
FIX_FROM_K = 16
FIX_AFTER_STEPS = 10


@dataclass
class _Iterate:
    """In the paper's letters, the image is x + s * p."""

    s: Tensor
    p: Tensor
    loss: Tensor
    gradient: Tensor
    trial_s: Tensor
    trial_p: Tensor
    t: Tensor
    """Steps taken since the last start."""
    r: Tensor
    """Halvings of the step since the last start."""
    fixed: Tensor
    """Whether the mask is fixed on `units`, so that only p moves."""
    units: Tensor
    """Those of the last proposal."""
    middle: Tensor
    radius: Tensor
    """p lies within `radius` of `middle`."""
    trial_changed: Tensor
    relaxed_success: Tensor
    relaxed_changed: Tensor


@dataclass(frozen=True)
class SAIF:
    """Each step tries one Frank-Wolfe move (two passes), and proposes the next one rounded to k (one)."""

    steps: int | None = None
    """At most this many; by default, as many as the passes allow."""
    loss: Loss = "ce"
    restart_after: int | None = 2
    """Start afresh once the step has been halved more often than this. None never does, as in the paper."""

    def __post_init__(self) -> None:
        check_loss(self.loss)
        if self.steps is not None:
            whole_number("steps", self.steps)
        if self.restart_after is not None:
            whole_number("restart_after", self.restart_after, least=0)

    def run(self, search: Search) -> None:
        it = _start(search)

        def diagnostics(it: _Iterate, changed: Tensor) -> dict[str, Tensor]:
            # An example within k ends the search, and is a point of the relaxed problem too.
            rounded_first = (changed > 0) & ~it.relaxed_success
            return {
                "saif.mask": it.trial_s.view(len(it.trial_s), -1, *search.image_shape[1:]),
                "saif.relaxed_success": it.relaxed_success | rounded_first,
                "saif.relaxed_changed": torch.where(rounded_first, changed, it.relaxed_changed),
            }

        for step in search.steps(it, cost=3, most=self.steps, diagnostics=diagnostics):
            loss, gradient, fooled = search.gradient(search.clean.addcmul(it.trial_s, it.trial_p), self.loss)
            it.relaxed_changed = torch.where(it.relaxed_success, it.relaxed_changed, it.trial_changed)
            it.relaxed_success |= fooled

            # Equation 6: keep the move if it lowered the loss, or else try again with half the step.
            better = loss < it.loss
            # lerp with weights of 0 and 1 selects exactly, and is faster on a CPU than where.
            keep = better.view(-1, 1, 1).to(it.p.dtype)
            it.s.lerp_(it.trial_s, keep)
            it.p.lerp_(it.trial_p, keep)
            it.gradient.lerp_(gradient, keep)
            it.loss = torch.minimum(loss, it.loss)
            it.t, it.r = it.t + better, it.r + ~better
            stalled = it.r > (torch.inf if self.restart_after is None else self.restart_after)
            restart = stalled | (step == 0)
            if self.restart_after is not None and search.k >= FIX_FROM_K:
                fix = ~it.fixed & (stalled | (fooled & (it.t >= FIX_AFTER_STEPS))) & (step > 0)
                restart = restart & ~fix
                it.fixed = (it.fixed | fix) & ~restart
                _fix_mask(it, fix)
            it.loss = it.loss.masked_fill(restart, torch.inf)
            it.t, it.r = it.t * ~restart, it.r * ~restart

            _move(search, it, restart, shuffle=step > 0)
            _propose_rounded(search, it)


def _start(search: Search) -> _Iterate:
    clean = search.clean
    zeros = torch.zeros(len(clean), dtype=torch.long, device=clean.device)
    return _Iterate(
        s=torch.zeros_like(clean[:, :1]),
        p=torch.zeros_like(clean),
        loss=zeros + torch.inf,
        gradient=torch.zeros_like(clean),
        trial_s=torch.zeros_like(clean[:, :1]),
        trial_p=torch.zeros_like(clean),
        t=zeros,
        r=zeros,
        fixed=zeros.bool(),
        units=zeros.unsqueeze(1).repeat(1, search.k),
        middle=(search.upper + search.lower) / 2 - clean,
        radius=(search.upper - search.lower) / 2,
        trial_changed=zeros,
        relaxed_success=zeros.bool(),
        relaxed_changed=zeros,
    )


def _fix_mask(it: _Iterate, fix: Tensor) -> None:
    """Set s to 1 on the last proposal's units and to 0 elsewhere. On them, s * p stays as it was."""
    it.loss, it.r = it.loss.masked_fill(fix, torch.inf), it.r * ~fix
    fix, units = fix.view(-1, 1, 1), it.units.unsqueeze(1)
    s, p = it.s.gather(2, units), Search.at(it.p, it.units)
    it.p.scatter_(2, units.expand_as(p), torch.where(fix, s * p, p))
    it.s.mul_(~fix).scatter_(2, units, s.masked_fill(fix, 1))


def _move(search: Search, it: _Iterate, restart: Tensor, *, shuffle: bool) -> None:
    """Lines 2 to 7: step towards the vertices v and z. After a start t = r = 0, so it lands on them."""
    v = torch.addcmul(it.middle, it.radius, it.gradient.sign(), value=-1)
    it.p.lerp_(v, restart.view(-1, 1, 1).to(v.dtype))
    gain, units = top(_per_unit(it.p * it.gradient).neg_(), min(SHORTLIST * search.k, v.shape[2]))
    if shuffle:
        gain = torch.where(restart.unsqueeze(1), gain * search.random(gain.shape[1]).square(), gain)
    gain, places = gain.topk(search.k)
    fixed = it.fixed.unsqueeze(1)
    units = torch.where(fixed, it.units, units.gather(1, places)).unsqueeze(1)
    z = (fixed | (gain > 0)).unsqueeze(1)

    eta = (0.5**it.r * (it.t + 1.0).rsqrt()).view(-1, 1, 1).to(v.dtype)
    torch.lerp(it.p, v, eta, out=it.trial_p)
    torch.mul(it.s, 1 - eta, out=it.trial_s)
    it.trial_s.scatter_(2, units, it.trial_s.gather(2, units) + eta * z)


def _propose_rounded(search: Search, it: _Iterate) -> None:
    """The mask is bounded only in L1, so keep its k strongest units, each pushed to its corner.

    With a fixed mask the iterate is within k, and is proposed as it is.
    """
    strength = _per_unit(it.trial_p.abs()).mul_(it.trial_s.squeeze(1))
    strongest, units = top(strength, search.k)
    it.trial_changed = strength.sign_().sum(1).long()
    it.units = torch.where(it.fixed.unsqueeze(1), it.units, units)
    lower, clean, upper, p = (
        search.at(part, it.units) for part in (search.lower, search.clean, search.upper, it.trial_p)
    )
    direction = p * (strongest > 0).unsqueeze(1)
    corners = torch.where(direction > 0, upper, torch.where(direction < 0, lower, clean))
    search.propose(torch.where(it.fixed.view(-1, 1, 1), clean + p, corners), it.units)


def _per_unit(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)
