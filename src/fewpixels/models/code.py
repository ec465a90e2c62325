"""The user's own code, and the models that it builds."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from platformdirs import user_state_path
from torch import nn

from fewpixels.core.code_hash import hash_of_code
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.models.checkpoints import search_too
from fewpixels.models.model import Network

MODULE_PREFIX = "fewpixels_model_"


def absolute_spec(spec: str) -> str:
    place, _, function = spec.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{function}" if place.lower().endswith(".py") else spec


def imported(spec: str) -> Callable[..., Any]:
    """`spec` is file.py:function or module:function. A class serves as well as a function."""
    place, _, name = spec.rpartition(":")
    with as_input_error(f"{place} cannot be imported"):
        module = _import_file(Path(place)) if place.lower().endswith(".py") else _import_module(place)
    member: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(member):
        raise InputError(f"{place} has no function named {name!r}, and no such class.")
    return member


def from_function(spec: str) -> Network:
    build, name = imported(spec), spec.rpartition(":")[2]
    code = hash_of_code(build)
    if not isinstance(build, nn.Module) and (needed := _required_arguments(build)):
        example = ", ".join(f"{argument}=..." for argument in needed)
        raise InputError(
            f"{spec} needs the arguments {', '.join(needed)}, and is called with none. Name a function that "
            f"gives them, such as: def build(): return {name}({example})"
        )
    with as_input_error(f"{spec} failed when called with no arguments"):
        network = build if isinstance(build, nn.Module) else build()
    if not callable(network):
        raise InputError(f"{spec} must return a model, but it returns {type(network).__name__}.")
    # Without a writable home, `verify` only has to be told the model again.
    with suppress(OSError):
        mark = _mark_of(spec)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    return Network(network, code=code)


def _required_arguments(function: Callable[..., object]) -> list[str]:
    with suppress(TypeError, ValueError):
        return [
            name
            for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
    return []


def named_before(spec: str) -> bool:
    """Whether this user has asked for this code to run. A run folder's word is not enough."""
    return _mark_of(spec).exists()


def _mark_of(spec: str) -> Path:
    return user_state_path("fewpixels") / "named-models" / _digest(spec)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _import_module(name: str) -> ModuleType:
    search_too(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # For the files that it imports from beside itself.
    search_too(path.parent)
    name = f"{MODULE_PREFIX}{_digest(str(path))[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise InputError(f"{path} does not exist.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source: Python's cache misses an edit that keeps the length and comes within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
