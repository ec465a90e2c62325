"""The report's tables as Markdown, LaTeX and CSV files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fewpixels.core.files import csv_table
from fewpixels.report.answer import how_few
from fewpixels.report.conditions import conditions_of
from fewpixels.report.formats import latex_table, markdown_table
from fewpixels.report.side_by_side import confounders, side_by_side, transfer_matrix
from fewpixels.report.tables import Table, clean_line, run_tables
from fewpixels.runs.run import StoredRun

_RATES = ("success_rate", "robust_accuracy", "certified_accuracy")
_MEASURES = ("passes", "mean_changed", "sparsity", "global_ssim", "windowed_ssim")
RESULT_COLUMNS: tuple[str, ...] = (
    *("run", "model", "trust", "images", "clean_correct", "attacked", "attack", "k", "eps", "unit", "fooled"),
    *(f"{rate}{end}" for rate in _RATES for end in ("", "_low", "_high")),
    *("median_changed", "median_changed_low", "median_changed_high", "nine_in_ten_changed"),
    *_MEASURES,
)
IMAGE_COLUMNS: tuple[str, ...] = (
    *("run", "index", "source", "label", "label_name", "clean_predicted", "clean_correct", "target"),
    *("attacked", "fooled", "changed", "unit", "predicted", "attack", "passes", "radius"),
)


def markdown_of(runs: Mapping[str, StoredRun]) -> str:
    return "\n".join(
        markdown_table(table.title, [[table.header, *table.rows]], notes) for table, notes in _tables(runs)
    )


def latex_of(runs: Mapping[str, StoredRun]) -> str:
    # LaTeX holds only so many tables that it has not yet placed.
    tables = [
        latex_table(table.title, [[table.header, *table.rows]], notes) for table, notes in _tables(runs)
    ]
    return "\\clearpage\n".join("\n".join(tables[start : start + 16]) for start in range(0, len(tables), 16))


def results_csv(runs: Mapping[str, StoredRun]) -> str:
    """A row for each run, attack and budget."""
    rows: list[Sequence[object]] = [RESULT_COLUMNS]
    for name, run in runs.items():
        summary = run.figures
        about = (
            name,
            run.manifest.model.name,
            run.trust.value,
            summary.clean.total,
            summary.clean.count,
            summary.attacked,
        )
        for row in summary.rows:
            entry, fewest = row.to_dict(), summary.fewest[row.attack]
            rates = [
                figure
                for rate in _RATES
                for figure in (entry[rate], *(entry[f"{rate}_interval"] or (None, None)))
            ]
            sizes: Sequence[int | None] = (
                fewest.median,
                *(fewest.interval or (None, None)),
                fewest.nine_in_ten,
            )
            if (row.budget.eps, row.budget.unit_type) != (summary.widest.eps, summary.unit):
                sizes = (None,) * 4
            what = (entry[key] for key in ("attack", "k", "eps", "unit", "fooled"))
            rows.append([*about, *what, *rates, *sizes, *map(entry.__getitem__, _MEASURES)])
    return csv_table(rows)


def images_csv(runs: Mapping[str, StoredRun]) -> str:
    """A row for each run and image. It ends with the size of each attack's own sparsest example."""
    attacks = list(dict.fromkeys(attack for run in runs.values() for attack in run.manifest.settings.attacks))
    rows = [
        [name, *row]
        for name, run in runs.items()
        for row in sorted(_image_rows(run, attacks), key=lambda row: row[0])
    ]
    return csv_table([[*IMAGE_COLUMNS, *(f"changed by {attack}" for attack in attacks)], *rows])


def _image_rows(run: StoredRun, attacks: list[str]) -> Iterator[list[Any]]:
    own = list(run.manifest.settings.attacks)
    for shard in run.shards():
        changed = shard.changed(run.unit)
        examples = shard.sparsest(changed)
        columns = shard.example_row, changed, shard.example_predicted, shard.example_attack
        found = {
            row: (size, predicted, own[attack])
            for row, size, predicted, attack in torch.stack(columns, 1)[examples].tolist()
        }
        sizes = {attack: shard.fewest(run.unit, [number]).tolist() for number, attack in enumerate(own)}
        about = (
            shard.indices,
            shard.labels,
            shard.clean_predicted,
            shard.clean_correct,
            shard.targets,
            shard.attacked,
        )
        for row, values in enumerate(torch.stack([*about, shard.total_passes, shard.radius], 1).tolist()):
            index, label, clean_predicted, correct, target, attacked, passes, radius = values
            size, predicted, attack = found.get(row, (None, None, None))
            yield [
                *(index, shard.notes["sources"][row], label, run.class_name(label), clean_predicted, correct),
                *(
                    target if target >= 0 else None,
                    attacked,
                    int(row in found),
                    size,
                    run.unit.name,
                    predicted,
                    attack,
                ),
                *(passes, None if run.manifest.model.views is None else radius),
                *(sizes[each][row] or None if each in sizes else None for each in attacks),
            ]


def _tables(runs: Mapping[str, StoredRun]) -> Iterator[tuple[Table, list[str]]]:
    """Each with its notes. A table may be taken out alone, so each says if its figures are not sound."""
    if len(runs) > 1:
        table = side_by_side(runs, figures_only=True)
        yield table, list(filter(None, (table.note, confounders(runs))))
    if matrix := transfer_matrix(runs):
        yield matrix, [matrix.note]
    for name, run in runs.items():
        summary = run.figures
        first, *others = (replace(table, title=f"{name}: {table.title}") for table in run_tables(summary))
        conditions = [f"{key}: {text}" for key, text in conditions_of(run).items()]
        warnings = [f"Warning: {finding}" for finding in summary.findings if not finding.mended]
        verdict = summary.assessment.verdict
        yield (
            first,
            [f"{how_few(summary)} {clean_line(summary)}. {verdict}", first.note, *conditions, *warnings],
        )
        yield from (
            (table, [table.note] if run.trust == "sound" else [table.note, verdict]) for table in others
        )
