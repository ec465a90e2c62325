"""A run's figures as text, shared by the terminal and the page."""

from dataclasses import dataclass

from fewpixels.runs.summary import WORST_CASE, Summary


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str


def clean_line(summary: Summary) -> str:
    if summary.labelled:
        return f"Clean accuracy: {summary.clean}"
    return f"{summary.clean.total} unlabelled images, judged against the model's own predictions"


def tables(summary: Summary) -> list[Table]:
    return [table for table in (_results(summary), _relaxed(summary)) if table.rows]


def _results(summary: Summary) -> Table:
    attacks = {row.attack for row in summary.rows} - {WORST_CASE}
    # The worst case of one attack is that attack.
    rows = [row for row in summary.rows if len(attacks) > 1 or row.attack != WORST_CASE]
    header = ["Attack", "k", "eps", "Reached the target" if summary.targeted else "Success rate"]
    base = "the images that were right when clean" if summary.labelled else "the images"
    if summary.targeted:
        note = f"Out of {base} and not of the target class. A targeted run gives no robust accuracy."
    elif summary.labelled:
        header.append("Robust accuracy")
        note = f"Success is out of {base}; robust accuracy is right and unbroken, out of all images."
    else:
        header.append("Prediction kept")
        note = "Success is a changed prediction."
    cells = [
        [
            row.attack,
            row.budget.k_text,
            row.budget.eps_text,
            str(row.success),
            *([str(row.robust)] if row.robust else []),
        ]
        for row in rows
    ]
    return Table("Verified results", header, cells, f"{note} In brackets: the count, and the 95% interval.")


def _relaxed(summary: Summary) -> Table:
    cells = [
        [
            row.budget.k_text,
            row.budget.eps_text,
            str(row.relaxed.success),
            ""
            if row.relaxed.median_changed is None
            else f"{row.relaxed.median_changed:g} {row.budget.unit}s",
        ]
        for row in summary.rows
        if row.relaxed is not None
    ]
    return Table(
        "Diagnostic: SAIF's raw iterate, not within k",
        ["k", "eps", "Fooled", "Median really changed"],
        cells,
        "The paper's relaxed mask can change more than k. These are not verified, and are not results.",
    )
