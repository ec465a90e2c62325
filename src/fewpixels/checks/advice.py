"""The command that would settle a figure which cannot be trusted."""

import hashlib
import shlex
from collections.abc import Sequence
from itertools import pairwise

# A run's summary is the same however its work was shared out, so the command says nothing of that.
_SHARING = ("--workers", "--threads", "--shard-size")


def how_to_settle(command: Sequence[str] | None, passes: int, untuned: bool) -> str:
    """`command` holds the words after `fewpixels evaluate` that repeat the run."""
    if command is None:
        tuning = " and tuning='off'" if untuned else ""
        return f"To settle them, run the attack 'auto' with passes={passes}{tuning}."
    options = {"--passes": str(passes), **({"--tuning": "off"} if untuned else {})}
    replaced = {*options, *_SHARING}
    words = [word for before, word in pairwise(["", *command]) if not replaced & {before, word}]
    if ("--attack", "auto") not in pairwise(words):
        options["--attack"] = "auto"
    words += [word for pair in options.items() for word in pair]
    # A folder of its own, whatever this run's is called.
    out = f"run-{hashlib.sha256(ascii(words).encode()).hexdigest()[:6]}"
    # A quoted ~ would not be expanded by the shell, but fewpixels expands it.
    return f"To settle them, run: {shlex.join(['fewpixels', 'evaluate', *words, '--out', out])}"
