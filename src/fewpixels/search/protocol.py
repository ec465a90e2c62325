"""What an attack is, and what its class may say about it."""

from typing import TYPE_CHECKING, Protocol, runtime_checkable

from fewpixels.search.pacing import DEFAULT_PASSES

if TYPE_CHECKING:
    from fewpixels.search.search import Search


@runtime_checkable
class Attack(Protocol):
    """Any object with this method. It inherits from nothing."""

    def run(self, search: "Search") -> None:
        """Propose examples.

        Args:
            search: The images, what is allowed, and the way to the model.
        """


def minimises(attack: object) -> bool:
    """Whether it follows `search.goal` downwards, so that one search serves every k."""
    return _claims(attack, "minimises")


def is_anytime(attack: object) -> bool:
    """Whether it has no fixed schedule, so that it can stop when it sees fit, and be continued later."""
    return _claims(attack, "anytime")


def takes_patches(attack: object) -> bool:
    """Whether it gives its `squares` with each proposal, where the budget counts patches."""
    return _claims(attack, "takes_patches")


def default_passes(attack: object) -> int:
    """For each image and search, where the user gives no number."""
    return int(getattr(attack, "default_passes", DEFAULT_PASSES))


def _claims(attack: object, name: str) -> bool:
    kind = attack if isinstance(attack, type) else type(attack)
    for base in kind.__mro__:
        # A subclass with a `run` of its own does not inherit the claim.
        if name in vars(base) or "run" in vars(base):
            return vars(base).get(name) is True
    return False
