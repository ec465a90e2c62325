"""The command that would settle a figure which cannot be trusted."""

import hashlib
import shlex
from collections.abc import Sequence
from itertools import pairwise

# The advice is part of a run's summary, which must be the same however the work was shared out.
_WORK_SHARING_OPTIONS = ("--workers", "--threads", "--shard-size")
# And whatever the run's folder is called. This stands for it, until `for_folder` fills it in.
RUN_FOLDER = "RUN_FOLDER"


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
    # More passes and a further attack extend the run, but other tuning needs a folder of its own.
    out = f"run-{hashlib.sha256(ascii(words).encode()).hexdigest()[:6]}" if untuned else RUN_FOLDER
    # The shell does not expand a quoted ~, but fewpixels does.
    return f"To settle them, run: {shlex.join(['fewpixels', 'evaluate', *words, '--out', out])}"


def for_folder(advice: str, out: str) -> str:
    """Text that ends in a command from `how_to_settle`, with the run's folder filled in."""
    if not advice.endswith(f" --out {RUN_FOLDER}"):
        return advice
    return advice.removesuffix(RUN_FOLDER) + shlex.quote(out)


def _with_option(words: Sequence[str], option: str, value: str) -> list[str]:
    return [*_without_options(words, option), option, value]


def _without_options(words: Sequence[str], *options: str) -> list[str]:
    """Each option goes, and so does its value, which is the word after it."""
    return [word for before, word in pairwise(["", *words]) if word not in options and before not in options]
