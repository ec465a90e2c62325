"""The verbs that read a run folder: `report`, `export`, `verify`, `transfer` and `localise`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.output import CHECK_FAILED, handling_errors, print_results, print_table, say, say_warnings
from fewpixels.core.errors import InputError

MISMATCHES_SHOWN = 20

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="One or more run folders.")],
    out: Annotated[
        Path | None, Option(help="A page (.html), tables (.md, .tex, .csv) or charts (.pdf, .svg).")
    ] = None,
    per_image: Annotated[
        bool, Option("--per-image", help="Write a CSV file with a row for each image.")
    ] = False,
) -> None:
    """Write report.html in the first RUN, or the file in --out. Several runs are compared."""
    with handling_errors():
        opened = [fp.open_run(path) for path in runs]
        page = fp.write_report(*opened, out=out, per_image=per_image)
    for run in opened:
        say_warnings(run)
    print(page)


def export(run: RunPath, out: Annotated[Path, Option(help="A new or empty folder.")]) -> None:
    """Write each fooled image's sparsest example without loss, and index.csv."""
    with handling_errors():
        opened = fp.open_run(run)
        count = fp.export(opened, out)
    say_warnings(opened)
    print(f"Wrote {count} examples and index.csv to {out}")


def verify(
    run: RunPath,
    model: Annotated[
        str | None, options.option("Model", f"In place of the one on record: {options.MODEL_HELP}")
    ] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    trust: Annotated[
        bool, Option("--trust", help="Load the model that the run names, even if that runs code.")
    ] = False,
    device: options.Device = "auto",
) -> None:
    """Judge every stored example again. Exits 1 on a mismatch."""
    with handling_errors():
        opened = fp.open_run(run)
        classifier = options.ModelOptions(weights, mean, std, trust).load_if_named(model)
        outcome = fp.verify(opened, classifier, trust=trust, device=device)
    for note in outcome.skipped:
        say(f"Note: {note}")
    for mismatch in outcome.mismatches[:MISMATCHES_SHOWN]:
        say(f"Mismatch: {mismatch}")
    radii = f" and {outcome.radii} radii" if outcome.radii else ""
    print(f"Judged {outcome.examples} examples{radii} again: {len(outcome.mismatches)} mismatches.")
    if not outcome.ok:
        raise typer.Exit(CHECK_FAILED)


@options.with_option_groups
def transfer(
    run: RunPath,
    model: options.Model,
    data: Annotated[Path | None, Option(help="The run's data, if it has moved.")] = None,
    *,
    model_options: options.ModelOptions,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Judge a run's examples on another model with the same input, such as a quantised copy."""
    with handling_errors():
        from fewpixels.report.opening import opening_of_transfer
        from fewpixels.runs.analysis.transfer import transfer_figures

        opened, classifier = fp.open_run(run), model_options.load(model)
        if data is not None and (images := opened.load_data(data)) is None:
            raise InputError(f"{run} was made from images held in Python. Give them to fp.transfer.")
        figures = transfer_figures(
            opened, classifier, None if data is None else images, device, allow_low_accuracy
        )
    print_results(
        opening_of_transfer(opened, figures), figures, figures.to_dict() if as_json else None, verbose
    )


def localise(
    run: RunPath,
    data: Annotated[Path | None, Option(help="A CSV with boxes, in place of the data on record.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as one JSON object.")] = False,
) -> None:
    """Score how well a run's changes coincide with the boxes in its data."""
    with handling_errors():
        from fewpixels.report.tables import localisation_table

        opened = fp.open_run(run)
        scores = fp.localise(opened, None if data is None else opened.load_data(data))
    if as_json:
        print(json.dumps({"results": [score.to_dict() for score in scores]}, indent=1))
    else:
        print_table(localisation_table(scores))
    say_warnings(opened)
