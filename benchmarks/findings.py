"""How often each finding fires on healthy models, and how much a longer search adds to a sound figure.

An image's search hardly depends on the others, so one run gives many smaller ones: random subsets of it.
"""

import math
import tempfile
from collections import Counter
from dataclasses import replace

import common
import torch

import fewpixels as fp
from fewpixels.checks.assess import assess
from fewpixels.checks.evidence import Evidence

# The images to attack, and the stride at which they are taken.
MODELS = {"resnet20": (200, 1), "chipnet": (100, 1), "shufflenet": (100, 23)}
KS = (1, 2, 4, 8, 16, 32, 64)
# The images in a subset, and how many subsets of each size are drawn.
SIZES = (10, 30, 100)
SUBSETS = 1000


def finding_rates(run: fp.Run, size: int) -> str:
    """Of random subsets of so many images, the percentage with each finding."""
    (shard,) = run.shards()
    manifest = run.manifest
    measured = shard.measured(manifest.settings.budgets)
    columns = {name: column for name, column in vars(measured).items() if name != "flagged"}
    generator = torch.Generator().manual_seed(0)
    fired = Counter()
    for _ in range(SUBSETS):
        rows = torch.randperm(len(measured.fooled), generator=generator)[:size]
        # A real run that stops any image audits one.
        while measured.stopped_at[rows].any() and not measured.audited_at[rows].any():
            rows = torch.randperm(len(measured.fooled), generator=generator)[:size]
        evidence = Evidence(
            parts=[replace(measured, **{name: column[rows] for name, column in columns.items()})],
            budgets=len(KS),
            values=math.prod(manifest.data.shape),
            passes=manifest.settings.passes,
            health=frozenset(manifest.health),
        )
        fired.update(finding.code for finding in assess(evidence).findings)
    return ", ".join(f"{code} {100 * count / SUBSETS:.3g}" for code, count in fired.items()) or "none"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--passes", type=int, nargs="+", default=[150, 0], help="0 is the default search.")
    arguments = parser.parse_args()
    print(common.machine(arguments.device))
    common.print_row("Model", "Passes", f"Success at k = {KS}", *(f"{size} images" for size in SIZES))
    for name in arguments.models:
        model, data = common.load(name, arguments.root)
        data = common.first_correct(model, data, *MODELS[name])
        for passes in arguments.passes:
            with tempfile.TemporaryDirectory() as folder:
                run = fp.evaluate(
                    model,
                    data,
                    [fp.Budget(k) for k in KS],
                    folder,
                    passes=passes or None,
                    shard_size=len(data[0]),
                    device=arguments.device,
                    progress=False,
                )
                rates = ", ".join(f"{100 * row.success.value:.3g}" for row in run.figures.worst_case)
                common.print_row(
                    name, passes or "Default", rates, *(finding_rates(run, size) for size in SIZES)
                )


if __name__ == "__main__":
    main()
