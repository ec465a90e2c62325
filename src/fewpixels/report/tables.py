"""A run's figures as text, shared by the terminal and the page."""

from collections import Counter
from dataclasses import dataclass

from fewpixels import attacks
from fewpixels.core.findings import Code
from fewpixels.data.labels import class_name
from fewpixels.metrics.fewest import Fewest
from fewpixels.metrics.rates import Rate
from fewpixels.runs.analysis.localise import Localisation
from fewpixels.runs.analysis.summary import WORST_CASE, Row, Summary

MOST_CLASSES = 20
FEWEST_NOTE = (
    "Half of the attacked images fell to the median or fewer, each by its sparsest example. In brackets: its "
    "95% interval. A stronger attack could lower these."
)
CERTIFIED_NOTE = "A certified image is proved to keep its class, whatever values the changed pixels take."


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str


def headline_rate(row: Row) -> Rate:
    """Robust accuracy; success where the run is targeted; or certified accuracy where it has no attack."""
    return row.robust or (None if row.searched else row.certified) or row.success


def headline_name(summary: Summary) -> str:
    """What `headline_rate` is called in this run."""
    if not summary.searched:
        return certified_name(summary)
    if summary.targeted:
        return "Reached the target"
    return "Robust accuracy" if summary.labelled else "Predictions kept"


def certified_name(summary: Summary) -> str:
    return "Certified accuracy" if summary.labelled else "Predictions certified"


def clean_line(summary: Summary) -> str:
    if summary.labelled:
        return f"Clean accuracy: {summary.clean}"
    return f"{summary.clean.total} unlabelled images, judged against the model's own predictions"


def run_tables(summary: Summary) -> list[Table]:
    """The verified results, and then the further tables that have rows."""
    if not summary.searched:
        return [_certified(summary)]
    tables = _results(summary), _fewest(summary), _changes(summary), _predictions(summary), _relaxed(summary)
    return [table for table in tables if table.rows]


def _shown_rows(summary: Summary) -> list[Row]:
    """The worst case of one attack is that attack, so it gets no rows of its own."""
    names = {row.attack for row in summary.rows} - {WORST_CASE}
    return [row for row in summary.rows if len(names) > 1 or row.attack != WORST_CASE]


def _attack_and_budget(row: Row | Localisation) -> list[str]:
    return [attacks.label(row.attack), row.budget.k_text, row.budget.eps_text]


def _cell(value: float | None, template: str, scale: int = 1) -> str:
    return "" if value is None else template.format(scale * value)


def _results(summary: Summary) -> Table:
    base = "the images that were right when clean" if summary.labelled else "the images"
    if summary.targeted:
        columns = ["Reached the target"]
        note = f"Out of {base} and not of the target class. A targeted run gives no robust accuracy."
    elif any(finding.code is Code.TRANSFERRED for finding in summary.findings):
        columns = ["Transferred", "Still right" if summary.labelled else "Predictions kept"]
        note = (
            f"Out of {base}, and out of all images. This is no robust accuracy, since nothing was searched."
        )
    elif summary.labelled:
        columns = ["Success rate", "Robust accuracy"]
        note = f"Success is out of {base}; robust accuracy is right and unbroken, out of all images."
    else:
        columns = ["Success rate", "Predictions kept"]
        note = "Success is a changed prediction."
    if summary.least_certified is not None:
        columns.insert(1, certified_name(summary))
        note += f" {CERTIFIED_NOTE}"
        if not summary.targeted:
            note += " The true figure lies between the last two columns."
    rows = [
        _attack_and_budget(row) + [str(rate) for rate in (row.success, row.certified, row.robust) if rate]
        for row in _shown_rows(summary)
    ]
    note += " In brackets: the count, and the 95% interval."
    return Table("Results, with every success verified", ["Attack", "k", "eps", *columns], rows, note)


def fewest_cells(fewest: Fewest) -> list[str]:
    """The median, and what nine in ten fell to."""

    def text(size: int | None, otherwise: str) -> str:
        return (
            otherwise if size is None else f"{size:,} or fewer" if 1 < size <= fewest.floor else f"{size:,}"
        )

    interval = "" if fewest.interval is None else f" ({interval_text(*fewest.interval)})"
    return [text(fewest.median, "under half fell") + interval, text(fewest.nine_in_ten, "fewer fell")]


def fewest_unit(summary: Summary) -> str:
    return summary.unit.noun(None) + (
        "" if summary.widest.eps == 1 else f", at eps {summary.widest.eps_text}"
    )


def interval_text(low: int, high: int | None) -> str:
    return f"{low:,} or more" if high is None else f"{low:,} to {high:,}"


