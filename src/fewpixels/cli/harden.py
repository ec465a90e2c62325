"""`fewpixels harden`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import fewpixels as fp
from fewpixels.cli import options, train
from fewpixels.cli.options import option
from fewpixels.cli.output import handling_errors, print_table, say, say_warnings
from fewpixels.core.errors import InputError


@options.with_option_groups
def harden(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    out: train.Out,
    k: Annotated[str, option("Threat", "The most units changed.", "--k")] = "7",
    eps: train.Eps = "1",
    unit: train.Unit = "pixel",
    method: Annotated[
        str | None,
        option(
            "Training",
            "What changes the images: scouts (the default), clusters, noise, or an attack.",
            "--method",
            "--attack",
        ),
    ] = None,
    generator: Annotated[Path | None, option("Training", "Change them with this generator.")] = None,
    objective: Annotated[str, option("Training", "pairing, sat or trades.")] = "pairing",
    beta: Annotated[float | None, option("Training", "The second term's weight: 1, or 6 for trades.")] = None,
    inner_passes: Annotated[
        int | None, option("Training", "The method's passes for each image: 4 for scouts, or else 20.")
    ] = None,
    epochs: train.Epochs = None,
    batch_size: train.BatchSize = 32,
    learning_rate: train.LearningRate = None,
    augment: train.Augment = None,
    seed: train.Seed = 0,
    test: Annotated[Path | None, option("Report", "Its images. By default, some held out from DATA.")] = None,
    report_images: Annotated[int, option("Report", "At most so many; 0 for no report.")] = 200,
    passes: Annotated[int, option("Report", "Its attack's passes for each image.")] = 2000,
    *,
    model_options: options.ModelOptions,
    data_options: options.DataOptions,
    limit: train.Limit = None,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    as_json: train.AsJson = False,
) -> None:
    """Fine-tune a model to withstand sparse changes, and compare it with the original."""
    with handling_errors():
        from fewpixels.report.side_by_side import side_by_side
        from fewpixels.training import distributed
        from fewpixels.training.classifier.confusion import load_test_images

        budget = train.parse_budget(k, eps, unit)
        trained = None if generator is None else fp.attacks.load_generator(generator)
        if trained and method not in (None, trained.method):
            raise InputError(f"This --generator is for {trained.method}, not for {method}.")
        original = model_options.load(model)
        images = data_options.load_for_training(data, original)
        test_images = None if test is None else load_test_images(test, images)
        hardened = options.pass_options(context, fp.harden)(
            original, images, budget, out, method=trained or method or "scouts", test=test_images
        )
    if not distributed.is_main_process():
        return
    runs = {"before": hardened.before, "after": hardened.after} if hardened.before and hardened.after else {}
    for warning in hardened.warnings:
        say(f"Warning: {warning}")
    if hardened.after:
        say_warnings(hardened.after)
    if as_json:
        summaries = {name: run.summary for name, run in runs.items()}
        record = hardened.model.record or {}
        print(json.dumps({"warnings": hardened.warnings, **record, **summaries}, indent=1))
    elif runs:
        print_table(side_by_side(runs, figures_only=True))
    if hardened.report:
        say(f"Report with pictures: {hardened.report}")
    if hardened.model.source.weights is None:
        say(f"Saved in {out}. It is a MODEL by itself.")
    else:
        say(f"Saved in {out}. Give it as --weights of {model}.")
