"""`fp.harden`: fine-tune a model against sparse changes, and then measure it beside the original."""

import itertools
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fewpixels import __version__
from fewpixels.api.evaluate import evaluate
from fewpixels.api.run import Run
from fewpixels.attacks import Attack
from fewpixels.checks.assess import DEFAULT_PASSES
from fewpixels.core.budget import Budget
from fewpixels.core.errors import whole_number
from fewpixels.core.progress import Bars
from fewpixels.data.selection import Selection
from fewpixels.models.model import Model
from fewpixels.report.page import write_page
from fewpixels.training import distributed
from fewpixels.training.examples import Examples
from fewpixels.training.hardening.config import HardeningConfig
from fewpixels.training.hardening.fine_tune import BATCH_SIZE, WHAT_TO_TRY, check_hardenable, fine_tune
from fewpixels.training.hardening.holdout import check_test_labels, divided, report_images_from
from fewpixels.training.output import output_path

REPORT_IMAGES = 200


@dataclass(frozen=True)
class Hardened:
    model: Model
    before: Run | None
    after: Run | None
    report: Path | None
    """None, like the two runs, if no report was asked for."""
    warnings: list[str]
    """Where hardening did harm, or no good. Each run has warnings of its own."""


@torch.inference_mode(False)
def harden(
    model: nn.Module,
    data: Any,
    budget: Budget,
    out: str | Path,
    *,
    method: str | Attack = "scouts",
    objective: str = "pairing",
    beta: float | None = None,
    inner_passes: int | None = None,
    epochs: int | None = None,
    batch_size: int = BATCH_SIZE,
    learning_rate: float | None = None,
    augment: str | None = None,
    test: Any = None,
    report_images: int = REPORT_IMAGES,
    passes: int = DEFAULT_PASSES,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    allow_low_accuracy: bool = False,
    progress: bool = True,
) -> Hardened:
    """Train a copy of `model` to withstand `budget`, and write it to `out`. Repeat the call to resume.

    Args:
        method: What changes the training images: "scouts", "clusters", "noise", any attack or a generator.
        objective: "pairing", "sat" or "trades". `beta` weighs the second term of the first and the last.
        inner_passes: The method's passes for each training image.
        test: Images for the report. By default, half of the held-out tenth of `data`.
        report_images: At most so many; 0 for no report.
        passes: For the report's attack.
    """
    device = distributed.join(device)
    regimen = HardeningConfig(budget, method, objective, beta, inner_passes)
    check_hardenable(model, Path(out).expanduser())
    path, seed = output_path(out), whole_number("seed", seed, 0)
    count, passes = whole_number("report_images", report_images, 0), whole_number("passes", passes)
    with Bars(progress and distributed.leads()) as bars:
        examples = Examples(data, limit, seed, bars, model=model)
        checked, spare = divided(examples, seed)
        shown = report_images_from(examples, spare, test, count, seed, bars, model) if count else None
        if shown is not None and test is not None:
            check_test_labels(model, shown, count, seed, device, allow_low_accuracy)
        hardened, warnings = fine_tune(
            model, examples, checked, path, regimen, bars, epochs=epochs, batch_size=batch_size,
            learning_rate=learning_rate, augment=augment, seed=seed, device=device,
            allow_low_accuracy=allow_low_accuracy,
        )  # fmt: skip
        if shown is None or not distributed.leads():
            return _announced(Hardened(hardened, None, None, None, warnings))
        bars.say(f"{path.name} is written. Both models are now attacked for the report.")
    # One search serves every k.
    ks = {budget.k} if budget.k is None else {budget.k, *(2**power for power in range(budget.k.bit_length()))}
    folder = _report_folder(
        path, hardened.own_hash(), Selection(shown, count, seed, model).scan()[0], passes, str(device)
    )
    before, after = (
        evaluate(
            each,
            shown,
            [replace(budget, k=k) for k in ks],
            folder / name,
            passes=passes,
            limit=count,
            seed=seed,
            device=device,
            allow_low_accuracy=True,
            progress=progress,
        )
        for name, each in (("before", model), ("after", hardened))
    )
    warnings = _no_gain(before, after) + warnings
    page = write_page([before, after], folder / "report.html", warnings)
    return _announced(Hardened(hardened, before, after, page, warnings))


def _no_gain(before: Run, after: Run) -> list[str]:
    old, new = (run.figures.worst_case[-1] for run in (before, after))
    assert old.robust and new.robust
    if new.robust.count > old.robust.count or new.robust.count == new.robust.total:
        return []
    outcome = "made the model worse" if new.robust.count < old.robust.count else "did not help"
    return [
        f"Hardening {outcome}: robust accuracy at {new.budget.k_text} went from {old.robust.value:.1%} to "
        f"{new.robust.value:.1%}. Keep the original. {WHAT_TO_TRY}"
    ]


def _announced(done: Hardened) -> Hardened:
    for warning in done.warnings:
        logging.getLogger("fewpixels").warning("fewpixels: %s", warning)
    return done


def _report_folder(path: Path, *depends_on: object) -> Path:
    """The first that is new, or was begun for this very report."""
    key, name = json.dumps([__version__, *depends_on]), f"{path.name.removesuffix('.safetensors')}-report"
    for number in itertools.count(1):
        folder = path.with_name(name if number == 1 else f"{name}-{number}")
        mark = folder / ".made-from"
        if not folder.exists():
            folder.mkdir()
            mark.write_text(key)
        if mark.is_file() and mark.read_text() == key:
            break
    return folder
