"""How often each finding fires on healthy models, and how much a longer search adds to a sound figure.

An image's search does not depend on the others, so one run gives many smaller ones: random subsets of it.
"""

import math
import tempfile
from collections import Counter
from dataclasses import fields, replace

import common
import torch

import fewpixels as fp
from fewpixels.checks.assess import assess
from fewpixels.checks.evidence import Evidence

# The images to attack, and the stride at which they are taken.
MODELS = {"resnet20": (200, 1), "chipnet": (100, 1), "shufflenet": (100, 23)}
KS, SIZES, SUBSETS = (1, 2, 4, 8, 16, 32, 64), (10, 30, 100), 1000


def shares(run: fp.Run, size: int) -> str:
    """Of random subsets of so many images, the percentage with each finding."""
    (shard,), manifest = run.shards(), run.manifest
    whole, draws, fired = shard.measured(), torch.Generator().manual_seed(0), Counter()
    for _ in range(SUBSETS):
        rows = torch.randperm(len(whole.fooled), generator=draws)[:size]
        part = {
            each.name: getattr(whole, each.name)[rows] for each in fields(whole) if each.name != "flagged"
        }
        evidence = Evidence(
            [replace(whole, **part)], len(KS), math.prod(manifest.data.shape), manifest.settings.passes,
            frozenset(manifest.health),
        )  # fmt: skip
        fired.update(finding.code for finding in assess(evidence).findings)
    return ", ".join(f"{code} {100 * count / SUBSETS:.3g}" for code, count in fired.items()) or "none"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--passes", type=int, nargs="+", default=[150, 2000])
    arguments = parser.parse_args()
    print(common.machine(arguments.device))
    common.print_row("Model", "Passes", f"Success at k = {KS}", *(f"{size} images" for size in SIZES))
    for name in arguments.models:
        model, data = common.load(name, arguments.root)
        data = common.first_correct(model, data, *MODELS[name])
        for passes in arguments.passes:
            with tempfile.TemporaryDirectory() as folder:
                run = fp.evaluate(
                    model, data, [fp.Budget(k) for k in KS], folder,
                    passes=passes, shard_size=len(data[0]), device=arguments.device, progress=False,
                )  # fmt: skip
                rates = ", ".join(f"{100 * row.success.value:.3g}" for row in run.figures.worst_case)
                common.print_row(name, f"{passes:,}", rates, *(shares(run, size) for size in SIZES))


if __name__ == "__main__":
    main()
