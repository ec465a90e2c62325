"""The one place that says how far figures can be trusted. The run has to show that they can."""

from collections import Counter

import torch
from torch import Tensor

from fewpixels.checks.advice import how_to_settle
from fewpixels.checks.evidence import Evidence, Measured
from fewpixels.checks.table import TABLE
from fewpixels.core.findings import Assessment, Code, Finding, Trust
from fewpixels.metrics.rates import Rate

DEFAULT_PASSES = 2000
# A search of full strength spends so many passes on an image, and so many in each of its two ways.
FULL_PASSES, FULL_PASSES_EACH_WAY = 1000, 300
# Without gradients it needs Sparse-RS's usual number, and enough to try each value at both ends. On a tiny
# image, it is enough to try them all several times.
BLIND_PASSES, LEAST_PASSES_PER_VALUE, MOST_PASSES_PER_VALUE = 10_000, 2, 6
# But an image that it has brought no more than this share of the way to another class is out of reach.
OUT_OF_REACH = 0.1
# On ordinary models, up to 5% of the images fall late, and 6% without gradients. A finding needs more than
# this share of the attacked images, and the 95% interval of that share has to lie above the second.
NOTABLE = {Code.STILL_RISING: (0.08, 0.07), Code.GRADIENTS_MISLEAD: (0.1, 0.08), Code.MISLED: (0.1, 0.07)}
# Doubt about this share of the attacked images leaves the figures sound. The gate counts them as fooled.
TOLERATED = 0.01

_NO_GRADIENTS = {Code.MISSING_GRADIENTS, Code.NOT_CONVERTED, Code.SHORT_WITHOUT_GRADIENTS, Code.MISLED}
_TOO_WEAK = {
    Code.EARLIER_SEARCH,
    Code.NO_FULL_SEARCH,
    Code.SHORT_SEARCH,
    Code.SHORT_WITHOUT_GRADIENTS,
    Code.MISLED,
}


def assess(evidence: Evidence) -> Assessment:
    attacked = sum(len(part.fooled) for part in evidence.parts)
    flagged = sum((part.flagged for part in evidence.parts), Counter({Code.PARTIAL: evidence.missing}))
    # Each of these has a count for each budget.
    unbroken = closing_in = torch.zeros(evidence.budgets, dtype=torch.long)
    counts: dict[Code, Tensor] = {}
    for part in evidence.parts:
        standing = ~part.fooled.any(1)
        unbroken = unbroken + standing.sum(0)
        closing_in = closing_in + (standing & part.closing_in.any(1)).sum(0)
        for code, images in _concerned(part, evidence).items():
            counts[code] = counts.get(code, 0) + images.sum(0)
    # Both tell how many more would fall if the search went on.
    counts[Code.STILL_RISING] = closing_in.maximum(counts.get(Code.STILL_RISING, closing_in)).minimum(
        unbroken.max()
    )

    for code, each_budget in counts.items():
        if _notable(code, Rate(most := int(each_budget.max()), attacked)):
            flagged[code] = most
    findings = [
        _finding(code, None if code in evidence.health else flagged[code], attacked, bool(unbroken.any()))
        for code in TABLE
        if code in evidence.health or flagged[code]
    ]
    findings.sort(key=lambda finding: list(Trust).index(finding.trust), reverse=True)
    trust = findings[0].trust if findings else Trust.SOUND
    unsettled = counts[Code.STILL_RISING] + flagged[Code.FLAT_SCORES] + flagged[Code.NAN_OUTPUTS]
    unsettled = sum((counts[code] for code in _TOO_WEAK & counts.keys()), unsettled).minimum(unbroken)
    headline = _headline(trust, findings, evidence, attacked, bool(unbroken.any()))
    return Assessment(trust, headline, findings, unsettled.tolist())


