"""What a run found, in plain words: the top of its report."""

from collections.abc import Sequence
from dataclasses import dataclass

from fewpixels.core.budget import Budget
from fewpixels.metrics.rates import Rate
from fewpixels.report.tables import certified_name, headline_name, headline_rate
from fewpixels.runs.analysis.summary import Summary

FEW_IMAGES = 100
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
    "k, eps": "How many pixels may change, and by how much. An eps of 1 allows any colour.",
    "Pass": "One run of the model on one image. More passes make a more thorough search.",
    "Attack": "A way to search for changes. The worst case counts an image that any of them fooled.",
    "95% interval": "Where the figure probably lies for further images of the same kind.",
    "SSIM": "How alike the clean and the changed image are; 1 is identical.",
}


@dataclass(frozen=True)
class Verdict:
    sentence: str
    caution: str | None
    figures: list[tuple[str, Rate]]
    """Clean accuracy, and the worst case at the first budget and at the one that fools the most."""


def verdict_of(summary: Summary) -> Verdict:
    figures = [("Clean accuracy", summary.clean)] if summary.labelled else []
    rates = {row.budget: headline_rate(row) for row in (summary.worst_case[0], summary.weakest)}
    for budget, rate in rates.items():
        figures.append((f"{headline_name(summary)} at {budget.k_text if budget.eps == 1 else budget}", rate))
    if summary.searched and summary.weakest.certified is not None:
        figures.append(
            (f"{certified_name(summary)} at {summary.weakest.budget.k_text}", summary.weakest.certified)
        )
    caution = None
    if 1 < summary.planned < FEW_IMAGES:
        caution = f"This is a first look: {summary.planned} images give wide intervals."
    return Verdict(" ".join(filter(None, (_attacked(summary), _proved(summary)))), caution, figures)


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
    return f"{count} are proved to {kept} under any change of {_change(Budget(k))}."


def _attacked(summary: Summary) -> str:
    """The first budget that fools any image, and then the one that fools the most."""
    weakest = summary.weakest
    if not summary.searched:
        return ""
    if not summary.attacked:
        return "No image was attacked."
    if not weakest.success.count:
        return (
            f"The attacks fooled none of {summary.attacked:,} images by changing {_change(weakest.budget)}."
        )
    first = next(row for row in summary.worst_case if row.success.count)
    if summary.targeted:
        outcome = f"sends at least {first.success.value:.1%} of the attacked images to their target class"
    elif summary.labelled:
        outcome = f"takes accuracy from {summary.clean.value:.1%} to at most {headline_rate(first).value:.1%}"
    else:
        outcome = f"changes at least {first.success.value:.1%} of the model's predictions"
    text = f"Changing {_change(first.budget)} {outcome}."
    if first.success.count < weakest.success.count:
        if summary.labelled and not summary.targeted:
            figure = f"at most {headline_rate(weakest).value:.1%}"
        else:
            figure = f"at least {weakest.success.value:.1%}"
        text += f" With {_change(weakest.budget)}, it is {figure}."
    return text


def _change(budget: Budget) -> str:
    if budget.k is None:
        count = f"any number of {budget.unit_type.noun(None)}"
    else:
        count = budget.k_text if budget.k == 1 else f"up to {budget.k_text}"
    return count if budget.eps == 1 else f"{count} by up to {budget.eps_text}"
