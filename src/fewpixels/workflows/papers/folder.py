"""The folder that a reproduction fills: models, runs and measures, and the tables made from them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.files import hash_of, write_atomically
from fewpixels.core.findings import Code
from fewpixels.data.dataset import ImageData
from fewpixels.report.papers.comparison import LEGEND, Comparison, as_markdown
from fewpixels.runs.run import StoredRun
from fewpixels.runs.store.folder import SUMMARY

FORMAT = 1
RECORD, LOCK, PAGE = "reproduction.json", ".reproduction.lock", "tables.md"


@dataclass(frozen=True)
class Results:
    title: str
    tables: list[Comparison]
    pictures: Mapping[str, bytes | None]
    """PNG files by name; None where there is nothing to show yet."""


@dataclass(frozen=True)
class Folder:
    path: Path
    _opened: dict[str, StoredRun] = field(default_factory=dict, compare=False, repr=False)

    def model(self, name: str) -> Path:
        return self.path / "models" / f"{name}.safetensors"

    def run_path(self, name: str) -> Path:
        return self.path / "runs" / name

    def summary_path(self, name: str) -> Path:
        return self.run_path(name) / SUMMARY

    def run(self, name: str) -> StoredRun | None:
        """Only a finished run, so that no cell rests on the easy or the first part of its images."""
        if name not in self._opened and self.summary_path(name).exists():
            run = StoredRun(self.run_path(name))
            if run.figures.complete:
                self._opened[name] = run
        return self._opened.get(name)

    def runs(self, names: Mapping[str, str]) -> dict[str, StoredRun]:
        """The finished ones, under the same keys."""
        return {key: run for key, name in names.items() if (run := self.run(name))}

    def measure_path(self, name: str) -> Path:
        return self.path / "measures" / f"{name}.json"

    def measure(self, name: str) -> Any:
        path = self.measure_path(name)
        with blamed_on(f"{path} is damaged. Delete it and repeat the command"):
            return json.loads(path.read_bytes()) if path.exists() else None

    def save_measure(self, name: str, content: Any) -> None:
        _write(self.measure_path(name), json.dumps(content, indent=1).encode())

    def claim(self, settings: Mapping[str, Any]) -> None:
        """Record these settings, unless the folder holds others: its tables must not mix two studies."""
        record = self.path / RECORD
        if self.path.exists() and not record.exists():
            litter = (each.name.startswith(".") for each in self.path.iterdir())
            if not self.path.is_dir() or not all(litter):
                raise InputError(f"{self.path} is not an empty folder, and nothing is overwritten.")
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK):
            with blamed_on(f"{record} is damaged"):
                stored = dict(json.loads(record.read_bytes())) if record.exists() else {}
            wanted = json.loads(json.dumps({"format": FORMAT, **settings}))
            if other := [key for key, value in wanted.items() if stored.get(key, value) != value]:
                raise InputError(
                    f"{self.path} holds a reproduction with another {' and '.join(other)}. Nothing was "
                    "changed. Repeat the first command to resume it, or choose another folder."
                )
            _write(record, json.dumps(stored | wanted, indent=1).encode())

    def write(self, results: Results) -> Path:
        files = {f"pictures/{name}.png": png for name, png in results.pictures.items() if png}
        for table in results.tables:
            for suffix, text in (("md", table.markdown()), ("csv", table.csv()), ("tex", table.latex())):
                files[f"tables/{table.name}.{suffix}"] = text.encode(errors="backslashreplace")
        parts = [
            f"# {as_markdown(results.title)}\n",
            f"{LEGEND}\n",
            *(each.markdown() for each in results.tables),
        ]
        files[PAGE] = "\n".join(parts).encode(errors="backslashreplace")
        with FileLock(self.path / LOCK):
            for name, content in files.items():
                _write(self.path / name, content)
        return self.path / PAGE


def fingerprint(data: ImageData) -> str:
    """Enough to tell one data set from another at once. Each run checks its own images in full."""
    if data.labels is None:
        raise InputError(f"The images in {data.origin.path} have no labels.")
    return hash_of([data.labels, data[0][0], data[-1][0]])


def findings_note(runs: Iterable[tuple[str, StoredRun]]) -> list[str]:
    """What the health checks said of the runs behind a table."""
    names: dict[str, dict[str, None]] = {}
    for name, run in runs:
        for finding in run.figures.findings:
            # Every baseline runs alone here, by design.
            if not finding.mended and finding.code is not Code.NO_FULL_SEARCH:
                names.setdefault(finding.code, {})[name] = None
    listed = "; ".join(f"{code} for {', '.join(each)}" for code, each in names.items())
    return [f"Warnings, which each run's summary.json explains: {listed}."] if names else []


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
