"""What to do after a run. `core.commands` builds the commands, and this chooses among them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewpixels.core import commands
from fewpixels.core.budget import Budget, powers_of_two_up_to
from fewpixels.core.commands import Command, Images
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Assessment, Trust
from fewpixels.data.readers.dispatch import splits_in
from fewpixels.report.answer import FEW_IMAGES
from fewpixels.runs.analysis.gate import why_it_fails
from fewpixels.runs.analysis.summary import WORST_CASE
from fewpixels.runs.paths import from_any_folder
from fewpixels.runs.run import StoredRun

# If under half of the images fell, k up to so many times as large is suggested; and a sample so many times.
LARGER_K, LARGER_SAMPLE = 4, 5
# With no gate, a remedy is suggested from this success rate on.
WEAK = 0.1
# A certified model is suggested for so many pixels at most, and for one in so many of an image's.
MOST_CERTIFIED, PIXELS_FOR_EACH = 32, 64
_SPLIT_NAMES = {"train": r"train(?:ing)?", "test": r"test(?:ing)?|val(?:id(?:ation)?)?"}


@dataclass(frozen=True)
class Step:
    purpose: str
    lines: Sequence[Command | str]
    """Commands to paste in turn, or else a line of Python."""


def next_steps(run: StoredRun, typed: Command | None = None) -> list[Step]:
    """`typed` is the run's command with the options that it does not record, such as --fail-under."""
    summary, command = run.figures, typed or run.command
    if not summary.complete:
        return (
            [Step("To finish the run", [commands.repeat(command, run.folder_to_extend)])] if command else []
        )
    if summary.assessment.trust is not Trust.SOUND:
        return settling(summary.assessment, command, run.folder_to_extend)
    steps = [*(_extensions(run, command) if command else []), *_remedies(run, command)]
    if summary.weakest.success.count:
        steps.append(Step("To export the examples", [commands.export(from_any_folder(run.path.resolve()))]))
    return steps


def settling(assessment: Assessment, command: Command | None = None, folder: str = "") -> list[Step]:
    """Nothing, if the model or the budget has to be mended first."""
    if (rerun := assessment.rerun) is None:
        return []
    python = f"passes={rerun.passes}" + (", tuning='off'" if rerun.untuned else "")
    if command is None:
        return [Step("To settle the figures, repeat the call with 'auto' among its attacks, and", [python])]
    return [Step("To settle the figures", [commands.settle(command, rerun, folder)])]


def hardening_in_python(budget: Budget) -> Step:
    call = f"fp.harden(model, training_data, fp.{budget!r}, 'hardened.safetensors')"
    return Step("To harden the model", [call])


def images_beside(path: str, split: str | None, wanted: str) -> Images | None:
    """The "train" or "test" images that go with those at `path`. They are never those same images."""
    place = Path(path).expanduser()
    with suppress(InputError, OSError):
        splits = splits_in(place)
        # Raw chips are split by their headers, and only if that is asked for.
        if split != wanted and (wanted in splits or (split and not splits)):
            return Images(path, wanted)
        (given,) = (pattern for name, pattern in _SPLIT_NAMES.items() if name != wanted)
        before, *after = re.split(rf"(?<![a-z])(?:{given})(?![a-z])", place.name.lower())
        if len(after) == 1:
            pattern = f"{re.escape(before)}(?:{_SPLIT_NAMES[wanted]}){re.escape(after[0])}"
            for sibling in sorted(place.parent.iterdir()):
                if re.fullmatch(pattern, sibling.name.lower()):
                    return Images(from_any_folder(sibling))
    return None


def _extensions(run: StoredRun, command: Command) -> list[Step]:
    summary, settings, steps = run.figures, run.manifest.settings, []
    ks = sorted({budget.k or 0 for budget in settings.budgets})
    most = min(LARGER_K * ks[-1], summary.unit.per_image(run.manifest.data.shape))
    median = summary.fewest[WORST_CASE].median
    if summary.searched and summary.attacked and ks[0]:
        # A search leaves an image once it is within the smallest k.
        larger = [k for k in powers_of_two_up_to(most) if k > ks[-1] and median is None]
        smaller = [k for k in powers_of_two_up_to(ks[0]) if k < ks[0] and median and median <= ks[0]]
        if larger or smaller:
            wider = commands.repeat(
                command, run.folder_to_extend, k=",".join(map(str, smaller + ks + larger))
            )
            steps.append(Step(f"To see how {'many' if larger else 'few'} it takes", [wider]))
    if settings.limit is not None and settings.limit < FEW_IMAGES:
        limit = max(FEW_IMAGES, LARGER_SAMPLE * settings.limit)
        steps.append(
            Step("To narrow the intervals", [commands.repeat(command, run.folder_to_extend, limit=limit)])
        )
    return steps[:1]


def _remedies(run: StoredRun, command: Command | None) -> list[Step]:
    summary, model = run.figures, run.manifest.model
    if not summary.labelled or summary.targeted or not summary.weakest.success.count or model.views:
        return []
    # A gate needs every budget. Otherwise it is enough to aim at the one by which the images fall.
    if demand := command and command.value("--fail-under"):
        is_weak, budget = why_it_fails(run, float(demand)) is not None, summary.widest
    else:
        is_weak, budget = (summary.weakest.success.value or 0) >= WEAK, summary.telling.budget
    if not is_weak or budget.k is None:
        return []
    if command is None:
        return [hardening_in_python(budget)]
    training = images_beside(command.arguments[1], command.value("--split"), "train")
    hint = "" if training else f", with your training images for {commands.UNKNOWN_TRAINING.path}"
    training, folder, steps = training or commands.UNKNOWN_TRAINING, from_any_folder(run.path.resolve()), []
    if _can_be_hardened(run):
        lines = commands.harden(command, training, budget.k, budget.eps_text, f"{folder}-hardened")
        steps.append(Step(f"To harden the model and measure it again{hint}", lines))
    _, height, width = run.manifest.data.shape
    if budget.k * budget.unit_type.area <= min(MOST_CERTIFIED, height * width // PIXELS_FOR_EACH):
        lines = commands.train_certified(command, training, budget.k, f"{folder}-certified")
        steps.append(Step(f"To train a model that can be proved robust{hint}", lines))
    return steps


def _can_be_hardened(run: StoredRun) -> bool:
    """Not an exported graph, nor any other file that needs --trust, since TorchScript hides among those."""
    source = run.manifest.model.source
    if source is None or "onnxruntime" in run.manifest.versions:
        return False
    return not (source.trusted and Path(source.spec).suffix.lower() in (".pt", ".pt2", ".pth", ".ts", ".jit"))
