"""MkDocs hook: fills in the tables of options and of findings from the code, so that they cannot go stale."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import typer

from fewpixels.checks.table import TABLE
from fewpixels.cli import app


def on_page_markdown(markdown: str, **_: Any) -> str:
    for name, write in {"options": options, "findings": findings}.items():
        marker = f"<!-- generated: {name} -->"
        if marker in markdown:
            markdown = markdown.replace(marker, write())
    return markdown


def options() -> str:
    return "\n\n".join(_sections(typer.main.get_command(app), "fewpixels"))


def findings() -> str:
    rows = [
        (f"`{code}`", row.trust, row.message, row.remedy or "None is needed.") for code, row in TABLE.items()
    ]
    return _table(("Code", "Verdict", "Message", "Remedy"), rows)


def _sections(command: Any, name: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from _sections(subcommand, f"{name} {word}")
        return
    yield f"### {name}\n\n{command.help}"
    if command.params:
        yield _table(("Option", "Default", "Meaning"), map(_option_row, command.params))


def _option_row(parameter: Any) -> tuple[str, str, str]:
    name = parameter.opts[0]
    if parameter.param_type_name == "argument":
        name = parameter.metavar or name.upper()
    if parameter.required:
        default = "required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{parameter.default}`"
    return f'<code style="white-space: nowrap">{name}</code>', default, parameter.help or ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
