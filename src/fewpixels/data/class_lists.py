"""The user's list of the model's classes, as people keep one."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from numbers import Integral
from pathlib import Path
from typing import Any

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.labels import is_number

Classes = Sequence[str] | Mapping[int, str] | Mapping[str, int] | str | Path

MAX_BYTES = 2**26
MAX_LITERAL_BYTES = 2**23
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;\t]\s*|\s+)(\S.*)")
_NUMBER_SECOND = re.compile(r"([^0-9].*?)\s*[:,;\t]\s*([0-9]{1,9})(?:\.0)?\s*(?:[,;\t].*)?")
_SYNSET = re.compile(r"(n[0-9]{8})\s+(\S.*)")
_LITERAL = re.compile(r"(?:\s*#.*\n)*\s*(?:\w+\s*=\s*)?((?:\{|[\[(]\s*[\"'])[\s\S]*[\]})])\s*")
_HEADING = r"(?:class(?:es)?|labels?|categor(?:y|ies)|names?)"
_HEADER = re.compile(
    rf"(?=.*{_HEADING})[\W_]*(?:(?:{_HEADING}|id|idx|index|display|number)[\W_]*)+|#\s.*|.*\w:", re.IGNORECASE
)


def read_classes(classes: Classes, labels: Collection[str] = ()) -> list[str]:
    """Names in the model's order: a list, a dict, a comma-separated string, or a file.

    A file's first line is no header if it is among the data's `labels`.
    """
    if isinstance(classes, Path) or (isinstance(classes, str) and "," not in classes):
        names = _from_file(Path(classes).expanduser(), labels)
    else:
        names = classes.split(",") if isinstance(classes, str) else _in_order("The classes", classes)
    names = [name.strip() for name in names]
    if len(names) < 2 or not all(names):
        raise InputError("The classes must be two or more names, none of them empty.")
    return names


def _from_file(path: Path, labels: Collection[str]) -> list[str]:
    with blamed_on(f"{path} cannot be read as a list of classes"):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a list of classes.")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            with suppress(json.JSONDecodeError):
                return _in_order(path, json.loads(text))
        if literal := len(text) <= MAX_LITERAL_BYTES and _LITERAL.fullmatch(text):
            return _in_order(path, ast.literal_eval(literal[1]))
        if path.suffix.lower() == ".json":
            raise InputError(f"{path} cannot be read as a list of classes: it is not JSON.")
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    lines = list(dropwhile(lambda line: _HEADER.fullmatch(line) and line not in labels, lines))
    if numbered := _numbering(lines, _NUMBERED, 1):
        # A folder may be named like the whole line, as in "0 cat".
        return [
            match[2] if "," in match[0] or is_number(match[2]) else f"{match[2]}, {match[0]}"
            for match in numbered
        ]
    if numbered := _numbering(lines, _NUMBER_SECOND, 2):
        return [match[1] for match in numbered]
    return [f"{match[2]}, {match[1]}" if (match := _SYNSET.fullmatch(line)) else line for line in lines]


def _numbering(lines: list[str], form: re.Pattern[str], group: int) -> list[re.Match[str]]:
    """The lines in order, if most have this form and they count 0, 1, 2, ... Any other is then a title."""
    found = [match for line in lines if (match := form.fullmatch(line.replace('"', "")))]
    found.sort(key=lambda match: int(match[group]))
    counts = [int(match[group]) for match in found] == list(range(len(found)))
    distinct = len({match[3 - group] for match in found}) > 1
    return found if counts and distinct and len(found) > max(1, len(lines) / 2) else []


def _in_order(source: object, stored: Any) -> list[str]:
    """From a list, a map from number to name, or a map from name to number."""
    told = isinstance(stored, Mapping) and "id2label" in stored
    stored = stored["id2label"] if told else stored
    if isinstance(stored, Mapping):
        # Names are strings, so whole numbers are the class numbers, as in torchvision's class_to_idx.
        by_name = not told and all(isinstance(number, Integral) for number in stored.values())
        with blamed_on(f"{source} must map between names and numbers"):
            pairs = [(int(value), key) if by_name else (int(key), value) for key, value in stored.items()]
        if sorted(number for number, _ in pairs) != list(range(len(pairs))):
            raise InputError(f"{source} must number the classes from 0, with none left out or repeated.")
        stored = [name for _, name in sorted(pairs)]
    if isinstance(stored, str | set) or not isinstance(stored, Iterable):
        raise InputError(f"{source} must be a list of names, or a map between names and numbers.")
    names = list(stored)
    for number, name in enumerate(names):
        if name is None or isinstance(name, Mapping) or name != name:
            raise InputError(f"{source}: class {number} has no name, but {name!r}.")
    # Keras pairs each WordNet id with a name.
    return [", ".join(reversed(name)) if isinstance(name, list | tuple) else str(name) for name in names]
