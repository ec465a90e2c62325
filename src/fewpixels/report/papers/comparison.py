"""A paper's table with our figures beside the published ones, as Markdown, CSV and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from fewpixels.core.files import csv_table
from fewpixels.metrics.rates import Mean, Rate
from fewpixels.report.formats import Block, latex_table, markdown_table

NOT_RUN = "not run"
LEGEND = "A cell holds our figure, its 95% interval in brackets, and the published figure after the slash."
_CSV_HEADER = ("block", "row", "column", "ours", "low", "high", "count", "images", "published", "status")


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
        return markdown_table(self.title, self._blocks(), self.notes)

    def latex(self) -> str:
        return latex_table(f"{self.title}. {LEGEND}", self._blocks(), self.notes)

    def csv(self) -> str:
        """A line for each cell."""
        rows: list[Sequence[object]] = [_CSV_HEADER]
        for cell in self.cells:
            ours = cell.ours or Measurement(None)
            figures = ours.value, *(ours.interval or (None, None)), ours.count, ours.images, cell.published
            rows.append(
                [cell.block, cell.row, cell.column, *figures, NOT_RUN if cell.ours is None else "run"]
            )
        return csv_table(rows)

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for block, cells in groupby(self.cells, lambda cell: cell.block):
            texts = {(cell.row, cell.column): str(cell) for cell in cells}
            rows, columns = (list(dict.fromkeys(names)) for names in zip(*texts, strict=True))
            lines = [[row, *(texts.get((row, column), "") for column in columns)] for row in rows]
            blocks.append([[block, *columns], *lines])
        return blocks
