"""The SAIF paper's tables and pictures, from whatever runs a folder holds."""

from collections.abc import Iterator, Mapping
from itertools import product

from fewpixels.report.papers.comparison import Cell, Comparison, Figure
from fewpixels.report.papers.figures import example_figure
from fewpixels.runs.analysis.summary import Row
from fewpixels.runs.run import StoredRun
from fewpixels.workflows.papers.folder import Folder, Results, findings_note
from fewpixels.workflows.papers.saif import protocols as names
from fewpixels.workflows.papers.saif import published as paper
from fewpixels.workflows.papers.saif.protocols import SAIFProtocol
from fewpixels.workflows.papers.saif.published import CIFAR, INCEPTION, RESNET, TARGETED, UNTARGETED, Goal

TITLES = {CIFAR: "CIFAR-10", INCEPTION: "Inception-v3", RESNET: "ResNet-50"}
RAW, REALLY_CHANGED = "saif, raw iterate (not within k)", "values that it really changed, median"
_RELAXED = (
    "Success is within k values, and judged. SAIF's raw iterate is the paper's relaxed problem: it changes "
    "more than k, and the judge has not seen it. Its median is over the images that no smaller k fooled."
)


def results(folder: Folder, protocol: SAIFProtocol) -> Results:
    imagenet = INCEPTION, RESNET
    tables = [
        _success(folder, 1, "ImageNet", imagenet, TARGETED),
        _success(folder, 2, "ImageNet", imagenet, UNTARGETED),
        _localisation(folder),
        _time(folder),
        _dense(folder),
        _loss(folder),
        _success(folder, 7, "CIFAR-10", (CIFAR,), UNTARGETED, protocol.further_epsilons),
        _success(folder, 8, "CIFAR-10", (CIFAR,), TARGETED),
    ]
    return Results(f"The SAIF paper's tables: {protocol.name} protocol", tables, dict(_pictures(folder)))


def _row_at(run: StoredRun | None, k: int | None) -> Row | None:
    return next((row for row in run.figures.rows if row.budget.k == k), None) if run else None


def _rate(row: Row | None) -> Figure | None:
    return Figure.percent(row.success) if row else None


def _success(
    folder: Folder,
    number: int,
    data: str,
    benches: tuple[str, ...],
    goal: Goal,
    further: tuple[int, ...] = (),
) -> Comparison:
    cells, used = [], []
    for bench, eps in product(benches, paper.EPSILONS):
        block, published = f"{TITLES[bench]}, eps {eps}/255", paper.SUCCESS[bench, goal, eps]
        for method in [*published, *names.FURTHER_METHODS * (eps in further)]:
            run = folder.run(names.row_job(bench, goal, eps, method))
            used += [(bench, method, run)] if run else []
            for k, theirs in zip(paper.ks(bench, goal, eps), published.get(method, [None] * 5), strict=True):
                row, column = _row_at(run, k), f"k = {k}"
                cells.append(Cell(block, method, column, _rate(row), theirs))
                if method == "saif":
                    raw = row.relaxed if row else None
                    rate, median = (
                        (Figure.percent(raw.success), Figure(raw.median_changed)) if raw else (None, None)
                    )
                    cells.append(Cell(block, RAW, column, rate, theirs))
                    cells.append(Cell(block, REALLY_CHANGED, column, median, form=".0f"))
    notes = [_RELAXED, *_set_up(used)]
    notes.append("A baseline that has fewer passes than its authors gave it is weaker than theirs.")
    if CIFAR in benches:
        notes.append("The published figures are of VGG-16, on 10,000 images.")
    else:
        notes.append("The published figures are of Keras's weights, on 5,000 images.")
    return Comparison(
        f"table-{number}", f"Table {number}: {goal} success on {data}, in percent", cells, notes
    )


def _set_up(used: list[tuple[str, str, StoredRun]]) -> list[str]:
    """Notes on the runs behind a table, which are given with their classifier and method."""
    benches, methods = {bench: run for bench, _, run in used}, {name: run for _, name, run in used}
    samples = [
        f"{TITLES[bench]} ({run.manifest.model.name}): out of the {run.figures.attacked:,} of "
        f"{run.figures.clean.total:,} images that are right when clean."
        for bench, run in benches.items()
    ]
    limits = ", ".join(f"{name} {run.manifest.settings.passes:,}" for name, run in methods.items())
    sizes = [" ".join([*samples, f"Passes for each search: {limits}."])] if used else []
    return sizes + findings_note((name, run) for _, name, run in used)


