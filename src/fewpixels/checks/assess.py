"""The one place that says how far figures can be trusted: the verdict is that of the gravest finding."""

from collections import Counter

from fewpixels.checks import rules
from fewpixels.checks.evidence import Evidence
from fewpixels.checks.table import TABLE
from fewpixels.core.commands import how_to_settle
from fewpixels.core.findings import Assessment, Code, Finding, Rerun, Trust
from fewpixels.metrics.rates import Rate
from fewpixels.search.pacing import DEFAULT_PASSES

# A search that was still finding examples is told to run so many times as long.
LONGER = 4
# Doubt about this share of the attacked images leaves the figures sound, since it moves them by a point at
# most. The gate still counts those images as fooled.
TOLERATED = 0.01


def assess(evidence: Evidence) -> Assessment:
    unbroken = rules.count(rules.unbroken, evidence)
    any_unbroken = bool(unbroken.any())
    by_rule = rules.count_by_rule(evidence)
    flagged = sum((part.flagged for part in evidence.parts), Counter({Code.PARTIAL: evidence.missing}))

    # How many images each finding concerns, at the budget where they are most. None is the whole run.
    images: dict[Code, int | None] = dict(flagged)
    for code, counts in by_rule.items():
        if _is_reported(code, Rate(int(counts.max()), evidence.attacked)):
            images[code] = int(counts.max())
    images |= dict.fromkeys(evidence.health)
    varying = {code for code, counts in by_rule.items() if counts.min() < counts.max()}

    findings = [
        _finding(
            code,
            images[code],
            code in varying,
            _trust(code, images[code], evidence.attacked, any_unbroken),
            evidence.details.get(code, ""),
        )
        for code in TABLE
        if images.get(code, 0) != 0
    ]
    findings.sort(key=lambda finding: list(Trust).index(finding.trust), reverse=True)
    trust = findings[0].trust if findings else Trust.SOUND
    if trust is Trust.SOUND:
        verdict, rerun = _all_clear(evidence, any_unbroken), None
    else:
        verdict, rerun = _objection(findings, evidence)
    advice = "" if rerun is None else how_to_settle(evidence.command, rerun)

    # Every image in doubt is left to the gate, even where they are too few to report.
    doubts = (code for code, row in TABLE.items() if row.trust is Trust.DOUBTFUL)
    in_doubt = sum(by_rule.get(code, flagged[code]) for code in doubts)
    return Assessment(trust, verdict, findings, unbroken.clamp(max=in_doubt).tolist(), rerun, advice)


def _is_reported(code: Code, share: Rate) -> bool:
    """Whether more of the attacked images meet a rule than would on a healthy model."""
    threshold = TABLE[code].threshold
    if threshold is None:
        return share.count > 0
    return share.count > threshold.share * share.total and share.interval[0] > threshold.lower_end


def _trust(code: Code, images: int | None, attacked: int, any_unbroken: bool) -> Trust:
    """What one finding does to the figures of this run."""
    trust = TABLE[code].trust
    # The judge has confirmed every success, so only an unbroken or missing image can make a figure wrong.
    if not any_unbroken and code is not Code.PARTIAL:
        return Trust.SOUND
    if trust is Trust.DOUBTFUL and images is not None and images <= TOLERATED * attacked:
        return Trust.SOUND
    return trust


def _finding(code: Code, images: int | None, varies: bool, trust: Trust, detail: str) -> Finding:
    row = TABLE[code]
    if images is None:
        return Finding(code, None, f"{row.message} {detail}".strip(), row.remedy, trust)
    count = _images(images)
    scope = f"Up to {count}, depending on the budget" if varies else count
    return Finding(code, images, f"{scope}: {row.message}", row.remedy, trust)


def _all_clear(evidence: Evidence, any_unbroken: bool) -> str:
    if not evidence.searched:
        return "The figures are sound: they are proved, and rest on no search."
    if any_unbroken:
        settled = "The figures are sound: a search of full strength had nearly stopped finding new examples."
        return settled + _audit(evidence)
    if any(part.proved.any() for part in evidence.parts):
        return "The figures are sound: at each budget, every attacked image was either fooled or proved safe."
    if evidence.attacked:
        return "The figures are sound: every attacked image was fooled."
    return "The figures are sound: no image was attacked."


def _audit(evidence: Evidence) -> str:
    stopped, audited, fell = (
        sum(int(rule(part, evidence).any(1).sum()) for part in evidence.parts)
        for rule in (rules.stopped, rules.audited, rules.fell_in_audit)
    )
    if not stopped:
        return ""
    return (
        f" It stopped early on {_images(stopped)} that seemed hopeless. As an audit, it gave the full "
        f"effort to {audited:,} more of that kind, of which {fell or 'none'} fell."
    )


def _images(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"


def _objection(findings: list[Finding], evidence: Evidence) -> tuple[str, Rerun | None]:
    """Why the figures are not sound, and what would settle them. The gravest finding comes first."""
    gravest = findings[0]
    verdict = f"Do not sign this off. The figures are {gravest.trust}: {TABLE[gravest.code].reason}"
    # A new run is of no use until the model or the budget is mended.
    for finding in findings:
        if finding.trust is not Trust.SOUND and not TABLE[finding.code].rerun_helps:
            also = "" if finding is gravest else f", and {TABLE[finding.code].reason}"
            return f"{verdict}{also}. {finding.remedy}", None
    codes = {finding.code for finding in findings}
    passes = max(evidence.passes or 0, DEFAULT_PASSES)
    if Code.STILL_RISING in codes:
        passes = max(passes, LONGER * (evidence.passes or DEFAULT_PASSES))
    if codes & {Code.MISSING_GRADIENTS, Code.NOT_CONVERTED, Code.SHORT_WITHOUT_GRADIENTS, Code.MISLED}:
        passes = max(passes, rules.gradient_free_passes(evidence))
    # Adding `auto` needs no number, and one would cut short an attack whose own default is higher.
    by_default = evidence.passes is None and passes == DEFAULT_PASSES and Code.STOPPED_EARLY not in codes
    return f"{verdict}.", Rerun(None if by_default else passes, untuned=Code.JUDGE_DISAGREES in codes)
