"""What a run's figures are of: the model, the data, the threat model and the attacks, in plain words."""

from collections import defaultdict
from itertools import groupby
from pathlib import PureWindowsPath

from fewpixels.attacks import label
from fewpixels.core.units import Unit
from fewpixels.runs.run import StoredRun

NAMED_REGIONS = {"otsu": "the Otsu region", "gabor": "the Gabor region", "box": "each image's boxes"}


def conditions_of(run: StoredRun) -> dict[str, str]:
    attacks, views = ", ".join(map(label, run.manifest.settings.attacks)), run.manifest.model.views
    conditions = {
        "Model": _model(run),
        "Data": _data(run),
        "Threat model": _threat_model(run),
        "Attacks": f"{attacks}; {_passes(run)}" if attacks else "none",
    }
    if views is not None:
        conditions["Certificate"] = (
            f"A vote of {views}. It covers changes to the model's input, after any resizing or scaling."
        )
    return conditions


def file_name(path: str) -> str:
    """The last part, whichever kind of system wrote the path."""
    return PureWindowsPath(path).name


def join_with_or(words: list[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def passes_in_turn(run: StoredRun) -> list[int | None]:
    """The run's setting; or, if its extensions went between a number and the default, each in turn."""
    settings = [step.settings.passes for step in run.manifest.history]
    # A larger number replaces a smaller one, but some images may have had more under the default.
    return [list(alike)[-1] for _, alike in groupby(settings, key=lambda passes: passes is None)]


def _passes(run: StoredRun) -> str:
    first, *later = ("the default" if passes is None else f"{passes:,}" for passes in passes_in_turn(run))
    if later:
        return f"the passes for each image and search were {', then '.join([first, *later])}"
    amount = "the default number of" if run.manifest.settings.passes is None else f"at most {first}"
    return f"{amount} passes for each image and search"


def _model(run: StoredRun) -> str:
    model = run.manifest.model
    text = f"{model.name}, with {model.classes:,} classes"
    if model.source and model.source.weights:
        text += f" and the weights {file_name(model.source.weights).removesuffix('#raw')}"
    if model.standardisation is None:
        return text
    steps = [
        f"{name} {', '.join(f'{value:.4g}' for value in values)}"
        for name, values in model.standardisation.items()
    ]
    return f"{text}; {' and '.join(steps) or 'no mean or std was given'}"


def _data(run: StoredRun) -> str:
    data, source = run.manifest.data, run.manifest.data.source
    channels, height, width = data.shape
    sample = "a sample of " if run.manifest.settings.limit else ""
    labelled = "labelled" if data.labelled else "unlabelled"
    colours = {1: "grey", 3: "RGB"}.get(channels, f"{channels}-channel")
    noun = "image" if data.images == 1 else "images"
    text = f"{sample}{data.images:,} {labelled} {colours} {noun} of {height} x {width}"
    if source is None:
        return text
    steps = source.preprocessing
    fit = steps.fit if steps.fit in ("resize", "crop") else f"{steps.fit}:{steps.crop_fraction:.3g}"
    options = {
        "fit": fit if steps.size else None,
        "scale": steps.scale,
        "split": source.split,
        "depression": ", ".join(map(str, source.depression or ())),
    }
    text += "".join(f"; {option} {value}" for option, value in options.items() if value)
    return f"{file_name(source.path)}: {text}" if source.path else text


def _threat_model(run: StoredRun) -> str:
    settings = run.manifest.settings
    ks_by_limit: dict[tuple[Unit, str], list[str]] = defaultdict(list)
    for budget in settings.budgets:
        amount = "by any amount" if budget.eps == 1 else f"by at most {budget.eps_text}"
        ks_by_limit[budget.unit_type, amount].append(str(budget.k or "all"))
    changes = "; or ".join(
        f"{join_with_or(ks)} {unit.noun(1 if ks == ['1'] else None)}, {amount}"
        for (unit, amount), ks in ks_by_limit.items()
    )
    if settings.region:
        changes += f", within {NAMED_REGIONS.get(settings.region.partition(':')[0], 'a given mask')}"
    text = f"An attacker who knows the model changes at most {changes}, to get {_goal(run)}."
    definitions = dict.fromkeys(unit.definition for unit, _ in ks_by_limit if unit.definition)
    return " ".join([text, "The changes are digital.", *definitions])


def _goal(run: StoredRun) -> str:
    targets = run.manifest.settings.targets
    if targets is None:
        return "any other class"
    if targets.isdigit():
        return f"the class {run.class_name(int(targets))}"
    return "a random target class" if targets == "random" else "a given target class"
