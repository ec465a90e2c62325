"""`fp.attack`: one attack on images held in memory."""

from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from fewpixels.api.result import Result
from fewpixels.attacks import Attack, check_supported, resolve
from fewpixels.checks.assess import assess
from fewpixels.checks.certificate import certifier_if_any
from fewpixels.checks.evidence import Evidence
from fewpixels.classifier.batch_sizes import group_size
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.optimise.recipes import Tuning, optimise, recipes_for
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare
from fewpixels.core.batch import as_classes
from fewpixels.core.budget import Budget, check_budget, check_fit, powers_of_two_up_to
from fewpixels.core.errors import whole_number
from fewpixels.core.findings import Code
from fewpixels.core.images import as_images, as_tensor, to_uint8
from fewpixels.data.dataset import NO_LABEL
from fewpixels.data.in_memory import Arranger, check_several
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from fewpixels.metrics.rates import Rate, surely_near_chance
from fewpixels.models.model import Model as LoadedModel
from fewpixels.runs.pipeline import Pipeline, announce, details_before_search, findings_before_search
from fewpixels.runs.shard_input import ShardInput, as_targets, part_of
from fewpixels.runs.store.shard import Shard


@torch.inference_mode(False)
def attack(
    model: Model,
    images: Any,
    labels: Any,
    budget: Budget,
    method: str | Attack = "auto",
    *,
    passes: int | None = None,
    seed: int = 0,
    targets: Any = None,
    region: Any = None,
    minimize: bool = False,
    tuning: Tuning = "auto",
    device: str | torch.device | None = None,
) -> Result:
    """Look for an example within `budget` for each image, and have the judge confirm it.

    The images, and the examples, are all held in memory. For a data set, use `fp.evaluate`.

    Args:
        model: Any callable from float N x C x H x W images in [0, 1] to class scores.
        images: uint8, uint16, or floats in [0, 1], with the channels first, last or absent; or PIL images.
            The result has the channels first.
        labels: A class number per image, or one-hot. None takes the model's own predictions.
        budget: What an example may change.
        method: As `fp.attacks.resolve` takes it: "saif", "saif:steps=50" or an attack object.
        passes: The most forward plus backward passes that a search may spend on one image. By default
            `auto` decides for itself: it stops on a hopeless image, and goes on for longer with a promising
            one. Other attacks get 2,000, but for `sparse-autoattack`.
        seed: For the search, and for random targets.
        targets: The class to reach: one for all, one per image, or "random". By default any wrong class
            counts.
        region: Where changes may fall: a bool array of H x W or N x 1 x H x W, a mask file, or "otsu" or
            "gabor" to segment each image.
        minimize: Go on after a success, for the sparsest example. `changed` then gives the curve over k.
            With under 60 passes, each power of two up to k gets a search of its own.
        tuning: How the model is optimised for the search: "auto", "float32", "bfloat16", "compiled" or
            "off". Examples are always judged on the original.
        device: Where to work; by default, where the model is. The caller's model is never moved.

    Returns:
        The examples, on the device of `images`, with the figures and how far they can be trusted.

    Raises:
        InputError: If an argument cannot be used.
    """
    # Check all that can be checked without running the model.
    check_budget(budget)
    method, seed = resolve(method), whole_number("seed", seed, 0)
    passes = None if passes is None else whole_number("passes", passes)
    given = channels_first(images, labels, model)
    clean = as_images(given).cpu()
    count, values_per_image, labelled = len(clean), clean[0].numel(), labels is not None
    check_fit([budget], clean.shape[1:])
    check_supported(method, budget, clean.shape[1:], targets is not None)
    regions = None if region is None else as_regions(region, Selection(clean, None, seed), model)
    ks = powers_of_two_up_to(budget.most_units(clean.shape[1:])) if minimize else [budget.k]
    budgets = [replace(budget, k=k) for k in ks]

    with prepare(model, clean[:PROBE_IMAGES].to(given.device), seed, device) as prepared:
        # Check the labels and the model, and optimise the model for the search.
        if labelled:
            labels = as_classes(labels, "labels", count, prepared.classes)
        else:
            labels = torch.full((count,), NO_LABEL)
        targets = as_targets(targets, count, prepared.classes)
        details = details_before_search(
            prepared, [method], [budget], None, regions.identity if regions else None
        )
        health = findings_before_search(prepared, [method], None) | set(details)
        optimised = optimise(prepared.health, recipes_for(prepared.health, tuning))
        certifier = certifier_if_any(prepared)
        pipeline = Pipeline(
            prepared,
            optimised,
            [method],
            budgets,
            passes,
            seed,
            labelled,
            certifier,
            minimize=minimize,
            keeps_diagnostics=True,
        )

        # Attack the images shard by shard, as `evaluate` does.
        columns: dict[str, Tensor] = {}
        diagnostics: dict[str, Tensor] = {}
        measured = []
        shard_size = group_size(values_per_image, prepared.device)
        for number, rows in enumerate(torch.arange(count).split(shard_size)):
            masks = None if regions is None else regions.masks(rows, clean[rows])
            output = pipeline.compute(
                ShardInput(number, rows, clean[rows], labels[rows], part_of(targets, rows), masks, [])
            )
            measured.append(output.shard.measured(budgets))
            _write_rows(columns, rows, _result_columns(output.shard, clean[rows], budget, given.dtype), given)
            _write_rows(diagnostics, rows, output.diagnostics, given)

    # Say how far the figures can be trusted.
    if not labelled:
        health.add(Code.UNLABELLED)
    elif surely_near_chance(Rate(int(columns["clean_correct"].sum()), count), prepared.classes):
        health.add(Code.NEAR_CHANCE)
    evidence = Evidence(measured, len(budgets), values_per_image, passes, frozenset(health), details=details)
    assessment = assess(evidence)
    announce(assessment)

    target_classes, radius = columns.pop("targets"), columns.pop("radius")
    return Result(
        budget=budget,
        clean=(to_uint8(clean) if given.dtype == torch.uint8 else clean).to(given.device),
        class_names=model.classes if isinstance(model, LoadedModel) else None,
        targets=None if targets is None else target_classes,
        radius=None if certifier is None else radius,
        labelled=labelled,
        tuning=str(optimised.recipe),
        assessment=assessment,
        diagnostics=diagnostics,
        confined=regions is not None,
        minimised=minimize,
        squares=columns.pop("squares", None),
        **columns,
    )


