import fewpixels as fp
from fewpixels.cli.output import print_table


def attacks() -> None:
    """List the attacks, and what each supports."""
    rows = [
        [name, method.gradients, "a run for each k" if method.sparse else "free, or cut to k", method.summary]
        for name, method in fp.attacks.METHODS.items()
    ]
    print_table(["Name", "Gradients", "k", "Method"], rows)
    print("Each takes pixels or values, any eps, targets and regions.")
