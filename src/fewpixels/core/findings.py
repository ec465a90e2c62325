"""Health findings: everything that bears on how far a figure can be trusted.

Run folders store the codes, so a code is never renamed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Code(StrEnum):
    TRAINING_MODE = "training-mode"
    PROBABILITIES = "probabilities"
    BATCH_DEPENDENT = "batch-dependent"
    RANDOM_OUTPUTS = "random-outputs"
    SEVERAL_OUTPUTS = "several-outputs"
    MISSING_GRADIENTS = "missing-gradients"
    QUANTISED = "quantised"
    NOT_CONVERTED = "not-converted"
    SCRIPT_AS_IT_IS = "script-as-it-is"
    ZERO_GRADIENTS = "zero-gradients"
    NAN_GRADIENTS = "nan-gradients"
    NAN_OUTPUTS = "nan-outputs"
    FLAT_SCORES = "flat-scores"
    JUDGE_DISAGREES = "judge-disagrees"
    UNSTABLE = "unstable"
    NO_ROOM = "no-room"
    NOT_SEARCHED = "not-searched"
    DENSE_METHOD_CUT = "dense-method-cut"
    GENERATOR_MISMATCH = "generator-mismatch"
    GENERATOR_ONLY = "generator-only"
    BASELINE_ONLY = "baseline-only"
    ONE_UNIT_ONLY = "one-unit-only"
    NOT_EXHAUSTED = "not-exhausted"
    GRADIENTS_MISLEAD = "gradients-mislead"
    STILL_RISING = "still-rising"
    NEAR_CHANCE = "near-chance"
    LABELS_DISPLACED = "labels-displaced"
    UNLABELLED = "unlabelled"


_WEAKER = "The gradient-free search took over, which needs more passes, so robustness may be overstated."

# What was found, and what to do about it. No remedy means that it was mended.
_TEXTS: dict[Code, tuple[str, str | None]] = {
    Code.TRAINING_MODE: (
        "The model was in training mode. It was searched and judged in evaluation mode.",
        None,
    ),
    Code.PROBABILITIES: ("The model returns probabilities. The search used the logits behind them.", None),
    Code.BATCH_DEPENDENT: (
        "The model's scores depend on the other images in the batch. Each image was run alone.",
        None,
    ),
    Code.RANDOM_OUTPUTS: (
        "The model's outputs are random. A success had to hold in 25 of 32 repeats, and the noise hinders "
        "the search, so robustness may be overstated.",
        "Switch the randomness off, or average several passes inside the model.",
    ),
    Code.SEVERAL_OUTPUTS: (
        "The model returns several tensors. The first was taken as the class scores.",
        "If that is wrong, wrap the model so that it returns the scores alone.",
    ),
    Code.MISSING_GRADIENTS: (
        f"Gradients are missing: the model cannot be differentiated. {_WEAKER}",
        "Remove no_grad, detach or NumPy steps from the model, or raise passes.",
    ),
    Code.QUANTISED: (
        "The model is quantised. The search ran on a copy without its rounding, and the judge on the model.",
        None,
    ),
    Code.NOT_CONVERTED: (
        f"No copy of the ONNX model both has gradients and agrees with onnxruntime. {_WEAKER}",
        "Raise passes, and also evaluate the float model that it was exported from.",
    ),
    Code.SCRIPT_AS_IT_IS: (
        "The TorchScript model could not be converted, as when it branches on the image. The search is "
        "weaker inside TorchScript, so robustness may be a little overstated.",
        "Evaluate its Python code, or raise passes.",
    ),
    Code.ZERO_GRADIENTS: (
        f"The gradient was zero. {_WEAKER}",
        "Look for rounding, thresholds or saturation in the model, or raise passes.",
    ),
    Code.NAN_GRADIENTS: (
        f"The gradient held NaN or infinite values. {_WEAKER}",
        "Look for a square root, logarithm or division at zero in the model, or raise passes.",
    ),
    Code.NAN_OUTPUTS: (
        "The model returned NaN. That never counts as a right answer or as a success.",
        "Make the model return finite scores for every image in [0, 1].",
    ),
    Code.FLAT_SCORES: (
        "The scores never moved during the search, so it had nothing to follow, and robustness may be "
        "overstated.",
        "Return logits, not hard labels or rounded scores, and check that the model uses its input.",
    ),
    Code.JUDGE_DISAGREES: (
        "The judge rejected examples that clearly succeeded in the search, so robustness may be overstated.",
        "Search on the model itself (tuning 'off'), and check that it keeps no state between calls.",
    ),
    Code.UNSTABLE: (
        "An example fooled the model once but not a second time, so it was not counted, and robustness may "
        "be overstated.",
        "Check that the model is not random, keeps no state, and treats each image of a batch alone.",
    ),
    Code.NO_ROOM: (
        "The budget allows no change at all, so unbroken says nothing about the model.",
        "Check that the region is not empty, and that eps is at least 1/255 for 8-bit images.",
    ),
    Code.NOT_SEARCHED: (
        "The attack tried no example, so unbroken says nothing about the model.",
        "Raise passes.",
    ),
    Code.DENSE_METHOD_CUT: (
        "A dense method was cut to k, which makes a weak sparse attack, so robustness may be overstated.",
        "Leave k free for this method, or use 'auto'.",
    ),
    Code.GENERATOR_MISMATCH: (
        "The generator was trained for another model, budget, region, image size, fit or scale, which "
        "makes it weaker, so robustness may be overstated.",
        "Train a generator for these settings.",
    ),
    Code.GENERATOR_ONLY: (
        "The only attack was a generator, which tries one example for each image. A search may fool many "
        "more, so robustness may be overstated.",
        "Add the attack 'auto'.",
    ),
    Code.BASELINE_ONLY: (
        "They withstood only baselines, which are for comparison and are shortened to fit the passes. "
        "Robustness may be far overstated.",
        "Add the attack 'auto'.",
    ),
    Code.ONE_UNIT_ONLY: (
        "The exhaustive attack changes one unit, whatever k allows, so robustness at a larger k may be "
        "overstated.",
        "Use it at k = 1, and 'auto' beyond.",
    ),
    Code.NOT_EXHAUSTED: (
        "The passes ran out before the exhaustive attack had tried every change, so robustness may be "
        "overstated.",
        "Raise passes to 2 for each value of an image, or to 8 for each RGB pixel if k counts pixels.",
    ),
    Code.GRADIENTS_MISLEAD: (
        "They were fooled only by the search without gradients. The one with gradients was too short, or the "
        "gradients mislead, as on many hardened models. Robustness may be overstated.",
        "Raise passes, and trust no figure from a gradient attack alone.",
    ),
    Code.STILL_RISING: (
        "They were fooled only late in the search. Success was still rising at the pass limit, so robustness "
        "is probably overstated.",
        "Raise passes.",
    ),
    Code.NEAR_CHANCE: (
        "Clean accuracy is near chance.",
        "Likely causes: the class order differs from the model's (--classes), labels count from 1, or the "
        "standardisation (--mean, --std), size (--size, --fit) or --weights are not the model's own.",
    ),
    Code.LABELS_DISPLACED: (
        "Nearly all clean images of some class are taken for one other class, so its label may be wrong.",
        "See the report's table of classes. If the order is wrong, list the model's with --classes.",
    ),
    Code.UNLABELLED: (
        "The images are unlabelled, so they were judged against the model's own predictions. The figures "
        "say how stable those are, and nothing about accuracy.",
        "Give labels to measure accuracy.",
    ),
}

# What a search gained at one k is worth a finding from this share of the attacked images on.
_NOTABLE_SHARES = {Code.GRADIENTS_MISLEAD: 0.1, Code.STILL_RISING: 0.05}
_NOTABLE_IMAGES = 2


@dataclass(frozen=True)
class Finding:
    code: Code
    images: int | None = None
    """How many images it concerns; None for the whole run."""

    @property
    def message(self) -> str:
        scope = "" if self.images is None else f"{self.images} image{'s' * (self.images != 1)}: "
        return scope + _TEXTS[self.code][0]

    @property
    def remedy(self) -> str | None:
        return _TEXTS[self.code][1]

    @property
    def mended(self) -> bool:
        return self.remedy is None

    @property
    def voids_figures(self) -> bool:
        """Whether images count as unbroken although the attack on them is known to have failed."""
        return self.code in (Code.NO_ROOM, Code.NOT_SEARCHED, Code.JUDGE_DISAGREES, Code.UNSTABLE)

    def __str__(self) -> str:
        return f"{self.message} {self.remedy or ''}".strip()


def notable(gains: Mapping[Code, "Tensor"], attacked: int) -> dict[Code, int]:
    """The most images gained at any one k, where that is worth a finding."""
    most = {code: int(counts.max()) for code, counts in gains.items()}
    return {
        code: count
        for code, count in most.items()
        if count >= max(_NOTABLE_IMAGES, _NOTABLE_SHARES.get(code, 0) * attacked)
    }


def listed(whole_run: set[Code], image_counts: Mapping[Code, int]) -> list[Finding]:
    """Findings in a fixed order."""
    return [
        Finding(code, None if code in whole_run else image_counts[code])
        for code in Code
        if code in whole_run or image_counts.get(code)
    ]
