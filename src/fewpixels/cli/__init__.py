"""The command line. Verbs import torch only once they run, so that `--help` is quick."""

import io
import logging
import sys
from typing import Annotated

import typer

from fewpixels import __version__
from fewpixels.cli import attacks, evaluate, reproduce, runs, train
from fewpixels.cli.output import StderrHandler
from fewpixels.core.errors import notes

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for verb in (
    evaluate.demo,
    evaluate.evaluate,
    evaluate.certify,
    runs.report,
    runs.export,
    runs.verify,
    runs.transfer,
    train.harden,
    runs.localise,
    attacks.attacks,
):
    app.command()(verb)
app.add_typer(train.train, name="train")
app.add_typer(reproduce.reproduce, name="reproduce")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"fewpixels {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_verb(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Measure how few pixels, changed by how little, make an image classifier wrong."""


def main() -> None:
    # The verbs print findings themselves, beside the figures. Notes are only in the log.
    logging.getLogger("fewpixels").addHandler(logging.NullHandler())
    notes.addHandler(StderrHandler())
    # A class name must not end a finished run on a terminal that lacks its letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app()
