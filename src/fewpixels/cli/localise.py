import json
from pathlib import Path
from typing import Annotated

from typer import Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.output import handling_errors, print_table, say_warnings


def localise(
    run: options.RunPath,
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