def _concerned(part: Measured, evidence: Evidence) -> dict[Code, Tensor]:
    """For each finding about the search, images x budgets: where it applies."""
    unbroken = ~part.fooled.any(1)

    def only_fell(way: Tensor) -> Tensor:
        return ~unbroken & (way | ~part.fooled).all(1)

    found = {Code.STILL_RISING: only_fell(part.fell_late)}
    if not evidence.effort_recorded:
        return found | {Code.EARLIER_SEARCH: unbroken, Code.GRADIENTS_MISLEAD: only_fell(part.fell_to_scores)}
    spent = part.gradient_passes + part.score_passes
    guided = part.gradient_passes >= FULL_PASSES_EACH_WAY
    long_enough = (spent >= FULL_PASSES) & (part.score_passes >= FULL_PASSES_EACH_WAY)
    long_without_gradients = spent >= _blind_passes(evidence)
    full = long_enough & (guided | long_without_gradients | (part.margin_closed <= OUT_OF_REACH))
    # The last stage gained more than the gradients did, and more than is left to gain.
    misled = (part.closed_by_scores > part.margin_closed / 2) & (
        part.closed_by_scores > 1 - part.margin_closed
    )
    return found | {
        Code.NO_FULL_SEARCH: unbroken & ~spent.bool().any(1),
        Code.SHORT_SEARCH: unbroken & spent.bool().any(1) & ~long_enough.any(1),
        Code.SHORT_WITHOUT_GRADIENTS: unbroken & long_enough.any(1) & ~full.any(1),
        Code.MISLED: unbroken & (misled & guided).any(1) & ~long_without_gradients.any(1),
        Code.GRADIENTS_MISLEAD: only_fell(part.fell_to_scores & guided),
    }


def _blind_passes(evidence: Evidence) -> int:
    values = evidence.values
    return min(max(BLIND_PASSES, LEAST_PASSES_PER_VALUE * values), MOST_PASSES_PER_VALUE * values)


def _notable(code: Code, share: Rate) -> bool:
    if code not in NOTABLE:
        return share.count > 0
    least, surely = NOTABLE[code]
    return share.count > least * share.total and share.interval[0] > surely


def _finding(code: Code, images: int | None, attacked: int, any_unbroken: bool) -> Finding:
    row = TABLE[code]
    trust = row.trust
    # The judge has confirmed every success, so only an unbroken image can make a figure wrong.
    if not any_unbroken and code is not Code.PARTIAL:
        trust = Trust.SOUND
    if trust is Trust.DOUBTFUL and images is not None and images <= TOLERATED * attacked:
        trust = Trust.SOUND
    scope = "" if images is None else "1 image: " if images == 1 else f"{images:,} images: "
    return Finding(code, images, scope + row.message, row.remedy, trust)


def _headline(
    trust: Trust, findings: list[Finding], evidence: Evidence, attacked: int, any_unbroken: bool
) -> str:
    if trust is Trust.SOUND:
        if any_unbroken:
            return "The figures are sound: a search of full strength had settled on the unbroken images."
        return (
            f"The figures are sound: {'every attacked image fell' if attacked else 'no image was attacked'}."
        )
    gravest, codes = findings[0], {finding.code for finding in findings}
    verdict = f"Do not sign this off. The figures are {trust}: {TABLE[gravest.code].reason}."
    passes = max(evidence.passes, DEFAULT_PASSES)
    if Code.STILL_RISING in codes:
        passes = max(passes, 4 * evidence.passes)
    if codes & _NO_GRADIENTS:
        passes = max(passes, _blind_passes(evidence))
    # No command can mend the model or the budget.
    by_command = _TOO_WEAK | {Code.STILL_RISING, Code.NOT_SEARCHED, Code.JUDGE_DISAGREES}
    spoilers = [finding for finding in findings if finding.trust is not Trust.SOUND]
    if other := next((finding for finding in spoilers if finding.code not in by_command), None):
        if other is not gravest:
            verdict = f"{verdict.removesuffix('.')}, and {TABLE[other.code].reason}."
        return f"{verdict} {other.remedy}"
    return f"{verdict} {how_to_settle(evidence.command, passes, untuned=Code.JUDGE_DISAGREES in codes)}"
