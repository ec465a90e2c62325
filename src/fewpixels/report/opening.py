"""The lines that the terminal, the page and a notebook all open with."""

from dataclasses import dataclass

from fewpixels.core.commands import Command, report
from fewpixels.core.findings import Assessment
from fewpixels.metrics.rates import Rate
from fewpixels.report.answer import caution_for, headline_figures, how_few
from fewpixels.report.next_steps import Step, next_steps
from fewpixels.runs.analysis.summary import WORST_CASE, Summary
from fewpixels.runs.paths import from_any_folder
from fewpixels.runs.run import StoredRun


@dataclass(frozen=True)
class Opening:
    how_few: str
    assessment: Assessment
    caution: str
    steps: list[Step]
    figures: list[tuple[str, Rate]]
    """For the page's tiles."""

    @property
    def trust(self) -> str:
        return f"{self.assessment.verdict} {self.caution}".strip()


def opening_of(run: StoredRun, typed: Command | None = None) -> Opening:
    summary = run.figures
    caution, steps = caution_for(summary.planned), next_steps(run, typed)
    return Opening(how_few(summary), summary.assessment, caution, steps, headline_figures(summary))


def opening_of_transfer(run: StoredRun, figures: Summary) -> Opening:
    fooled, attacked = figures.fewest[WORST_CASE].fell, figures.attacked
    right = " that it gets right" if figures.labelled else ""
    sentence = (
        f"The examples fool this model on {fooled:,} of the {attacked:,} images{right}. They fooled "
        f"their own on {run.figures.fewest[WORST_CASE].fell:,} of {run.figures.attacked:,}."
    )
    page = Step("For a page with every transfer of this run", [report(from_any_folder(run.path))])
    return Opening(sentence, figures.assessment, "", [page], [])
