"""Whether a run's robust accuracy can be relied on, and whether it is high enough."""

from fewpixels.attacks import is_baseline
from fewpixels.core.findings import Code
from fewpixels.runs.run import Run

# With one of these findings, the attack has not done its job.
_UNSUITED = {"fsaa": {Code.GENERATOR_MISMATCH}, "exhaustive": {Code.ONE_UNIT_ONLY, Code.NOT_EXHAUSTED}}


def doubt(run: Run) -> str | None:
    """Why the figures must not be signed off, if there is such a reason."""
    summary = run.figures
    if not summary.complete:
        return f"the run is partial, with {summary.clean.total} of {summary.planned} images"
    codes = {finding.code for finding in summary.findings}
    if any(finding.voids_figures for finding in summary.findings):
        return "some images were not really attacked"
    unbroken = any(row.success.count < row.success.total for row in summary.worst_case)
    names = run.manifest.settings.attacks
    if unbroken and all(is_baseline(name) or codes & _UNSUITED.get(name, set()) for name in names):
        return "some images were not really attacked, since only baselines or unsuited attacks ran"
    return None


def shortfall(run: Run, percent: float) -> str | None:
    """Why the run fails a demand for so much robust accuracy at every budget; None if it passes."""
    lowest = run.figures.weakest.robust
    assert lowest is not None
    if 100 * lowest.count < percent * lowest.total:
        return f"robust accuracy is {lowest}, under {percent:g}%"
    if reason := doubt(run):
        return f"the figure cannot be trusted: {reason}. See the warnings"
    blind = sum(finding.images or 0 for finding in run.figures.findings if finding.code is Code.FLAT_SCORES)
    if 100 * (lowest.count - blind) < percent * lowest.total and blind:
        return f"it reaches {percent:g}% only with {blind} images on which the search had nothing to follow"
    return None
