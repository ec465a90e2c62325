"""The built-in attacks, and the table of their names.

To add one, write its file, and give it three lines here: an import, a name in `__all__` and a row of
`METHODS`. The command line and the conformance tests read that table.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewpixels.attacks.auto.cascade import Auto
from fewpixels.attacks.auto.label_search import LabelSearch
from fewpixels.attacks.auto.local_search import LocalSearch
from fewpixels.attacks.auto.patch_search import PatchWalk
from fewpixels.attacks.auto.vertex import Vertex
from fewpixels.attacks.baselines.black_box.corner_search import CornerSearch
from fewpixels.attacks.baselines.black_box.exhaustive import Exhaustive
from fewpixels.attacks.baselines.black_box.one_pixel import OnePixel
from fewpixels.attacks.baselines.black_box.sa_moo import SAMOO
from fewpixels.attacks.baselines.black_box.sparse_rs import SparseRS
from fewpixels.attacks.baselines.radar.in_target import TRPG, TSAAPeng
from fewpixels.attacks.baselines.radar.laa import LAA
from fewpixels.attacks.baselines.radar.tsaa_he import TSAAHe
from fewpixels.attacks.baselines.white_box.frank_wolfe import FrankWolfe
from fewpixels.attacks.baselines.white_box.greedyfool import GreedyFool
from fewpixels.attacks.baselines.white_box.homotopy import Homotopy
from fewpixels.attacks.baselines.white_box.jsma import JSMA
from fewpixels.attacks.baselines.white_box.pgd0 import PGD0
from fewpixels.attacks.baselines.white_box.sapf import SAPF
from fewpixels.attacks.baselines.white_box.sigma_zero import SigmaZero
from fewpixels.attacks.baselines.white_box.sparse_autoattack import SparseAutoAttack
from fewpixels.attacks.baselines.white_box.sparse_pgd import SparsePGD
from fewpixels.attacks.baselines.white_box.sparsefool import SparseFool
from fewpixels.attacks.baselines.white_box.strattack import StrAttack
from fewpixels.attacks.common.patches import refuse_patches
from fewpixels.attacks.saif import SAIF
from fewpixels.attacks.settings import changed_settings, with_settings
from fewpixels.attacks.trained import FSAA, Trained, method_of
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.models.code import absolute_spec, imported
from fewpixels.models.model_file import read_model_file
from fewpixels.search.protocol import Attack, minimises, takes_patches

__all__ = [
    "FSAA",
    "JSMA",
    "LAA",
    "METHODS",
    "PGD0",
    "SAIF",
    "SAMOO",
    "SAPF",
    "TRPG",
    "Attack",
    "Auto",
    "CornerSearch",
    "Exhaustive",
    "FrankWolfe",
    "GreedyFool",
    "Homotopy",
    "LabelSearch",
    "LocalSearch",
    "OnePixel",
    "SigmaZero",
    "SparseAutoAttack",
    "SparseFool",
    "SparsePGD",
    "SparseRS",
    "StrAttack",
    "TSAAHe",
    "TSAAPeng",
    "Trained",
    "Vertex",
    "load_generator",
    "names",
    "resolve",
]


@dataclass(frozen=True)
class Method:
    """One row of `METHODS`."""

    settings: type[Attack]
    """The attack's class."""
    summary: str
    """One line for `fewpixels attacks`."""
    gradients: str
    """Whether it uses the model's gradients, in words for the same list."""
    sparse: bool = True
    """False for a method that aims at a small L2 or L-infinity norm, and is meant for `k=None`."""
    reconstruction: bool = False
    """Whether it is built from a short description, and so is not the authors' algorithm."""

    @property
    def needs_generator(self) -> bool:
        """Whether it must be given a file from `fp.train_generator`."""
        return issubclass(self.settings, Trained)


METHODS = {
    "auto": Method(Auto, "Vertex and a local search in turns (the default)", "where they help"),
    "vertex": Method(Vertex, "Keeps the best moves, and measures many new ones in one gradient", "yes"),
    "saif": Method(SAIF, "Frank-Wolfe on a mask and a perturbation, rounded to k", "yes"),
    "fsaa": Method(FSAA, "One step of a trained generator; untargeted", "in training"),
    "sigma-zero": Method(SigmaZero, "Adam on the margin plus a smooth count", "yes"),
    "sparse-pgd": Method(SparsePGD, "Gradient steps on the values and on a top-k mask", "yes"),
    "sparse-rs": Method(SparseRS, "Random search over corners of the box", "no"),
    "sparse-autoattack": Method(SparseAutoAttack, "Both variants of sparse-pgd, and then sparse-rs", "yes"),
    "local-search": Method(LocalSearch, "Random search, mostly near the changes that work", "no"),
    "label-search": Method(LabelSearch, "Shrinks a known example; needs only the predicted class", "no"),
    "exhaustive": Method(Exhaustive, "Every change of one unit to a corner of the box", "no"),
    "frank-wolfe": Method(FrankWolfe, "SAIF with no mask; changes every pixel", "yes", sparse=False),
    # What the SAIF and FSAA papers compare with.
    "sparsefool": Method(SparseFool, "Crosses DeepFool's boundary with the steepest values", "yes"),
    "greedyfool": Method(GreedyFool, "Adds the steepest units, then drops the needless ones", "yes"),
    "pgd0": Method(PGD0, "Gradient steps, each projected on k units", "yes"),
    "homotopy": Method(Homotopy, "Proximal gradient with a falling price for each unit", "yes"),
    "sapf": Method(SAPF, "ADMM on a binary mask, between fits of the magnitudes", "yes"),
    "sa-moo": Method(SAMOO, "Evolves k units, then lowers their L2 norm", "no"),
    "jsma": Method(JSMA, "Raises the most salient pair of units at each step", "yes"),
    "one-pixel": Method(OnePixel, "Differential evolution on places and colours", "no"),
    "corner-search": Method(CornerSearch, "Ranks changes of one unit, then combines the best", "no"),
    "strattack": Method(StrAttack, "ADMM for faint changes in few blocks", "yes", sparse=False),
    "tsaa-he": Method(TSAAHe, "One step of a generator with a quantised mask; untargeted", "in training"),
    "tsaa-peng": Method(
        TSAAPeng, "Reconstruction: Adam on the brightest pixels", "yes", sparse=False, reconstruction=True
    ),
    "laa": Method(LAA, "Reconstruction: evolves a cluster in the Otsu region", "no", reconstruction=True),
    "trpg": Method(
        TRPG, "Reconstruction: Adam on the Gabor region", "yes", sparse=False, reconstruction=True
    ),
}
"""Every built-in attack, by the name that `method=` and `--attack` take."""

