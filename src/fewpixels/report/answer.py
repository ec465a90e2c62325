"""The answer to the user's question, in plain words. The terminal, the page and a notebook open with it."""

from collections.abc import Sequence
from dataclasses import replace

from fewpixels.core.budget import Budget
from fewpixels.metrics.fewest import Fewest
from fewpixels.metrics.rates import Rate
from fewpixels.report.tables import certified_name, headline_name, headline_rate, interval_text
from fewpixels.runs.analysis.summary import WORST_CASE, Summary

FEW_IMAGES = 100
IN_A_REGION = " Changes had to keep to a region."
_HEADLINE_TERMS = {
    "Robust accuracy": "The share of all images that the model gets right and that no attack fooled. "
    "It is an upper bound, since a stronger attack might fool more.",
    "Certified accuracy": "The share of all images that the model gets right, and is proved to get right "
    "under any such change. It is a lower bound: no attack can go under it.",
    "Predictions certified": "The share of the images whose class is proved to stay the same.",
    "Predictions kept": "The share of the images whose class no attack changed.",
    "Reached the target": "The share of the attacked images that an attack sent to the target class.",
}
_GENERAL_TERMS = {
    "k, eps": "How many units may change, and by how much. An eps of 1 allows any colour.",
    "Pass": "One run of the model on one image. More passes make a more thorough search.",
    "Attack": "A way to search for changes. The worst case counts an image that any of them fooled.",
    "95% interval": "Where the figure probably lies for further images of the same kind.",
    "SSIM": "How alike the clean and the changed image are; 1 is identical.",
}


def how_few(summary: Summary) -> str:
    """What the attacks found, and what is proved."""
    found = ""
    if summary.searched:
        fewest = summary.fewest[WORST_CASE]
        # Sizes are in the run's largest unit, but what was withstood is a budget as it was searched.
        widest = replace(summary.widest, unit=summary.unit.name) if fewest.fell else summary.widest
        found = how_few_fell(fewest, widest, summary.labelled, summary.targeted)
        found += IN_A_REGION * summary.confined
    return " ".join(filter(None, (found, _proved(summary))))


def how_few_fell(fewest: Fewest, widest: Budget, labelled: bool, targeted: bool) -> str:
    if not fewest.attacked:
        return "No image was attacked."
    images = f"the {fewest.attacked:,} images" + (" that the model gets right" if labelled else "")
    fall, to = ("reach their target with", "with") if targeted else ("fall to", "to")
    faint = "" if widest.eps == 1 else f" No value changes by more than {widest.eps_text}."
    if fewest.attacked == 1:
        size = f"was fooled with {replace(widest, k=fewest.median).k_text}.{faint}"
        return f"The one attacked image {size if fewest.fell else f'withstood changes of {_change(widest)}.'}"
    if not fewest.fell:
        return f"The attacks fooled none of {images} by changing {_change(widest)}."
    if fewest.median is None:
        least, most = (replace(widest, k=size).k_text for size in (min(fewest.counts), max(fewest.counts)))
        first = "" if least == most else f". The weakest needs {least}"
        fallen = f"{fewest.fell:,}, with {_or_fewer(widest, max(fewest.counts))}"
        return f"Under half of {images} were fooled: {fallen}{first}.{faint}"
    interval = "" if fewest.interval is None else f" (95% interval: {interval_text(*fewest.interval)})"
    most = f"{fewest.fell:,} in all" if fewest.nine_in_ten is None else "nine in ten"
    rest = f", and {most} {to} {fewest.nine_in_ten or max(fewest.counts):,}"
    if fewest.nine_in_ten is None and max(fewest.counts) == fewest.median:
        rest = f"; {fewest.fell:,} were fooled in all"
    floor = " The search did not look for fewer." if 1 < fewest.median <= fewest.floor else ""
    return f"Half of {images} {fall} {_or_fewer(widest, fewest.median)}{interval}{rest}.{faint}{floor}"


def caution_for(images: int) -> str:
    return f"This is a first look: {images} images give wide intervals." if 1 < images < FEW_IMAGES else ""


def headline_figures(summary: Summary) -> list[tuple[str, Rate]]:
    """Clean accuracy, and the worst case at the first budget and at the first that fools the most."""
    figures = [("Clean accuracy", summary.clean)] if summary.labelled else []
    last = summary.telling
    for budget, rate in {row.budget: headline_rate(row) for row in (summary.worst_case[0], last)}.items():
        figures.append((f"{headline_name(summary)} at {budget.k_text if budget.eps == 1 else budget}", rate))
    if summary.searched and last.certified is not None:
        figures.append((f"{certified_name(summary)} at {last.budget.k_text}", last.certified))
    return figures


def glossary(summaries: Sequence[Summary]) -> dict[str, str]:
    """The terms that a report of these runs uses, for a reader who has not met the field."""
    terms = {}
    if any(summary.labelled for summary in summaries):
        terms["Clean accuracy"] = "The share of the unchanged images that the model gets right."
    names = [
        *map(headline_name, summaries),
        *(certified_name(each) for each in summaries if each.least_certified),
    ]
    return terms | {name: _HEADLINE_TERMS[name] for name in names} | _GENERAL_TERMS


def _proved(summary: Summary) -> str:
    """At the largest k for which the certificate covers half of the images, or else the smallest."""
    rates = {row.budget.k: row.certified for row in summary.worst_case if row.budget.k and row.certified}
    if not rates or not summary.clean.total:
        return ""
    k = max((k for k, rate in rates.items() if 2 * rate.count >= rate.total), default=min(rates))
    kept = "be classified correctly" if summary.labelled else "keep their class"
    # A count, since rounding must not turn nearly all into all.
    count = f"{rates[k].count:,} of {rates[k].total:,} images"
    text = f"{count} are proved to {kept} under any change of {_change(Budget(k, unit=summary.unit.name))}."
    if summary.median_radius:
        text += f" Half of the images are certified for {Budget(summary.median_radius).k_text} or more."
    return text


def _or_fewer(widest: Budget, size: int) -> str:
    return replace(widest, k=size).k_text + (" or fewer" if size > 1 else "")


def _change(budget: Budget) -> str:
    if budget.k is None:
        count = f"any number of {budget.unit_type.noun(None)}"
    else:
        count = budget.k_text if budget.k == 1 else f"up to {budget.k_text}"
    return count if budget.eps == 1 else f"{count} by up to {budget.eps_text}"
