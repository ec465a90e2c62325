"""Whether a run's robust accuracy can be relied on, and whether it is high enough."""

from fewpixels.attacks import is_baseline
from fewpixels.core.findings import Code
from fewpixels.runs.run import Run
from fewpixels.runs.summary import Summary

# With one of these findings, the attack has not done its job.
_UNSUITED = {"fsaa": {Code.GENERATOR_MISMATCH}, "exhaustive": {Code.ONE_UNIT_ONLY, Code.NOT_EXHAUSTED}}
LEAST_PASSES = 10
# Some late finds are usual, and only earn a warning.
LATE_SHARE, LEAST_LATE = 0.6, 5
# From this share of the unbroken images on, the uncertain ones spoil the figure.
UNCERTAIN_SHARE = 0.1


def doubt(run: Run) -> str | None:
    """Why the figures must not be signed off, if there is such a reason."""
    count, reason = _uncertain(run.figures)
    return _failure(run) or (reason if count and count >= UNCERTAIN_SHARE * _unbroken(run.figures) else None)


def shortfall(run: Run, percent: float) -> str | None:
    """Why the run fails a demand for so much robust accuracy at every budget; None if it passes."""
    lowest = run.figures.weakest.robust
    assert lowest is not None
    if 100 * lowest.count < percent * lowest.total:
        return f"robust accuracy is {lowest}, under {percent:g}%"
    if reason := _failure(run):
        return f"the figure cannot be trusted: {reason}. See the warnings"
    count, reason = _uncertain(run.figures)
    if 100 * (lowest.count - count) < percent * lowest.total:
        return f"robust accuracy is {lowest}, but may well be under {percent:g}%: {reason}"
    return None


def _unbroken(summary: Summary) -> int:
    return summary.attacked - summary.weakest.success.count


def _failure(run: Run) -> str | None:
    summary, settings = run.figures, run.manifest.settings
    if not summary.complete:
        return f"the run is partial, with {summary.clean.total} of {summary.planned} images"
    if any(finding.voids_figures for finding in summary.findings):
        return "some images were not really attacked"
    codes = {finding.code for finding in summary.findings}
    if not any(row.success.count < row.success.total for row in summary.worst_case):
        return None
    if all(is_baseline(name) or codes & _UNSUITED.get(name, set()) for name in settings.attacks):
        return "some images were not really attacked, since only baselines or unsuited attacks ran"
    if settings.passes < LEAST_PASSES and Code.GENERATOR_ONLY not in codes:
        return f"the search was too short, with under {LEAST_PASSES} passes"
    return None


def _uncertain(summary: Summary) -> tuple[int, str]:
    """How many of the unbroken images a sound search may well fool, and why."""
    images = {finding.code: finding.images or 0 for finding in summary.findings}
    blind = images.get(Code.FLAT_SCORES, 0) + images.get(Code.NAN_OUTPUTS, 0)
    late = images.get(Code.STILL_RISING, 0)
    late *= late >= max(LEAST_LATE, LATE_SHARE * summary.weakest.success.count)
    reason = (
        "the search was far from done, and found most examples only at its end"
        if late > blind
        else "some scores were flat or NaN, so the search had nothing to follow"
    )
    return min(blind + late, _unbroken(summary)), reason
