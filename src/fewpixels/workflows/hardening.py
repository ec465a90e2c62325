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
from fewpixels.core.budget import Budget, powers_of_two_up_to
from fewpixels.core.errors import whole_number
from fewpixels.core.progress import Bars
from fewpixels.data.selection import Selection
from fewpixels.models.model import Model
from fewpixels.report.page import write_page
from fewpixels.training import distributed
from fewpixels.training.data import TrainingData
from fewpixels.training.hardening.config import HardeningConfig
from fewpixels.training.hardening.fine_tune import check_hardenable, fine_tune, schedule_for
from fewpixels.training.hardening.holdout import check_test_labels, data_for_report, split_holdout
from fewpixels.training.loop import kept_metrics
from fewpixels.training.output import output_path

MAX_ACCURACY_LOST = 0.15
REMEDY = "Try more epochs, a lower learning rate or a smaller k."


@dataclass(frozen=True)
class Hardened:
    """What `fp.harden` returns."""

    model: Model
    """The hardened model, loaded from its file. Its `record` holds the settings and held-out figures."""
    before: Run | None
    """The attack on the original model. None if no report was asked for."""
    after: Run | None
    """The same attack on the hardened model. None if no report was asked for."""
    report: Path | None
    """The HTML page that compares the two runs. None if no report was asked for."""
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
    batch_size: int = 32,
    learning_rate: float | None = None,
    augment: str | None = None,
    test: Any = None,
    report_images: int = 200,
    passes: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    allow_low_accuracy: bool = False,
    progress: bool = True,
) -> Hardened:
    """Fine-tune a copy of a model by sparse adversarial training, and then attack both to compare them.

    Args:
        model: An `nn.Module`, or one from `fp.load_model`. ONNX, TorchScript and exported files are refused.
        data: Labelled training images, in any form that `fp.evaluate` takes. A tenth is held out.
        budget: The changes to withstand.
        out: The model file to write. Repeat the call to resume. The report goes in a folder beside it.
        method: What changes the training images: "scouts" (a few gradient steps, with noise on top),
            "clusters" or "noise" (random changes, with or without groups), any attack, or a generator.
        objective: The loss: "pairing" (adversarial logit pairing), "sat" (cross-entropy alone) or "trades".
        beta: The weight of the loss's second term; 1 for "pairing" and 6 for "trades" by default.
        inner_passes: The method's passes for each training image; 4 for "scouts" and 20 for an attack.
        epochs: Passes over the training images. By default, enough for 60,000 images, but from 3 to 50.
        batch_size: Images in a step.
        learning_rate: The peak rate of AdamW. By default 0.002; 0.01 for a network with batch norm on chips;
            and 0.0002 from 5 million weights on.
        augment: "chips", "photos" or "none", as for `fp.train_classifier`.
        test: Labelled images for the report. By default, the held-out ones that did not choose the epoch.
        report_images: The report attacks at most so many images. 0 skips it.
        passes: What the report's attack, `auto`, may spend on each image. By default it decides for itself.
        limit: Use a sample of so many images of `data`, across all classes.
        seed: Decides the samples, the holdout, the order and all random changes.
        device: Where to train and attack; by default where the model is. "auto" takes a GPU if there is one.
        allow_low_accuracy: Go on even if the model's clean accuracy is near chance.
        progress: Show progress and each epoch's held-out figures on standard error.

    Returns:
        The hardened model, with the runs before and after, their page, and any warnings.
    """
    device = distributed.initialise(device)
    config = HardeningConfig(budget, method, objective, beta, inner_passes)
    check_hardenable(model, Path(out).expanduser())
    path, seed = output_path(out), whole_number("seed", seed, 0)
    count = whole_number("report_images", report_images, 0)
    passes = None if passes is None else whole_number("passes", passes)
    with Bars(progress and distributed.is_main_process()) as bars:
        images = TrainingData(data, limit, seed, bars, model=model)
        validation_rows, spare_rows = split_holdout(images)
        if count:
            report_data = data_for_report(images, spare_rows, test, count, model, bars)
            report_sample = Selection(report_data, count, seed, model)
            if test is not None:
                check_test_labels(model, report_sample, seed, device, allow_low_accuracy)
        schedule = schedule_for(model, images, epochs, batch_size, learning_rate, augment)
        hardened, original_accuracy = fine_tune(
            model, images, validation_rows, config, schedule, path, device, allow_low_accuracy, bars
        )
        warnings = _lost_accuracy_warnings(original_accuracy, hardened)
        if not count or not distributed.is_main_process():
            return Hardened(hardened, None, None, None, _logged(warnings))
        bars.say(f"{path.name} is written. Both models are now attacked for the report.")

    # One search serves every k.
    ks = powers_of_two_up_to(budget.k) if budget.k else []
    budgets = [replace(budget, k=k) for k in ks] or [budget]
    folder = _report_folder(path, hardened.own_hash(), report_sample.scan()[0], passes, str(device))
    options: dict[str, Any] = {"passes": passes, "limit": count, "seed": seed, "device": device}
    before, after = (
        evaluate(network, report_data, budgets, run, allow_low_accuracy=True, progress=progress, **options)
        for network, run in ((model, folder / "before"), (hardened, folder / "after"))
    )
    warnings = _no_gain_warnings(before, after) + warnings
    page = write_page([before, after], folder / "report.html", warnings)
    return Hardened(hardened, before, after, page, _logged(warnings))


def _lost_accuracy_warnings(before: float, hardened: Model) -> list[str]:
    after = kept_metrics(hardened.record or {})["accuracy"]
    if before - after <= MAX_ACCURACY_LOST:
        return []
    return [f"Hardening took clean accuracy on held-out images from {before:.0%} to {after:.0%}. {REMEDY}"]


def _no_gain_warnings(before: Run, after: Run) -> list[str]:
    old, new = (run.figures.worst_case[-1] for run in (before, after))
    assert old.robust and new.robust
    if new.robust.count > old.robust.count or new.robust.count == new.robust.total:
        return []
    outcome = "made the model worse" if new.robust.count < old.robust.count else "did not help"
    return [
        f"Hardening {outcome}: robust accuracy at {new.budget.k_text} went from {old.robust.value:.1%} to "
        f"{new.robust.value:.1%}. Keep the original. {REMEDY}"
    ]


def _logged(warnings: list[str]) -> list[str]:
    for warning in warnings:
        logging.getLogger("fewpixels").warning("fewpixels: %s", warning)
    return warnings


def _report_folder(path: Path, *depends_on: object) -> Path:
    """The first of NAME-report, NAME-report-2 and so on that is new, or was made for this very report."""
    key, name = json.dumps([__version__, *depends_on]), f"{path.name.removesuffix('.safetensors')}-report"
    for number in itertools.count(1):
        folder = path.with_name(name if number == 1 else f"{name}-{number}")
        key_file = folder / ".made-from"
        if not folder.exists():
            folder.mkdir()
            key_file.write_text(key)
        if key_file.is_file() and key_file.read_text() == key:
            break
    return folder
