"""`fp.attack`: one attack on images held in memory."""

import logging
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fewpixels.attacks import Attack, Trained, check_supported, fallback_for, is_baseline, name_of, resolve
from fewpixels.core.batch import as_classes
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.errors import whole_number
from fewpixels.core.findings import Code, Finding, listed, notable
from fewpixels.core.images import as_images, as_tensor, to_uint8
from fewpixels.core.result import Result
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from fewpixels.engine.engine import prepared
from fewpixels.engine.outputs import Model
from fewpixels.engine.sizes import group_size
from fewpixels.engine.tuning import Tuning, recipes_for, tune
from fewpixels.metrics.rates import Rate, surely_near_chance
from fewpixels.models.model import Model as Loaded
from fewpixels.runs.goals import as_targets, part_of, start

DEFAULT_PASSES = 2000

logger = logging.getLogger("fewpixels")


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
        images: uint8, uint16, or floats in [0, 1].
        labels: A class number per image. None takes the model's own predictions.
        method: A name from `fp.attacks.names()`, or a settings object.
        passes: The most forward plus backward passes that the search may spend on one image.
        targets: The class to reach: one for all, one per image, or "random".
        region: Where changes may fall: bool, H x W or N x 1 x H x W; a mask file; "otsu" or "gabor".
        minimize: Go on after a success, for the sparsest example. `changed` then gives the curve over k.
        tuning: "auto", "float32", "bfloat16" or "compiled" for the copy that the search runs on, or "off".
        device: Where to work; by default, where the model is. The caller's model is never moved.
    """
    check_budget(budget)
    chosen, passes, seed = resolve(method), whole_number("passes", passes), whole_number("seed", seed, 0)
    given = as_tensor(images, "images")
    clean = as_images(given)
    count = len(clean)
    check_supported(chosen, clean.shape[1:], targets is not None)
    regions = None if region is None else as_regions(region, Selection(clean, None, seed), model)

    with prepared(model, clean, seed, device) as engine:
        labels = None if labels is None else as_classes(labels, "labels", count, engine.classes)
        targets = as_targets(targets, count, engine.classes)
        tuned = tune(engine.health, recipes_for(engine.health, tuning))
        size = group_size(clean[0].numel(), engine.device)
        columns: dict[str, Tensor] = {}
        diagnostics: dict[str, Tensor] = {}
        flagged: Counter[Code] = Counter()
        gains: dict[Code, Tensor] = {}
        ks = _ladder(budget.k or clean[0].numel()) if minimize else [budget.k]
        for first in range(0, count, size):
            rows = slice(first, first + size)
            masks = None if regions is None else regions.masks(torch.arange(count)[rows], clean[rows])
            begun = start(engine, clean[rows], part_of(labels, rows), part_of(targets, rows), masks, seed)
            ledger = engine.search(
                tuned, begun.batch, begun.attacked, budget, chosen,
                fallback=fallback_for(chosen), passes=passes, seed=seed, down_to=1 if minimize else None,
            )  # fmt: skip
            ledger.flags[Code.NAN_OUTPUTS] |= begun.predicted < 0
            flagged.update({code: int(flags.sum()) for code, flags in ledger.flags.items()})
            gains |= {code: gains.get(code, 0) + counts for code, counts in ledger.gains(ks).items()}
            found = {
                "adversarial": to_uint8(ledger.examples) if given.dtype == torch.uint8 else ledger.examples,
                "success": ledger.found,
                "clean_correct": begun.correct,
                "attacked": begun.attacked,
                "changed": ledger.changed,
                "predicted": torch.where(ledger.found, ledger.predicted, begun.predicted),
                "passes": ledger.passes,
                "labels": begun.batch.labels,
                "goals": begun.batch.goal_classes,
            }
            for whole, part in ((columns, found), (diagnostics, ledger.diagnostics)):
                for name, values in part.items():
                    if name not in whole:
                        whole[name] = given.new_zeros(count, *values.shape[1:], dtype=values.dtype)
                    whole[name][rows] = values.to(given.device)

    codes = engine.health.codes | ({Code.GENERATOR_ONLY} if isinstance(chosen, Trained) else set())
    flagged.update(notable(gains, int(columns["attacked"].sum())))
    if is_baseline(name_of(chosen)) and Code.GENERATOR_ONLY not in codes:
        flagged[Code.BASELINE_ONLY] = int((columns["attacked"] & ~columns["success"]).sum())
    if labels is None:
        codes.add(Code.UNLABELLED)
    elif surely_near_chance(Rate(int(columns["clean_correct"].sum()), count), engine.classes):
        codes.add(Code.NEAR_CHANCE)
    goals = columns.pop("goals")
    return Result(
        budget=budget,
        clean=(to_uint8(clean) if given.dtype == torch.uint8 else clean).to(given.device),
        class_names=model.classes if isinstance(model, Loaded) else None,
        targets=None if targets is None else goals,
        labelled=labels is not None,
        tuning=str(tuned.recipe),
        findings=announced(listed(codes, flagged)),
        diagnostics=diagnostics,
        **columns,
    )


def _ladder(most: int) -> list[int | None]:
    """The points of a curve over k at which late gains are counted."""
    return [*(2**power for power in range(most.bit_length())), most]


def announced(findings: list[Finding]) -> list[Finding]:
    """Log what could not be mended, so that it shows even if nobody reads the result's warnings."""
    for finding in findings:
        if not finding.mended:
            logger.warning("fewpixels: %s", finding)
    return findings
