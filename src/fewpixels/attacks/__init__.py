"""The attacks, and the one table of their names."""

import re
from dataclasses import dataclass
from pathlib import Path

from fewpixels.attacks.auto.cascade import Auto
from fewpixels.attacks.auto.local_search import LocalSearch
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
from fewpixels.attacks.baselines.white_box.sparse_pgd import SparsePGD
from fewpixels.attacks.baselines.white_box.sparsefool import SparseFool
from fewpixels.attacks.baselines.white_box.strattack import StrAttack
from fewpixels.attacks.fsaa import FSAA, Trained, method_of
from fewpixels.attacks.saif import SAIF
from fewpixels.core.errors import InputError
from fewpixels.models.model_file import read_model_file
from fewpixels.search.search import Attack, minimises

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
    "LocalSearch",
    "OnePixel",
    "SigmaZero",
    "SparseFool",
    "SparsePGD",
    "SparseRS",
    "StrAttack",
    "TSAAHe",
    "TSAAPeng",
    "Trained",
    "Vertex",
    "label",
    "load_generator",
    "name_of",
    "names",
    "resolve",
]


@dataclass(frozen=True)
class Method:
    settings: type[Attack]
    summary: str
    gradients: str
    sparse: bool = True
    needs_generator: bool = False
    reconstruction: bool = False
    """Built from a short description, so it is not the authors' algorithm."""


METHODS = {
    "auto": Method(Auto, "Vertex, a search for sizes, then a local search (the default)", "first stage"),
    "vertex": Method(Vertex, "Keeps the best moves, and measures many new ones in one gradient", "yes"),
    "saif": Method(SAIF, "Frank-Wolfe on a mask and a perturbation, rounded to k", "yes"),
    "fsaa": Method(FSAA, "One step of a trained generator; untargeted", "in training", needs_generator=True),
    "sigma-zero": Method(SigmaZero, "Adam on the margin plus a smooth count", "yes"),
    "sparse-pgd": Method(SparsePGD, "Gradient steps on the values and on a top-k mask", "yes"),
    "sparse-rs": Method(SparseRS, "Random search over corners of the box", "no"),
    "local-search": Method(LocalSearch, "Random search, mostly near the changes that work", "no"),
    "exhaustive": Method(Exhaustive, "Every change of one unit to a corner of the box", "no"),
    "frank-wolfe": Method(FrankWolfe, "SAIF with no mask; changes every pixel", "yes", sparse=False),
}
# What the SAIF and FSAA papers compare with.
BASELINES = {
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
    "tsaa-he": Method(
        TSAAHe,
        "One step of a generator with a quantised mask; untargeted",
        "in training",
        needs_generator=True,
    ),
    "tsaa-peng": Method(
        TSAAPeng, "Reconstruction: Adam on the brightest pixels", "yes", sparse=False, reconstruction=True
    ),
    "laa": Method(LAA, "Reconstruction: evolves a cluster in the Otsu region", "no", reconstruction=True),
    "trpg": Method(
        TRPG, "Reconstruction: Adam on the Gabor region", "yes", sparse=False, reconstruction=True
    ),
}
METHODS |= BASELINES


def names() -> list[str]:
    return list(METHODS)


def resolve(method: str | Attack) -> Attack:
    """A name gives that method with its default settings."""
    if isinstance(method, str):
        if method not in METHODS:
            raise InputError(f"There is no attack named {method!r}. The names are {', '.join(METHODS)}.")
        return METHODS[method].settings()
    if isinstance(method, type) or not isinstance(method, Attack):
        raise InputError(
            f"An attack is a name, or an object with a run(search) method such as SAIF(), not {method!r}."
        )
    return method


def name_of(attack: Attack) -> str:
    known = (name for name, method in METHODS.items() if type(attack) is method.settings)
    return next(known, type(attack).__name__)


def label(name: str) -> str:
    """A name from a run's results, as it is shown to people."""
    method = METHODS.get(_unnumbered(name))
    return f"{name} (reconstruction)" if method and method.reconstruction else name


def _unnumbered(name: str) -> str:
    """A run numbers a method that it holds under several settings."""
    return re.sub(r"-[0-9]+$", "", name)


def fallback_for(attack: Attack) -> Attack:
    """What takes over where gradients fail. It must go on to the same small counts."""
    return LocalSearch() if minimises(attack) else SparseRS()


def check_supported(attack: Attack, shape: tuple[int, ...], targeted: bool) -> None:
    """Refuse before anything is computed or written."""
    if isinstance(attack, Trained):
        attack.check(shape, targeted)


TRAINED: dict[str, type[Trained]] = {kind.method: kind for kind in (FSAA, TSAAHe)}


def load_generator(file: str | Path) -> Trained:
    """For whichever method it was trained."""
    method = method_of(read_model_file(Path(file).expanduser(), "generator")[0])
    if method not in TRAINED:
        raise InputError(f"{file} holds a generator for {method!r}. Upgrade fewpixels to open it.")
    return TRAINED[method](file)
