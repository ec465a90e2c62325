"""`fp.verify`: judge every stored example again."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fewpixels.checks.certificate import certifier_for
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.core.files import hash_of
from fewpixels.core.units import PIXEL, VALUE
from fewpixels.data.dataset import ImageData
from fewpixels.data.selection import Selection
from fewpixels.models.code import named_before
from fewpixels.models.loading import load_model, runs_code
from fewpixels.runs.run import StoredRun
from fewpixels.runs.store.folder import SUMMARY
from fewpixels.runs.store.manifest import installed_versions
from fewpixels.runs.store.shard import DamagedShardError, Shard


@dataclass
class Verification:
    """What `fp.verify` found. It is true if the run holds up."""

    examples: int = 0
    """How many examples were judged again."""
    radii: int = 0
    """How many certified radii were computed again."""
    mismatches: list[str] = field(default_factory=list)
    """A sentence for each thing that is not as the run says."""
    skipped: list[str] = field(default_factory=list)
    """A sentence for each check that could not be made, such as that of data which has moved."""

    @property
    def ok(self) -> bool:
        """Whether there is no mismatch."""
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.ok


@torch.inference_mode(False)
def verify(
    run: StoredRun | str | Path,
    model: Model | None = None,
    *,
    trust: bool = False,
    device: str | torch.device | None = None,
) -> Verification:
    """Judge each example again, and check the weights, the data, any radii and the stored summary.

    Args:
        run: A run, or its folder.
        model: The model that was attacked. By default, the one that the run names is loaded.
        trust: Load that model even if this runs a function that you have never loaded, or a file that can
            run code.
        device: Where to classify; by default, where the model is.

    Returns:
        The mismatches, if any. `ok` says that there are none.
    """
    # Opened anew, since a run keeps the figures that it has read before.
    run = StoredRun(run.path if isinstance(run, StoredRun) else run)
    model = _load_recorded(run, trust) if model is None else model
    outcome, shards_whole = Verification(), True
    # The data may be gone, so the model is tried on two ramps.
    shape = run.manifest.data.shape
    ramp = torch.linspace(0, 1, math.prod(shape)).view(1, *shape)
    with prepare(model, torch.cat([ramp, 1 - ramp]), run.manifest.settings.seed, device) as prepared:
        if hash_of(prepared.weights) != run.manifest.model.sha256:
            outcome.mismatches.append("The model's weights are not the ones that the run was made with.")
        elif _has_other_code(prepared, run):
            outcome.mismatches.append("The model's code is not the one that the run was made with.")
        for number in run.stored_shards():
            try:
                shard = run.folder.read_shard(run.manifest, number)
            except DamagedShardError as error:
                outcome.mismatches.append(str(error))
                shards_whole = False
            else:
                outcome.examples += len(shard.example_row)
                budgets = run.folder.made_under(run.manifest, number).settings.budgets
                outcome.mismatches += _mismatches(prepared, shard, budgets)
        if shards_whole:
            _check_summary(run, outcome)
        data = _checked_data(run, outcome)
        if run.manifest.model.views is not None and data is not None and shards_whole:
            _check_radii(run, prepared, data, outcome)
    return outcome


def _has_other_code(prepared: PreparedModel, run: StoredRun) -> bool:
    recorded = run.manifest.model.operations
    # Another release of any of these may reach the same result by other operations.
    then, now = run.manifest.versions, installed_versions()
    same_releases = all(then.get(name) == now[name] for name in ("fewpixels", "python", "torch"))
    return recorded is not None and same_releases and prepared.operations() != recorded


def _load_recorded(run: StoredRun, trust: bool) -> Model:
    source = run.manifest.model.source
    if source is None:
        raise InputError(
            f"{run.path} was made from a model held in Python. "
            "Name it with --model, or use fp.verify(run, model)."
        )
    if runs_code(source.spec) and not (trust or named_before(source.spec)):
        raise InputError(
            f"{run.path} asks to run the code {source.spec}, which you have not loaded before. "
            "Pass --trust if you trust it, or name your own copy with --model."
        )
    return load_model(source.spec, weights=source.weights, mean=source.mean, std=source.std, trust=trust)


def _mismatches(prepared: PreparedModel, shard: Shard, budgets: list[Budget]) -> Iterator[str]:
    if not len(shard.example_row):
        return
    for examples in torch.arange(len(shard.example_row)).split(prepared.health.classifier.chunks.size):
        clean, adversarial, _ = shard.rebuild(examples)
        rows = shard.example_row[examples]
        batch = Batch(clean, shard.labels[rows], shard.targets[rows] if shard.targets[0] >= 0 else None)
        before = prepared.judge.predict(clean.to(prepared.device)).cpu()
        after = prepared.judge.predict(adversarial.to(prepared.device)).cpu()
        fools = batch.is_goal(after)
        other_class = fools & (after != shard.example_predicted[examples])
        if prepared.judge.random:
            other_class = torch.zeros_like(fools)
        over_budget = (shard.example_fits[examples] & ~shard.fits(examples, budgets)).any(1)
        other_pixels = PIXEL.count(clean, adversarial) != shard.example_pixels[examples]
        other_values = VALUE.count(clean, adversarial) != shard.example_values[examples]
        problems = {
            "the clean image is not classified as its label": before != batch.labels,
            "the example does not fool the model": ~fools,
            "the example gets another class than the stored one": other_class,
            "the example is over a budget that it is counted for": over_budget,
            "the stored count of changes is wrong": other_pixels | other_values,
        }
        for problem, where in problems.items():
            yield from (f"{shard.notes['sources'][row]}: {problem}." for row in rows[where].tolist())


def _check_summary(run: StoredRun, outcome: Verification) -> None:
    path = run.path / SUMMARY
    if not path.exists():
        outcome.skipped.append(
            f"The run is unfinished: {run.figures.clean.total} of {run.figures.planned} images."
        )
        return
    try:
        same = _stable_figures(json.loads(path.read_bytes())) == _stable_figures(run.summary)
    except (ValueError, KeyError, TypeError):
        same = False
    if not same:
        outcome.mismatches.append(f"{path} does not match the shards; one may be missing.")


def _stable_figures(summary: dict[str, list[dict[str, object]]]) -> list[object]:
    """The part of a summary that is the same in every release."""
    keys = ("attack", "k", "eps", "unit", "fooled", "success_rate", "robust_accuracy")
    results = [[row[key] for key in keys] for row in summary["results"]]
    certified = [row.get("certified_accuracy") for row in summary["results"]]
    return [summary["images"], summary["clean_correct"], results, certified]


def _checked_data(run: StoredRun, outcome: Verification) -> ImageData | None:
    """The data, if it is at hand and unchanged."""
    try:
        data = run.load_data()
        if data is None:
            unchecked = "" if run.manifest.model.views is None else ", and no radius was computed again"
            outcome.skipped.append(
                f"The data is not at hand, so only the run's own copies of the images were used{unchecked}."
            )
        elif run.was_made_from(data):
            return data
        else:
            outcome.mismatches.append(
                f"The images or labels in {data.origin.path} have changed since the run."
            )
    except InputError as error:
        outcome.mismatches.append(f"The data no longer loads: {error}")
    return None


def _check_radii(run: StoredRun, prepared: PreparedModel, data: ImageData, outcome: Verification) -> None:
    """The stored ones allowed for rounding, so they must hold for the votes as they fall here."""
    try:
        certifier = certifier_for(prepared)
    except InputError as error:
        outcome.mismatches.append(str(error))
        return
    images = Selection(data, None, 0)
    for shard in run.shards():
        proof = certifier.certify(images.read(shard.indices.tolist())[0], allow_for_rounding=False)
        shrunk = (proof.radius < shard.radius) | (proof.radius_with_ties < shard.radius_with_ties)
        false = (shard.radius_with_ties > 0) & (shrunk | (proof.predicted != shard.labels))
        outcome.radii += int((shard.radius > 0).sum())
        names = (shard.notes["sources"][row] for row in false.nonzero().flatten().tolist())
        outcome.mismatches += [f"{name}: the vote does not prove the stored radius." for name in names]
