import json
from pathlib import Path
from typing import Annotated, Any, cast

import fewpixels as fp
from fewpixels.cli import options, train
from fewpixels.cli.options import option
from fewpixels.cli.output import print_titled, say, say_warnings, working
from fewpixels.core.errors import InputError


def harden(
    model: options.Model,
    data: options.Data,
    out: train.Out,
    k: Annotated[str, option("Threat", "The most units changed.", "--k")] = "7",
    eps: Annotated[str, option("Threat", "The largest change of a value, such as 10/255.")] = "1",
    unit: Annotated[str, option("Threat", "What k counts: pixel, or value.")] = "pixel",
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
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    trust: options.Trust = False,
    size: options.Size = None,
    fit: options.Fit = None,
    channels: options.Channels = None,
    classes: options.Classes = None,
    scale: options.Scale = None,
    split: options.Split = None,
    depression: options.Depression = None,
    limit: train.Limit = None,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    as_json: train.AsJson = False,
) -> None:
    """Fine-tune a model to withstand sparse changes, and compare it with the original."""
    with working():
        from fewpixels.report.side_by_side import side_by_side
        from fewpixels.training import distributed
        from fewpixels.training.classifier.confusion import unseen_images

        ks, reaches = options.parse_ks(k), options.parse_eps(eps)
        if len(ks) > 1 or len(reaches) > 1:
            raise InputError("A model is hardened for one --k and one --eps.")
        trained = None if generator is None else fp.attacks.load_generator(generator)
        if trained and method not in (None, trained.method):
            raise InputError(f"This --generator is for {trained.method}, not for {method}.")
        original = options.load_model(model, weights, mean, std, trust)
        images = options.load_data(
            data,
            original,
            size,
            fit,
            channels,
            classes,
            scale,
            options.training_split(data, split),
            depression,
        )
        done = fp.harden(
            original, images, fp.Budget(ks[0], reaches[0], cast(Any, unit)), out,
            method=trained or method or "scouts", objective=objective, beta=beta, inner_passes=inner_passes,
            epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, augment=augment,
            test=None if test is None else unseen_images(test, images), report_images=report_images,
            passes=passes, limit=limit, seed=seed, device=device, allow_low_accuracy=allow_low_accuracy,
        )  # fmt: skip
    if not distributed.leads():
        return
    runs = {"before": done.before, "after": done.after} if done.before and done.after else {}
    for warning in done.warnings:
        say(f"Warning: {warning}")
    if done.after:
        say_warnings(done.after)
    if as_json:
        summaries = {name: run.summary for name, run in runs.items()}
        print(json.dumps({"warnings": done.warnings, **(done.model.record or {}), **summaries}, indent=1))
    elif runs:
        print_titled(side_by_side(runs, brief=True))
    if done.report:
        say(f"Report with pictures: {done.report}")
    alone = done.model.source.weights is None
    say(f"Saved in {out}. " + ("It is a MODEL by itself." if alone else f"Give it as --weights of {model}."))
