"""The attacks, and the one table of their names."""

from dataclasses import dataclass

from fewpixels.attacks.auto import Auto
from fewpixels.attacks.frank_wolfe import FrankWolfe
from fewpixels.attacks.fsaa import FSAA
from fewpixels.attacks.saif import SAIF
from fewpixels.attacks.sparse_rs import SparseRS
from fewpixels.core.errors import InputError
from fewpixels.engine.search import Attack

__all__ = [
    "FSAA",
    "METHODS",
    "SAIF",
    "Attack",
    "Auto",
    "FrankWolfe",
    "SparseRS",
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
    "auto": Method(Auto, "SAIF, then Sparse-RS on the survivors (the default)", "first stage"),
    "saif": Method(SAIF, "Frank-Wolfe on a mask and a perturbation, rounded to k", "yes"),
    "fsaa": Method(FSAA, "One step of a trained generator; untargeted", "in training", needs_generator=True),
    "sparse-rs": Method(SparseRS, "Random search over corners of the box", "no"),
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


def check_supported(attack: Attack, shape: tuple[int, ...], targeted: bool) -> None:
    """Refuse before anything is computed or written."""
    if isinstance(attack, FSAA):
        attack.check(shape, targeted)
