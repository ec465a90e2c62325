from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fewpixels as fp
from fewpixels.cli.output import handling_errors, say_warnings


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="One or more run folders.")],
    out: Annotated[Path | None, Option(help="Another file to write it to.")] = None,
) -> None:
    """Write report.html in the first RUN. Several runs are compared."""
    with handling_errors():
        opened = [fp.open_run(path) for path in runs]
        page = fp.write_report(*opened, out=out)
    for run in opened:
        say_warnings(run)
    print(page)
