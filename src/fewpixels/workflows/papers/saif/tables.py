"""The SAIF paper's tables and pictures, from whatever runs a folder holds."""

from dataclasses import dataclass, field
from itertools import product, zip_longest

from fewpixels.report.papers.comparison import Cell, Comparison, Measurement
from fewpixels.report.papers.figures import example_figure
from fewpixels.runs.analysis.summary import Row
from fewpixels.runs.run import StoredRun
from fewpixels.workflows.papers.folder import Results, StudyFolder, findings_note
from fewpixels.workflows.papers.saif import protocols
from fewpixels.workflows.papers.saif import published as paper
from fewpixels.workflows.papers.saif.protocols import SAIFProtocol, row_name
from fewpixels.workflows.papers.saif.published import CIFAR, INCEPTION, RESNET, TARGETED, UNTARGETED

TITLES = {CIFAR: "CIFAR-10", INCEPTION: "Inception-v3", RESNET: "ResNet-50"}
MODELS_BY_DATA = {"ImageNet": (INCEPTION, RESNET), "CIFAR-10": (CIFAR,)}
_PUBLISHED_ON = {"ImageNet": "Keras's weights, on 5,000 images", "CIFAR-10": "VGG-16, on 10,000 images"}


def results(folder: StudyFolder, protocol: SAIFProtocol) -> Results:
    tables = [
        _success_table(folder, 1, "ImageNet", TARGETED),
        _success_table(folder, 2, "ImageNet", UNTARGETED),
        _localisation_table(folder),
        _time_table(folder),
        _dense_table(folder),
        _loss_table(folder),
        _success_table(folder, 7, "CIFAR-10", UNTARGETED, protocol.further_epsilons),
        _success_table(folder, 8, "CIFAR-10", TARGETED),
    ]
    return Results(f"The SAIF paper's tables: {protocol.name} protocol", tables, _pictures(folder))


@dataclass
class _TableRuns:
    """Reads the runs behind one table, and remembers them for the notes under it."""

    folder: StudyFolder
    by_model: dict[str, StoredRun] = field(default_factory=dict)
    by_method: list[tuple[str, StoredRun]] = field(default_factory=list)

    def row(self, job: str, model: str, method: str, k: int | None) -> Row | None:
        """None unless the job is finished, and ran at that k."""
        run = self.folder.finished_run(job)
        if run is None:
            return None
        self.by_model[model] = run
        self.by_method.append((method, run))
        return next((row for row in run.figures.rows if row.budget.k == k), None)

    def notes(self) -> list[str]:
        if not self.by_method:
            return []
        samples = " ".join(
            f"{TITLES[model]} ({run.manifest.model.name}): out of the {run.figures.attacked:,} of "
            f"{run.figures.clean.total:,} images that are right when clean."
            for model, run in self.by_model.items()
        )
        limits = [f"{name} {run.manifest.settings.passes:,}" for name, run in dict(self.by_method).items()]
        return [f"{samples} Passes for each search: {', '.join(limits)}.", *findings_note(self.by_method)]


def _success_rate(row: Row | None) -> Measurement | None:
    return Measurement.percent(row.success) if row else None


def _success_table(
    folder: StudyFolder, number: int, data: str, goal: str, further_epsilons: tuple[int, ...] = ()
) -> Comparison:
    cells, runs = [], _TableRuns(folder)
    for model, eps in product(MODELS_BY_DATA[data], paper.EPSILONS):
        block, published = f"{TITLES[model]}, eps {eps}/255", paper.SUCCESS[model, goal, eps]
        further_methods = protocols.FURTHER_METHODS if eps in further_epsilons else ()
        for method in (*published, *further_methods):
            for k, theirs in zip_longest(paper.ks(model, goal, eps), published.get(method, ())):
                row = runs.row(row_name(model, goal, eps, method), model, method, k)
                cells.append(Cell(block, method, f"k = {k}", _success_rate(row), theirs))
                if method == "saif":
                    cells += _raw_iterate_cells(block, f"k = {k}", row, theirs)
    notes = [
        "Success is within k values, and judged. SAIF's raw iterate is the paper's relaxed problem: it "
        "changes more than k, and the judge has not seen it. Its median is over the images that no smaller "
        "k fooled.",
        *runs.notes(),
        "A baseline that has fewer passes than its authors gave it is weaker than theirs.",
        f"The published figures are of {_PUBLISHED_ON[data]}.",
    ]
    return Comparison(number, f"{goal} success on {data}, in percent", cells, notes)


def _raw_iterate_cells(block: str, column: str, row: Row | None, published: float | None) -> list[Cell]:
    success = median = None
    if row and row.relaxed:
        success, median = Measurement.percent(row.relaxed.success), Measurement(row.relaxed.median_changed)
    return [
        Cell(block, "saif, raw iterate (not within k)", column, success, published),
        Cell(block, "values that it really changed, median", column, median, format_spec=".0f"),
    ]


