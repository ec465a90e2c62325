"""`fp.attack`: one attack on images held in memory."""

from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from fewpixels.api.result import Result
from fewpixels.attacks import Attack, check_supported, resolve
from fewpixels.checks.assess import DEFAULT_PASSES, assess
from fewpixels.checks.evidence import Evidence
from fewpixels.classifier.batch_sizes import group_size
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.optimise.recipes import Tuning, optimise, recipes_for
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare
from fewpixels.core.batch import as_classes
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.errors import whole_number
from fewpixels.core.findings import Code
from fewpixels.core.images import as_images, as_tensor, to_uint8
from fewpixels.data.dataset import NO_LABEL
from fewpixels.data.in_memory import Arranger, check_several
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from fewpixels.metrics.rates import Rate, surely_near_chance
from fewpixels.models.model import Model as Loaded
from fewpixels.runs.goals import as_targets, part_of
from fewpixels.runs.pipeline import Pipeline, ShardOutput, announce, health_of
from fewpixels.runs.shard_input import ShardInput


@torch.inference_mode(False)
def attack(
    model: Model,
    images: Any,
    labels: Any,
    budget: Budget,
    method: str | Attack = "auto",
    *,
    passes: int = DEFAULT_PASSES,
    seed: int = 0,
    targets: Any = None,
    region: Any = None,
    minimize: bool = False,
    tuning: Tuning = "auto",
    device: str | torch.device | None = None,
) -> Result:
    """Look for an example within `budget` for each image, and have the judge confirm it.

    Args:
        model: Any callable from float N x C x H x W images in [0, 1] to class scores.
        images: uint8, uint16, or floats in [0, 1], with the channels first, last or absent; or PIL images.
            The result has the channels first.
        labels: A class number per image, or one-hot. None takes the model's own predictions.
        method: A name from `fp.attacks.names()`, or a settings object.
        passes: The most forward plus backward passes that a search may spend on one image.
        targets: The class to reach: one for all, one per image, or "random".
        region: Where changes may fall: bool, H x W or N x 1 x H x W; a mask file; "otsu" or "gabor".
        minimize: Go on after a success, for the sparsest example. `changed` then gives the curve over k.
            With under 60 passes, each power of two up to k gets a search of its own.
        tuning: "auto", "float32", "bfloat16" or "compiled" for the copy that the search runs on, or "off".
        device: Where to work; by default, where the model is. The caller's model is never moved.
    """
    check_budget(budget)
    chosen, passes, seed = resolve(method), whole_number("passes", passes), whole_number("seed", seed, 0)
    given = _as_given(images, labels, model)
    clean = as_images(given).cpu()
    count = len(clean)
    check_supported(chosen, clean.shape[1:], targets is not None)
    regions = None if region is None else as_regions(region, Selection(clean, None, seed), model)
    budgets = _ladder(budget, clean) if minimize else [budget]

    with prepare(model, clean[:PROBE_IMAGES].to(given.device), seed, device) as prepared:
        known = None if labels is None else as_classes(labels, "labels", count, prepared.classes)
        targets = as_targets(targets, count, prepared.classes)
        codes = health_of(prepared, [chosen], None, None if regions is None else regions.identity)
        optimised = optimise(prepared.health, recipes_for(prepared.health, tuning))
        work = Pipeline(
            prepared, optimised, [chosen], budgets, passes, seed, known is not None, sparsest=minimize
        )
        columns: dict[str, Tensor] = {}
        diagnostics: dict[str, Tensor] = {}
        measured = []
        for number, rows in enumerate(
            torch.arange(count).split(group_size(clean[0].numel(), prepared.device))
        ):
            masks = None if regions is None else regions.masks(rows, clean[rows])
            own = torch.full_like(rows, NO_LABEL) if known is None else known[rows]
            done = work.compute(ShardInput(number, rows, clean[rows], own, part_of(targets, rows), masks, []))
            measured.append(done.shard.measured())
            found = _columns(done, clean[rows], budget, given.dtype)
            for whole, part in ((columns, found), (diagnostics, done.diagnostics)):
                for name, values in part.items():
                    if name not in whole:
                        whole[name] = given.new_zeros(count, *values.shape[1:], dtype=values.dtype)
                    whole[name][rows] = values.to(given.device)

    if known is None:
        codes.add(Code.UNLABELLED)
    elif surely_near_chance(Rate(int(columns["clean_correct"].sum()), count), prepared.classes):
        codes.add(Code.NEAR_CHANCE)
    assessment = assess(Evidence(measured, len(budgets), clean[0].numel(), passes, frozenset(codes)))
    announce(assessment)
    goals = columns.pop("targets")
    return Result(
        budget=budget,
        clean=(to_uint8(clean) if given.dtype == torch.uint8 else clean).to(given.device),
        class_names=model.classes if isinstance(model, Loaded) else None,
        targets=None if targets is None else goals,
        labelled=known is not None,
        tuning=str(optimised.recipe),
        assessment=assessment,
        diagnostics=diagnostics,
        **columns,
    )


def _as_given(images: Any, labels: Any, model: Model) -> Tensor:
    """N x C x H x W, in their own type and on their own device."""
    if isinstance(images, list | tuple) and images and isinstance(images[0], Image):
        selection = Selection([(each,) for each in images], None, 0, model)
        return selection.read(range(len(images)))[0]
    given = as_tensor(images, "images")
    check_several(given, labels)
    return Arranger(model).batch(given)


def _ladder(budget: Budget, images: Tensor) -> list[Budget]:
    """The powers of two below k, and k: the points at which a curve over k is assessed."""
    most = budget.most_units(images.shape[1:])
    return [replace(budget, k=k) for k in sorted({most, *(2**power for power in range(most.bit_length()))})]


def _columns(done: ShardOutput, clean: Tensor, budget: Budget, dtype: torch.dtype) -> dict[str, Tensor]:
    """One entry for each image, from its sparsest example."""
    shard, sizes = done.shard, done.shard.changed(budget.unit_type)
    examples = shard.sparsest(sizes)
    rows = (shard.example_row[examples],)
    adversarial = clean.index_put(rows, shard.rebuild(examples)[1])
    changed = torch.zeros_like(shard.labels).index_put(rows, sizes[examples])
    return {
        "adversarial": to_uint8(adversarial) if dtype == torch.uint8 else adversarial,
        "success": changed > 0,
        "clean_correct": shard.clean_correct,
        "attacked": shard.attacked,
        "changed": changed,
        "predicted": shard.clean_predicted.index_put(rows, shard.example_predicted[examples]),
        "passes": done.passes,
        "labels": shard.labels,
        "targets": shard.targets,
    }
