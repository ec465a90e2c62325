"""Options that several verbs share, and the parsing of their text."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from fewpixels.core.errors import InputError

MODEL_HELP = "timm:NAME, torchvision:NAME, file.py:function or module:function."

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N or mps; auto takes a GPU if there is one.")]
Weights = Annotated[
    Path | None, typer.Option(help="A safetensors or torch.save checkpoint.", rich_help_panel="Model")
]
Mean = Annotated[
    str | None, typer.Option(help="Standardisation: one number, or one per channel.", rich_help_panel="Model")
]
Std = Annotated[
    str | None, typer.Option(help="As --mean, such as 0.229,0.224,0.225.", rich_help_panel="Model")
]


def parse_numbers(text: str, option: str) -> list[float]:
    """Comma-separated; each may be a fraction such as 10/255."""
    numbers = []
    for part in text.split(","):
        above, slash, below = part.partition("/")
        try:
            numbers.append(float(above) / (float(below) if slash else 1))
        except (ValueError, ZeroDivisionError):
            numbers.append(math.nan)
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} takes numbers such as 0.5 or 10/255, separated by commas, not {text!r}.")
    return numbers


def parse_optional_numbers(text: str | None, option: str) -> list[float] | None:
    return None if text is None else parse_numbers(text, option)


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