TRAINED = {name: method.settings for name, method in METHODS.items() if issubclass(method.settings, Trained)}


def names() -> list[str]:
    """List the names of the built-in attacks."""
    return list(METHODS)


def resolve(method: str | Attack) -> Attack:
    """Turn a name into that attack.

    Args:
        method: One of `names()`, or your own class as "file.py:Class" or "module:Class", whose code is then
            run. Settings may follow, as in "saif:loss=cw,steps=50". An attack is returned as it is.
    """
    attack: object = method
    if isinstance(method, str):
        name, settings = split_spec(method)
        attack = with_settings(name, class_named(name), settings)
    if isinstance(attack, type) or not isinstance(attack, Attack):
        raise InputError(
            f"An attack is a name, or an object with a run(search) method such as SAIF(), not {method!r}."
        )
    return attack


def split_spec(spec: str) -> tuple[str, str]:
    """The attack's name or class, and its settings."""
    name, _, settings = spec.partition(":")
    own = re.fullmatch(r"((?:.+?\.py|[\w.]+):\w+)(?::(.*))?", spec, re.IGNORECASE)
    return (own[1], own[2] or "") if own and name not in METHODS else (name, settings)


def class_named(name: str) -> Any:
    """Of a built-in attack, or the user's own."""
    if ":" in name:
        return imported(absolute_spec(name))
    if name not in METHODS:
        raise InputError(
            f"There is no attack named {name!r}. The names are {', '.join(METHODS)}. Yours is file.py:Class."
        )
    return METHODS[name].settings


def by_name(methods: str | Attack | Sequence[str | Attack]) -> dict[str, Attack]:
    """Each under its name in a run's results, which has the settings that differ from the defaults."""
    if isinstance(methods, str) or not isinstance(methods, Sequence):
        methods = [methods]
    named: dict[str, Attack] = {}
    for attack in map(resolve, methods):
        if attack in named.values():
            continue
        name = f"{name_of(attack)}:{changed_settings(attack)}".removesuffix(":")
        if name in named:
            # Two generators, say, differ in what is no setting.
            name = f"{name_of(attack)}:{changed_settings(attack, named[name])}".removesuffix(":")
        if name in named:
            name += f" ({len(named) + 1})"
        named[name] = attack
    return named


def method_in(name: str) -> str:
    """From a name in a run's results to that of its method. Before release 0.11.0, a second one got "-2"."""
    return re.sub(r":.*|-[0-9]+$", "", name)


def name_of(attack: Attack) -> str:
    """Give the name of a built-in attack, or the class name of any other.

    Args:
        attack: An object with a `run(search)` method.
    """
    known = (name for name, method in METHODS.items() if type(attack) is method.settings)
    return next(known, type(attack).__name__)


def label(name: str) -> str:
    """Give an attack's name as reports show it, which marks a reconstruction as one.

    Args:
        name: As in a run's results, with any settings.
    """
    method = METHODS.get(method_in(name))
    return f"{name} (reconstruction)" if method and method.reconstruction else name


def fallback_for(attack: Attack, budget: Budget) -> Attack:
    """The black-box attack that takes over where gradients fail. It minimises the count if `attack` does."""
    if not minimises(attack):
        return SparseRS()
    return PatchWalk() if budget.unit_type.is_patch else LocalSearch()


def check_supported(attack: Attack, budget: Budget, shape: tuple[int, ...], targeted: bool) -> None:
    """Refuse a job that the attack cannot do, before anything is computed or written."""
    if not takes_patches(attack):
        refuse_patches(name_of(attack), budget)
    if isinstance(attack, Trained):
        attack.check(shape, targeted)


def load_generator(file: str | Path) -> Trained:
    """Load a trained generator as the attack that it was trained for, `FSAA` or `TSAAHe`.

    Args:
        file: A file that `fp.train_generator` wrote.
    """
    card, _ = read_model_file(Path(file).expanduser(), "generator")
    method = method_of(card)
    if method not in TRAINED:
        raise InputError(f"{file} holds a generator for {method!r}. Upgrade fewpixels to open it.")
    return TRAINED[method](file)
