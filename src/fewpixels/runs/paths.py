"""Paths as a run records and shows them."""

from pathlib import Path


def from_any_folder(path: str | Path) -> str:
    return without_home(str(Path(path).expanduser().absolute()))


def without_home(path: str) -> str:
    """With ~ for the home folder, since a report need not say whose it is."""
    if path.startswith("hf:"):
        return "hf:" + without_home(path.removeprefix("hf:"))
    for home in (Path.home(), Path.home().resolve()):
        if home != home.parent and Path(path).is_relative_to(home):
            return f"~/{Path(path).relative_to(home).as_posix()}"
    return path
