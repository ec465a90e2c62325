from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.options import option
from fewpixels.cli.output import handling_errors, say

reproduce = typer.Typer(
    no_args_is_help=True,
    help="Run a paper's experiments, and write its tables with our figures beside its own.",
)

Out = Annotated[Path, Option(help="The folder for models, runs, tables and pictures. Repeat to resume.")]
Protocol = Annotated[
    str, Option(help="The scale: quick (minutes), medium (hours on a CPU) or full (the paper's; use a GPU).")
]
Only = Annotated[
    list[str] | None, Option(help="Run only the jobs that match, such as 'resnet50/*'. It may repeat.")
]
Estimate = Annotated[bool, Option("--estimate", help="List the jobs and their cost, and run nothing.")]
Seed = Annotated[int, Option(help="For training, samples, targets and searches.")]


@reproduce.command()
@options.with_option_groups
def saif(
    data: Annotated[
        list[Path],
        Argument(
            metavar="DATA...",
            help="A CIFAR-10 folder, ImageNet validation images (best as a CSV with boxes), or both.",
        ),
    ],
    out: Out,
    protocol: Protocol = "quick",
    only: Only = None,
    estimate: Estimate = False,
    seed: Seed = 0,
    model: Annotated[
        str | None,
        option("Model", f"For CIFAR-10, in place of one that is trained here: {options.MODEL_HELP}"),
    ] = None,
    *,
    model_options: options.ModelOptions,
    device: options.Device = "auto",
) -> None:
    """The SAIF paper's Tables 1 to 8, and its pictures."""
    with handling_errors():
        classifier = model_options.load_if_named(model)
        plan = fp.plan_saif(data, out, protocol=protocol, cifar_model=classifier, seed=seed, device=device)
    _run_or_estimate(plan, only, estimate)


@reproduce.command()
def fsaa(
    data: Annotated[
        list[Path],
        Argument(
            metavar="DATA...",
            help="MSTAR: a folder with train and test in it, those two folders, or one folder of raw chips.",
        ),
    ],
    out: Out,
    protocol: Protocol = "quick",
    only: Only = None,
    estimate: Estimate = False,
    seed: Seed = 0,
    scale: options.Scale = None,
    device: options.Device = "auto",
) -> None:
    """The FSAA paper's Tables 2 to 7, its confusion matrices and its grid of examples."""
    with handling_errors():
        plan = fp.plan_fsaa(data, out, protocol=protocol, scale=scale, seed=seed, device=device)
    _run_or_estimate(plan, only, estimate)


def _run_or_estimate(plan: "fp.Plan", only: list[str] | None, estimate: bool) -> None:
    with handling_errors():
        if only:
            plan = plan.only(*only)
        text = plan.estimate().text(each_job=True) if estimate else plan.run().read_text(encoding="utf-8")
    print(text)
    if not estimate:
        say(f"Saved in {plan.folder.path}: tables.md, and the folders tables and pictures.")
