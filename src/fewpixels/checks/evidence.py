"""What a run measured about its own search. It names no attack."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fewpixels.core.findings import Code


@dataclass(frozen=True)
class Measured:
    """For some attacked images. Each tensor is images x attacks x budgets."""

    fooled: Tensor
    gradient_passes: Tensor
    score_passes: Tensor
    """What a search of full strength spent with gradients, and on scores alone. Both are 0 for any other."""
    fell_late: Tensor
    fell_to_scores: Tensor
    """Fooled in the late part of a stage; fooled only by the stage without gradients."""
    closing_in: Tensor
    """Unbroken, but late in the search the margin shrank by more than is left of it."""
    margin_closed: Tensor
    closed_by_scores: Tensor
    """The share of the clean margin that a search of full strength closed, and that its last stage did."""
    flagged: Counter[Code] = field(default_factory=Counter)
    """How many images met each fault."""


@dataclass(frozen=True)
class Evidence:
    parts: Sequence[Measured]
    budgets: int
    values: int
    """In one image."""
    passes: int
    """The limit for each search."""
    health: frozenset[Code] = frozenset()
    """Findings that concern the whole run."""
    missing: int = 0
    """Images that the run has yet to attack."""
    effort_recorded: bool = True
    command: Sequence[str] | None = None
    """The words after `fewpixels evaluate` that repeat the run, if any can."""
