"""A hash of what some code does, which comments, line numbers and file names do not change."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def hash_of_code(root: Any) -> str:
    """Of a function or an object's class, with the functions, classes and constants that it names.

    Other packages are left out if they are installed ones.
    """
    package = str(getattr(root, "__module__", "")).partition(".")[0]
    seen: set[int] = set()

    def followed(module: str) -> bool:
        top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
        return top == package or (top != "fewpixels" and bool(file) and not str(file).startswith(_LIBRARIES))

    def words(value: Any, names: tuple[str, ...] = ()) -> Iterator[str]:
        if isinstance(value, int | float | str | bytes | None):
            yield repr(value)
        elif isinstance(value, tuple | frozenset):
            items = sorted(value, key=repr) if isinstance(value, frozenset) else value
            yield from (word for item in items for word in words(item))
        elif isinstance(value, CodeType):
            yield from words((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, ModuleType):
            if followed(value.__name__):
                used = (vars(value).get(name) for name in names)
                yield from words(tuple(each for each in used if not isinstance(each, ModuleType)))
        elif isinstance(value, partial):
            yield from words((value.func, value.args, tuple(value.keywords.items())))
        elif isinstance(value, staticmethod | classmethod | property):
            yield from words(value.fget if isinstance(value, property) else value.__func__)
        elif not isinstance(value, FunctionType | type):
            yield from words(type(value))
        elif id(value) not in seen and followed(str(value.__module__)):
            seen.add(id(value))
            if isinstance(value, type):
                members = (each for name, each in vars(value).items() if callable(each) or name[:2] != "__")
                yield from words((*value.__bases__, *members))
            else:
                names = _names_in(value.__code__)
                yield from words(
                    (value.__code__, value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
                )
                yield from words(getattr(value, "__wrapped__", None))
                for name in names:
                    yield from words(value.__globals__.get(name), names)

    return hashlib.sha256(ascii(list(words(root))).encode()).hexdigest()


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return tuple(name for name in (*code.co_names, *inner) if name[:2] != "__")
