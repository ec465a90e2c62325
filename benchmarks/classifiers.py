"""Train a classifier on MSTAR with the defaults, and measure it on the whole test set."""

import time
from pathlib import Path

from common import machine, parser, print_row

import fewpixels as fp
from fewpixels.metrics.rates import Rate
from fewpixels.training.classifier.confusion import confusion_on


def main() -> None:
    options = parser(__doc__)
    options.add_argument("out", type=Path, help="The model file to write.")
    options.add_argument("--architecture", default="chip")
    options.add_argument("--rendering", default="bright")
    options.add_argument("--fit")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    print(machine(arguments.device))
    folder, started = arguments.root / f"data/mstar-{arguments.rendering}", time.perf_counter()
    settings = {"fit": arguments.fit, "seed": arguments.seed, "device": arguments.device}
    model = fp.train_classifier(
        arguments.architecture, fp.load_data(folder / "train"), arguments.out, **settings
    )
    minutes = (time.perf_counter() - started) / 60
    test = fp.load_data(folder / "test", model)
    correct = sum(
        count for label, predicted, count in confusion_on(model, test, arguments.device) if label == predicted
    )
    print_row(arguments.architecture, model.preprocessing, Rate(correct, len(test)), f"{minutes:.1f} min")


if __name__ == "__main__":
    main()
