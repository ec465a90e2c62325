"""`fp.write_report`: the file's suffix chooses the format."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fewpixels.core.errors import InputError
from fewpixels.core.files import write_atomically
from fewpixels.report import text_files
from fewpixels.report.figure_files import pdf_of, svg_of
from fewpixels.report.page import numbered, page_of
from fewpixels.runs.run import StoredRun

_MARK = "fewpixels report"
_MARKDOWN_MARK = f"<!-- {_MARK}: writing it again overwrites this file -->"
_LATEX_MARK = f"% {_MARK}: writing it again overwrites this file."
_LATEX_NEEDS = (
    "% It needs the package graphicx. Names outside the Latin alphabet need LuaLaTeX and a font for them."
)


class _Format(NamedTuple):
    content: Callable[[dict[str, StoredRun]], str | bytes]
    mark: str
    """A pattern for the start of such a report. A user's own file may have a report pasted into it."""


_PAGE = _Format(page_of, f"<!doctype html>.{{,1000}}<title>{_MARK}")
_FORMATS = {
    ".html": _PAGE,
    ".htm": _PAGE,
    ".md": _Format(
        lambda runs: f"{_MARKDOWN_MARK}\n\n{text_files.markdown_of(runs)}", re.escape(_MARKDOWN_MARK)
    ),
    ".tex": _Format(
        lambda runs: f"{_LATEX_MARK}\n{_LATEX_NEEDS}\n{text_files.latex_of(runs)}", re.escape(_LATEX_MARK)
    ),
    ".csv": _Format(text_files.results_csv, ",".join(text_files.RESULT_COLUMNS) + "\r\n"),
    ".pdf": _Format(lambda runs: pdf_of(runs, _MARK), rf"%PDF.*/Creator \({_MARK}\)"),
    ".svg": _Format(lambda runs: svg_of(runs, _MARK), rf"<\?xml.{{,2000}}<dc:title>{_MARK}</dc:title>"),
}
_PER_IMAGE = _Format(text_files.images_csv, ",".join(text_files.IMAGE_COLUMNS))


def write_report(
    run: StoredRun | str | Path,
    *others: StoredRun | str | Path,
    out: str | Path | None = None,
    per_image: bool = False,
) -> Path:
    """Write a run's answer, tables and examples as one HTML page that works offline, or in another format.

    It needs only the run folders, not the model or the data.

    Args:
        run: A run, or the path of its folder.
        *others: Further runs. The report then opens with all of them side by side.
        out: The file to write: a page (.html), tables (.md, .tex or .csv) or charts (.pdf or .svg). By
            default it is report.html in the first run's folder.
        per_image: Write a CSV file with a row for each image; by default images.csv in that folder.

    Returns:
        The path of the file.

    Raises:
        InputError: If the file exists and is not such a report. Only a report is overwritten.
    """
    runs = [given if isinstance(given, StoredRun) else StoredRun(given) for given in (run, *others)]
    path = (
        runs[0].path / ("images.csv" if per_image else "report.html")
        if out is None
        else Path(out).expanduser()
    )
    formats = {".csv": _PER_IMAGE} if per_image else _FORMATS
    if (chosen := formats.get(path.suffix.lower())) is None:
        raise InputError(f"{path} is not a report's name, which ends in {', '.join(formats)}.")
    if path.exists() and not (
        path.is_file() and re.match(chosen.mark.encode(), path.read_bytes().lstrip(), re.DOTALL)
    ):
        raise InputError(f"{path} exists and is not a report. Nothing is overwritten; choose another --out.")
    content = chosen.content(numbered(runs))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(
        path, content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    )
    return path
