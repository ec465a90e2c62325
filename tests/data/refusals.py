"""For fuzz tests: telling a proper refusal from a bug of ours that `as_input_error` has put on the file."""

import traceback
from contextlib import contextmanager
from pathlib import Path

import fewpixels as fp

PACKAGE = Path(fp.__file__).parent
# A parser written in C has no frame of its own, so its errors seem to come from the line that calls it.
# Most raise types of their own, but the unpickler raises whatever the pickle leads it to.
UNPICKLING = "_ArraysOnly("


@contextmanager
def may_be_refused(naming=""):
    """Lets an InputError pass if its message has `naming`, and no accident in fewpixels caused it."""
    try:
        yield
    except fp.InputError as error:
        cause = error
        while cause := cause.__cause__:
            assert not is_our_bug(cause), f"A bug was reported as bad input: {error}"
        assert str(error) and naming in str(error)


def is_our_bug(error):
    """A built-in error, such as IndexError or TypeError, that a line in fewpixels raised."""
    if type(error).__module__ != "builtins" or isinstance(error, OSError):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    unpickling = any(UNPICKLING in frame.line for frame in frames)
    return Path(frames[-1].filename).is_relative_to(PACKAGE) and not unpickling
