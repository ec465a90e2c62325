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

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.data.labels import is_number

Classes = Sequence[str] | Mapping[int, str] | Mapping[str, int] | str | Path

MAX_BYTES = 2**26
MAX_LITERAL_BYTES = 2**23
# 0 cat
_NUMBER_FIRST = re.compile(r"(?P<number>[0-9]{1,9})(?:\s*[:,;\t]\s*|\s+)(?P<name>\S.*)")
# cat,0
_NUMBER_SECOND = re.compile(r"(?P<name>[^0-9].*?)\s*[:,;\t]\s*(?P<number>[0-9]{1,9})(?:\.0)?\s*(?:[,;\t].*)?")
# n01443537 goldfish
_SYNSET = re.compile(r"(n[0-9]{8})\s+(\S.*)")
# A Python list or dict, perhaps below comments or assigned to a name.
_LITERAL = re.compile(r"(?:\s*#.*\n)*\s*(?:\w+\s*=\s*)?((?:\{|[\[(]\s*[\"'])[\s\S]*[\]})])\s*")
_HEADING = r"(?:class(?:es)?|labels?|categor(?:y|ies)|names?)"
# A row of column names, a comment, or a line such as "Labels:".
_HEADER = re.compile(
    rf"(?=.*{_HEADING})[\W_]*(?:(?:{_HEADING}|id|idx|index|display|number)[\W_]*)+|#\s.*|.*\w:", re.IGNORECASE
)


def read_classes(classes: Classes, labels: Collection[str] = ()) -> list[str]:
    """Names in the model's order: a list, a dict, a comma-separated string, or a file.

    A file's first line is no header if it is among the data's `labels`.
    """
    if isinstance(classes, Path) or (isinstance(classes, str) and "," not in classes):
        names = _from_file(Path(classes).expanduser(), labels)
    elif isinstance(classes, str):
        names = classes.split(",")
    else:
        names = _in_order("The classes", classes)
    names = [name.strip() for name in names]
    if len(names) < 2 or not all(names):
        raise InputError("The classes must be two or more names, none of them empty.")
    return names


def _from_file(path: Path, labels: Collection[str]) -> list[str]:
    unreadable = f"{path} cannot be read as a list of classes"
    is_json = path.suffix.lower() == ".json"
    stored = None
    with as_input_error(unreadable):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a list of classes.")
        text = path.read_text(encoding="utf-8-sig")
        if is_json:
            with suppress(json.JSONDecodeError):
                stored = json.loads(text)
        if stored is None and len(text) <= MAX_LITERAL_BYTES and (literal := _LITERAL.fullmatch(text)):
            stored = ast.literal_eval(literal[1])
    if stored is not None:
        return _in_order(path, stored)
    if is_json:
        raise InputError(f"{unreadable}: it is not a JSON list or map.")
    return _from_lines(text, labels)


def _from_lines(text: str, labels: Collection[str]) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    lines = list(dropwhile(lambda line: _HEADER.fullmatch(line) and line not in labels, lines))
    if numbered := _numbered_lines(lines, _NUMBER_FIRST):
        # A folder may be named like the whole line, as in "0 cat".
        return [
            line["name"] if "," in line[0] or is_number(line["name"]) else f"{line['name']}, {line[0]}"
            for line in numbered
        ]
    if numbered := _numbered_lines(lines, _NUMBER_SECOND):
        return [line["name"] for line in numbered]
    return [f"{match[2]}, {match[1]}" if (match := _SYNSET.fullmatch(line)) else line for line in lines]


def _numbered_lines(lines: list[str], form: re.Pattern[str]) -> list[re.Match[str]]:
    """The lines in order, if most have this form and they count 0, 1, 2, ... Any other is then a title."""
    found = [match for line in lines if (match := form.fullmatch(line.replace('"', "")))]
    found.sort(key=lambda match: int(match["number"]))
    counts = [int(match["number"]) for match in found] == list(range(len(found)))
    distinct = len({match["name"] for match in found}) > 1
    return found if counts and distinct and len(found) > len(lines) / 2 else []


def _in_order(source: object, stored: Any) -> list[str]:
    """From a list, a map from number to name, a map from name to number, or a transformers config."""
    is_config = isinstance(stored, Mapping) and "id2label" in stored
    if is_config:
        stored = stored["id2label"]
    if isinstance(stored, Mapping):
        # Names are strings, so whole numbers are the class numbers, as in torchvision's class_to_idx.
        by_name = not is_config and all(isinstance(number, Integral) for number in stored.values())
        try:
            pairs = [(int(value), key) if by_name else (int(key), value) for key, value in stored.items()]
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{source} must map between names and numbers, each a plain integer.") from None
        if sorted(number for number, _ in pairs) != list(range(len(pairs))):
            raise InputError(f"{source} must number the classes from 0, with none left out or repeated.")
        stored = [name for _, name in sorted(pairs)]
    if isinstance(stored, str | set) or not isinstance(stored, Iterable):
        raise InputError(f"{source} must be a list of names, or a map between names and numbers.")
    return [_class_name(source, number, name) for number, name in enumerate(stored)]


def _class_name(source: object, number: int, name: Any) -> str:
    # Keras pairs each WordNet id with a name.
    if isinstance(name, list | tuple) and all(isinstance(alias, str) for alias in name):
        return ", ".join(reversed(name))
    # NaN, which is unequal to itself, is how pandas gives an empty cell.
    if name is None or isinstance(name, Mapping | list | tuple) or name != name:
        raise InputError(f"{source}: class {number} has no name, but {name!r}.")
    return str(name)
