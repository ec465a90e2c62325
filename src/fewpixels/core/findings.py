"""What can be said about how far a run's figures can be trusted. `fewpixels.checks` decides what is said."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Code(StrEnum):
    """The name of a finding. Run folders store the values, so none is ever renamed."""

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
    STOPPED_EARLY = "stopped-early"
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
    NOT_AS_PUBLISHED = "not-as-published"
    TRANSFERRED = "transferred"
    FOOLED_IMAGES_ONLY = "fooled-images-only"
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
    """The verdict on a run's figures, from best to worst. Each member equals its string, as in "sound"."""

    SOUND = "sound"
    """A search of full strength had nearly stopped finding new examples, or no image is left unbroken.

    This is no proof: robust accuracy is still an upper bound.
    """
    DOUBTFUL = "doubtful"
    """The search was too weak, or the model hindered it. The model may be much weaker than it looks."""
    VOID = "void"
    """Some images are missing, or count as unbroken although the attack on them is known to have failed."""


@dataclass(frozen=True)
class Finding:
    """Something about the model, the data or the search that a reader of the figures should know.

    `str(finding)` gives its message and its remedy.
    """

    code: Code
    """Its name, which equals a string such as "short-search". Unlike the message, it never changes."""
    images: int | None
    """How many images it concerns; None for the whole run."""
    message: str
    """What it means, in plain words."""
    remedy: str | None
    """What to do about it; None if fewpixels mended the fault itself."""
    trust: Trust
    """The best verdict that the figures can have, given this finding."""

    @property
    def mended(self) -> bool:
        """Whether fewpixels worked around the fault, so that there is nothing to do."""
        return self.remedy is None

    def __str__(self) -> str:
        return self.message if self.mended else f"{self.message} {self.remedy}"


class Rerun(NamedTuple):
    """With the attack `auto`, and these settings."""

    passes: int | None
    """None leaves them to each attack."""
    untuned: bool


@dataclass(frozen=True)
class Assessment:
    """How far a run's figures can be trusted, and why."""

    trust: Trust
    """The verdict, which is that of the gravest finding."""
    verdict: str
    """The same in words, with any remedy that is no further run."""
    findings: list[Finding]
    """The gravest first."""
    unsettled: list[int]
    """For each budget: how many more images a better search might fool. The gate counts them as fooled."""
    rerun: Rerun | None = None
    """The run that would settle the figures, if one would."""
    advice: str = ""
    """That run, in words."""

    @property
    def headline(self) -> str:
        """The verdict, and what would settle it."""
        return f"{self.verdict} {self.advice}".strip()

    @property
    def warnings(self) -> list[str]:
        """Each finding as text, after the headline unless the figures are sound."""
        findings = [str(finding) for finding in self.findings]
        return findings if self.trust is Trust.SOUND else [self.headline, *findings]
