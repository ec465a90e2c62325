"""The errors that fewpixels raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral


class InputError(ValueError):
    """A model, file or setting cannot be used. The message names the cause."""


class BudgetError(RuntimeError):
    """An attack proposed an example that the budget forbids, which is a bug in that attack."""


@contextmanager
def blamed_on(context: str) -> Iterator[None]:
    """Turn any failure of a file parser or of the user's code into a one-line InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{context} ({type(error).__name__}: {reason})") from error


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