def _localisation(folder: Folder) -> Comparison:
    cells, used = [], list[tuple[str, StoredRun]]()
    for k, ((method, goal), theirs) in product(paper.LOCALISATION_KS, paper.LOCALISATION.items()):
        job, place = names.localisation_job(goal, k, method), (f"k = {k}", f"{method}, {goal}")
        found = folder.measure(job)
        used += folder.runs({method: job}).items()
        score = found and Figure(found["score"], found["score_interval"], found["images"])
        cells.append(Cell(*place, "Score", score, theirs, ".4f"))
        for column, key, form in (
            ("Highest that k allows", "highest", ".4f"),
            ("Share of changes in the box", "inside", ".2f"),
            ("Share of the image in the box", "by_chance", ".2f"),
            ("Images", "images", "d"),
        ):
            cells.append(Cell(*place, column, found and Figure(found[key]), form=form))
    note = (
        "ResNet-50 with eps 1. Means over the fooled images that have a box, counting pixels. The paper's "
        "caption has k = 200 and its text k = 2000, so its figures stand beside both."
    )
    return Comparison("table-3", "Table 3: localisation", cells, [note, *findings_note(used)])


def _time(folder: Folder) -> Comparison:
    cells, runs = [], folder.runs({method: names.time_job(method) for method in paper.SECONDS})
    for method, theirs in paper.SECONDS.items():
        row = _row_at(runs.get(method), names.TIMED_BUDGET.k)
        passes = Figure(row.passes / row.success.total) if row and row.success.total else None
        cells += [
            Cell("Method", method, "Seconds", Figure(row.seconds) if row else None, theirs, ".2f"),
            Cell("Method", method, "Passes spent", passes, form=".0f"),
            Cell("Method", method, "Success, %", _rate(row)),
        ]
    notes = [
        f"Untargeted, at {names.TIMED_BUDGET}. Each image stops at its first success, and the judge "
        "is included. The published times are from a V100, at settings that the paper does not give.",
        *_set_up([(RESNET, method, run) for method, run in runs.items()]),
    ]
    return Comparison("table-4", "Table 4: time for each ImageNet image", cells, notes)


def _dense(folder: Folder) -> Comparison:
    cells, used = [], []
    for goal, eps in product((UNTARGETED, TARGETED), paper.EPSILONS):
        run = folder.run(names.row_job(INCEPTION, goal, eps, "frank-wolfe"))
        row, place = _row_at(run, None), ("Inception-v3", f"{goal}, eps {eps}/255")
        used += [(INCEPTION, "frank-wolfe", run)] if run else []
        share = Figure(row.changes.sparsity, images=row.success.count) if row else None
        cells.append(Cell(*place, "Success, %", _rate(row), paper.DENSE_SUCCESS))
        cells.append(Cell(*place, "Share of values changed", share, paper.DENSE_SHARE, ".3f"))
    note = "These rows also stand in for the remark that AutoAttack changes about 98% of the values."
    notes = [note, *_set_up(used)]
    return Comparison("table-5", "Table 5: SAIF with no sparsity constraint", cells, notes)


def _loss(folder: Folder) -> Comparison:
    cells, used = [], []
    for (eps, k), theirs in paper.CARLINI_WAGNER.items():
        usual = paper.SUCCESS[INCEPTION, TARGETED, eps]["saif"][paper.ks(INCEPTION, TARGETED, eps).index(k)]
        for column, method, figure in (
            ("Carlini-Wagner", "saif-cw", theirs),
            ("Cross-entropy", "saif", usual),
        ):
            run = folder.run(names.row_job(INCEPTION, TARGETED, eps, method))
            used += [(INCEPTION, method, run)] if run else []
            row = f"eps {eps}/255, k = {k}"
            cells.append(Cell("Inception-v3", row, column, _rate(_row_at(run, k)), figure))
    note = "Cross-entropy is from Table 1, where an example found at a smaller k counts too."
    notes = [note, *_set_up(used)]
    return Comparison(
        "table-6", "Table 6: SAIF's targeted success with another loss, in percent", cells, notes
    )


def _pictures(folder: Folder) -> Iterator[tuple[str, bytes | None]]:
    def plate(name: str, title: str, jobs: Mapping[str, str]) -> tuple[str, bytes | None]:
        return name, example_figure(title, folder.runs(jobs))

    def saif(goal: Goal, method: str = "saif") -> dict[str, str]:
        return {f"{method}, eps {eps}": names.row_job(INCEPTION, goal, eps, method) for eps in paper.EPSILONS}

    yield plate("figure-2", "Targeted SAIF on Inception-v3", saif(TARGETED))
    for name, bench in (("figure-3", RESNET), ("figure-6", CIFAR)):
        jobs = {
            each: names.row_job(bench, UNTARGETED, 255, each)
            for each in paper.SUCCESS[bench, UNTARGETED, 255]
        }
        yield plate(name, f"Untargeted examples, eps 255/255: {TITLES[bench]}", jobs)
    for name, bench in (("figure-4", RESNET), ("figure-4-cifar", CIFAR)):
        jobs = {f"{kind} target": names.target_job(bench, kind) for kind in ("inanimate", "animate")}
        yield plate(name, f"SAIF towards two target classes: {TITLES[bench]}", jobs)
    yield plate(
        "figure-5", "With and without a sparse mask", saif(UNTARGETED, "frank-wolfe") | saif(UNTARGETED)
    )
