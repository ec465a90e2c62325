from typing import Annotated

import typer
from typer import Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.output import CHECK_FAILED, handling_errors, say

MISMATCHES_SHOWN = 20


def verify(
    run: options.RunPath,
    model: Annotated[
        str | None,
        Option(help=f"In place of the one on record: {options.MODEL_HELP}", rich_help_panel="Model"),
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
        classifier = options.load_model_if_named(model, weights, mean, std, trust)
        outcome = fp.verify(opened, classifier, trust=trust, device=device)
    for note in outcome.skipped:
        say(f"Note: {note}")
    for mismatch in outcome.mismatches[:MISMATCHES_SHOWN]:
        say(f"Mismatch: {mismatch}")
    print(f"Judged {outcome.examples} examples again: {len(outcome.mismatches)} mismatches.")
    if not outcome.ok:
        raise typer.Exit(CHECK_FAILED)
