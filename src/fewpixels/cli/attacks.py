import fewpixels as fp
from fewpixels.cli.output import print_rows


def attacks() -> None:
    """List the attacks, and what each supports."""
    rows = [
        [name, method.gradients, _how_k_is_met(method), method.summary]
        for name, method in fp.attacks.METHODS.items()
    ]
    print_rows(["Name", "Gradients", "k", "Method"], rows)
    print("Each takes pixels or values, any eps and regions. All but the generators take targets.")


def _how_k_is_met(method: "fp.attacks.Method") -> str:
    from fewpixels.search.search import minimises

    if method.needs_generator:
        return "a generator for each k"
    if not method.sparse:
        return "free, or cut to k"
    return "one search for all k" if minimises(method.settings) else "a search for each k"
