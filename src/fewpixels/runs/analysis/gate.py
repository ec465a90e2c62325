"""Whether a run shows that robust accuracy is high enough."""

from fewpixels.core.findings import Trust
from fewpixels.metrics.rates import Rate
from fewpixels.runs.run import StoredRun


def shortfall(run: StoredRun, percent: float) -> str | None:
    """Why the run fails a demand for so much robust accuracy at every budget; None if it passes."""
    summary, sampled = run.figures, run.manifest.settings.limit is not None

    def under(rate: Rate, lower_end: bool = False) -> bool:
        return 100 * rate.interval[0] < percent if lower_end else 100 * rate.count < percent * rate.total

    lowest = summary.weakest.robust
    assert lowest is not None
    if under(lowest):
        return f"robust accuracy is {lowest}, under {percent:g}%."
    if run.trust is not Trust.SOUND:
        return f"only sound figures pass. {summary.assessment.headline}"
    if under(lowest, sampled):
        return (
            f"robust accuracy on the sample is {lowest}, and its interval reaches under {percent:g}%. "
            "Raise --limit, or leave it out."
        )
    for row, unsettled in zip(summary.worst_case, summary.assessment.unsettled, strict=True):
        assert row.robust is not None
        if under(Rate(row.robust.count - unsettled, row.robust.total), sampled):
            return (
                f"robust accuracy is {row.robust}, but may well be under {percent:g}%: the search had not "
                f"settled on {unsettled:,} of those images. Raise --passes, and see any warnings."
            )
    return None
