"""The reference models before and after hardening. Repeat the command to resume.

Each step is MODEL/RECIPE/MEASURE, and leaves its model or run in --out. A measure is ATTACK-PASSES or fsaa.
Every other test image is used, from the first on: the recipe was tuned on some of the rest.
"""

import time
from itertools import product
from pathlib import Path

from common import hardened, load, load_split, machine, parser, print_row

import fewpixels as fp
from fewpixels.training.classifier.confusion import confusion_on

KS = {"chipnet": 7, "shufflenet": 7, "resnet20": 5}
IMAGES, GENERATOR_EPOCHS = 200, 10
RECIPES = {
    "default": {},
    "noise": {"method": "noise", "objective": "sat"},
    "clusters": {"method": "clusters"},
    "trades": {"objective": "trades"},
    "saif": {"method": "saif", "objective": "sat"},
}
STEPS = [
    *("/".join(step) for step in product(KS, ("original", "noise", "default"), ["auto-2000"])),
    *("/".join(step) for step in product(KS, ["default"], ["sparse-rs-10000"])),
    "shufflenet/default/fsaa",
]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "steps", nargs="*", default=STEPS, help=f"Recipes: original, {', '.join(RECIPES)}."
    )
    arguments.add_argument("--out", type=Path, default=Path("runs/hardening"))
    arguments.add_argument("--tuning", default="auto", help="Of the search; the judge is always exact.")
    options = arguments.parse_args()
    root, out, device = options.root, options.out, options.device
    print(machine(device))
    print_row("Step", "Training, seconds", "Clean", "Robust", "Seconds", "Findings")
    for step in options.steps:
        name, recipe, measure = step.split("/")
        budget, test = fp.Budget(KS[name]), load_split(name, root, "test")
        test = test.select(list(range(0, len(test), 2)))
        if recipe == "original":
            model = load(name, root)[0]
        else:
            model = hardened(
                name, root, budget, out / f"{name}-{recipe}.safetensors", device, **RECIPES[recipe]
            )
        started = time.perf_counter()
        if measure == "fsaa":
            train, file = load_split(name, root, "train"), out / f"{name}-{recipe}-generator.safetensors"
            attack = {
                "method": fp.train_generator(
                    model, train, budget, out=file, epochs=GENERATOR_EPOCHS, device=device
                )
            }
        else:
            method, _, passes = measure.rpartition("-")
            attack = {"method": method, "passes": int(passes), "limit": IMAGES, "tuning": options.tuning}
        run = fp.evaluate(model, test, budget, out / step.replace("/", "-"), device=device, **attack)
        seconds = time.perf_counter() - started
        correct = sum(
            count for label, predicted, count in confusion_on(model, test, device) if label == predicted
        )
        print_row(
            step,
            (model.record or {}).get("seconds", ""),
            f"{correct / len(test):.1%} of {len(test):,}",
            run.figures.weakest.robust,
            f"{seconds:.0f}",
            ", ".join(f"{finding.code} ({finding.images})" for finding in run.figures.findings),
        )


if __name__ == "__main__":
    main()
