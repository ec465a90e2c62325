"""What the user typed, as a command that is valid from any folder."""

from typing import Any

import typer

from fewpixels.core.commands import Command
from fewpixels.runs.paths import from_any_folder, without_home

# These change no figure. And a report is handed on, so it should not give a cluster's address away.
NOT_RECORDED = ("--fail-under", "--json", "--verbose", "--ray")


def typed_command(context: typer.Context, model_spec: str, **filled_in: Any) -> Command:
    """With MODEL and DATA, and the options in a fixed order, less --out. Those `filled_in` count as typed."""
    options: list[tuple[str, str | None]] = []
    for parameter in context.command.params:
        name, flag = str(parameter.name), parameter.opts[0]
        source = context.get_parameter_source(name)
        typed = source is not None and source.name == "COMMANDLINE"
        if flag.startswith("--") and name != "out" and (typed or name in filled_in):
            value = filled_in.get(name, context.params[name])
            values = value if isinstance(value, list | tuple) else [value]
            options += [(flag, None if each is True else _portable(name, each)) for each in values]
    arguments = without_home(model_spec), from_any_folder(context.params["data"])
    return Command(str(context.info_name), arguments, tuple(options))


def _portable(option_name: str, value: Any) -> str:
    from fewpixels.attacks import split_spec
    from fewpixels.data.segmentation import SEGMENTERS
    from fewpixels.models.code import absolute_spec

    if option_name == "attack":
        name, settings = split_spec(value)
        return f"{without_home(absolute_spec(name))}:{settings}".removesuffix(":")
    is_path = (
        option_name in ("weights", "generator", "test")
        or (option_name == "region" and value.lower() not in (*SEGMENTERS, "box"))
        or (option_name == "classes" and "," not in value)
    )
    return from_any_folder(value) if is_path else f"{value:.12g}" if isinstance(value, float) else str(value)
