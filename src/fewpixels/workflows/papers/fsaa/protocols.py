"""How much of the FSAA paper's study is run, and the names of its jobs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewpixels.core.budget import Budget
from fewpixels.workflows.papers.fsaa.published import MODELS

CHIP_COUNTS = "chips"
# The budget and loss weights of FSAA and its ablations. The paper changes fewer than eight pixels.
# With no sparsity term, the count must be free too.
VARIANTS: dict[str, tuple[Budget, dict[str, Any]]] = {
    "fsaa": (Budget(7), {}),
    "no-amplitude": (Budget(7), {"amplitude_weight": 0.0}),
    "no-sparsity": (Budget(), {"sparsity_weight": 0.0}),
}


@dataclass(frozen=True)
class TrainingConfig:
    """How one classifier, and the generators against it, are trained."""

    architecture: str
    options: Mapping[str, Any]
    """For `train_classifier`, with the epochs among them."""
    generator_epochs: int
    ablate: bool = False
    """Whether every one of VARIANTS gets a generator, or only FSAA itself."""


@dataclass(frozen=True)
class FSAAProtocol:
    """The names of its fields, and of TrainingConfig's, are keys in reproduction.json."""

    name: str
    recipes: Mapping[str, TrainingConfig]
    """For each classifier."""
    generator: str
    """Its architecture."""
    test_images: int | None
    """How many chips each generator attacks. None is all of them."""
    baseline_images: int | None
    timed_images: int
    passes: Mapping[str, int]
    """For each baseline."""
    side: int = 128
    """Chips are resized to this height and width."""


def _pretrained(name: str, epochs: int, generator_epochs: int) -> TrainingConfig:
    options = {"epochs": epochs, "learning_rate": 1e-3, "augment": "none", "bfloat16": True}
    return TrainingConfig(f"timm:{name}.tv_in1k", options, generator_epochs)


_BASELINE_PASSES = {"laa": 1000, "sparsefool": 600, "trpg": 130, "tsaa-peng": 230}

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        FSAAProtocol(
            "quick",
            {"shufflenet": TrainingConfig("shufflenet", {"epochs": 10}, 2, ablate=True)},
            generator="compact",
            test_images=500,
            baseline_images=20,
            timed_images=10,
            passes=_BASELINE_PASSES,
        ),
        FSAAProtocol(
            "medium",
            {
                "shufflenet": TrainingConfig("shufflenet", {"epochs": 25}, 8, ablate=True),
                "googlenet": TrainingConfig(
                    "googlenet", {"epochs": 10, "learning_rate": 1e-3, "bfloat16": True}, 6
                ),
                "inception_v3": _pretrained("inception_v3", 5, 6),
                "densenet121": _pretrained("densenet121", 4, 4),
                "resnet50": _pretrained("resnet50", 4, 4),
            },
            generator="compact",
            test_images=None,
            baseline_images=40,
            timed_images=10,
            passes=_BASELINE_PASSES,
        ),
        FSAAProtocol(
            "full",
            {name: TrainingConfig(name, {"epochs": 50, "paper": True}, 50, ablate=True) for name in MODELS},
            generator="paper",
            test_images=None,
            baseline_images=None,
            timed_images=100,
            passes=_BASELINE_PASSES | {"laa": 10_000, "sparsefool": 10_000},
        ),
    )
}


def attack_name(model: str, method: str) -> str:
    return f"{model}/attack/{method}"


def timing_name(model: str, method: str) -> str:
    return f"time/{model}/{method}"
