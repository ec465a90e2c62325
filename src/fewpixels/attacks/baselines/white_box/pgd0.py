"""PGD0.

Croce and Hein, "Sparse and Imperceivable Adversarial Attacks", ICCV 2019.
docs/reference/baselines.md lists the departures.
"""

from dataclasses import dataclass
from types import SimpleNamespace

from fewpixels.attacks.common.box import project
from fewpixels.attacks.common.settings import CheckedSettings, Count, Positive
from fewpixels.search.search import Search
from fewpixels.search.top_k import top

# Under a short limit it restarts sooner, to leave LEAST_STARTS, but not before LEAST_STEPS.
LEAST_STARTS = 5
LEAST_STEPS = 20


@dataclass(frozen=True)
class PGD0(CheckedSettings):
    """Gradient steps, each followed by the exact projection on k units (Croce and Hein, 2019).

    Under an eps it is the paper's L0 + L-infinity attack. A step costs two passes.
    """

    rate: Positive = 0.153
    """The mean step of a value, as a share of eps. The default is the authors' step on CIFAR-10."""
    restart_after: Count = 100
    """The steps after which it starts again from a random point. A short pass limit gets fewer."""

    def run(self, search: Search) -> None:
        steps_per_start = min(
            self.restart_after, max(LEAST_STEPS, search.passes.most_left // 2 // LEAST_STARTS)
        )
        state = SimpleNamespace()
        for step in search.steps(state, cost=2):
            if step % steps_per_start == 0:
                draws = search.random(*search.clean.shape[1:]).to(search.clean.dtype)
                state.delta = search.lower.lerp(search.upper, draws) - search.clean
            clipped, gain = project(search, state.delta)
            _, units = top(gain, search.k)
            projected = search.at(clipped, units)
            g = search.attempt(search.at(search.clean, units) + projected, units).gradient

            # The step is dense, and the projected change is added to it on its k units.
            mean_size = g.abs().mean((1, 2), keepdim=True).clamp(min=1e-30)
            state.delta = g / mean_size * (-self.rate * search.budget.eps)
            state.delta.scatter_add_(2, units.unsqueeze(1).expand_as(projected), projected)
