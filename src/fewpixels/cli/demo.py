from pathlib import Path
from typing import Annotated

from typer import Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.output import handling_errors, print_figures, say, say_warnings


def demo(
    out: Annotated[Path, Option(help="The run folder.")] = Path("runs/demo"), device: options.Device = "auto"
) -> None:
    """Attack a pretrained ResNet-18 on six sample photos, in about a minute."""
    with handling_errors():
        say("Attacking ResNet-18 on six photos. Its weights (47 MB) download on the first run.")
        from fewpixels.workflows.demo import demo as run_demo

        run = run_demo(out, device)
        page = fp.write_report(run)
    say_warnings(run)
    print_figures(run)
    print(f"\nReport with pictures: {page}")
