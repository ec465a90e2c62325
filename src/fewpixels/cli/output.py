"""Results go to standard output, and everything else to standard error."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from errno import EDQUOT, ENOSPC
from typing import TYPE_CHECKING, Any

import typer

from fewpixels.core.errors import (
    RAISED_BY_MODEL,
    CertificateError,
    InputError,
    WorkerDiedError,
    one_line,
    printable,
)
from fewpixels.core.findings import Finding

if TYPE_CHECKING:
    from fewpixels.api.run import Run
    from fewpixels.report.next_steps import Step
    from fewpixels.report.opening import Opening
    from fewpixels.report.tables import Table
    from fewpixels.runs.analysis.summary import Summary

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


def print_results(
    opening: "Opening", figures: "Summary", as_json: dict[str, Any] | None, verbose: bool
) -> None:
    """The answer, any warnings, and one table. Beside JSON, the answer goes to standard error."""
    from fewpixels.report.tables import clean_line, run_tables

    show = say if as_json else _print
    show(opening.how_few)
    show(opening.trust)
    show_steps(opening.steps, show)
    say_findings(figures.findings, verbose)
    if as_json:
        print(json.dumps(as_json, indent=1))
        return
    print(f"\n{clean_line(figures)}")
    for table in run_tables(figures)[: None if verbose else 1]:
        print()
        print_table(table)


def show_steps(steps: Sequence["Step"], show: Callable[[str], None] = say) -> None:
    for number, step in enumerate(steps):
        show(("" if number else "\n") + f"{step.purpose}:")
        for line in step.lines:
            show(f"  {line}")


def say_findings(findings: Sequence[Finding], verbose: bool) -> None:
    shown = [finding for finding in findings if verbose or not finding.mended]
    for number, finding in enumerate(shown):
        say(("" if number else "\n") + f"{'Note' if finding.mended else 'Warning'}: {finding}")


def _print(message: str) -> None:
    # At once, so that it stays in order with standard error.
    print(printable(message), flush=True)


def say_warnings(run: "Run") -> None:
    mended = {str(finding) for finding in run.figures.findings if finding.mended}
    for warning in run.warnings:
        say(f"{'Note' if warning in mended else 'Warning'}: {warning}")


def print_table(table: "Table") -> None:
    print(printable(table.title))
    print_rows(table.header, table.rows)
    print(printable(table.note), flush=True)
