"""Options that several verbs share, and the parsing of their text."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fewpixels as fp
from fewpixels.core.errors import InputError

if TYPE_CHECKING:
    from fewpixels.data.dataset import ImageData
    from fewpixels.models.model import Model as LoadedModel

MODEL_HELP = "timm:NAME, torchvision:NAME, hf:NAME, file.py:function, or a file: ONNX, .pt2, TorchScript."


def option(panel: str, text: str, *names: str) -> Any:
    """An option that `--help` lists under the heading `panel`."""
    return typer.Option(*names, help=text, rich_help_panel=panel)


Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="Class folders, a CSV, NumPy arrays, CIFAR, MNIST, SVHN or radar chips."
    ),
]
Region = Annotated[
    str | None,
    option("Threat", "Where changes may fall: otsu, gabor, box, a mask file or a folder of masks."),
]
Size = Annotated[str | None, option("Data", "The model's input: 224, or HEIGHTxWIDTH.")]
Fit = Annotated[
    str | None, option("Data", "resize; crop (unscaled); resize-crop; or, for ImageNet, resize-crop:0.875.")
]
Channels = Annotated[str | None, option("Data", "Convert images to grey (1), RGB (3) or bgr.")]
Classes = Annotated[
    str | None, option("Data", "Names in the model's order: a,b,c, a file of lines, or JSON.")
]
Scale = Annotated[
    str | None,
    option("Data", "For radar data: peak (the default), gain:FACTOR, quarter-power, decibel or none."),
]
Split = Annotated[
    str | None, option("Data", "train, val or test, if DATA has several; MSTAR at 17 or 15 degrees.")
]
Depression = Annotated[str | None, option("Data", "Keep the raw chips at these angles, such as 15,17.")]
AllowLowAccuracy = Annotated[
    bool, option("Data", "Go on if clean accuracy is near chance.", "--allow-low-accuracy")
]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N or mps; auto takes a GPU if there is one.")]
Weights = Annotated[
    Path | None, option("Model", "A safetensors or torch.save checkpoint; FILE#ENTRY for a part of one.")
]
Mean = Annotated[str | None, option("Model", "Standardisation: one number, or one per channel.")]
Std = Annotated[str | None, option("Model", "As --mean. 1/255 gives the model 0 to 255.")]
Trust = Annotated[
    bool,
    option("Model", "Load a file that can run code: TorchScript, .pt2 or a pickled model.", "--trust"),
]


def load_model(
    spec: str, weights: Path | None, mean: str | None, std: str | None, trust: bool
) -> "LoadedModel":
    means = None if mean is None else parse_numbers(mean, "--mean")
    stds = None if std is None else parse_numbers(std, "--std")
    return fp.load_model(spec, weights=weights, mean=means, std=stds, trust=trust)


def load_model_if_named(
    spec: str | None, weights: Path | None, mean: str | None, std: str | None, trust: bool
) -> "LoadedModel | None":
    if spec is None and (weights or mean or std):
        raise InputError("--weights, --mean and --std go with --model.")
    return None if spec is None else load_model(spec, weights, mean, std, trust)


def load_data(
    path: Path,
    model: object,
    size: str | None,
    fit: str | None,
    channels: str | None,
    classes: str | None,
    scale: str | None,
    split: str | None,
    depression: str | None,
) -> "ImageData":
    if depression is not None and not re.fullmatch(r"[0-9]{1,2}(\s*,\s*[0-9]{1,2})*", depression.strip()):
        raise InputError(f"--depression takes whole degrees such as 15,17, not {depression!r}.")
    return fp.load_data(
        path,
        model,
        size=None if size is None else parse_size(size),
        fit=fit,
        channels=int(channels) if channels and channels.strip().isdecimal() else channels,
        classes=classes,
        scale=scale,
        split=split,
        depression=None if depression is None else [int(angle) for angle in depression.split(",")],
    )


def training_split(data: Path, split: str | None) -> str | None:
    """Chosen before loading, since the data may have no test images."""
    from fewpixels.data.readers.dispatch import splits_in

    splits = splits_in(data.expanduser())
    return split or ("train" if "train" in splits and None not in splits else None)


def parse_numbers(text: str, option: str) -> list[float]:
    """Comma-separated; each may be a fraction such as 10/255."""
    numbers = []
    for part in text.split(","):
        numerator, slash, denominator = part.partition("/")
        try:
            numbers.append(float(numerator) / (float(denominator) if slash else 1))
        except (ValueError, ZeroDivisionError):
            numbers.append(math.nan)
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} takes numbers such as 0.5 or 10/255, separated by commas, not {text!r}.")
    return numbers


def parse_ks(text: str) -> list[int | None]:
    parts = [part.strip().lower() for part in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,12}|all|none", part) for part in parts):
        raise InputError(f"--k takes whole numbers such as 1,2,5, or 'all' for no limit, not {text!r}.")
    return [int(part) if part.isdigit() else None for part in parts]


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?:\s*[xX,]\s*([0-9]{1,9}))?", text.strip())
    if match is None:
        raise InputError(f"--size takes one side or HEIGHTxWIDTH, such as 224 or 96x128, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def parse_eps(text: str) -> list[float]:
    epsilons = parse_numbers(text, "--eps")
    if 0 in epsilons:
        raise InputError(f"--eps must be above 0, and {text!r} holds a 0. Write decimals with a point.")
    return epsilons
