"""The command that would settle a figure which cannot be trusted."""

import hashlib
import shlex
from collections.abc import Sequence
from itertools import pairwise

# The advice is part of a run's summary, which must be the same however the work was shared out.
_WORK_SHARING_OPTIONS = ("--workers", "--threads", "--shard-size")


def how_to_settle(command: Sequence[str] | None, passes: int, untuned: bool) -> str:
    """Advice to repeat the run with the attack `auto` and so many passes, and if `untuned`, on the original.

    `command` holds the words after `fewpixels evaluate` that repeat the run. It is None for one from Python.
    """
    if command is None:
        tuning = " and tuning='off'" if untuned else ""
        return f"To settle them, run the attack 'auto' with passes={passes}{tuning}."
    words = _with_option(_without_options(command, *_WORK_SHARING_OPTIONS), "--passes", str(passes))
    if untuned:
        words = _with_option(words, "--tuning", "off")
    if ("--attack", "auto") not in pairwise(words):
        words += ["--attack", "auto"]
    # A folder of its own, whatever this run's is called.
    out = f"run-{hashlib.sha256(ascii(words).encode()).hexdigest()[:6]}"
    # The shell does not expand a quoted ~, but fewpixels does.
    return f"To settle them, run: {shlex.join(['fewpixels', 'evaluate', *words, '--out', out])}"


def _with_option(words: Sequence[str], option: str, value: str) -> list[str]:
    return [*_without_options(words, option), option, value]


def _without_options(words: Sequence[str], *options: str) -> list[str]:
    """Each option goes, and so does its value, which is the word after it."""
    return [word for before, word in pairwise(["", *words]) if word not in options and before not in options]
