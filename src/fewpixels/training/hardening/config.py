"""How to harden: against what, with which changes, and by which loss."""

from dataclasses import asdict, dataclass
from typing import Any

from fewpixels.attacks import Attack, name_of, resolve
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.errors import InputError, check_positive, whole_number
from fewpixels.training.hardening.adversaries import (
    Adversary,
    AttackAdversary,
    NoiseAdversary,
    ScoutsAdversary,
)

DEFAULT_BETAS = {"pairing": 1.0, "sat": 0.0, "trades": 6.0}
INNER_PASSES = 20


@dataclass(frozen=True)
class HardeningConfig:
    budget: Budget
    method: str | Attack = "scouts"
    objective: str = "pairing"
    beta: float | None = None
    passes: int | None = None

    def __post_init__(self) -> None:
        check_budget(self.budget)
        if self.objective not in DEFAULT_BETAS:
            raise InputError(f"The objective is pairing, sat or trades, not {self.objective!r}.")
        if self.beta is not None:
            check_positive("beta", self.beta)
            if self.objective == "sat":
                raise InputError("beta weighs a second term, which sat lacks. Choose pairing or trades.")
        self.adversary()  # Refuses an unknown method.

    @property
    def effective_beta(self) -> float:
        return self.beta or DEFAULT_BETAS[self.objective]

    def adversary(self) -> Adversary:
        passes = None if self.passes is None else whole_number("inner_passes", self.passes, 2)
        if self.method == "scouts":
            return ScoutsAdversary(self.budget, passes // 2) if passes else ScoutsAdversary(self.budget)
        if self.method in ("noise", "clusters"):
            if passes:
                raise InputError(f"{self.method} makes no passes. Leave out inner_passes.")
            return NoiseAdversary(self.budget, clustered=self.method == "clusters")
        try:
            return AttackAdversary(self.budget, resolve(self.method), passes or INNER_PASSES)
        except InputError as error:
            raise InputError(f"{error} Hardening also takes scouts, clusters and noise.") from None

    def record(self) -> dict[str, Any]:
        return {
            "budget": asdict(self.budget),
            "method": self.method if isinstance(self.method, str) else name_of(self.method),
            "objective": self.objective,
            "beta": self.effective_beta,
            "passes": self.passes,
        }
