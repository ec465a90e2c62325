"""What a run measured about its own search. It names no attack."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fewpixels.core.findings import Code


@dataclass(frozen=True)
class Measured:
    """For some attacked images. Most tensors are images x attacks x budgets. Shards store them by name."""

    fooled: Tensor
    proved: Tensor
    """Images x budgets: a certificate shows that no example exists."""
    gradient_passes: Tensor
    """The passes that `auto` spent following gradients. 0 for any other attack."""
    score_passes: Tensor
    """The passes that `auto` spent in its gradient-free stages. 0 for any other attack."""
    fell_late: Tensor
    """Fooled only in the late part of the search."""
    fell_to_scores: Tensor
    """Fooled by a gradient-free stage, after such stages had closed most of its margin."""
    closing_in: Tensor
    """Unbroken, but late in the search the margin shrank by more than is left of it."""
    margin_closed: Tensor
    """The share of the clean image's margin that the search closed: 1 is the decision boundary."""
    closed_by_scores: Tensor
    """The share of that same margin that the gradient-free stages closed."""
    stopped_at: Tensor
    """0, unless the search stopped early there as hopeless. Then it is the level of caution, from 1 up."""
    audited_at: Tensor
    """0, unless it stopped at that level and was then given the full effort, to see whether it would fall."""
    fell_in_audit: Tensor
    """Fooled only in that audit."""
    flagged: Counter[Code] = field(default_factory=Counter)
    """For each fault that the search itself reported, how many images met it."""

    @property
    def unbroken(self) -> Tensor:
        """Images x budgets: fooled by no attack, though an example may exist."""
        return ~self.fooled.any(1) & ~self.proved

    @property
    def passes(self) -> Tensor:
        """All the passes that `auto` spent."""
        return self.gradient_passes + self.score_passes


@dataclass(frozen=True)
class Evidence:
    """All that `assess` reads."""

    parts: Sequence[Measured]
    """One for each shard."""
    budgets: int
    """How many budgets the run has."""
    values: int
    """C x H x W of an image."""
    passes: int | None
    """The limit for each search of each image, if the user gave one."""
    health: frozenset[Code] = frozenset()
    """Findings that concern the whole run."""
    missing: int = 0
    """Images that the run has yet to attack."""
    effort_recorded: bool = True
    """False for a run folder from before 0.7.0, which does not say how its passes were spent."""
    command: Sequence[str] | None = None
    """The words after `fewpixels evaluate` that repeat the run, if any can."""
    searched: bool = True
    """False if the run only certifies."""
    details: Mapping[Code, str] = field(default_factory=dict)
    """What some findings in `health` add to their message."""

    @property
    def attacked(self) -> int:
        return sum(len(part.fooled) for part in self.parts)
