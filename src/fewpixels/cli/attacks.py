"""The verb `attacks`."""

from typing import Annotated

import typer

import fewpixels as fp
from fewpixels.cli.output import handling_errors, print_rows


def attacks(
    name: Annotated[
        str | None, typer.Argument(help="An attack, or your own file.py:Class, whose settings to list.")
    ] = None,
) -> None:
    """List the attacks and what each supports, or one attack's settings."""
    if name is not None:
        _describe(name)
        return
    from fewpixels.search.protocol import takes_patches

    methods = fp.attacks.METHODS
    rows = [
        [name, method.gradients, _how_k_is_met(method), method.summary] for name, method in methods.items()
    ]
    print_rows(["Name", "Gradients", "k", "Method"], rows)
    with_patches = " and ".join(name for name, method in methods.items() if takes_patches(method.settings))
    print("Each takes pixels or values, any eps and regions. All but the generators take targets.")
    print(f"Only {with_patches} take patches. `fewpixels attacks NAME` lists an attack's settings.")


def _describe(spec: str) -> None:
    from fewpixels.attacks.settings import as_text, descriptions_of, parameters_of

    with handling_errors():
        name = fp.attacks.split_spec(spec)[0]
        kind = fp.attacks.class_named(name)
    print((kind.__doc__ or name).partition("\n")[0])
    if name in fp.attacks.TRAINED:
        print("It has no settings. Give its file as --generator.")
        return
    texts = descriptions_of(kind)
    rows = [
        [setting, "needed" if each.default is each.empty else as_text(each.default), texts.get(setting, "")]
        for setting, each in parameters_of(kind).items()
    ]
    if not rows:
        print("It has no settings.")
        return
    print_rows(["Setting", "Default", "Meaning"], rows)
    print(f"Give them as --attack {name}:SETTING=VALUE, with commas between several.")


def _how_k_is_met(method: "fp.attacks.Method") -> str:
    from fewpixels.search.protocol import minimises

    if method.needs_generator:
        return "a generator for each k"
    if not method.sparse:
        return "free, or cut to k"
    return "one search for all k" if minimises(method.settings) else "a search for each k"