def _localisation_table(folder: StudyFolder) -> Comparison:
    cells = []
    runs: list[tuple[str, StoredRun]] = []
    for k, ((method, goal), theirs) in product(paper.LOCALISATION_KS, paper.LOCALISATION.items()):
        job, place = protocols.localisation_name(goal, k, method), (f"k = {k}", f"{method}, {goal}")
        runs += folder.finished_runs({method: job}).items()
        stored = folder.read_measure(job)
        score = Measurement(stored["score"], stored["score_interval"], stored["images"]) if stored else None
        cells.append(Cell(*place, "Score", score, theirs, ".4f"))
        for column, key, format_spec in (
            ("Highest that k allows", "highest", ".4f"),
            ("Share of changes in the box", "inside", ".2f"),
            ("Share of the image in the box", "by_chance", ".2f"),
            ("Images", "images", "d"),
        ):
            ours = Measurement(stored[key]) if stored else None
            cells.append(Cell(*place, column, ours, format_spec=format_spec))
    note = (
        "ResNet-50 with eps 1. Means over the fooled images that have a box, counting pixels. The paper's "
        "caption has k = 200 and its text k = 2000, so its figures stand beside both."
    )
    return Comparison(3, "localisation", cells, [note, *findings_note(runs)])


def _time_table(folder: StudyFolder) -> Comparison:
    cells, runs = [], _TableRuns(folder)
    for method, theirs in paper.SECONDS.items():
        row = runs.row(protocols.timing_name(method), RESNET, method, protocols.TIMED_BUDGET.k)
        passes = Measurement(row.passes / row.success.total) if row and row.success.total else None
        cells += [
            Cell("Method", method, "Seconds", Measurement(row.seconds) if row else None, theirs, ".2f"),
            Cell("Method", method, "Passes spent", passes, format_spec=".0f"),
            Cell("Method", method, "Success, %", _success_rate(row)),
        ]
    note = (
        f"Untargeted, at {protocols.TIMED_BUDGET}. Each image stops at its first success, and the judge "
        "is included. The published times are from a V100, at settings that the paper does not give."
    )
    return Comparison(4, "time for each ImageNet image", cells, [note, *runs.notes()])


def _dense_table(folder: StudyFolder) -> Comparison:
    cells, runs = [], _TableRuns(folder)
    for goal, eps in product((UNTARGETED, TARGETED), paper.EPSILONS):
        row = runs.row(row_name(INCEPTION, goal, eps, "frank-wolfe"), INCEPTION, "frank-wolfe", k=None)
        place = TITLES[INCEPTION], f"{goal}, eps {eps}/255"
        share = Measurement(row.changes.sparsity, images=row.success.count) if row else None
        cells.append(Cell(*place, "Success, %", _success_rate(row), paper.DENSE_SUCCESS))
        cells.append(Cell(*place, "Share of values changed", share, paper.DENSE_SHARE, ".3f"))
    note = "These rows also stand in for the remark that AutoAttack changes about 98% of the values."
    return Comparison(5, "SAIF with no sparsity constraint", cells, [note, *runs.notes()])


def _loss_table(folder: StudyFolder) -> Comparison:
    cells, runs = [], _TableRuns(folder)
    for (eps, k), carlini_wagner in paper.CARLINI_WAGNER.items():
        place = TITLES[INCEPTION], f"eps {eps}/255, k = {k}"
        table_1_row = paper.SUCCESS[INCEPTION, TARGETED, eps]["saif"]
        cross_entropy = table_1_row[paper.ks(INCEPTION, TARGETED, eps).index(k)]
        for column, method, theirs in (
            ("Carlini-Wagner", "saif-cw", carlini_wagner),
            ("Cross-entropy", "saif", cross_entropy),
        ):
            row = runs.row(row_name(INCEPTION, TARGETED, eps, method), INCEPTION, method, k)
            cells.append(Cell(*place, column, _success_rate(row), theirs))
    note = "Cross-entropy is from Table 1, where an example found at a smaller k counts too."
    return Comparison(
        6, "SAIF's targeted success with another loss, in percent", cells, [note, *runs.notes()]
    )


def _pictures(folder: StudyFolder) -> dict[str, bytes | None]:
    def draw(title: str, columns: dict[str, str]) -> bytes | None:
        return example_figure(title, folder.finished_runs(columns))

    def by_eps(goal: str, method: str) -> dict[str, str]:
        return {f"{method}, eps {eps}": row_name(INCEPTION, goal, eps, method) for eps in paper.EPSILONS}

    dense_and_sparse = by_eps(UNTARGETED, "frank-wolfe") | by_eps(UNTARGETED, "saif")
    pictures = {
        "figure-2": draw("Targeted SAIF on Inception-v3", by_eps(TARGETED, "saif")),
        "figure-5": draw("With and without a sparse mask", dense_and_sparse),
    }
    for name, model in (("figure-3", RESNET), ("figure-6", CIFAR)):
        methods = paper.SUCCESS[model, UNTARGETED, 255]
        columns = {method: row_name(model, UNTARGETED, 255, method) for method in methods}
        pictures[name] = draw(f"Untargeted examples, eps 255/255: {TITLES[model]}", columns)
    for name, model in (("figure-4", RESNET), ("figure-4-cifar", CIFAR)):
        columns = {
            f"{kind} target": protocols.figure_4_name(model, kind) for kind in ("inanimate", "animate")
        }
        pictures[name] = draw(f"SAIF towards two target classes: {TITLES[model]}", columns)
    return pictures
