"""The verbs that train: `train classifier`, `train certified`, `train generator` and `harden`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

import fewpixels as fp
from fewpixels.cli import options
from fewpixels.cli.options import option
from fewpixels.cli.output import handling_errors, print_table, say, say_findings, show_steps
from fewpixels.cli.typed import typed_command
from fewpixels.core import commands
from fewpixels.core.commands import MODEL_OPTIONS, Command
from fewpixels.core.errors import InputError
from fewpixels.runs.paths import from_any_folder

if TYPE_CHECKING:
    from fewpixels.data.dataset import ImageData

train = typer.Typer(
    no_args_is_help=True,
    help="Train a classifier, one that can be certified, or a generator that attacks one.",
)

Out = Annotated[Path, Option(help="The safetensors file to write. Repeat the command to resume.")]
Eps = Annotated[str, option("Threat", "The largest change of a value in 0..1, such as 10/255.")]
Unit = Annotated[str, option("Threat", options.UNIT_HELP)]
Epochs = Annotated[int | None, option("Training", "Passes over the training images.")]
BatchSize = Annotated[int, option("Training", "Images in a step.")]
LearningRate = Annotated[float | None, option("Training", "The peak rate.")]
Augment = Annotated[
    str | None, option("Training", "chips, photos or none; by default photos for 3 channels.")
]
Seed = Annotated[int, option("Training", "For the weights, the held-out tenth and the order.")]
Limit = Annotated[int | None, option("Data", "Use a seeded sample of so many, across all classes.")]
Pretrained = Annotated[bool, option("Training", "Start from timm's published weights.", "--pretrained")]
Bfloat16 = Annotated[
    bool,
    option("Training", "Mixed precision: faster for large networks, on devices that have it.", "--bfloat16"),
]
AsJson = Annotated[bool, Option("--json", help="Print the training's record as one JSON object.")]


def parse_budget(k: str, eps: str, unit: str) -> "fp.Budget":
    ks, epsilons = options.parse_ks(k), options.parse_eps(eps)
    if len(ks) > 1 or len(epsilons) > 1:
        raise InputError("A training takes one --k and one --eps.")
    return fp.Budget(ks[0], epsilons[0], cast(Any, unit))


def _suggest_measuring(
    training: Command,
    out: Path,
    verb: str,
    model: str | None,
    *flags: str,
    tested_on: "ImageData | None" = None,
    **more: object,
) -> None:
    """The last words of a training. `model` is None where its file is the model."""
    from fewpixels.report.next_steps import Step, images_beside

    file, split = from_any_folder(out), training.value("--split")
    test = images_beside(training.arguments[1], split, "test")
    if tested_on is not None:
        # It has no path if training images had to be left out of it.
        origin = tested_on.origin
        test = commands.Images(from_any_folder(origin.path), origin.split) if origin.path else None
    hint = "" if test else f", with your test images for {commands.UNKNOWN_TEST.path}"
    folder = f"{file.removesuffix('.safetensors')}-run"
    command = commands.measure(
        training, verb, model or file, test or commands.UNKNOWN_TEST, folder, *flags, **more
    )
    say(f"Saved in {out}.")
    show_steps([Step(f"To {'prove' if verb == 'certify' else 'measure'} it on test images{hint}", [command])])


@train.command()
@options.with_option_groups
def classifier(
    context: typer.Context,
    architecture: Annotated[
        str,
        Argument(
            metavar="ARCH",
            help="chip (small and fast), densenet121, googlenet, inception_v3, resnet50, shufflenet, vgg16, "
            "timm:NAME, torchvision:NAME or file.py:function.",
        ),
    ],
    data: options.Data,
    out: Out,
    epochs: Epochs = None,
    batch_size: BatchSize = 32,
    learning_rate: LearningRate = None,
    augment: Augment = None,
    paper: Annotated[
        bool, option("Training", "The FSAA paper's recipe: resize to 128, 50 epochs at 0.001.", "--paper")
    ] = False,
    pretrained: Pretrained = False,
    bfloat16: Bfloat16 = False,
    seed: Seed = 0,
    test: Annotated[
        Path | None,
        option("Data", "Test images for the confusion matrix. Training images among them are left out."),
    ] = None,
    *,
    data_options: options.DataOptions,
    limit: Limit = None,
    device: options.Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Train a classifier into one file that carries its architecture, classes and preprocessing."""
    with handling_errors():
        from fewpixels.report.tables import confusion_table
        from fewpixels.training import distributed
        from fewpixels.training.classifier.confusion import confusion_on, load_test_images

        # The size and fit are chosen in training, and the classes go with the data.
        images = replace(data_options, size=None, fit=None).load_for_training(data, None)
        test_images = None if test is None else load_test_images(test, images)
        size = None if data_options.size is None else options.parse_size(data_options.size)
        model = options.pass_options(context, fp.train_classifier)(
            architecture, images, out, size=size, classes=None
        )
        if not distributed.is_main_process():
            return
        record = dict(model.record or {})
        if test_images is not None:
            steps = replace(model.preprocessing, scale=test_images.origin.preprocessing.scale)
            record["test_confusion"] = confusion_on(model, test_images.with_preprocessing(steps), device)
    if as_json:
        print(json.dumps({"classes": model.classes, **record}, indent=1))
    elif test is None:
        print_table(confusion_table("Held-out", record["confusion"], model.classes))
    else:
        print_table(confusion_table("Test", record["test_confusion"], model.classes))
    _suggest_measuring(typed_command(context, architecture), out, "evaluate", None, tested_on=test_images)


