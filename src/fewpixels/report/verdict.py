"""What a run found, and under which conditions, in plain words."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from fewpixels.attacks import label
from fewpixels.core.budget import Budget
from fewpixels.core.units import Unit
from fewpixels.metrics.rates import Rate
from fewpixels.report.charts import rate_of
from fewpixels.runs.analysis.breakdown import Breakdown
from fewpixels.runs.analysis.summary import Summary
from fewpixels.runs.run import StoredRun

FEW_IMAGES = 100
_REGIONS = {"otsu": "the Otsu region", "gabor": "the Gabor region", "box": "each image's boxes"}


@dataclass(frozen=True)
class Verdict:
    sentence: str
    caution: str | None
    figures: list[tuple[str, Rate]]
    conditions: dict[str, str]


def measure_of(summary: Summary) -> str:
    if summary.targeted:
        return "Reached the target"
    return "Robust accuracy" if summary.labelled else "Predictions kept"


def terms_for(summaries: Sequence[Summary]) -> dict[str, str]:
    """For a reader who has not met the field."""
    measures = {
        "Robust accuracy": "The share of all images that the model gets right and that no attack fooled.",
        "Predictions kept": "The share of the images whose class no attack changed.",
        "Reached the target": "The share of the attacked images that an attack sent to the wanted class.",
    }
    clean = {"Clean accuracy": "The share of the unchanged images that the model gets right."}
    return {
        **(clean if any(each.labelled for each in summaries) else {}),
        **{measure: measures[measure] for measure in map(measure_of, summaries)},
        "k, eps": "How many pixels may change, and by how much. An eps of 1 allows any colour.",
        "Pass": "One run of the model on one image. More passes make a more thorough search.",
        "Attack": "A way to search for changes. The worst case counts an image that any of them fooled.",
        "95% interval": "Where the figure probably lies for further images of the same kind.",
        "SSIM": "How alike the clean and the changed image are; 1 is identical.",
    }


def verdict_of(run: StoredRun) -> Verdict:
    summary = run.figures
    ends = {row.budget: rate_of(row) for row in (summary.worst_case[0], summary.weakest)}
    figures = [("Clean accuracy", summary.clean)] * summary.labelled
    figures += [(f"{measure_of(summary)} at {_brief(budget)}", rate) for budget, rate in ends.items()]
    conditions = {
        "Model": f"{run.manifest.model.name}, with {run.manifest.model.classes:,} classes",
        "Data": _data(run),
        "Threat model": _threat(run),
        "Attacks": f"{', '.join(map(label, run.manifest.settings.attacks))}; at most "
        f"{run.manifest.settings.passes:,} passes for each image and search",
    }
    if (source := run.manifest.model.source) and source.weights:
        conditions["Model"] += f" and the weights {PureWindowsPath(source.weights).name.removesuffix('#raw')}"
    if steps := run.manifest.model.standardisation:
        conditions["Model"] += "; " + " and ".join(f"{name} {_numbers(each)}" for name, each in steps.items())
    elif steps is not None:
        conditions["Model"] += "; no mean or std was given"
    return Verdict(_sentence(summary), _caution(run), figures, conditions)


def _numbers(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values)


def _caution(run: StoredRun) -> str | None:
    images = run.manifest.data.images
    return f"This is a first look: {images} images give wide intervals." if 1 < images < FEW_IMAGES else None


def _brief(budget: Budget) -> str:
    return budget.k_text if budget.eps == 1 else str(budget)


def _change(budget: Budget) -> str:
    count = (
        f"any number of {budget.unit}s" if budget.k is None else f"{'up to ' * (budget.k > 1)}{budget.k_text}"
    )
    return count + f" by up to {budget.eps_text}" * (budget.eps < 1)


def _sentence(summary: Summary) -> str:
    last = summary.weakest
    first = next((row for row in summary.worst_case if row.success.count), last)
    if not summary.attacked:
        return "No image was attacked."
    if not last.success.count:
        return f"The attacks fooled none of {summary.attacked:,} images by changing {_change(last.budget)}."
    if summary.targeted:
        outcome = f"sends {first.success.value:.1%} of the attacked images to their target class"
    elif summary.labelled:
        outcome = f"takes accuracy from {summary.clean.value:.1%} to {rate_of(first).value:.1%}"
    else:
        outcome = f"changes {first.success.value:.1%} of the model's predictions"
    text = f"Changing {_change(first.budget)} {outcome}."
    if first.success.count < last.success.count:
        rate = rate_of(last) if summary.labelled else last.success
        text += f" With {_change(last.budget)}, it is {rate.value:.1%}."
    return text


def _data(run: StoredRun) -> str:
    data, settings = run.manifest.data, run.manifest.settings
    channels, height, width = data.shape
    source = data.source
    count = f"{'a sample of ' * bool(settings.limit)}{data.images:,} {'un' * (not data.labelled)}labelled"
    colours = {1: "grey", 3: "RGB"}.get(channels, f"{channels}-channel")
    parts = [f"{count} {colours} image{'s' * (data.images != 1)} of {height} x {width}"]
    if source:
        steps = source.preprocessing
        kept = f":{steps.crop_fraction:.3g}" if steps.fit not in ("resize", "crop") else ""
        chosen = {"fit": steps.size and steps.fit + kept, "scale": steps.scale, "split": source.split}
        chosen["depression"] = ", ".join(map(str, source.depression or ()))
        parts += [f"{option} {value}" for option, value in chosen.items() if value]
    return (f"{PureWindowsPath(source.path).name}: " if source and source.path else "") + "; ".join(parts)


def _threat(run: StoredRun) -> str:
    settings = run.manifest.settings
    groups: dict[tuple[Unit, str], list[str]] = {}
    for budget in settings.budgets:
        amount = "by any amount" if budget.eps == 1 else f"by at most {budget.eps_text}"
        groups.setdefault((budget.unit_type, amount), []).append(str(budget.k or "all"))
    changes = "; or ".join(
        f"{_either(ks)} {unit.noun(1 if ks == ['1'] else None)}, {amount}"
        for (unit, amount), ks in groups.items()
    )
    target = settings.targets
    if target is None or not target.isdigit():
        goal = {None: "any other class", "random": "a random target class"}.get(
            target, "a given target class"
        )
    else:
        goal = f"the class {run.class_name(int(target))}"
    where = settings.region and _REGIONS.get(settings.region.partition(":")[0], "a given mask")
    value = "".join({f" {unit.definition}" for unit, _ in groups if unit.definition})
    return (
        f"An attacker who knows the model changes at most {changes}"
        f"{f', within {where}' if where else ''}, to get {goal}. The changes are digital.{value}"
    )


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def record_of(run: StoredRun, parts: Breakdown) -> dict[str, str]:
    manifest = run.manifest
    minutes, seconds = divmod(round(parts.seconds), 60)
    time = f"{minutes:,} min {seconds} s" if minutes else f"{parts.seconds:.1f} s"
    threads = _either([str(count) for count in parts.threads] or ["no"])
    return {
        "Passes": f"{parts.passes:,} in all, where one is an image forward or backward",
        "Seed": str(manifest.settings.seed),
        "Time": f"{time} on {manifest.device}, with {threads} thread{'s' * (threads != '1')}",
        "Searched on": f"{manifest.recipe}; judged on the original",
        "Versions": ", ".join(f"{name} {number}" for name, number in manifest.versions.items()),
        "Model hash": manifest.model.sha256,
        "Data hash": manifest.data.sha256,
    }


def repeat_of(run: StoredRun) -> tuple[str, str]:
    """A command or a call, and a note on it."""
    manifest, out = run.manifest, f"{run.path.resolve().name}-again"
    same = "The figures repeat exactly with the same versions, kind of device and threads."
    if manifest.command:
        return shlex.join(["fewpixels", "evaluate", *manifest.command, "--out", out]), same
    settings = manifest.settings
    target, region = settings.targets, settings.region
    arguments = {
        "method": list(settings.attacks),
        "passes": settings.passes,
        "seed": settings.seed,
        "targets": target and (int(target) if target.isdigit() else target if target == "random" else ...),
        "region": region and (kind if (kind := region.partition(":")[0]) in _REGIONS else ...),
        "limit": settings.limit,
        "tuning": settings.tuning,
        "shard_size": manifest.shard_size,
    }
    budgets = ", ".join(f"fp.Budget({each.k}, {each.eps!r}, {each.unit!r})" for each in settings.budgets)
    given = "".join(
        f", {name}={'...' if value is ... else repr(value)}"
        for name, value in arguments.items()
        if value is not None
    )
    return (
        f"fp.evaluate(model, data, [{budgets}], {out!r}{given})",
        f"No command line is on record. Give the same model and data, and the attacks' settings from "
        f"manifest.json. {same}",
    )
