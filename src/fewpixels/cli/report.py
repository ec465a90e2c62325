from pathlib import Path
from typing import Annotated

from typer import Argument

import fewpixels as fp
from fewpixels.cli.output import say_warnings, working


def report(runs: Annotated[list[Path], Argument(metavar="RUN...", help="One or more run folders.")]) -> None:
    """Write report.html in the first RUN. Several runs are compared."""
    with working():
        opened = [fp.open_run(path) for path in runs]
        page = fp.write_report(*opened)
    for run in opened:
        say_warnings(run)
    print(page)
