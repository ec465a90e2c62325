"""Progress on standard error."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fewpixels.core.errors import printable

SECONDS_BETWEEN_LINES = 30


class Bars:
    """Live bars on a terminal or in a notebook, and an occasional line in a log."""

    def __init__(self, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled)
        self._live = enabled and (self._console.is_terminal or self._console.is_jupyter)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.fields[left]}")
        self._bars = Progress(
            "{task.description}", *columns, console=self._console, refresh_per_second=2, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def say(self, message: str) -> None:
        self._console.print(printable(message), highlight=False, markup=False, soft_wrap=True)

    def add(self, description: str, total: int, already: int = 0) -> Callable[[float], None]:
        """A new bar, and the function that moves it."""
        task = self._bars.add_task(description, total=total, completed=already, left="")
        started = last_printed = time.monotonic()

        def show(done: float) -> None:
            nonlocal last_printed
            now, left = time.monotonic(), ""
            if already < done < total:
                # From the mean speed. Recent speed swings, since each budget starts with its easy images.
                seconds = (now - started) * (total - done) / (done - already)
                left = f"about {timedelta(seconds=round(seconds))} left"
            self._bars.update(task, completed=done, left=left)
            if left and not self._live and now - last_printed >= SECONDS_BETWEEN_LINES:
                last_printed = now
                self.say(f"{description}: {done / total:.0%} of {total} images, {left}")

        return show
