"""When a search was too weak to be believed. Each rule marks, as images x budgets, where its finding applies.

Only `auto` counts as a search of full strength, since every other attack has a defence that stops it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fewpixels.attacks.auto.cascade import OPENING_PASSES
from fewpixels.checks.evidence import Evidence, Measured
from fewpixels.core.findings import Code
from fewpixels.search.pacing import FULL_PASSES, FULL_PASSES_EACH_WAY

# With no gradients a search needs the number of queries that is usual for Sparse-RS,
GRADIENT_FREE_PASSES = 10_000
# and on a large image enough to try each value at both ends.
LEAST_PASSES_PER_VALUE = 2
# On a tiny image, it is enough to try them all several times.
MOST_PASSES_PER_VALUE = 6
# An image that moved no more than this share of the way to another class needs no such long search.
OUT_OF_REACH = 0.1

Rule = Callable[[Measured, Evidence], Tensor]


def count_by_rule(evidence: Evidence) -> dict[Code, Tensor]:
    """For each finding that has a rule: how many images it concerns at each budget."""
    rules = RULES if evidence.effort_recorded else RULES_WITHOUT_EFFORT
    if Code.TRANSFERRED in evidence.health:
        # There was no search to judge.
        rules = {}
    counts = {code: count(rule, evidence) for code, rule in rules.items()}
    # The images that fell late and those about to fall are two estimates of how many more a longer search
    # would fool. The larger counts, but no more can fall than are left.
    more = torch.maximum(count(fell_late, evidence), count(about_to_fall, evidence))
    counts[Code.STILL_RISING] = more.minimum(count(unbroken, evidence).max())
    counts[Code.STOPPED_EARLY] = stopped_too_early(evidence)
    return counts


def stopped_too_early(evidence: Evidence) -> Tensor:
    """At each budget: how many of the stopped images would have fallen, at the rate that the audit found.

    That rate includes the falls which made a shard more cautious, so it errs high. With no audit, all count.
    """
    left, tried, fell = (count(rule, evidence) for rule in (stopped, audited, fell_in_audit))
    if not tried.any():
        return left
    # A budget at which no audited image was unbroken takes the highest rate of the others.
    worst = (fell / tried.clamp(min=1)).argmax()
    fell, tried = fell.where(tried > 0, fell[worst]), tried.where(tried > 0, tried[worst]).clamp(min=1)
    return (left * fell / tried).ceil().long()


def count(rule: Rule, evidence: Evidence) -> Tensor:
    """How many images the rule marks at each budget."""
    zeros = torch.zeros(evidence.budgets, dtype=torch.long)
    return sum((rule(part, evidence).sum(0) for part in evidence.parts), zeros)


def gradient_free_passes(evidence: Evidence) -> int:
    """The passes that a search needs on these images if gradients are of no use."""
    passes = max(GRADIENT_FREE_PASSES, LEAST_PASSES_PER_VALUE * evidence.values)
    return min(passes, MOST_PASSES_PER_VALUE * evidence.values)


def unbroken(part: Measured, _: Evidence) -> Tensor:
    return part.unbroken


def no_full_search(part: Measured, _: Evidence) -> Tensor:
    return part.unbroken & (part.passes == 0).all(1)


def short_search(part: Measured, _: Evidence) -> Tensor:
    return part.unbroken & (part.passes > 0).any(1) & ~_long_enough(part).any(1)


def short_without_gradients(part: Measured, evidence: Evidence) -> Tensor:
    long_without_gradients = part.passes >= gradient_free_passes(evidence)
    out_of_reach = part.margin_closed <= OUT_OF_REACH
    full = _long_enough(part) & (_had_gradients(part) | long_without_gradients | out_of_reach)
    return part.unbroken & _long_enough(part).any(1) & ~full.any(1)


def misled(part: Measured, evidence: Evidence) -> Tensor:
    """The gradient-free stage gained more than the gradients did, and more than is left, but was short."""
    beat_gradients = part.closed_by_scores > part.margin_closed / 2
    came_close = part.closed_by_scores > 1 - part.margin_closed
    long_without_gradients = part.passes >= gradient_free_passes(evidence)
    was_misled = _had_gradients(part) & beat_gradients & came_close
    return part.unbroken & was_misled.any(1) & ~long_without_gradients.any(1)


def fell_despite_gradients(part: Measured, _: Evidence) -> Tensor:
    return _fell_only(part, part.fell_to_scores & (part.gradient_passes >= OPENING_PASSES))


def fell_late(part: Measured, _: Evidence) -> Tensor:
    return _fell_only(part, part.fell_late)


def about_to_fall(part: Measured, _: Evidence) -> Tensor:
    return part.unbroken & part.closing_in.any(1)


def stopped(part: Measured, _: Evidence) -> Tensor:
    """Unbroken, and given the full effort by no attack."""
    return part.unbroken & part.stopped_at.bool().any(1) & ~_had_full_effort(part).any(1)


def audited(part: Measured, _: Evidence) -> Tensor:
    return part.audited_at.bool().any(1)


def fell_in_audit(part: Measured, _: Evidence) -> Tensor:
    return part.fell_in_audit.any(1)


def _had_full_effort(part: Measured) -> Tensor:
    return (part.passes >= FULL_PASSES) & (part.score_passes >= FULL_PASSES_EACH_WAY) & (part.stopped_at == 0)


def _long_enough(part: Measured) -> Tensor:
    """`stopped_too_early` answers for the stopped images."""
    return _had_full_effort(part) | (part.stopped_at > 0)


def _had_gradients(part: Measured) -> Tensor:
    """An image stops early only if its gradients delivered."""
    return (part.gradient_passes >= FULL_PASSES_EACH_WAY) | (part.stopped_at > 0)


def _fell_only(part: Measured, way: Tensor) -> Tensor:
    """Fooled, and in this way by every attack that fooled it."""
    return part.fooled.any(1) & (way | ~part.fooled).all(1)


RULES: dict[Code, Rule] = {
    Code.NO_FULL_SEARCH: no_full_search,
    Code.SHORT_SEARCH: short_search,
    Code.SHORT_WITHOUT_GRADIENTS: short_without_gradients,
    Code.MISLED: misled,
    Code.GRADIENTS_MISLEAD: fell_despite_gradients,
}
RULES_WITHOUT_EFFORT: dict[Code, Rule] = {
    Code.EARLIER_SEARCH: unbroken,
    Code.GRADIENTS_MISLEAD: lambda part, _: _fell_only(part, part.fell_to_scores),
}
