"""How a result and a run show themselves in a notebook."""

from fewpixels.core.images import unpacked
from fewpixels.core.result import Result
from fewpixels.metrics.rates import Rate
from fewpixels.report.gallery import card, cards_of
from fewpixels.report.rendering import render
from fewpixels.report.tables import Table, tables
from fewpixels.report.verdict import verdict_of
from fewpixels.runs.breakdown import break_down
from fewpixels.runs.run import Example, Run

# A notebook stores its outputs, so they stay small.
EXAMPLES = 4
MOST_BYTES = 2_000_000


def run_html(run: Run) -> str:
    return render(
        "notebook.html",
        verdict=verdict_of(run),
        assessment=run.figures.assessment,
        table=tables(run.figures)[0],
        cards=cards_of(run, break_down(run).examples, EXAMPLES, MOST_BYTES),
    )


def result_html(result: Result) -> str:
    images, fooled = len(result.success), int(result.success.sum())
    correct = int(result.clean_correct.sum())
    rates = {"Clean accuracy": Rate(correct, images)} if result.labelled else {}
    success = Rate(fooled, int(result.attacked.sum()))
    if result.targets is None:
        kept = "Robust accuracy" if result.labelled else "Predictions kept"
        rates |= {"Success rate": success, kept: Rate(correct - fooled, images)}
    else:
        rates["Reached the target"] = success
    table = Table(
        "",
        ["Budget", *rates],
        [[str(result.budget), *map(str, rates.values())]],
        "In brackets: the count, and the 95% interval.",
    )
    shown = result.success.nonzero().squeeze(1)[:EXAMPLES].tolist()
    cards = [card(_example(result, row), result.budget.unit, result.class_names) for row in shown]
    return render("notebook.html", verdict=None, assessment=result.assessment, table=table, cards=cards)


def _example(result: Result, row: int) -> Example:
    clean, adversarial = (unpacked(each[row].cpu()) for each in (result.clean, result.adversarial))
    label, predicted, changed = (int(each[row]) for each in (result.labels, result.predicted, result.changed))
    return Example(row, f"image {row}", "", label, None, predicted, changed, clean, adversarial)
