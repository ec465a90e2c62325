"""The attacks, and the one table of their names."""

from dataclasses import dataclass

from fewpixels.attacks.auto import Auto
from fewpixels.attacks.exhaustive import Exhaustive
from fewpixels.attacks.frank_wolfe import FrankWolfe
from fewpixels.attacks.fsaa import FSAA
from fewpixels.attacks.local_search import LocalSearch
from fewpixels.attacks.saif import SAIF
from fewpixels.attacks.sigma_zero import SigmaZero
from fewpixels.attacks.sparse_pgd import SparsePGD
from fewpixels.attacks.sparse_rs import SparseRS
from fewpixels.attacks.vertex import Vertex
from fewpixels.core.errors import InputError
from fewpixels.engine.search import Attack, minimises

__all__ = [
    "FSAA",
    "METHODS",
    "SAIF",
    "Attack",
    "Auto",
    "Exhaustive",
    "FrankWolfe",
    "LocalSearch",
    "SigmaZero",
    "SparsePGD",
    "SparseRS",
    "Vertex",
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


METHODS = {
    "auto": Method(Auto, "Vertex, then a local search on the survivors (the default)", "first stage"),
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


def fallback_for(attack: Attack) -> Attack:
    """What takes over where gradients fail. It must go on to the same small counts."""
    return LocalSearch() if minimises(attack) else SparseRS()


def check_supported(attack: Attack, shape: tuple[int, ...], targeted: bool) -> None:
    """Refuse before anything is computed or written."""
    if isinstance(attack, FSAA):
        attack.check(shape, targeted)
