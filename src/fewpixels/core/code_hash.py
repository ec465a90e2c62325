"""A hash of what some code does, which comments, line numbers and file names do not change."""

import hashlib
import sys
from argparse import Namespace
from collections.abc import Iterator
from enum import Enum
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def hash_of_code(*roots: Any, libraries: bool = True) -> str:
    """Hash functions or objects, with the functions, classes and plain values that they hold or name.

    Installed packages are left out, but for the roots' own if `libraries` is set.
    """
    packages = {str(getattr(root, "__module__", "")).partition(".")[0] for root in roots if libraries}
    # Each object is kept alive, so that no other gets its id.
    seen: dict[int, Any] = {}

    def followed(module: str) -> bool:
        """Whether the code of this module counts."""
        package = module.partition(".")[0]
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        installed = package in sys.stdlib_module_names or _LIBRARY_FOLDERS & set(Path(file).parts)
        return package in packages or (package != "fewpixels" and not installed)

    def tokens(value: Any, names: tuple[str, ...] = ()) -> Iterator[str]:
        """Text that stands for the value. Of a module, only the members in `names` count."""
        if isinstance(value, int | float | str | bytes | np.generic | Enum | None):
            yield repr(value)
        elif isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
            yield from tokens(content)
        elif isinstance(value, tuple | set | frozenset):
            items = value if isinstance(value, tuple) else sorted(value, key=repr)
            yield from (word for item in items for word in tokens(item))
        elif isinstance(value, CodeType):
            yield from tokens((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, ModuleType):
            if followed(value.__name__):
                used = (vars(value).get(name) for name in names)
                yield from tokens(tuple(each for each in used if not isinstance(each, ModuleType)))
        elif isinstance(value, partial):
            yield from tokens((value.func, value.args, tuple(value.keywords.items())))
        elif isinstance(value, staticmethod | classmethod | property):
            yield from tokens(value.fget if isinstance(value, property) else value.__func__)
        elif id(value) not in seen:
            seen[id(value)] = value
            yield from contents(value)

    def contents(value: Any) -> Iterator[str]:
        """The tokens of an object that may refer to itself, and so is visited only once."""
        if isinstance(value, list | dict):
            yield from tokens(tuple(value.items() if isinstance(value, dict) else value))
        elif isinstance(value, MethodType):
            yield from tokens((value.__func__, value.__self__))
        elif isinstance(value, FunctionType) and followed(str(value.__module__)):
            cells = tuple(map(_content, value.__closure__ or ()))
            yield from tokens((value.__code__, value.__defaults__, value.__kwdefaults__, cells))
            names = _names_in(value.__code__)
            for name in names:
                yield from tokens(value.__globals__.get(name), names)
        elif isinstance(value, type):
            if followed(value.__module__):
                members = (each for name, each in vars(value).items() if callable(each) or name[:2] != "__")
                yield from tokens((*value.__bases__, *members))
        elif followed(type(value).__module__) or isinstance(value, SimpleNamespace | Namespace):
            attributes = getattr(value, "__dict__", {})
            public = {
                name: each for name, each in attributes.items() if name[0] != "_" and name != "training"
            }
            yield from tokens((type(value), public))
        else:
            # A library's decorator.
            yield from tokens(getattr(value, "__dict__", {}).get("__wrapped__"))

    return hashlib.sha256(ascii(list(tokens(roots))).encode()).hexdigest()


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return tuple(name for name in (*code.co_names, *inner) if name[:2] != "__")


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has not been filled yet.
        return None
