"""Results go to standard output, and everything else to standard error."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from errno import EDQUOT, ENOSPC
from typing import TYPE_CHECKING

import typer

from fewpixels.core.errors import (
    RAISED_BY_MODEL,
    CertificateError,
    InputError,
    WorkerDiedError,
    one_line,
    printable,
)

if TYPE_CHECKING:
    from fewpixels.api.run import Run
    from fewpixels.report.tables import Table

CHECK_FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130
_HOW_TO_RESUME = "Finished work is kept; repeat the command to go on."


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


class StderrHandler(logging.Handler):
    """Shows log messages on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def handling_errors() -> Iterator[None]:
    """Turn bad input into one line and exit status 2, and keep a model's own prints out of the results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (InputError, OSError) as error:
        say(f"Error: {error}")
        if isinstance(error, WorkerDiedError) or getattr(error, "errno", None) in (ENOSPC, EDQUOT):
            say(_HOW_TO_RESUME)
        raise typer.Exit(BAD_INPUT) from None
    except CertificateError as error:
        say(f"Error: {error}")
        raise typer.Exit(CHECK_FAILED) from None
    except Exception as error:
        if RAISED_BY_MODEL not in getattr(error, "__notes__", ()):
            raise
        say(f"Error: The model failed ({one_line(error)}). Finished work is kept.")
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        say(f"Stopped. {_HOW_TO_RESUME}")
        raise typer.Exit(INTERRUPTED) from None


def print_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    width = None if sys.stdout.isatty() else 200
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_figures(run: "Run") -> None:
    from fewpixels.report.tables import clean_line, run_tables

    print(f"Trust: {run.trust}")
    print(clean_line(run.figures))
    for table in run_tables(run.figures):
        print()
        print_table(table)


def say_warnings(run: "Run") -> None:
    mended = {str(finding) for finding in run.figures.findings if finding.mended}
    for warning in run.warnings:
        say(f"{'Note' if warning in mended else 'Warning'}: {warning}")


def print_table(table: "Table") -> None:
    print(printable(table.title))
    print_rows(table.header, table.rows)
    print(printable(table.note), flush=True)
