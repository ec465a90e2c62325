"""An attack's settings as text, such as `loss=cw,steps=50`: reading them, naming them and listing them."""

import ast
import hashlib
import inspect
import json
import re
import textwrap
from contextlib import suppress
from dataclasses import fields, is_dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

import msgspec
from torch import Tensor

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import hash_of

# A longer value is named by the start of its hash.
LONGEST_VALUE, HASH_DIGITS = 40, 8


def with_settings(name: str, kind: Any, text: str) -> Any:
    """The attack of this class, with the settings in `text`."""
    parameters, values = parameters_of(kind), {}
    for pair in filter(None, map(str.strip, text.split(","))):
        key, equals, value = map(str.strip, pair.partition("="))
        key = key.replace("-", "_")
        if not equals or key in values:
            raise InputError(f"Write each setting of {name} once, as NAME=VALUE, and not as in {text!r}.")
        if key not in parameters:
            known = f"It has {', '.join(parameters)}." if parameters else "It has none."
            raise InputError(f"{name} has no setting named {key!r}. {known}")
        with as_input_error(f"{name}'s {key} cannot be {value!r}"):
            values[key] = _parsed(value, parameters[key])
    with as_input_error(f"{name} cannot be made with these settings"):
        return kind(**values)


def parameters_of(kind: Any) -> dict[str, inspect.Parameter]:
    signature = inspect.signature(kind)
    # An annotation may name what was imported only for a type checker.
    with suppress(NameError):
        signature = inspect.signature(kind, eval_str=True)
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return {name: each for name, each in signature.parameters.items() if each.kind not in variadic}


def _parsed(text: str, parameter: inspect.Parameter) -> Any:
    """As its annotation says, if it has one. A number may be a fraction, such as 10/255."""
    value: Any = {"none": None, "true": True, "false": False}.get(text.lower(), text)
    with suppress(ValueError, ZeroDivisionError):
        value = (
            int(text)
            if re.fullmatch(r"[+-]?[0-9]+", text)
            else float(Fraction(text) if "/" in text else text)
        )
    kind = parameter.annotation
    if kind is parameter.empty or isinstance(kind, str):
        return value
    return text if kind is str else msgspec.convert(value, kind)


def settings_of(attack: object) -> Any:
    """An attack's settings as JSON values."""
    return _plain(attack if is_dataclass(attack) else getattr(attack, "__dict__", {}))


def _plain(values: object) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return hash_of([value])
        if is_dataclass(value):
            return {setting.name: getattr(value, setting.name) for setting in fields(value)}
        # An object's address would differ in the next process.
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))

    return json.loads(json.dumps(values, default=plain))


def changed_settings(attack: object, other: object = None) -> str:
    """Those that differ from the defaults, and from the `other` attack's if there is one."""
    settings = settings_of(attack)
    usual = {name: _plain(each.default) for name, each in parameters_of(type(attack)).items()}
    changed = {name for name in settings if name in usual and settings[name] != usual[name]}
    if usual.keys() - settings.keys() and not is_dataclass(attack):
        # It keeps an argument under another name, so any of its other attributes may be one.
        changed |= settings.keys() - usual.keys()
    if other is not None:
        changed |= {name for name in settings if settings[name] != settings_of(other).get(name)}
    return ",".join(f"{name}={as_text(settings[name])}" for name in sorted(changed))


def as_text(value: object) -> str:
    text = str(value).lower() if value is None or isinstance(value, bool) else str(value)
    return (
        text if len(text) <= LONGEST_VALUE else hashlib.sha256(ascii(text).encode()).hexdigest()[:HASH_DIGITS]
    )


def descriptions_of(kind: type) -> dict[str, str]:
    """The string under each field of a class, which Python does not keep."""
    with suppress(OSError, TypeError):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
        return {
            ast.unparse(field.target): " ".join(str(below.value.value).split())
            for field, below in pairwise(getattr(definition, "body", []))
            if isinstance(field, ast.AnnAssign)
            and isinstance(below, ast.Expr)
            and isinstance(below.value, ast.Constant)
        }
    return {}
