"""The gate behind `--fail-under`: whether a run shows that robust accuracy is high enough."""

from fewpixels.core.findings import Trust
from fewpixels.metrics.rates import Rate
from fewpixels.runs.run import StoredRun


def figure_name(run: StoredRun, certified: bool) -> str:
    """Without labels, no figure is an accuracy."""
    if run.figures.labelled:
        return "certified accuracy" if certified else "robust accuracy"
    return f"the share of predictions {'certified' if certified else 'kept'}"


def proves(run: StoredRun, percent: float) -> bool:
    """Whether the certificate alone meets the demand. Then it does not matter how good the search was."""
    certified = run.figures.least_certified
    return certified is not None and run.figures.complete and not _may_be_under(run, certified, percent)


def why_it_fails(run: StoredRun, percent: float) -> str | None:
    """Why the run fails a demand for so much robust accuracy at every budget; None if it passes."""
    summary, assessment = run.figures, run.figures.assessment
    if proves(run, percent):
        return None
    name = figure_name(run, certified=not summary.searched)
    if not summary.searched:
        certified = summary.least_certified
        assert certified is not None
        if _is_under(certified, percent):
            return f"{name} is {certified}, under {percent:g}%."
        return _too_few(name, certified, percent)

    lowest = summary.weakest.robust
    assert lowest is not None
    # A better search could only lower the figure, so this holds whatever the verdict.
    if _is_under(lowest, percent):
        return f"{name} is {lowest}, under {percent:g}%."
    if assessment.trust is not Trust.SOUND:
        return f"only sound figures pass. {assessment.verdict}"
    if _may_be_under(run, lowest, percent):
        return _too_few(name, lowest, percent)
    for row, unsettled in zip(summary.worst_case, assessment.unsettled, strict=True):
        assert row.robust is not None
        if _may_be_under(run, Rate(row.robust.count - unsettled, row.robust.total), percent):
            return (
                f"{name} is {row.robust}, but may well be under {percent:g}%: a longer search might "
                f"fool {unsettled:,} more of the images. Raise --passes, and see any warnings."
            )
    return None


def _is_under(rate: Rate, percent: float) -> bool:
    # Divided, since the product 64.4 * 250 rounds to more than 100 * 161.
    return rate.total > 0 and 100 * rate.count / rate.total < percent


def _may_be_under(run: StoredRun, rate: Rate, percent: float) -> bool:
    """A sample stands for more images, so the lower end of its interval has to pass."""
    sampled = run.manifest.settings.limit is not None
    return 100 * rate.interval[0] < percent if sampled else _is_under(rate, percent)


def _too_few(name: str, rate: Rate, percent: float) -> str:
    return (
        f"{name} on the sample is {rate}, and its interval reaches under {percent:g}%. "
        "Raise --limit, or leave it out."
    )
