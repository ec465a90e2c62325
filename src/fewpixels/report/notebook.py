"""How a result and a run show themselves in a notebook."""

from collections.abc import Iterable
from itertools import islice

from fewpixels.core.budget import Budget
from fewpixels.metrics.rates import Rate
from fewpixels.report.gallery import gallery_of, make_card
from fewpixels.report.opening import Opening, opening_of
from fewpixels.report.rendering import render
from fewpixels.report.tables import Table, run_tables
from fewpixels.runs.analysis.breakdown import break_down
from fewpixels.runs.run import Example, StoredRun

# A notebook stores its outputs, so they stay small.
EXAMPLES = 4
MOST_BYTES = 2_000_000


def run_html(run: StoredRun) -> str:
    return render(
        "notebook.html",
        answer=opening_of(run),
        table=run_tables(run.figures)[0],
        cards=gallery_of(run, break_down(run), EXAMPLES, MOST_BYTES),
    )


def result_html(
    budget: Budget,
    rates: dict[str, Rate],
    answer: Opening,
    examples: Iterable[Example],
    class_names: list[str] | None,
) -> str:
    row = [str(budget), *map(str, rates.values())]
    table = Table("", ["Budget", *rates], [row], "In brackets: the count, and the 95% interval.")
    cards = [make_card(example, budget.unit_type, class_names) for example in islice(examples, EXAMPLES)]
    return render("notebook.html", answer=answer, table=table, cards=cards)
