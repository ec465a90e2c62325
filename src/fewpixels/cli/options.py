"""Options that several verbs share, and the parsing of their text."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

import fewpixels as fp
from fewpixels.core.errors import InputError

if TYPE_CHECKING:
    from fewpixels.data.dataset import ImageData
    from fewpixels.models.model import Model as LoadedModel

MODEL_HELP = "timm:NAME, torchvision:NAME, hf:NAME, file.py:function, or a file: ONNX, .pt2, TorchScript."

UNIT_HELP = (
    "What k counts: pixel (the default), value (one channel of a pixel), or patch:N (a square of N x N)."
)

Returned = TypeVar("Returned")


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
Scale = Annotated[
    str | None,
    option("Data", "For radar data: peak (the default), gain:FACTOR, quarter-power, decibel or none."),
]
AllowLowAccuracy = Annotated[
    bool, option("Data", "Go on if clean accuracy is near chance.", "--allow-low-accuracy")
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N or mps; auto takes a GPU if there is one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Print every table, and what was mended.")]
Weights = Annotated[
    Path | None, option("Model", "A safetensors or torch.save checkpoint; FILE#ENTRY for a part of one.")
]
Mean = Annotated[str | None, option("Model", "Standardisation: one number, or one per channel.")]
Std = Annotated[str | None, option("Model", "As --mean. 1/255 gives the model 0 to 255.")]


@dataclass(frozen=True)
class ModelOptions:
    """How to load a model."""

    weights: Weights = None
    mean: Mean = None
    std: Std = None
    trust: Annotated[
        bool,
        option("Model", "Load a file that can run code: TorchScript, .pt2 or a pickled model.", "--trust"),
    ] = False

    def load(self, spec: str) -> "LoadedModel":
        mean = None if self.mean is None else parse_numbers(self.mean, "--mean")
        std = None if self.std is None else parse_numbers(self.std, "--std")
        return fp.load_model(spec, weights=self.weights, mean=mean, std=std, trust=self.trust)

    def load_if_named(self, spec: str | None, flag: str = "--model") -> "LoadedModel | None":
        if spec is None and (self.weights or self.mean or self.std):
            raise InputError(f"--weights, --mean and --std go with {flag}.")
        return None if spec is None else self.load(spec)


@dataclass(frozen=True)
class DataOptions:
    """How to load a data set. Each is the argument of `fp.load_data` with the same name."""

    size: Annotated[str | None, option("Data", "The model's input: 224, or HEIGHTxWIDTH.")] = None
    fit: Annotated[
        str | None,
        option("Data", "resize; crop (unscaled); resize-crop; or, for ImageNet, resize-crop:0.875."),
    ] = None
    channels: Annotated[str | None, option("Data", "Convert images to grey (1), RGB (3) or bgr.")] = None
    classes: Annotated[
        str | None, option("Data", "Names in the model's order: a,b,c, a file of lines, or JSON.")
    ] = None
    scale: Scale = None
    split: Annotated[
        str | None, option("Data", "train, val or test, if DATA has several; MSTAR at 17 or 15 degrees.")
    ] = None
    depression: Annotated[
        str | None, option("Data", "Keep the raw chips at these angles, such as 15,17.")
    ] = None

    def load(self, path: Path, model: object) -> "ImageData":
        arguments = dict(vars(self))
        if self.depression is not None:
            if not re.fullmatch(r"[0-9]{1,2}(\s*,\s*[0-9]{1,2})*", self.depression.strip()):
                raise InputError(f"--depression takes whole degrees such as 15,17, not {self.depression!r}.")
            arguments["depression"] = [int(angle) for angle in self.depression.split(",")]
        if self.size is not None:
            arguments["size"] = parse_size(self.size)
        if self.channels and self.channels.strip().isdecimal():
            arguments["channels"] = int(self.channels)
        return fp.load_data(path, model, **arguments)

    def load_for_training(self, path: Path, model: object) -> "ImageData":
        """The split is chosen before loading, since the data may have no test images."""
        from fewpixels.data.readers.dispatch import splits_in

        splits = splits_in(path.expanduser())
        default = "train" if "train" in splits and None not in splits else None
        return replace(self, split=self.split or default).load(path, model)


def with_option_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """Lets a verb take ModelOptions or DataOptions as one parameter. Typer sees the fields in its place."""
    groups: dict[str, type] = {}
    flat: list[Parameter] = []
    for name, parameter in signature(verb).parameters.items():
        if parameter.annotation in (ModelOptions, DataOptions):
            groups[name] = parameter.annotation
            flat += signature(parameter.annotation).parameters.values()
        else:
            flat.append(parameter)

    @wraps(verb)
    def flat_verb(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        verb(**values)

    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in flat]
    flat_verb.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    return flat_verb


def pass_options(context: typer.Context, function: Callable[..., Returned]) -> Callable[..., Returned]:
    """`function`, with each keyword-only parameter preset to the verb's option of the same name."""
    parameters = signature(function).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is Parameter.KEYWORD_ONLY}
    return partial(function, **{name: value for name, value in context.params.items() if name in keywords})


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


def parse_size(text: str, option: str = "--size") -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?:\s*[xX,]\s*([0-9]{1,9}))?", text.strip())
    if match is None:
        raise InputError(f"{option} takes one side or HEIGHTxWIDTH, such as 224 or 96x128, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def parse_eps(text: str) -> list[float]:
    epsilons = parse_numbers(text, "--eps")
    if 0 in epsilons:
        raise InputError(f"--eps must be above 0, and {text!r} holds a 0. Write decimals with a point.")
    return epsilons
