"""From class names to the model's class numbers, without ever shifting one silently."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

from fewpixels.core.errors import InputError
from fewpixels.data.readers.listed_files import composed

# As spreadsheets and numpy.savetxt write them too: 2, 2.0, 2.000e+00.
_NUMERAL = re.compile(r"[-+]?[0-9]{1,9}(\.[0-9]*)?([eE][-+]0?[0-9])?")
_WORDNET_ID = re.compile(r"(n[0-9]{8})(?:[ _-].*)?")
IMAGENET_CLASSES = 1000


def number_labels(
    labels: Sequence[str], present: Sequence[str], given: Sequence[str] | None, of_model: Sequence[str] | None
) -> tuple[list[int], list[str] | None]:
    """Class numbers; and the sorted names, if only their order gave the numbers.

    The user's own list comes first, so that folders named 1 to 10 can be put in order. Then plain numbers,
    then the model's class names, and last the sorted order of the names that are `present`.
    """
    labels, present = _in_one_form(labels, present)
    used = sorted(set(labels))
    numeric = all(is_number(name) for name in used)
    order = None
    if given is None and any(map(is_number, of_model or ())):
        # The model was trained on numbered classes in an order of its own.
        given = of_model
    # Numbers are looked up only in a list that has numbers for names.
    if given is not None and (not numeric or any(map(is_number, given))):
        numbers = _look_up(used, given)
    elif numeric:
        numbers = {name: int(float(name)) for name in used}
        if min(numbers.values()) < 0:
            raise InputError(f"The label {min(numbers.values())} is negative; class numbers count from 0.")
    elif of_model is not None:
        numbers = _look_up(used, of_model)
    else:
        order = sorted({*present, *used})
        _refuse_mixed(order)
        numbers = {name: number for number, name in enumerate(order)}
    return [numbers[label] for label in labels], order


def _in_one_form(labels: Sequence[str], present: Sequence[str]) -> tuple[list[str], list[str]]:
    """macOS stores accents apart from their letters, so one name may come in two Unicode forms."""
    forms: dict[str, str] = {}
    unified = {
        name: forms.setdefault(composed(name), name) for name in sorted({*labels, *present}, reverse=True)
    }
    return [unified[name] for name in labels], [unified[name] for name in present]


def imagenet_names() -> list[str]:
    return [_imagenet().index_to_description(number) for number in range(IMAGENET_CLASSES)]


def check_count(names: Sequence[str], classes: int) -> None:
    """Places in a list are class numbers only if it lacks none of the model's classes."""
    if len(names) != classes:
        shown = ", ".join(names if len(names) <= 4 else [*names[:4], "..."])
        noun = "class" if len(names) == 1 else "classes"
        raise InputError(
            f"The data names {len(names)} {noun} ({shown}) and the model has {classes}, so the names cannot "
            "be numbered. List all the model's classes in order, with --classes."
        )


def class_number(name: str, classes: Sequence[str] | None) -> int:
    return int(float(name)) if is_number(name) else _look_up([name], classes or ())[name]


def class_name(number: int, classes: Sequence[str] | None) -> str:
    return classes[number].partition(",")[0] if classes and 0 <= number < len(classes) else f"class {number}"


def _refuse_mixed(names: Sequence[str]) -> None:
    """One mistyped label would shift every class after it."""
    if all(_NUMERAL.fullmatch(name) or name == "nan" for name in names):
        raise InputError(f"Labels must be whole class numbers or names, not numbers such as {names[-1]}.")
    words = [name for name in names if not is_number(name)]
    if len(words) < len(names) / 2:
        raise InputError(
            f"Most labels are class numbers, but {words[0]!r} is not. Mend it, or list the classes."
        )
    spellings: dict[str, str] = {}
    for name in names:
        if spellings.setdefault(_plain(name), name) != name:
            raise InputError(
                f"The labels {spellings[_plain(name)]!r} and {name!r} differ only in letter case, spacing "
                "or punctuation. Spell them alike, or list the classes if they are two."
            )


def _plain(name: str) -> str:
    """Without differences of letter case, spacing and end punctuation."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(" .,;")


def _unspaced(name: str) -> str:
    """Copies of MSTAR spell one class ZSU234, ZSU_23_4 and ZSU-23-4."""
    return re.sub(r"(?<=\w)[ -](?=\w)", "", _plain(name))


def is_number(name: str) -> bool:
    return bool(_NUMERAL.fullmatch(name)) and float(name).is_integer()


def _look_up(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """A class may go by several names, as in 'tench, Tinca tinca', and ImageNet's also by WordNet id."""
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    unspaced: dict[str, set[int]] = {}
    for number, entry in enumerate(classes):
        exact.setdefault(entry, set()).add(number)
        for alias in (entry, *entry.split(",")):
            loose.setdefault(_plain(alias), set()).add(number)
        unspaced.setdefault(_unspaced(entry), set()).add(number)
    ids = {name: match[1] for name in names if (match := _WORDNET_ID.fullmatch(_plain(name)))}
    if len(ids) == len(names):
        if len(classes) == IMAGENET_CLASSES:
            # A list that has the ids itself may order them otherwise.
            loose = {name: {number} for number, name in enumerate(_imagenet().label_names())} | loose
        loose = {_plain(name): loose.get(ids[name], set()) for name in names} | loose
    numbers = {}
    for name in names:
        matches = exact.get(name) or loose.get(_plain(name)) or unspaced.get(_unspaced(name), set())
        if len(matches) != 1:
            problem = (
                f"could be any of the classes {sorted(matches)}" if matches else "is not a class of the model"
            )
            raise InputError(
                f"The label {name!r} {problem}. Use class numbers, or list the names in the model's order "
                "with --classes."
            )
        (numbers[name],) = matches
    return numbers


@cache
def _imagenet() -> Any:
    from timm.data.imagenet_info import ImageNetInfo

    return ImageNetInfo()
