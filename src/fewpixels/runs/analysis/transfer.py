"""`fp.transfer`: a run's examples, judged on another model."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from fewpixels.checks.table import TABLE
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import PreparedModel, prepare
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import hash_of, write_atomically
from fewpixels.core.findings import Code
from fewpixels.core.images import unpacked
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.data.selection import Selection
from fewpixels.metrics.rates import surely_near_chance
from fewpixels.models.model import Model as LoadedModel
from fewpixels.models.model import name_of_model
from fewpixels.runs.analysis.summary import Summary, summarise
from fewpixels.runs.run import StoredRun
from fewpixels.runs.store.shard import CELLS, Shard, blank

FOLDER = "transfers"
# What the first run found about its model or its search does not hold for another model.
_ABOUT_THE_DATA = {Code.UNLABELLED}


@dataclass(frozen=True)
class Transfer:
    """What a run folder keeps of one, for its report."""

    model: str
    key: str
    """The same for the same model, in any run."""
    run: str
    """The identity of the manifest, so that an extension outdates it."""
    summary: dict[str, Any]


def transfer(
    run: StoredRun | str | Path,
    model: Model,
    data: Any = None,
    *,
    device: str | torch.device | None = None,
    allow_low_accuracy: bool = False,
) -> dict[str, Any]:
    """Judge a run's examples on another model, such as a quantised or exported copy. Nothing is searched.

    The figures are also kept in the run's folder, and its report then shows them.

    Args:
        run: A finished run, or its folder.
        model: It must take the same input as the run's model, and have the same classes.
        data: The run's images. By default they are loaded from where the run read them. If they are not at
            hand, only the fooled images are used, since the run has copies of those.
        device: Where to classify; by default, where the model is.
        allow_low_accuracy: Go on even if the model's clean accuracy is near chance.

    Returns:
        The figures, in the form of `Run.summary`. An image counts as fooled if this model gets it right when
        clean, and wrong on one of its examples.

    Raises:
        InputError: If the model's input or classes differ from the run's.
    """
    return transfer_figures(run, model, data, device, allow_low_accuracy).to_dict()


@torch.inference_mode(False)
def transfer_figures(
    run: StoredRun | str | Path,
    model: Model,
    data: Any,
    device: str | torch.device | None,
    allow_low_accuracy: bool,
) -> Summary:
    run = StoredRun(run.path if isinstance(run, StoredRun) else run)
    manifest = run.manifest
    if not run.figures.complete:
        raise InputError(f"{run.path} is not finished. Repeat its command first.")
    sample = next((shard.clean_images for shard in run.shards() if len(shard.example_row)), None)
    if sample is None:
        raise InputError(f"{run.path} holds no examples.")
    _check_input(run, model)
    data = run.load_data() if data is None else data
    if data is not None and not run.was_made_from(data):
        raise InputError(f"These images or labels are not the ones that {run.path} was made from.")
    images = None if data is None else Selection(data, None, 0)

    with prepare(model, unpacked(sample[:PROBE_IMAGES]), manifest.settings.seed, device) as prepared:
        if prepared.classes != manifest.model.classes:
            raise InputError(
                f"The model has {prepared.classes} classes, but the run's has {manifest.model.classes}."
            )
        health = {Code.TRANSFERRED, *(_ABOUT_THE_DATA & set(manifest.health))}
        health |= prepared.health.codes & {Code.RANDOM_OUTPUTS, Code.SEVERAL_OUTPUTS}
        covered = manifest.data
        if images is None:
            health.add(Code.FOOLED_IMAGES_ONLY)
            covered = replace(covered, images=sum(len(shard.clean_images) for shard in run.shards()))
        as_if = replace(
            manifest,
            model=replace(manifest.model, views=None),
            data=covered,
            health=sorted(health),
            details={},
        )
        shards = (shard for shard in run.shards() if images is not None or len(shard.example_row))
        figures = summarise(as_if, (_judged(shard, prepared, images, covered.labelled) for shard in shards))
        key = _key_of(prepared)
    if (
        figures.labelled
        and surely_near_chance(figures.clean, manifest.model.classes)
        and not allow_low_accuracy
    ):
        raise InputError(
            f"The model's clean accuracy is near chance: {figures.clean}. {TABLE[Code.NEAR_CHANCE].remedy} "
            "To go on anyway, pass --allow-low-accuracy."
        )
    record = Transfer(name_of_model(model, with_weights=True), key, manifest.identity, figures.to_dict())
    (run.path / FOLDER).mkdir(exist_ok=True)
    write_atomically(run.path / FOLDER / f"{key}.json", msgspec.json.encode(record))
    return figures


def transfers_of(run: StoredRun) -> list[Transfer]:
    stored = []
    for path in sorted((run.path / FOLDER).glob("*.json")):
        with as_input_error(f"{path} is damaged. Delete it, and repeat that transfer"):
            stored.append(msgspec.json.decode(path.read_bytes(), type=Transfer))
    return [each for each in stored if each.run == run.manifest.identity]


def _key_of(prepared: PreparedModel) -> str:
    """With its scores on a fixed image, since a quantised module packs its weights out of sight."""
    like = prepared.health.probe[:1]
    scores = prepared.judge.scores(torch.linspace(0, 1, like.numel()).view(like.shape).to(like))[0]
    marks = (
        hash_of(prepared.weights),
        prepared.operations(),
        [] if prepared.judge.random else [f"{each:.2g}" for each in scores.tolist()],
    )
    return hashlib.sha256(ascii(marks).encode()).hexdigest()[:16]


def _check_input(run: StoredRun, model: Model) -> None:
    """By what the model declares. One that declares nothing is tried on the images."""
    if not isinstance(model, LoadedModel):
        return
    data, theirs = run.manifest.data, model.preprocessing
    pairs: dict[str, tuple[object, object]] = {
        "size": (theirs.size, tuple(data.shape[1:])),
        "channels": (theirs.channels, data.shape[0]),
    }
    if data.source is not None and theirs != Preprocessing():
        ours = data.source.preprocessing
        pairs["colour order"] = "BGR" if theirs.bgr else "RGB", "BGR" if ours.bgr else "RGB"
        # An exported graph declares its shape, but not how images were brought to it.
        pairs["fit"] = theirs.fit if theirs.size and ours.size and not model.declared else None, ours.fit
        pairs["scale"] = theirs.scale if ours.scale else None, ours.scale
    differences = [
        f"{name} {own}, not {given}" for name, (own, given) in pairs.items() if own not in (None, given)
    ]
    if differences:
        raise InputError(
            f"The model's input differs from the run's: it has {'; '.join(differences)}. An example is "
            "tied to its input, so evaluate this model itself."
        )
    names = model.classes
    if names and data.class_names and names != data.class_names and sorted(names) == sorted(data.class_names):
        raise InputError("The model has the run's classes, but in another order.")


def _judged(shard: Shard, prepared: PreparedModel, images: Selection | None, labelled: bool) -> Shard:
    """As if these examples had been made for this model: those that fail count for no budget."""
    device, judge, size = prepared.device, prepared.judge, prepared.health.classifier.chunks.size
    if images is None:
        rows, clean = shard.example_row.unique(), unpacked(shard.clean_images)
    else:
        rows, clean = torch.arange(len(shard.indices)), images.read(shard.indices.tolist())[0]
    labels, targets = shard.labels[rows], shard.targets[rows]
    verdict = judge.classify_clean(clean.to(device), labels.to(device) if labelled else None)
    clean_predicted, correct = (part.cpu() for part in verdict)
    labels = labels if labelled else clean_predicted.clamp(min=0)
    attacked, example_row = correct & (targets != labels), torch.searchsorted(rows, shard.example_row)

    fools, predicted = torch.zeros_like(example_row, dtype=torch.bool), shard.example_predicted.clone()
    batch = Batch(clean, labels, targets if targets[0] >= 0 else None)
    for examples in filter(len, torch.arange(len(example_row)).split(size)):
        adversarial = shard.rebuild(examples)[1].to(device)
        # The run has checked each against its budgets.
        verdict = judge.decide(batch.select(example_row[examples]).to(device), adversarial, Budget())
        fools[examples], predicted[examples] = (part.cpu() for part in verdict)

    _, attacks, budgets = shard.passes.shape
    no_radius: Tensor = torch.full_like(rows, -1)
    notes = shard.notes.copy()
    notes["findings"] = {}
    return replace(
        shard,
        **{name: blank(name, (len(rows), attacks, budgets)) for name in CELLS},
        indices=shard.indices[rows],
        labels=labels,
        targets=targets,
        clean_predicted=clean_predicted,
        clean_correct=correct,
        attacked=attacked,
        radius=no_radius,
        radius_with_ties=no_radius,
        example_row=example_row,
        example_predicted=predicted,
        example_fits=shard.example_fits & (fools & attacked[example_row]).unsqueeze(1),
        notes=notes,
    )
