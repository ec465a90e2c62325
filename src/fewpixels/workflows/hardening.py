"""`fp.harden`: fine-tune a model against sparse changes, and then measure it beside the original."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.attacks import Attack
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.files import hash_of
from fewpixels.core.progress import Bars
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.models.model import Model
from fewpixels.report.page import write_report
from fewpixels.runs.attack import DEFAULT_PASSES
from fewpixels.runs.evaluate import evaluate
from fewpixels.runs.run import Run
from fewpixels.training import team
from fewpixels.training.examples import Examples
from fewpixels.training.hardening import BATCH_SIZE, MOST_CHECKED, check_hardenable, fine_tune
from fewpixels.training.output import output_path
from fewpixels.training.regimen import Regimen

REPORT_IMAGES = 200


@dataclass(frozen=True)
class Hardened:
    model: Model
    before: Run | None
    after: Run | None
    report: Path | None
    """None, like the two runs, if no report was asked for."""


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
    device = team.join(device)
    regimen = Regimen(budget, method, objective, beta, inner_passes)
    check_hardenable(model, Path(out).expanduser())
    path, seed = output_path(out), whole_number("seed", seed, 0)
    count, passes = whole_number("report_images", report_images, 0), whole_number("passes", passes)
    with Bars(progress and team.leads()) as bars:
        examples = Examples(data, limit, seed, bars)
        checked, spare = _divided(examples, seed, test is None)
        shown = _report_data(examples, spare, test, count, seed, bars) if count else None
        hardened = fine_tune(
            model, examples, checked, path, regimen, bars, epochs=epochs, batch_size=batch_size,
            learning_rate=learning_rate, augment=augment, seed=seed, device=device,
            allow_low_accuracy=allow_low_accuracy,
        )  # fmt: skip
    if shown is None or not team.leads():
        return Hardened(hardened, None, None, None)
    # The smaller k cost little, since one search serves them all.
    ks = {budget.k} if budget.k is None else {budget.k, *(2**power for power in range(budget.k.bit_length()))}
    folder = path.with_name(f"{path.stem}-report")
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
    return Hardened(hardened, before, after, write_report(before, after, out=folder / "report.html"))


def _divided(examples: Examples, seed: int, share: bool) -> tuple[Tensor, Tensor]:
    """Held-out rows that choose the epoch, and others for the report, which that choice would flatter."""
    held = examples.split(seed)[1]
    most = min(MOST_CHECKED, -(-len(held) // 2) if share else len(held))
    checked = held[sample_across_classes(examples.labels[held], most, seed)]
    return checked, held[~torch.isin(held, checked)]


def _report_data(examples: Examples, spare: Tensor, test: Any, count: int, seed: int, bars: Bars) -> Any:
    """Read now, so that a fault in it shows before the training."""
    if test is None:
        if not len(spare):
            raise InputError("There are too few images to keep some for the report. Give test images.")
        return _subset(examples.selection, examples.selection.indices[spare].tolist())
    unseen = Selection(test, count, seed)
    if unseen.scan()[1] is None or unseen.shape != examples.shape:
        raise InputError(
            f"The test images must be labelled, and of the training images' shape {examples.shape}."
        )
    cpu = torch.device("cpu")
    trained_on = {
        hash_of([image])
        for batch in examples.batches(torch.arange(len(examples)), cpu)
        for image in batch.images
    }
    fresh = [
        row
        for row in unseen.indices.tolist()
        if hash_of([unseen.read([row])[0][0].float()]) not in trained_on
    ]
    if not fresh:
        raise InputError("Every test image is also a training image, so they cannot serve as a test.")
    if len(fresh) == len(unseen):
        return test
    bars.say(f"The report leaves out {len(unseen) - len(fresh)} test images that are also training images.")
    return _subset(unseen, fresh)


def _subset(images: Selection, rows: list[int]) -> Any:
    return images.read(rows) if images.files is None else images.files.select(rows)
