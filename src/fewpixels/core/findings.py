"""What can be said about how far a run's figures can be trusted. `fewpixels.checks` decides what is said."""

from dataclasses import dataclass
from enum import StrEnum


class Code(StrEnum):
    """One that run folders store is never renamed."""

    PARTIAL = "partial"
    NO_ROOM = "no-room"
    NOT_SEARCHED = "not-searched"
    JUDGE_DISAGREES = "judge-disagrees"
    UNSTABLE = "unstable"
    WEIGHTS_DRIFTED = "weights-drifted"
    EARLIER_SEARCH = "earlier-search"
    NO_FULL_SEARCH = "no-full-search"
    SHORT_SEARCH = "short-search"
    SHORT_WITHOUT_GRADIENTS = "short-without-gradients"
    MISLED = "misled"
    STILL_RISING = "still-rising"
    RANDOM_OUTPUTS = "random-outputs"
    NAN_OUTPUTS = "nan-outputs"
    FLAT_SCORES = "flat-scores"
    SCORES_JUMP = "scores-jump"
    MISSING_GRADIENTS = "missing-gradients"
    NOT_CONVERTED = "not-converted"
    SCRIPT_AS_IT_IS = "script-as-it-is"
    ZERO_GRADIENTS = "zero-gradients"
    NAN_GRADIENTS = "nan-gradients"
    GRADIENTS_MISLEAD = "gradients-mislead"
    DENSE_METHOD_CUT = "dense-method-cut"
    GENERATOR_MISMATCH = "generator-mismatch"
    GENERATOR_ONLY = "generator-only"
    ONE_UNIT_ONLY = "one-unit-only"
    NOT_EXHAUSTED = "not-exhausted"
    SEVERAL_OUTPUTS = "several-outputs"
    NEAR_CHANCE = "near-chance"
    LABELS_DISPLACED = "labels-displaced"
    TAKES_BGR = "takes-bgr"
    UNLABELLED = "unlabelled"
    TRAINING_MODE = "training-mode"
    PROBABILITIES = "probabilities"
    BATCH_DEPENDENT = "batch-dependent"
    ADAPTS = "adapts"
    QUANTISED = "quantised"
    STRAIGHT_THROUGH = "straight-through"


class Trust(StrEnum):
    SOUND = "sound"
    """A search of full strength had settled on the images that it left unbroken."""
    DOUBTFUL = "doubtful"
    """The run does not show that."""
    VOID = "void"
    """Some images count as unbroken although the attack on them is known to have failed, or are missing."""


@dataclass(frozen=True)
class Finding:
    code: Code
    images: int | None
    """How many images it concerns; None for the whole run."""
    message: str
    remedy: str | None
    """None if it was mended."""
    trust: Trust
    """The best that the figures can be, given this finding."""

    @property
    def mended(self) -> bool:
        return self.remedy is None

    def __str__(self) -> str:
        return f"{self.message} {self.remedy or ''}".strip()


@dataclass(frozen=True)
class Assessment:
    trust: Trust
    headline: str
    """The verdict in a sentence and, unless it is sound, what would settle it."""
    findings: list[Finding]
    """The gravest first."""
    unsettled: list[int]
    """For each budget: unbroken images that may yet fall, though they may be too few to cast doubt."""

    @property
    def warnings(self) -> list[str]:
        findings = [str(finding) for finding in self.findings]
        return findings if self.trust is Trust.SOUND else [self.headline, *findings]
