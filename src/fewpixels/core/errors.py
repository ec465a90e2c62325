"""The errors that fewpixels raises on purpose."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real

RAISED_BY_MODEL = "It was raised while the model ran."
"""A note on an exception that keeps its own type."""

notes = logging.getLogger("fewpixels.notes")
"""For choices made on the user's behalf, and a training's warnings. The command line prints them."""


class InputError(ValueError):
    """A model, file or setting cannot be used. The message names the cause, and usually the remedy.

    The command line prints the message and exits with status 2.
    """


class BudgetError(RuntimeError):
    """An attack proposed an example that the budget forbids, which is a bug in that attack.

    The message names the rule that it broke. The example is never counted, and the attack stops.
    """


class CertificateError(RuntimeError):
    """An example lies within a certified radius, so the certificate is false. The run then gives no figures.

    Either the model mixes its views in a way that the checks missed, or fewpixels has a bug.
    """


class WorkerDiedError(OSError):
    """A worker's process ended while it had a shard, and so did those that took its place."""


@contextmanager
def as_input_error(context: str) -> Iterator[None]:
    """Turn any failure of a file parser or of the user's code into a one-line InputError."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{context} ({one_line(error)})") from error


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # TorchScript gives the cause last, under a traceback of its own.
    cause = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return f"{type(error).__name__}: {cause}"


def printable(text: str) -> str:
    """With control characters spelt out, since a name from a file could otherwise steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a number above 0, not {value!r}.")


def check_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InputError(f"{name} must be above 0 and at most 1, not {value!r}.")
