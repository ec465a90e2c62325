"""The gate behind `--fail-under`: whether a run shows that robust accuracy is high enough."""

from fewpixels.core.findings import Trust
from fewpixels.metrics.rates import Rate
from fewpixels.runs.run import StoredRun


def why_it_fails(run: StoredRun, percent: float) -> str | None:
    """Why the run fails a demand for so much robust accuracy at every budget; None if it passes."""
    summary, assessment = run.figures, run.figures.assessment
    sampled = run.manifest.settings.limit is not None

    def is_under(rate: Rate) -> bool:
        # Divided, since the product 64.4 * 250 rounds to more than 100 * 161.
        return rate.total > 0 and 100 * rate.count / rate.total < percent

    def may_be_under(rate: Rate) -> bool:
        """A sample stands for more images, so the lower end of its interval has to pass."""
        return 100 * rate.interval[0] < percent if sampled else is_under(rate)

    lowest = summary.weakest.robust
    assert lowest is not None
    # A better search could only lower the figure, so this holds whatever the verdict.
    if is_under(lowest):
        return f"robust accuracy is {lowest}, under {percent:g}%."
    if assessment.trust is not Trust.SOUND:
        return f"only sound figures pass. {assessment.headline}"
    if may_be_under(lowest):
        return (
            f"robust accuracy on the sample is {lowest}, and its interval reaches under {percent:g}%. "
            "Raise --limit, or leave it out."
        )
    for row, unsettled in zip(summary.worst_case, assessment.unsettled, strict=True):
        assert row.robust is not None
        if may_be_under(Rate(row.robust.count - unsettled, row.robust.total)):
            return (
                f"robust accuracy is {row.robust}, but may well be under {percent:g}%: a longer search might "
                f"fool {unsettled:,} more of the images. Raise --passes, and see any warnings."
            )
    return None
