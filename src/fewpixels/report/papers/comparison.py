"""A paper's table with our figures beside the published ones, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from fewpixels.core.files import as_cell
from fewpixels.metrics.rates import Mean, Rate

NOT_RUN = "not run"
LEGEND = "A cell holds our figure, its 95% interval in brackets, and the published figure after the slash."
_COLUMNS = ("block", "row", "column", "ours", "low", "high", "count", "images", "published", "status")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"} | {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},
}


@dataclass(frozen=True)
class Figure:
    value: float | None
    """None if it was run, but no image counts towards it."""
    interval: tuple[float, float] | None = None
    images: int | None = None
    count: int | None = None

    @staticmethod
    def percent(rate: Rate) -> "Figure":
        if rate.value is None:
            return Figure(None, images=0)
        low, high = rate.interval
        return Figure(100 * rate.value, (100 * low, 100 * high), rate.total, rate.count)

    @staticmethod
    def mean(mean: Mean, scale: float = 1.0) -> "Figure":
        interval = mean.interval and (scale * mean.interval[0], scale * mean.interval[1])
        return Figure(mean.value and scale * mean.value, interval, mean.total)


@dataclass(frozen=True)
class Cell:
    block: str
    """Rows that follow one another in a block share their columns."""
    row: str
    column: str
    ours: Figure | None
    """None if it was not run."""
    published: float | None = None
    form: str = ".1f"

    def __str__(self) -> str:
        if self.ours is None or self.ours.value is None:
            text = NOT_RUN if self.ours is None else "n/a"
        else:
            text = f"{self.ours.value:{self.form}}"
            if self.ours.interval:
                text += " ({:{form}}-{:{form}})".format(*self.ours.interval, form=self.form)
        return text if self.published is None else f"{text} / {self.published:g}"


@dataclass(frozen=True)
class Comparison:
    name: str
    """Of its files."""
    title: str
    cells: list[Cell]
    notes: list[str] = field(default_factory=list)

    def markdown(self) -> str:
        def line(texts: list[str]) -> str:
            return f"| {' | '.join(texts)} |"

        blocks = [
            "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
            for header, *rows in self._blocks(as_markdown)
        ]
        return "\n\n".join([f"## {as_markdown(self.title)}", *blocks, *map(as_markdown, self.notes)]) + "\n"

    def latex(self) -> str:
        """One table environment, which needs the package graphicx."""
        blocks = list(self._blocks(_as_latex))
        lines = [
            " & ".join(row) + r" \\" + r" \hline" * (number in (0, len(block) - 1))
            for block in blocks
            for number, row in enumerate(block)
        ]
        columns = "l" + "r" * (max(len(block[0]) for block in blocks) - 1)
        return "\n".join(
            [
                r"\begin{table}",
                rf"\caption{{{_as_latex(self.title)}. {_as_latex(LEGEND)}}}",
                rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{\begin{{tabular}}{{{columns}}}",
                r"\hline",
                *lines,
                r"\end{tabular}}",
                *(rf"\par{{\footnotesize {_as_latex(note)}}}" for note in self.notes),
                "\\end{table}\n",
            ]
        )

    def csv(self) -> str:
        """A line for each cell."""
        text = io.StringIO()
        table = csv.writer(text)
        table.writerow(_COLUMNS)
        for cell in self.cells:
            ours = cell.ours or Figure(None)
            figures = ours.value, *(ours.interval or (None, None)), ours.count, ours.images, cell.published
            status = NOT_RUN if cell.ours is None else "run"
            table.writerow([*map(as_cell, (cell.block, cell.row, cell.column)), *figures, status])
        return text.getvalue()

    def _blocks(self, escape: Callable[[str], str]) -> Iterator[list[list[str]]]:
        """Each is a header and then rows."""
        for block, members in groupby(self.cells, lambda cell: cell.block):
            texts = {(cell.row, cell.column): str(cell) for cell in members}
            rows, columns = (list(dict.fromkeys(names)) for names in zip(*texts, strict=True))
            lines = [
                [block, *columns],
                *([row, *(texts.get((row, each), "") for each in columns)] for row in rows),
            ]
            yield [list(map(escape, line)) for line in lines]


def as_markdown(text: str) -> str:
    # An underscore within a word starts no emphasis.
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _as_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))
