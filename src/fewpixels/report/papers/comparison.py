"""A paper's table with our figures beside the published ones, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from fewpixels.core.files import escape_formula
from fewpixels.metrics.rates import Mean, Rate

NOT_RUN = "not run"
LEGEND = "A cell holds our figure, its 95% interval in brackets, and the published figure after the slash."
_CSV_HEADER = ("block", "row", "column", "ours", "low", "high", "count", "images", "published", "status")
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},
}


@dataclass(frozen=True)
class Measurement:
    value: float | None
    """None if it was run, but no image counts towards it."""
    interval: tuple[float, float] | None = None
    images: int | None = None
    count: int | None = None

    @classmethod
    def percent(cls, rate: Rate) -> Self:
        if rate.value is None:
            return cls(None, images=0)
        low, high = rate.interval
        return cls(100 * rate.value, (100 * low, 100 * high), rate.total, rate.count)

    @classmethod
    def mean(cls, mean: Mean, scale: float = 1.0) -> Self:
        value = None if mean.value is None else scale * mean.value
        interval = None if mean.interval is None else (scale * mean.interval[0], scale * mean.interval[1])
        return cls(value, interval, mean.total)

    def __format__(self, spec: str) -> str:
        if self.value is None:
            return "n/a"
        if self.interval is None:
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} ({self.interval[0]:{spec}}-{self.interval[1]:{spec}})"


@dataclass(frozen=True)
class Cell:
    block: str
    """The title of a group of rows that follow one another and share their columns."""
    row: str
    column: str
    ours: Measurement | None
    """None if it was not run."""
    published: float | None = None
    format_spec: str = ".1f"

    def __str__(self) -> str:
        ours = NOT_RUN if self.ours is None else format(self.ours, self.format_spec)
        return ours if self.published is None else f"{ours} / {self.published:g}"


@dataclass(frozen=True)
class Comparison:
    number: int
    """The table's number in the paper."""
    subject: str
    cells: list[Cell]
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"Table {self.number}: {self.subject}"

    def markdown(self) -> str:
        paragraphs = [f"## {escape_markdown(self.title)}"]
        for block in self._blocks(escape_markdown):
            header, *rows = (f"| {' | '.join(row)} |" for row in block)
            paragraphs.append("\n".join([header, "|---" * len(block[0]) + "|", *rows]))
        return "\n\n".join([*paragraphs, *map(escape_markdown, self.notes)]) + "\n"

    def latex(self) -> str:
        """One table environment, which needs the package graphicx."""
        blocks = list(self._blocks(_escape_latex))
        lines = []
        for block in blocks:
            header, *rows, last = (" & ".join(row) + r" \\" for row in block)
            lines += [rf"{header} \hline", *rows, rf"{last} \hline"]
        columns = "l" + "r" * (max(len(block[0]) for block in blocks) - 1)
        return "\n".join(
            [
                r"\begin{table}",
                rf"\caption{{{_escape_latex(self.title)}. {_escape_latex(LEGEND)}}}",
                rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{\begin{{tabular}}{{{columns}}}",
                r"\hline",
                *lines,
                r"\end{tabular}}",
                *(rf"\par{{\footnotesize {_escape_latex(note)}}}" for note in self.notes),
                "\\end{table}\n",
            ]
        )

    def csv(self) -> str:
        """A line for each cell."""
        text = io.StringIO()
        table = csv.writer(text)
        table.writerow(_CSV_HEADER)
        for cell in self.cells:
            ours = cell.ours or Measurement(None)
            figures = ours.value, *(ours.interval or (None, None)), ours.count, ours.images, cell.published
            status = NOT_RUN if cell.ours is None else "run"
            table.writerow([*map(escape_formula, (cell.block, cell.row, cell.column)), *figures, status])
        return text.getvalue()

    def _blocks(self, escape: Callable[[str], str]) -> Iterator[list[list[str]]]:
        """Each is a header and then rows."""
        for block, cells in groupby(self.cells, lambda cell: cell.block):
            texts = {(cell.row, cell.column): str(cell) for cell in cells}
            rows, columns = (list(dict.fromkeys(names)) for names in zip(*texts, strict=True))
            lines = [[block, *columns]]
            lines += [[row, *(texts.get((row, column), "") for column in columns)] for row in rows]
            yield [list(map(escape, line)) for line in lines]


def escape_markdown(text: str) -> str:
    # An underscore within a word starts no emphasis.
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))
