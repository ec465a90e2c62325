"""The verbs that make a run: `evaluate`; `certify`, which has no attack; and `demo`, one in miniature."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.options import option
from fewpixels.cli.output import BAD_INPUT, CHECK_FAILED, handling_errors, print_results, say
from fewpixels.cli.typed import NOT_RECORDED, typed_command
from fewpixels.core import commands
from fewpixels.core.commands import Command
from fewpixels.core.errors import InputError
from fewpixels.runs.paths import from_any_folder

DEFAULT_KS, DEFAULT_PATCHES = "1,2,4,8,16,32,64", "1,2,4,8"

Out = Annotated[
    Path, Option(help="The run folder. Repeat the command to resume it, or ask for more to extend it.")
]
ShardSize = Annotated[int | None, option("Scale", "Images worked on and saved together.")]
Limit = Annotated[int | None, option("Data", "Take a seeded sample of so many, across all classes.")]
Workers = Annotated[int | None, option("Scale", "Processes; one for each GPU where there are GPUs.")]
Ray = Annotated[str | None, option("Scale", "Compute on the Ray cluster at HOST:PORT, or 'auto'.")]
Threads = Annotated[
    int | None, option("Scale", "For each worker. By default they share the machine's; with Ray, 1.")
]
FailUnder = Annotated[
    float | None,
    Option(
        metavar="PERCENT",
        min=0,
        max=100,
        help="Exit 1 unless a proof or sound figures show so much robust accuracy.",
    ),
]


@options.with_option_groups
def evaluate(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    out: Out,
    k: Annotated[
        str | None,
        option(
            "Threat",
            f"The most units changed, or 'all'. By default {DEFAULT_KS}; of patches, up to 8.",
            "--k",
        ),
    ] = None,
    eps: Annotated[
        str | None, option("Threat", "The largest change of a value, such as 10/255. By default 1.")
    ] = None,
    unit: Annotated[str | None, option("Threat", options.UNIT_HELP)] = None,
    target: Annotated[str | None, option("Threat", "'random', or a class number or name to reach.")] = None,
    region: options.Region = None,
    attack: Annotated[
        list[str] | None,
        option("Search", "NAME, NAME:SETTING=VALUE,... or file.py:Class; may repeat. By default auto."),
    ] = None,
    generator: Annotated[
        Path | None,
        option("Search", "From `train generator`. It sets the default k, eps and unit."),
    ] = None,
    passes: Annotated[
        int | None,
        option("Search", "The most for each image and search. By default auto decides, and others get 2000."),
    ] = None,
    seed: Annotated[int, option("Search", "For the search, --limit and random targets.")] = 0,
    tuning: Annotated[
        str, option("Search", "How to optimise the model: auto, float32, bfloat16, compiled or off.")
    ] = "auto",
    shard_size: ShardSize = None,
    *,
    model_options: options.ModelOptions,
    data_options: options.DataOptions,
    limit: Limit = None,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    workers: Workers = None,
    ray: Ray = None,
    threads: Threads = None,
    fail_under: FailUnder = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Attack a model on a data set, and store the verified results."""
    with handling_errors():
        if fail_under is not None and target is not None:
            raise InputError("--fail-under gates robust accuracy, which a targeted run does not give.")
        trained = None if generator is None else fp.attacks.load_generator(generator)
        names = attack or ["auto" if trained is None else trained.method]
        if trained is not None and trained.method not in names:
            names = [trained.method, *names]
        default = fp.Budget() if trained is None else trained.budget
        if k is None:
            k = _default_k(names, unit) if trained is None else str(default.k or "all")
        ks = options.parse_ks(k)
        epsilons = [default.eps] if eps is None else options.parse_eps(eps)
        budgets = [fp.Budget(count, epsilon, unit or default.unit) for epsilon in epsilons for count in ks]
        methods = [
            trained if trained and name == trained.method else fp.attacks.resolve(name) for name in names
        ]
        classifier = model_options.load(model)
        images = data_options.load(data, classifier)

        from fewpixels.data.labels import class_number

        # The default attack and k depend on the other options. Naming them lets the advice add an attack.
        command = typed_command(context, classifier.source.spec, attack=names, k=k)
        run = options.pass_options(context, fp.evaluate)(
            classifier,
            images,
            budgets,
            out,
            method=methods,
            targets=target if target is None or target == "random" else class_number(target, images.classes),
            command=command.without(*NOT_RECORDED).words,
        )
    _conclude(run, command, as_json, verbose, fail_under)