@train.command()
@options.with_option_groups
def certified(
    context: typer.Context,
    data: options.Data,
    out: Out,
    k: Annotated[int, option("Threat", "The changed units that it should provably withstand.", "--k")] = 7,
    unit: Unit = "pixel",
    teacher: Annotated[
        str | None, option("Model", f"Learn from this classifier too: {options.MODEL_HELP}")
    ] = None,
    architecture: Annotated[
        str, option("Views", "The network for each view: view, or a name as in `train classifier`.")
    ] = "view",
    stride: Annotated[
        str | None,
        option("Views", "6, or 5x6: that gives 36 or 30 views. By default, up to three are tried."),
    ] = None,
    window: Annotated[
        float | None, option("Views", "The central share of each side that they cover: 0.75 for chips, or 1.")
    ] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = 64,
    learning_rate: LearningRate = None,
    augment: Augment = None,
    pretrained: Pretrained = False,
    seed: Seed = 0,
    *,
    model_options: options.ModelOptions,
    data_options: options.DataOptions,
    limit: Limit = None,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Train a classifier that votes over disjoint views of an image, which `certify` can prove robust."""
    with handling_errors():
        from fewpixels.training import distributed
        from fewpixels.training.certified.task import describe_metrics
        from fewpixels.training.loop import kept_metrics

        original = model_options.load_if_named(teacher, "--teacher")
        size = None if data_options.size is None else options.parse_size(data_options.size)
        # With no teacher to say what the input is, the size and fit are chosen in training.
        loading = data_options if original else replace(data_options, size=None, fit=None)
        model = options.pass_options(context, fp.train_certified)(
            loading.load_for_training(data, original),
            k,
            out,
            teacher=original,
            stride=None if stride is None else options.parse_size(stride, "--stride"),
            size=size,
            classes=None,
        )
    if distributed.is_main_process():
        record = model.record or {}
        print(
            json.dumps(record, indent=1)
            if as_json
            else f"Trained: {describe_metrics(kept_metrics(record), record['k'])}."
        )
        _suggest_measuring(typed_command(context, architecture), out, "certify", None, "--unit")


@train.command()
@options.with_option_groups
def generator(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    out: Out,
    k: Annotated[str, option("Threat", "The most units changed, or 'all'.", "--k")] = "7",
    eps: Eps = "1",
    unit: Unit = "pixel",
    region: options.Region = None,
    method: Annotated[str, option("Generator", "How it is trained: fsaa or tsaa-he.")] = "fsaa",
    paper: Annotated[
        bool, option("Generator", "The paper's network and loss. It is slow on a CPU.", "--paper")
    ] = False,
    fixed: Annotated[
        bool, option("Generator", "One pattern for every image, as a control.", "--fixed")
    ] = False,
    fooling_rate: Annotated[
        float, option("Generator", "Once this share is fooled in training, changes are made fainter.")
    ] = 0.95,
    attack_weight: Annotated[float, option("Loss", "Lambda 1, on the attack term.")] = 1.0,
    amplitude_weight: Annotated[
        float | None, option("Loss", "Lambda 2; adaptive unless given. 0 ablates it.")
    ] = None,
    sparsity_weight: Annotated[
        float | None, option("Loss", "Lambda 3; adaptive unless given. 0 with --k all ablates it.")
    ] = None,
    threshold: Annotated[float | None, option("Loss", "Gamma; 0.5 with --paper or --k all.")] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = 16,
    learning_rate: LearningRate = None,
    augment: Augment = None,
    seed: Seed = 0,
    *,
    model_options: options.ModelOptions,
    data_options: options.DataOptions,
    limit: Limit = None,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Train a generator that makes a sparse example in one step, for `evaluate --generator`."""
    with handling_errors():
        from fewpixels.training import distributed
        from fewpixels.training.generator.task import describe_metrics
        from fewpixels.training.loop import kept_metrics

        budget = parse_budget(k, eps, unit)
        if paper and fixed:
            raise InputError("--paper and --fixed are two different generators. Choose one.")
        architecture = "compact"
        if paper or fixed:
            architecture = "paper" if paper else "fixed"
        target = model_options.load(model)
        images = data_options.load_for_training(data, target)
        trained = options.pass_options(context, fp.train_generator)(
            target, images, budget, architecture=architecture
        )
    if not distributed.is_main_process():
        return
    metrics = describe_metrics(kept_metrics(trained.record), budget.unit)
    print(json.dumps(trained.record, indent=1) if as_json else f"Trained for {budget}: {metrics}.")
    command = typed_command(context, target.source.spec)
    _suggest_measuring(
        command,
        out,
        "evaluate",
        command.arguments[0],
        *MODEL_OPTIONS,
        "--region",
        generator=from_any_folder(out),
    )


@options.with_option_groups
def harden(
    context: typer.Context,
    model: options.Model,
    data: options.Data,
    out: Out,
    k: Annotated[str, option("Threat", "The most units changed.", "--k")] = "7",
    eps: Eps = "1",
    unit: Unit = "pixel",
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
    epochs: Epochs = None,
    batch_size: BatchSize = 32,
    learning_rate: LearningRate = None,
    augment: Augment = None,
    seed: Seed = 0,
    test: Annotated[Path | None, option("Report", "Its images. By default, some held out from DATA.")] = None,
    report_images: Annotated[int, option("Report", "At most so many; 0 for no report.")] = 200,
    passes: Annotated[
        int | None, option("Report", "Its attack's passes for each image. By default the attack decides.")
    ] = None,
    *,
    model_options: options.ModelOptions,
    data_options: options.DataOptions,
    limit: Limit = None,
    allow_low_accuracy: options.AllowLowAccuracy = False,
    device: options.Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model to withstand sparse changes, and compare it with the original."""
    with handling_errors():
        from fewpixels.report.answer import how_few
        from fewpixels.report.side_by_side import side_by_side
        from fewpixels.training import distributed
        from fewpixels.training.classifier.confusion import load_test_images

        budget = parse_budget(k, eps, unit)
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
    show = say if as_json else print
    for name, run in runs.items():
        show(f"{name.capitalize()}: {how_few(run.figures)} {run.figures.assessment.verdict}")
    for warning in hardened.warnings:
        say(f"Warning: {warning}")
    if hardened.after:
        say_findings(hardened.after.figures.findings, verbose=False)
    if as_json:
        summaries = {name: run.summary for name, run in runs.items()}
        record = hardened.model.record or {}
        print(json.dumps({"warnings": hardened.warnings, **record, **summaries}, indent=1))
    elif runs:
        print()
        print_table(side_by_side(runs, figures_only=True))
    if hardened.report:
        say(f"Report with pictures: {hardened.report}")
    command = typed_command(context, original.source.spec, k=k)
    threat = "--k", "--eps", "--unit"
    if hardened.model.source.weights is None:
        say("The hardened model's file is a MODEL by itself.")
        _suggest_measuring(command, out, "evaluate", None, *threat, tested_on=test_images)
    else:
        flags, weights = (*MODEL_OPTIONS, *threat), from_any_folder(out)
        _suggest_measuring(
            command, out, "evaluate", command.arguments[0], *flags, tested_on=test_images, weights=weights
        )
