import json
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.output import CHECK_FAILED, print_figures, say, say_warnings, working
from fewpixels.core.errors import InputError

DEFAULT_KS = "1,2,4,8,16,32,64"


def _option(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel)


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help=options.MODEL_HELP)],
    data: Annotated[
        Path, Argument(metavar="DATA", help="Class folders, a CSV, an .npz or a CIFAR-10 batch.")
    ],
    out: Annotated[Path, Option(help="The run folder. Repeat the command to resume it.")],
    k: Annotated[
        str | None, _option("Threat", f"The most units changed, or 'all'. By default {DEFAULT_KS}.", "--k")
    ] = None,
    eps: Annotated[str, _option("Threat", "The largest change of a value in 0..1, such as 10/255.")] = "1",
    unit: Annotated[
        str, _option("Threat", "What k counts: pixel, or value (one channel of a pixel).")
    ] = "pixel",
    target: Annotated[str | None, _option("Threat", "'random', or a class number or name to reach.")] = None,
    region: Annotated[
        Path | None, _option("Threat", "A mask image or .npy; only its white part may change.")
    ] = None,
    attack: Annotated[
        list[str] | None, _option("Search", "See `fewpixels attacks`; may repeat. By default auto.")
    ] = None,
    passes: Annotated[int, _option("Search", "The most passes for each image, attack and k.")] = 2000,
    seed: Annotated[int, _option("Search", "For the search, --limit and random targets.")] = 0,
    tuning: Annotated[
        str, _option("Search", "The search's copy: auto, float32, bfloat16, compiled or off.")
    ] = "auto",
    shard_size: Annotated[int | None, _option("Search", "Images searched and saved together.")] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: Annotated[str | None, _option("Data", "The model's input: 224, or HEIGHTxWIDTH.")] = None,
    fit: Annotated[str | None, _option("Data", "resize, crop (the centre, unscaled) or resize-crop.")] = None,
    channels: Annotated[int | None, _option("Data", "Convert images to grey (1) or RGB (3).")] = None,
    classes: Annotated[
        str | None, _option("Data", "Names in the model's order: a,b,c or a file of lines.")
    ] = None,
    limit: Annotated[
        int | None, _option("Data", "Attack a seeded sample of so many, across all classes.")
    ] = None,
    allow_low_accuracy: Annotated[
        bool, _option("Data", "Go on if clean accuracy is near chance.", "--allow-low-accuracy")
    ] = False,
    device: options.Device = "auto",
    fail_under: Annotated[
        float | None,
        Option(
            metavar="PERCENT", min=0, max=100, help="Exit 1 if robust accuracy at the largest k is lower."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as one JSON object.")] = False,
) -> None:
    """Attack a model on a data set, and store the verified results."""
    with working():
        if fail_under is not None and target is not None:
            raise InputError("--fail-under gates robust accuracy, which a targeted run does not give.")
        names = attack or ["auto"]
        ks = options.parse_ks(k) if k is not None else _default_ks(names)
        budgets = [fp.Budget(each, reach, cast(Any, unit)) for reach in _parse_eps(eps) for each in ks]
        methods = [fp.attacks.resolve(name) for name in names]
        classifier = fp.load_model(
            model,
            weights=weights,
            mean=options.parse_optional_numbers(mean, "--mean"),
            std=options.parse_optional_numbers(std, "--std"),
        )
        side = None if size is None else options.parse_size(size)
        images = fp.load_data(
            data, classifier, size=side, fit=cast(Any, fit), channels=channels, classes=classes
        )

        from fewpixels.data.labels import class_number
        from fewpixels.data.regions import read_region

        run = fp.evaluate(
            classifier,
            images,
            budgets,
            out,
            method=methods,
            passes=passes,
            seed=seed,
            targets=target if target is None or target == "random" else class_number(target, images.classes),
            region=None if region is None else read_region(region),
            limit=limit,
            tuning=cast(Any, tuning),
            device=device,
            shard_size=shard_size,
            allow_low_accuracy=allow_low_accuracy,
        )
    if as_json:
        print(json.dumps(run.summary, indent=1))
    else:
        print_figures(run)
    say_warnings(run)
    say(f"Saved in {out}. `fewpixels report`, `export` and `verify` take that folder.")
    if fail_under is not None:
        _gate(run, fail_under)


def _default_ks(names: list[str]) -> list[int | None]:
    dense = {name for name, method in fp.attacks.METHODS.items() if not method.sparse}
    return [None] if set(names) <= dense else options.parse_ks(DEFAULT_KS)


def _parse_eps(text: str) -> list[float]:
    reaches = options.parse_numbers(text, "--eps")
    if 0 in reaches:
        raise InputError(f"--eps must be above 0, and {text!r} holds a 0. Write decimals with a point.")
    return reaches


def _gate(run: "fp.Run", percent: float) -> None:
    lowest = min((row.robust for row in run.figures.worst_case if row.robust), key=lambda rate: rate.count)
    if 100 * lowest.count < percent * lowest.total:
        say(f"Failed: robust accuracy is {lowest}, under {percent:g}%.")
        raise typer.Exit(CHECK_FAILED)
    if any(finding.voids_figures for finding in run.figures.findings):
        say(
            "Failed: some images were not really attacked, so the figure cannot be trusted. See the warnings."
        )
        raise typer.Exit(CHECK_FAILED)