def channels_first(images: Any, labels: Any, model: Model) -> Tensor:
    """N x C x H x W, in their own type and on their own device."""
    if isinstance(images, list | tuple) and images and isinstance(images[0], Image):
        selection = Selection([(image,) for image in images], None, 0, model)
        return selection.read(range(len(images)))[0]
    given = as_tensor(images, "images")
    check_several(given, labels)
    return Arranger(model).batch(given)


def _result_columns(shard: Shard, clean: Tensor, budget: Budget, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors of a `Result` for one shard. A fooled image is described by its sparsest example."""
    sizes = shard.changed(budget.unit_type)
    examples = shard.sparsest(sizes)
    fooled_rows = (shard.example_row[examples],)
    adversarial = clean.index_put(fooled_rows, shard.rebuild(examples)[1])
    changed = torch.zeros_like(shard.labels).index_put(fooled_rows, sizes[examples])
    squares = torch.zeros_like(clean[:, 0], dtype=torch.bool).index_put(fooled_rows, shard.squares(examples))
    return ({"squares": squares} if budget.unit_type.is_patch else {}) | {
        "adversarial": to_uint8(adversarial) if dtype == torch.uint8 else adversarial,
        "success": changed > 0,
        "clean_correct": shard.clean_correct,
        "attacked": shard.attacked,
        "changed": changed,
        "predicted": shard.clean_predicted.index_put(fooled_rows, shard.example_predicted[examples]),
        "passes": shard.total_passes,
        "labels": shard.labels,
        "targets": shard.targets,
        "radius": shard.radius,
    }


def _write_rows(
    columns: dict[str, Tensor], rows: Tensor, of_shard: dict[str, Tensor], images: Tensor
) -> None:
    """A new column starts as zeros, with a row for each of `images` and on their device."""
    for name, values in of_shard.items():
        if name not in columns:
            columns[name] = images.new_zeros(len(images), *values.shape[1:], dtype=values.dtype)
        columns[name][rows] = values.to(images.device)
