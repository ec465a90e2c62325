"""The folder that a reproduction fills: models, runs and measures, and the tables made from them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import write_atomically
from fewpixels.core.findings import Code
from fewpixels.report.formats import escape_markdown
from fewpixels.report.papers.comparison import LEGEND, Comparison
from fewpixels.runs.run import StoredRun
from fewpixels.runs.store.folder import SUMMARY

FORMAT = 1
RECORD = "reproduction.json"
LOCK = ".reproduction.lock"
PAGE = "tables.md"


@dataclass(frozen=True)
class Results:
    title: str
    tables: list[Comparison]
    pictures: Mapping[str, bytes | None]
    """PNG files by name; None where there is nothing to show yet."""


@dataclass(frozen=True)
class StudyFolder:
    """A run or a measure is stored under the name of its job."""

    path: Path
    _finished: dict[str, StoredRun] = field(default_factory=dict, compare=False, repr=False)

    def model_path(self, name: str) -> Path:
        return self.path / "models" / f"{name}.safetensors"

    def run_path(self, name: str) -> Path:
        return self.path / "runs" / name

    def summary_path(self, name: str) -> Path:
        return self.run_path(name) / SUMMARY

    def finished_run(self, name: str) -> StoredRun | None:
        """None until it is complete, so that no cell rests on the easy or the first part of its images."""
        if name not in self._finished and self.summary_path(name).exists():
            run = StoredRun(self.run_path(name))
            if run.figures.complete:
                self._finished[name] = run
        return self._finished.get(name)

    def finished_runs(self, names: Mapping[str, str]) -> dict[str, StoredRun]:
        """From titles and the names of jobs, to the same titles and their runs."""
        return {title: run for title, name in names.items() if (run := self.finished_run(name))}

    def measure_path(self, name: str) -> Path:
        return self.path / "measures" / f"{name}.json"

    def read_measure(self, name: str) -> Any:
        """A small result that is no run, such as a time. None until its job is finished."""
        path = self.measure_path(name)
        with as_input_error(f"{path} is damaged. Delete it and repeat the command"):
            return json.loads(path.read_bytes()) if path.exists() else None

    def write_measure(self, name: str, content: Any) -> None:
        _write(self.measure_path(name), json.dumps(content, indent=1).encode())

    def claim(self, settings: Mapping[str, Any]) -> None:
        """Record these settings, unless the folder holds others: its tables must not mix two studies."""
        record = self.path / RECORD
        if self.path.exists() and not record.exists():
            empty = self.path.is_dir() and all(path.name.startswith(".") for path in self.path.iterdir())
            if not empty:
                raise InputError(f"{self.path} is not an empty folder, and nothing is overwritten.")
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK):
            with as_input_error(f"{record} is damaged"):
                stored = dict(json.loads(record.read_bytes())) if record.exists() else {}
            # Through JSON and back, so that tuples compare equal to the stored lists.
            current = json.loads(json.dumps({"format": FORMAT, **settings}))
            if differing := [key for key, value in current.items() if stored.get(key, value) != value]:
                raise InputError(
                    f"{self.path} holds a reproduction with another {' and '.join(differing)}. Nothing was "
                    "changed. Repeat the first command to resume it, or choose another folder."
                )
            _write(record, json.dumps(stored | current, indent=1).encode())

    def write(self, results: Results) -> Path:
        files = {f"pictures/{name}.png": png for name, png in results.pictures.items() if png}
        for table in results.tables:
            for suffix, text in (("md", table.markdown()), ("csv", table.csv()), ("tex", table.latex())):
                files[f"tables/table-{table.number}.{suffix}"] = text.encode(errors="backslashreplace")
        opening = f"# {escape_markdown(results.title)}\n\n{LEGEND}\n"
        page = "\n".join([opening, *(table.markdown() for table in results.tables)])
        files[PAGE] = page.encode(errors="backslashreplace")
        with FileLock(self.path / LOCK):
            for name, content in files.items():
                _write(self.path / name, content)
        return self.path / PAGE


def findings_note(runs: Iterable[tuple[str, StoredRun]]) -> list[str]:
    """A note, or none, on what the health checks said of a table's runs. Each comes with its method."""
    methods_by_code: dict[str, list[str]] = defaultdict(list)
    for method, run in runs:
        for finding in run.figures.findings:
            # Every baseline runs alone here, by design.
            if not finding.mended and finding.code is not Code.NO_FULL_SEARCH:
                methods_by_code[finding.code].append(method)
    listed = [f"{code} for {', '.join(dict.fromkeys(methods))}" for code, methods in methods_by_code.items()]
    return [f"Warnings, which each run's summary.json explains: {'; '.join(listed)}."] if listed else []


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