@options.with_option_groups
def certify(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="FILE", help="From `fewpixels train certified`.")],
    data: options.Data,
    out: Out,
    k: Annotated[
        str | None,
        option(
            "Threat",
            "The most units changed. By default the k it was trained for, and the powers of two below.",
            "--k",
        ),
    ] = None,
    unit: Annotated[str, option("Threat", options.UNIT_HELP)] = "pixel",
    shard_size: ShardSize = None,
    *,
    model_options: options.ModelOptions,
    data_options: options.DataOptions,
    limit: Limit = None,
    seed: Annotated[int, option("Data", "For --limit.")] = 0,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    workers: Workers = None,
    ray: Ray = None,
    threads: Threads = None,
    fail_under: FailUnder = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Prove for each image how many changed pixels a certified model withstands. It needs no search."""
    with handling_errors():
        from fewpixels.checks.certificate import voting_of
        from fewpixels.core.budget import powers_of_two_up_to

        classifier = model_options.load(model)
        views = voting_of(classifier).views
        if k is None:
            trained_for = (classifier.record or {}).get("k")
            pixels = (
                min(trained_for, views.largest_radius)
                if isinstance(trained_for, int)
                else views.largest_radius
            )
            k = ",".join(
                map(str, powers_of_two_up_to(max(1, pixels // fp.Budget(1, unit=unit).unit_type.area)))
            )
        command = typed_command(context, classifier.source.spec, k=k)
        run = options.pass_options(context, fp.evaluate)(
            classifier,
            data_options.load(data, classifier),
            [fp.Budget(count, unit=unit) for count in options.parse_ks(k)],
            out,
            method=[],
            command=command.without(*NOT_RECORDED).words,
        )
    _conclude(run, command, as_json, verbose, fail_under)


def demo(
    out: Annotated[Path, Option(help="The run folder.")] = Path("runs/demo"), device: options.Device = "auto"
) -> None:
    """Attack a pretrained ResNet-18 on six sample photos, in about a minute."""
    with handling_errors():
        say("Attacking ResNet-18 on six photos. Its weights (47 MB) download on the first run.")
        from fewpixels.workflows.demo import demo as run_demo

        run = run_demo(out, device)
        page = fp.write_report(run)
    _conclude(run, None, as_json=False, verbose=False, fail_under=None)
    print(f"\nReport with pictures: {page}")


def _default_k(attacks: list[str], unit: str | None) -> str:
    if unit and unit.startswith("patch"):
        return DEFAULT_PATCHES
    names = {spec.partition(":")[0] for spec in attacks}
    dense = {name for name, method in fp.attacks.METHODS.items() if not method.sparse}
    if names == {"exhaustive"}:
        return "1"
    return "all" if names <= dense else DEFAULT_KS


def _conclude(
    run: "fp.Run", command: Command | None, as_json: bool, verbose: bool, fail_under: float | None
) -> None:
    from fewpixels.report.next_steps import Step
    from fewpixels.report.opening import opening_of

    opening = opening_of(run, command)
    page = Step("For a page to hand on", [commands.report(from_any_folder(run.path))])
    print_results(
        replace(opening, steps=[*opening.steps, page]), run.figures, run.summary if as_json else None, verbose
    )
    if fail_under is not None:
        _gate(run, fail_under)


def _gate(run: "fp.Run", percent: float) -> None:
    from fewpixels.runs.analysis.gate import figure_name, proves, why_it_fails

    if reason := why_it_fails(run, percent):
        say(f"Failed: {reason}")
        raise typer.Exit(CHECK_FAILED)
    certified = proves(run, percent)
    rate = run.figures.least_certified if certified else run.figures.weakest.robust
    # Someone who wrote 0.9 for 90% must not be told that a figure of 50% has passed.
    if rate and percent < 1 and (rate.value or 0) < percent:
        say(f"Error: --fail-under is a percentage; did you mean {100 * percent:g}? The figure is {rate}.")
        raise typer.Exit(BAD_INPUT)
    say(f"Passed: {figure_name(run, certified)} is {rate}, at least {percent:g}%.")
