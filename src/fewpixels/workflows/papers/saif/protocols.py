"""How much of the SAIF paper's study is run, and the names of its jobs."""

from collections.abc import Mapping
from dataclasses import dataclass

from fewpixels.core.budget import Budget
from fewpixels.workflows.papers.saif.published import EPSILONS

OTHERS = "others"
TIMED_BUDGET = Budget(200, unit="value")
# Shown below the paper's own rows on CIFAR-10, untargeted.
FURTHER_METHODS = (
    "pgd0",
    "homotopy",
    "sapf",
    "sa-moo",
    "tsaa-he",
    "jsma",
    "corner-search",
    "strattack",
    "one-pixel",
    "auto",
)


@dataclass(frozen=True)
class Workload:
    """How much is run on one data set."""

    images: int
    passes: Mapping[str, int]
    """By method, or else under OTHERS."""
    columns: tuple[int, ...] = (0, 1, 2, 3, 4)
    """Which of the five k of each row."""
    epsilons: tuple[int, ...] = EPSILONS
    baseline_epsilons: tuple[int, ...] = EPSILONS
    """Those at which the baselines run too."""

    def passes_of(self, method: str) -> int:
        return self.passes.get(method, self.passes[OTHERS])


@dataclass(frozen=True)
class SAIFProtocol:
    """The names of its fields, and of Workload's, are keys in reproduction.json."""

    name: str
    cifar: Workload
    imagenet: Workload
    timed_images: int
    classifier: str
    classifier_epochs: int
    """For CIFAR-10, where the user gives no model."""
    generator: str
    generator_epochs: int
    """For TSAA, on CIFAR-10."""
    further_epsilons: tuple[int, ...] = (255,)
    """Those at which FURTHER_METHODS run."""


def _passes(each_k: int, all_k: int, **by_method: int) -> dict[str, int]:
    """A method that needs a search for each k gets fewer passes in each than one that serves them all."""
    fixed_k_methods = "saif", "pgd0", "sapf", "sa-moo", "one-pixel"
    return dict.fromkeys(fixed_k_methods, each_k) | {OTHERS: all_k} | by_method


# SAIF's 100 iterations, and about what each baseline's authors allow it.
_FULL_PASSES = {
    "saif": 300,
    "pgd0": 1000,
    "sa-moo": 5000,
    "sapf": 60_000,
    "one-pixel": 40_000,
    OTHERS: 20_000,
}

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        SAIFProtocol(
            "quick",
            Workload(24, _passes(60, 120)),
            Workload(3, _passes(30, 40), columns=(2,), epsilons=(255,), baseline_epsilons=(255,)),
            timed_images=2,
            classifier="chip",
            classifier_epochs=3,
            generator="compact",
            generator_epochs=1,
        ),
        SAIFProtocol(
            "medium",
            Workload(200, _passes(300, 600)),
            Workload(16, _passes(100, 240, saif=120, pgd0=60), baseline_epsilons=(255,)),
            timed_images=4,
            classifier="chip",
            classifier_epochs=30,
            generator="compact",
            generator_epochs=3,
        ),
        SAIFProtocol(
            "full",
            Workload(10_000, _FULL_PASSES),
            Workload(5000, _FULL_PASSES),
            timed_images=100,
            classifier="vgg16",
            classifier_epochs=100,
            generator="paper",
            generator_epochs=10,
            further_epsilons=EPSILONS,
        ),
    )
}


def row_name(model: str, goal: str, eps: int, method: str) -> str:
    return f"{model}/{goal}/eps-{eps}/{method}"


def localisation_name(goal: str, k: int, method: str) -> str:
    return f"localisation/{goal}/k-{k}/{method}"


def figure_4_name(model: str, kind: str) -> str:
    return f"{model}/target-class/{kind}"


def timing_name(method: str) -> str:
    return f"time/{method}"
