"""The FSAA paper's tables and pictures, from whatever runs a folder holds."""

import math
import re
from collections.abc import Callable, Iterator, Mapping

import torch

from fewpixels.attacks import label
from fewpixels.metrics.rates import Mean
from fewpixels.report.papers.comparison import Cell, Comparison, Figure
from fewpixels.report.papers.figures import confusion_figure, example_figure
from fewpixels.runs.run import StoredRun
from fewpixels.workflows.papers.folder import Folder, Results, findings_note
from fewpixels.workflows.papers.fsaa import published as paper
from fewpixels.workflows.papers.fsaa.protocols import FSAAProtocol, attack_job, time_job

CHIP_COUNTS = "chips"
METHODS = (*paper.BASELINES, "fsaa")
ABLATIONS = {"no-amplitude": "no amplitude loss", "no-sparsity": "no sparsity loss", "fsaa": "fsaa"}
_OVER_FOOLED = "Means over the fooled chips."

Reading = Callable[[str, str], Figure | None]
"""From the names of a classifier and a method."""


def results(folder: Folder, protocol: FSAAProtocol) -> Results:
    def reading(of: Callable[[StoredRun], Figure]) -> Reading:
        return lambda model, method: of(run) if (run := folder.run(attack_job(model, method))) else None

    def seconds(model: str, method: str) -> Figure | None:
        if method in paper.BASELINES:
            run = folder.run(time_job(model, method))
            return Figure(run.figures.rows[0].seconds, images=run.figures.attacked) if run else None
        found = folder.measure(time_job(model, method))
        return found and Figure(found["seconds"], images=found["images"])

    accuracy, ssim, changed = reading(_accuracy), reading(_ssim), reading(_percent_changed)
    clean = _across(
        "clean", "fsaa", reading(lambda run: Figure.percent(run.figures.clean)), paper.CLEAN_ACCURACY
    )
    runs = [
        (label(method), run)
        for model in paper.MODELS
        for method in METHODS
        if (run := folder.run(attack_job(model, method)))
    ]
    sizes = ", ".join(
        f"{name} {run.figures.clean.total:,} and {run.manifest.settings.passes:,}"
        for name, run in dict(runs).items()
    )
    windowed = [
        Cell("Windowed", label(method), title, reading(lambda run: _ssim(run, 1))(model, method), form=".4f")
        for method in METHODS
        for model, title in paper.MODELS.items()
    ]
    tables = [
        _chips(folder.measure(CHIP_COUNTS)),
        Comparison(
            "table-3",
            "Table 3: accuracy under attack, in percent",
            [*clean, *_grid(accuracy, paper.ACCURACY, ".1f")],
            [
                "Out of all chips; one that is wrong when clean stays wrong. FSAA may change 7 pixels, "
                "and the baselines any number. A reconstruction is our algorithm, not its authors'.",
                *[f"Chips and pass limits: {sizes}."] * bool(runs),
                *findings_note(runs),
            ],
        ),
        Comparison(
            "table-4", "Table 4: SSIM", [*_grid(ssim, paper.SSIM, ".4f", "Global"), *windowed], [_OVER_FOOLED]
        ),
        Comparison(
            "table-5",
            "Table 5: pixels changed, in percent",
            _grid(changed, paper.PERCENT_CHANGED, ".3f"),
            [_OVER_FOOLED],
        ),
        Comparison(
            "table-6",
            "Table 6: seconds for each chip",
            [*_grid(seconds, paper.SECONDS, ".4f"), *_speed_ups(seconds)],
            [
                f"On one batch of up to {protocol.timed_images} chips. FSAA's is the generator alone. "
                "A baseline's includes the judge. The published times are from an RTX 3080 Laptop GPU."
            ],
        ),
        Comparison(
            "table-7", "Table 7: ablation", list(_ablation(accuracy, ssim, changed, seconds)), [_OVER_FOOLED]
        ),
    ]
    pictures = {
        "figure-4": confusion_figure(
            folder.runs({title: attack_job(model, "fsaa") for model, title in paper.MODELS.items()})
        ),
        "figure-5": example_figure(
            "Examples against ShuffleNet",
            folder.runs({label(each): attack_job("shufflenet", each) for each in METHODS}),
        ),
    }
    return Results(f"The FSAA paper's tables: {protocol.name} protocol", tables, pictures)


def _accuracy(run: StoredRun) -> Figure:
    robust = run.figures.rows[0].robust
    assert robust is not None
    return Figure.percent(robust)


def _ssim(run: StoredRun, kind: int = 0) -> Figure:
    return Figure.mean(Mean.of(torch.cat([shard.example_ssim[:, kind] for shard in run.shards()]).tolist()))


def _percent_changed(run: StoredRun) -> Figure:
    pixels = torch.cat([shard.example_pixels for shard in run.shards()]) / math.prod(
        run.manifest.data.shape[1:]
    )
    return Figure.mean(Mean.of(pixels.tolist()), 100)


def _across(
    row: str,
    method: str,
    read: Reading,
    published: tuple[float, ...],
    form: str = ".1f",
    block: str = "Method",
) -> list[Cell]:
    return [
        Cell(block, row, title, read(model, method), theirs, form)
        for (model, title), theirs in zip(paper.MODELS.items(), published, strict=True)
    ]


def _grid(
    read: Reading, published: Mapping[str, tuple[float, ...]], form: str, block: str = "Method"
) -> list[Cell]:
    return [
        cell for each in METHODS for cell in _across(label(each), each, read, published[each], form, block)
    ]


def _speed_ups(seconds: Reading) -> list[Cell]:
    """The paper claims 30 or more."""

    def ratio(model: str, _: str) -> Figure | None:
        times = [figure.value for method in METHODS if (figure := seconds(model, method)) and figure.value]
        return Figure(min(times[:-1]) / times[-1]) if len(times) == len(METHODS) else None

    columns = zip(*(paper.SECONDS[method] for method in METHODS), strict=True)
    published = tuple(round(min(column[:-1]) / column[-1]) for column in columns)
    return _across("fastest baseline over fsaa", "", ratio, published, ".0f")


def _ablation(accuracy: Reading, ssim: Reading, changed: Reading, seconds: Reading) -> Iterator[Cell]:
    for place, (model, title) in enumerate(paper.MODELS.items()):
        for variant, text in ABLATIONS.items():
            for column, read, published, form in (
                ("Global SSIM", ssim, paper.SSIM, ".4f"),
                ("Pixels changed, %", changed, paper.PERCENT_CHANGED, ".3f"),
                ("Seconds", seconds, paper.SECONDS, ".4f"),
                ("Accuracy under attack, %", accuracy, paper.ACCURACY, ".1f"),
            ):
                theirs = published[variant][place] if variant in published else None
                yield Cell(
                    "Classifier and loss", f"{title}, {text}", column, read(model, variant), theirs, form
                )


def _chips(counts: Mapping[str, Mapping[str, int]] | None) -> Comparison:
    def plain(name: str) -> str:
        return re.sub(r"[^A-Z0-9]", "", name.upper())

    cells = []
    names = list(counts["Training"]) if counts else []
    for name in sorted(names) + [each for each in paper.CHIPS if each not in map(plain, names)]:
        for split, theirs in zip(
            ("Training", "Test"), paper.CHIPS.get(plain(name), (None, None)), strict=True
        ):
            ours = Figure(counts[split].get(name, 0)) if counts else None
            cells.append(Cell("Class", name, split, ours, theirs, "d"))
    return Comparison("table-2", "Table 2: chips in each class", cells)
