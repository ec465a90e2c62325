"""The FSAA paper's tables and pictures, from whatever runs a folder holds."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from fewpixels.attacks import label
from fewpixels.core.units import PIXEL
from fewpixels.metrics.rates import Mean
from fewpixels.report.papers.comparison import Cell, Comparison, Measurement
from fewpixels.report.papers.figures import confusion_figure, example_figure
from fewpixels.report.tables import headline_rate
from fewpixels.runs.run import StoredRun
from fewpixels.workflows.papers.folder import Results, StudyFolder, findings_note
from fewpixels.workflows.papers.fsaa import published as paper
from fewpixels.workflows.papers.fsaa.protocols import CHIP_COUNTS, FSAAProtocol, attack_name, timing_name

# Each method, and the title of its row.
METHODS = {method: label(method) for method in (*paper.BASELINES, "fsaa")}
ABLATIONS = {"no-amplitude": "no amplitude loss", "no-sparsity": "no sparsity loss", "fsaa": "fsaa"}

Measure = Callable[[StudyFolder, str, str], Measurement | None]
"""Our figure for a classifier and a method, or None if that job is not finished."""


@dataclass(frozen=True)
class Metric:
    """Something that the paper reports for each classifier and method."""

    measure: Measure
    published: Mapping[str, tuple[float, ...]]
    format_spec: str

    def cell(self, folder: StudyFolder, model: str, method: str, place: tuple[str, str, str]) -> Cell:
        by_model = dict(zip(paper.MODELS, self.published.get(method, ()), strict=False))
        return Cell(*place, self.measure(folder, model, method), by_model.get(model), self.format_spec)

    def grid(self, folder: StudyFolder, block: str = "Method", rows: dict[str, str] = METHODS) -> list[Cell]:
        """A row for each method, and a column for each classifier."""
        return [
            self.cell(folder, model, method, (block, row, column))
            for (method, row), (model, column) in product(rows.items(), paper.MODELS.items())
        ]


def _of_attack_run(measure_run: Callable[[StoredRun], Measurement]) -> Measure:
    def measure(folder: StudyFolder, model: str, method: str) -> Measurement | None:
        run = folder.finished_run(attack_name(model, method))
        return measure_run(run) if run else None

    return measure


def _clean_accuracy(run: StoredRun) -> Measurement:
    return Measurement.percent(run.figures.clean)


def _robust_accuracy(run: StoredRun) -> Measurement:
    return Measurement.percent(headline_rate(run.figures.rows[0]))


def _ssim(run: StoredRun, windowed: bool = False) -> Measurement:
    global_ssim, windowed_ssim = torch.cat([shard.example_ssim for shard in run.shards()]).T.tolist()
    return Measurement.mean(Mean.of(windowed_ssim if windowed else global_ssim))


def _percent_changed(run: StoredRun) -> Measurement:
    changed = torch.cat([shard.example_pixels for shard in run.shards()])
    return Measurement.mean(Mean.of((changed / PIXEL.per_image(run.manifest.data.shape)).tolist()), scale=100)


def _seconds(folder: StudyFolder, model: str, method: str) -> Measurement | None:
    if method in paper.BASELINES:
        run = folder.finished_run(timing_name(model, method))
        return Measurement(run.figures.rows[0].seconds, images=run.figures.attacked) if run else None
    timing = folder.read_measure(timing_name(model, method))
    return Measurement(timing["seconds"], images=timing["images"]) if timing else None


def _speed_up(folder: StudyFolder, model: str, method: str) -> Measurement | None:
    """Over the fastest baseline, once all are timed. The paper claims 30 or more."""
    seconds = {}
    for name in METHODS:
        timing = _seconds(folder, model, name)
        if timing is None or not timing.value:
            return None
        seconds[name] = timing.value
    return Measurement(min(seconds[name] for name in paper.BASELINES) / seconds[method])


CLEAN_ACCURACY = Metric(_of_attack_run(_clean_accuracy), {"fsaa": paper.CLEAN_ACCURACY}, ".1f")
ACCURACY = Metric(_of_attack_run(_robust_accuracy), paper.ACCURACY, ".1f")
GLOBAL_SSIM = Metric(_of_attack_run(_ssim), paper.SSIM, ".4f")
WINDOWED_SSIM = Metric(_of_attack_run(partial(_ssim, windowed=True)), {}, ".4f")
PERCENT_CHANGED = Metric(_of_attack_run(_percent_changed), paper.PERCENT_CHANGED, ".3f")
SECONDS = Metric(_seconds, paper.SECONDS, ".4f")
SPEED_UP = Metric(_speed_up, {"fsaa": paper.SPEED_UP}, ".0f")


def results(folder: StudyFolder, protocol: FSAAProtocol) -> Results:
    accuracy = CLEAN_ACCURACY.grid(folder, rows={"fsaa": "clean"}) + ACCURACY.grid(folder)
    ssim = GLOBAL_SSIM.grid(folder, "Global") + WINDOWED_SSIM.grid(folder, "Windowed")
    seconds = SECONDS.grid(folder) + SPEED_UP.grid(folder, rows={"fsaa": "fastest baseline over fsaa"})
    over_fooled = "Means over the fooled chips."
    timing_note = (
        f"On one batch of up to {protocol.timed_images} chips. FSAA's is the generator alone. "
        "A baseline's includes the judge. The published times are from an RTX 3080 Laptop GPU."
    )
    tables = [
        Comparison(2, "chips in each class", _chip_counts(folder)),
        Comparison(3, "accuracy under attack, in percent", accuracy, _accuracy_notes(folder)),
        Comparison(4, "SSIM", ssim, [over_fooled]),
        Comparison(5, "pixels changed, in percent", PERCENT_CHANGED.grid(folder), [over_fooled]),
        Comparison(6, "seconds for each chip", seconds, [timing_note]),
        Comparison(7, "ablation", _ablation(folder), [over_fooled]),
    ]
    by_model = {title: attack_name(model, "fsaa") for model, title in paper.MODELS.items()}
    by_method = {title: attack_name("shufflenet", method) for method, title in METHODS.items()}
    pictures = {
        "figure-4": confusion_figure(folder.finished_runs(by_model)),
        "figure-5": example_figure("Examples against ShuffleNet", folder.finished_runs(by_method)),
    }
    return Results(f"The FSAA paper's tables: {protocol.name} protocol", tables, pictures)


def _accuracy_notes(folder: StudyFolder) -> list[str]:
    notes = [
        "Out of all chips; one that is wrong when clean stays wrong. FSAA may change 7 pixels, "
        "and the baselines any number. A reconstruction is our algorithm, not its authors'."
    ]
    runs: list[tuple[str, StoredRun]] = []
    for model, (method, title) in product(paper.MODELS, METHODS.items()):
        runs += folder.finished_runs({title: attack_name(model, method)}).items()
    if runs:
        sizes = ", ".join(
            f"{title} {run.figures.clean.total:,} and {run.manifest.settings.passes:,}"
            for title, run in dict(runs).items()
        )
        notes.append(f"Chips and pass limits: {sizes}.")
    return notes + findings_note(runs)


def _ablation(folder: StudyFolder) -> list[Cell]:
    columns = {
        "Global SSIM": GLOBAL_SSIM,
        "Pixels changed, %": PERCENT_CHANGED,
        "Seconds": SECONDS,
        "Accuracy under attack, %": ACCURACY,
    }
    return [
        metric.cell(folder, model, variant, ("Classifier and loss", f"{title}, {loss}", column))
        for (model, title), (variant, loss) in product(paper.MODELS.items(), ABLATIONS.items())
        for column, metric in columns.items()
    ]


def _chip_counts(folder: StudyFolder) -> list[Cell]:
    """Our classes, and then any of the paper's that our data lacks."""
    counts = folder.read_measure(CHIP_COUNTS)
    names = sorted(counts["Training"]) if counts else []
    names += [name for name in paper.CHIPS if name not in map(_as_in_paper, names)]
    cells = []
    for name in names:
        published = paper.CHIPS.get(_as_in_paper(name), (None, None))
        for split, theirs in zip(("Training", "Test"), published, strict=True):
            ours = Measurement(counts[split].get(name, 0)) if counts else None
            cells.append(Cell("Class", name, split, ours, theirs, "d"))
    return cells


def _as_in_paper(class_name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", class_name.upper())