def _fewest(summary: Summary) -> Table:
    names = dict.fromkeys(row.attack for row in _shown_rows(summary))
    rows = [[attacks.label(name), *fewest_cells(summary.fewest[name])] for name in names]
    note = f"{FEWEST_NOTE} An attack that searches for each k apart finds little between them."
    return Table(f"How few {fewest_unit(summary)}", ["Attack", "Median", "Nine in ten"], rows, note)


def _certified(summary: Summary) -> Table:
    rows = [[row.budget.k_text, str(row.certified)] for row in summary.rows]
    note = f"{CERTIFIED_NOTE} In brackets: the count, and the 95% interval."
    return Table("Proved, with no search", ["k", certified_name(summary)], rows, note)


def _changes(summary: Summary) -> Table:
    rows = [
        [
            *_attack_and_budget(row),
            _cell(row.changes.mean_changed, "{:.1f}"),
            _cell(row.changes.sparsity, "{:.3g}%", scale=100),
            _cell(row.changes.global_ssim, "{:.4f}"),
            _cell(row.changes.windowed_ssim, "{:.4f}"),
            _cell(row.seconds, "{:,.1f} ms", scale=1000),
        ]
        for row in _shown_rows(summary)
    ]
    return Table(
        "Size of the changes",
        ["Attack", "k", "eps", "Changed", "Sparsity", "Global SSIM", "Windowed SSIM", "Time per image"],
        rows,
        "Means over the fooled images. Time is for each image searched, judging included. Where one search "
        "served several k, each row has its whole time.",
    )


def _predictions(summary: Summary) -> Table:
    """A column for each attack, at the largest budget."""
    budget = summary.rows[-1].budget
    columns = {
        attacks.label(row.attack): Counter(row.changes.predicted)
        for row in _shown_rows(summary)
        if row.budget == budget
    }
    totals = sum(columns.values(), Counter[int]())
    rows = [
        [class_name(predicted, summary.class_names), *(str(counts[predicted]) for counts in columns.values())]
        for predicted, _ in sorted(totals.most_common(MOST_CLASSES))
    ]
    note = "Of all images; an unbroken one keeps its clean prediction."
    if len(totals) > MOST_CLASSES:
        note += f" These are the {MOST_CLASSES} commonest classes."
    return Table(f"Predicted classes under attack, at {budget}", ["Class", *columns], rows, note)


def _relaxed(summary: Summary) -> Table:
    rows = []
    for row in summary.rows:
        if row.relaxed is not None:
            changed = row.relaxed.median_changed
            median = _cell(changed, "{:g} " + row.budget.unit_type.noun(changed))
            rows.append([*_attack_and_budget(row), str(row.relaxed.success), median])
    return Table(
        "Diagnostic: SAIF's raw iterate, not within k",
        ["Attack", "k", "eps", "Fooled", "Median really changed"],
        rows,
        "The paper's relaxed mask can change more than k. These are not verified, and are not results.",
    )


def localisation_table(scores: list[Localisation]) -> Table:
    rows = []
    for row in scores:
        score = _cell(row.score.value, "{:.4f}")
        if row.score.interval:
            score += " ({:.4f}-{:.4f})".format(*row.score.interval)
        context = _cell(row.highest, "{:.4f}"), _cell(row.inside, "{:.0%}"), _cell(row.by_chance, "{:.0%}")
        rows.append([*_attack_and_budget(row), str(row.score.total), score, *context])
    return Table(
        "Localisation",
        ["Attack", "k", "eps", "Images", "Score", "Highest that k allows", "Changes in the box", "By chance"],
        rows,
        "The score is the changed pixels in the box, over the pixels that are changed or in the box. Means "
        "over the fooled images that have a box; in brackets, the 95% interval.",
    )


def confusion_table(title: str, pairs: list[list[int]], classes: list[str] | None) -> Table:
    """`pairs` holds label, predicted class and count."""
    counts = Counter({(label, predicted): count for label, predicted, count in pairs})
    correct = sum(count for label, predicted, count in pairs if label == predicted)
    title = f"{title} accuracy: {Rate(correct, counts.total())}"
    present = sorted({number for pair in counts for number in pair})
    names = {number: class_name(number, classes) for number in present}
    if len(names) <= MOST_CLASSES:
        rows = [[names[label], *(str(counts[label, predicted]) for predicted in names)] for label in names]
        note = "Rows are true classes, and columns are predictions."
        return Table(title, ["", *names.values()], rows, note)
    mistakes = [
        [names[label], names[predicted], str(count)]
        for (label, predicted), count in counts.most_common()
        if label != predicted
    ]
    note = "The commonest mistakes. --json gives them all."
    return Table(title, ["Class", "Taken for", "Images"], mistakes[:MOST_CLASSES], note)
