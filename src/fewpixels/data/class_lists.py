"""The user's list of the model's classes, as people keep one."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.data.labels import is_number

MAX_BYTES = 2**26
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;\t]\s*|\s+)(\S.*)")
_SYNSET = re.compile(r"(n[0-9]{8})\s+(\S.*)")


def read_classes(classes: Sequence[str] | str | Path) -> list[str]:
    """Names in the model's order: a list, a comma-separated string, a file of lines, or a JSON file."""
    if isinstance(classes, Path) or (isinstance(classes, str) and "," not in classes):
        classes = _from_file(Path(classes).expanduser())
    names = [str(name).strip() for name in (classes.split(",") if isinstance(classes, str) else classes)]
    if len(names) < 2 or not all(names):
        raise InputError("The classes must be two or more names, none of them empty.")
    return names


def _from_file(path: Path) -> list[str]:
    with blamed_on(f"{path} cannot be read as a list of classes"):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a list of classes.")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            return _from_json(path, json.loads(text))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line.replace('"', "")))]
    # Only 0, 1, 2, ... is a numbering, and then any other line is a title or a header.
    if len(numbered) > max(1, len(lines) / 2) and [int(match[1]) for match in numbered] == list(
        range(len(numbered))
    ):
        # A folder may be named like the whole line, as in "0 cat".
        return [
            match[2] if "," in match[0] or is_number(match[2]) else f"{match[2]}, {match[0]}"
            for match in numbered
        ]
    return [f"{match[2]}, {match[1]}" if (match := _SYNSET.fullmatch(line)) else line for line in lines]


def _from_json(path: Path, stored: Any) -> list[str]:
    """A list, a map from number to name, or a map from name to number."""
    told = isinstance(stored, dict) and "id2label" in stored
    stored = stored["id2label"] if told else stored
    if isinstance(stored, dict):
        # Names are strings, so whole numbers are the class numbers, as in torchvision's class_to_idx.
        by_name = not told and all(isinstance(number, int) for number in stored.values())
        pairs = [(value, key) if by_name else (int(key), value) for key, value in stored.items()]
        if sorted(number for number, _ in pairs) != list(range(len(pairs))):
            raise InputError(f"{path} must number its classes from 0, with none left out or repeated.")
        stored = [name for _, name in sorted(pairs)]
    if not isinstance(stored, list):
        raise InputError(f"{path} must hold a list of names, or a map between names and numbers.")
    # Keras pairs each WordNet id with a name.
    return [", ".join(reversed(name)) if isinstance(name, list) else str(name) for name in stored]
