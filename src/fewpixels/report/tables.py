"""A run's figures as text, shared by the terminal and the page."""

from collections import Counter
from dataclasses import dataclass

from fewpixels import attacks
from fewpixels.data.labels import class_name
from fewpixels.metrics.rates import Rate
from fewpixels.runs.analysis.localise import Localisation
from fewpixels.runs.analysis.summary import WORST_CASE, Row, Summary

MOST_COLUMNS = 20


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
    return [
        table
        for table in (_results(summary), _changes(summary), _predictions(summary), _relaxed(summary))
        if table.rows
    ]


def _shown(summary: Summary) -> list[Row]:
    """The worst case of one attack is that attack."""
    attacks = {row.attack for row in summary.rows} - {WORST_CASE}
    return [row for row in summary.rows if len(attacks) > 1 or row.attack != WORST_CASE]


def _named(row: Row | Localisation) -> list[str]:
    return [attacks.label(row.attack), row.budget.k_text, row.budget.eps_text]


def _results(summary: Summary) -> Table:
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
        [*_named(row), str(row.success), *([str(row.robust)] if row.robust else [])]
        for row in _shown(summary)
    ]
    return Table("Verified results", header, cells, f"{note} In brackets: the count, and the 95% interval.")


def _changes(summary: Summary) -> Table:
    def cells(row: Row) -> list[str]:
        found = row.changes
        figures = (
            (found.mean_changed, "{:.1f}"),
            (found.sparsity and 100 * found.sparsity, "{:.3g}%"),
            (found.global_ssim, "{:.4f}"),
            (found.windowed_ssim, "{:.4f}"),
            (row.seconds and 1000 * row.seconds, "{:,.1f} ms"),
        )
        return [*_named(row), *("" if value is None else form.format(value) for value, form in figures)]

    return Table(
        "Size of the changes",
        ["Attack", "k", "eps", "Changed", "Sparsity", "Global SSIM", "Windowed SSIM", "Time per image"],
        [cells(row) for row in _shown(summary)],
        "Means over the fooled images. Time is for each image searched, judging included. Where one search "
        "served several k, each row has its whole time.",
    )


def _predictions(summary: Summary) -> Table:
    """For each attack's largest budget."""
    rows = [row for row in _shown(summary) if row.budget == summary.rows[-1].budget]
    totals = sum((Counter(row.changes.predicted) for row in rows), Counter[int]())
    shown = sorted(number for number, _ in totals.most_common(MOST_COLUMNS))
    cells = [
        [
            class_name(number, summary.class_names),
            *(str(row.changes.predicted.get(number, 0)) for row in rows),
        ]
        for number in shown
    ]
    return Table(
        f"Predicted classes under attack, at {summary.rows[-1].budget}",
        ["Class", *(attacks.label(row.attack) for row in rows)],
        cells,
        "Of all images; an unbroken one keeps its clean prediction."
        + f" These are the {MOST_COLUMNS} commonest classes." * (len(totals) > len(shown)),
    )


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


def localisation_table(scores: list[Localisation]) -> Table:
    def cells(row: Localisation) -> list[str]:
        figures = (row.score.value, ".4f"), (row.highest, ".4f"), (row.inside, ".0%"), (row.by_chance, ".0%")
        score, *others = ("" if value is None else format(value, form) for value, form in figures)
        interval = " ({:.4f}-{:.4f})".format(*row.score.interval) if row.score.interval else ""
        return [*_named(row), str(row.score.total), score + interval, *others]

    return Table(
        "Localisation",
        ["Attack", "k", "eps", "Images", "Score", "Highest that k allows", "Changes in the box", "By chance"],
        [cells(row) for row in scores],
        "The score is the changed pixels in the box, over the pixels that are changed or in the box. Means "
        "over the fooled images that have a box; in brackets, the 95% interval.",
    )


def confusion_table(title: str, pairs: list[list[int]], classes: list[str] | None) -> Table:
    """`pairs` holds label, predicted class and count."""
    counts = Counter({(label, guess): count for label, guess, count in pairs})
    right = sum(count for (label, guess), count in counts.items() if label == guess)
    title = f"{title} accuracy: {Rate(right, counts.total())}"
    present = sorted({number for pair in counts for number in pair})
    names = {number: class_name(number, classes) for number in present}
    if len(present) <= MOST_COLUMNS:
        rows = [[names[label], *(str(counts[label, guess]) for guess in present)] for label in present]
        return Table(
            title, ["", *names.values()], rows, "Rows are true classes, and columns are predictions."
        )
    wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]][:MOST_COLUMNS]
    rows = [[names[label], names[guess], str(count)] for (label, guess), count in wrong]
    return Table(
        title, ["Class", "Taken for", "Images"], rows, "The commonest mistakes. --json gives them all."
    )
