"""The reference models before and after hardening, on test images. Repeat the command to resume.

Each step is MODEL/RECIPE/MEASURE, and leaves its model or run in --out.
"""

import time
from itertools import product
from pathlib import Path

from common import hardened, load, load_split, machine, parser, print_row

import fewpixels as fp

KS = {"chipnet": 7, "shufflenet": 7, "resnet20": 5}
IMAGES = 200
ATTACKS = {"auto": ("auto", 2000), "sparse-rs": ("sparse-rs", 10_000), "long-auto": ("auto", 10_000)}
STEPS = [
    *("/".join(step) for step in product(KS, ("original", "noise", "greedy"), ["auto"])),
    *(f"{name}/greedy/sparse-rs" for name in KS),
    "shufflenet/greedy/fsaa",
]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("steps", nargs="*", default=STEPS, help=", ".join(STEPS))
    arguments.add_argument("--out", type=Path, default=Path("runs/hardening"))
    options = arguments.parse_args()
    print(machine(options.device))
    print_row("Step", "Training, seconds", "Clean, all test images", "Robust", "Seconds", "Findings")
    for step in options.steps:
        name, recipe, measure = step.split("/")
        budget, test = fp.Budget(KS[name]), load_split(name, options.root, "test")
        model = (
            load(name, options.root)[0]
            if recipe == "original"
            else hardened(name, options.root, budget, recipe, options.out, options.device)
        )
        began = time.perf_counter()
        if measure == "fsaa":
            train, file = (
                load_split(name, options.root, "train"),
                options.out / f"{name}-generator.safetensors",
            )
            method, passes = fp.train_generator(model, train, budget, out=file, device=options.device), 1
        else:
            method, passes = ATTACKS[measure]
        run = fp.evaluate(
            model, test, budget, options.out / step.replace("/", "-"), method=method, passes=passes,
            limit=None if measure == "fsaa" else IMAGES, device=options.device,
        )  # fmt: skip
        spent = time.perf_counter() - began
        print_row(
            step,
            (model.record or {}).get("seconds", ""),
            clean_accuracy(model, test, options.device) if measure == "auto" else "",
            run.figures.weakest.robust,
            f"{spent:.0f}",
            ", ".join(f"{finding.code} ({finding.images})" for finding in run.figures.findings),
        )


def clean_accuracy(model, test, device: str) -> str:
    from fewpixels.training.confusion import confusion_on

    right = sum(count for label, guess, count in confusion_on(model, test, device) if label == guess)
    return f"{right / len(test):.1%} of {len(test):,}"


if __name__ == "__main__":
    main()
