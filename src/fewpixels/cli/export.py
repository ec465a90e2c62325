from pathlib import Path
from typing import Annotated

from typer import Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.output import handling_errors, say_warnings


def export(run: options.RunPath, out: Annotated[Path, Option(help="A new or empty folder.")]) -> None:
    """Write each fooled image's sparsest example without loss, and index.csv."""
    with handling_errors():
        opened = fp.open_run(run)
        count = fp.export(opened, out)
    say_warnings(opened)
    print(f"Wrote {count} examples and index.csv to {out}")
