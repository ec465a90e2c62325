"""Time per pass of a whole `fp.attack` call, set-up and judge included, beside a bare batched eager loop.

The bare loop runs the plain model on a full batch and does nothing else: no weight gradients, no search and
no shrinking batch. It is timed just before and after each attack, at the best of a few batch sizes.
"""

import statistics
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import common
import torch

import fewpixels as fp
from fewpixels.classifier.wrapper import Classifier

# Images, stride through the data, budget, and the batch sizes tried for the bare loop.
JOBS = {
    "resnet50": (8, 1, fp.Budget(10, unit="value"), (4, 8, 16)),
    "shufflenet": (256, 8, fp.Budget(7, 16 / 255), (32, 64, 128)),
    "resnet20": (200, 1, fp.Budget(5, unit="value"), (64, 128, 200)),
    "chipnet": (100, 1, fp.Budget(7), (32, 64, 100)),
}


def clock(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def bare(model, images, labels, sizes, device: str) -> tuple[float, float]:
    """Seconds per image for a forward pass, and for a forward and a backward pass."""

    def best(step) -> float:
        times = []
        for size in sizes:
            rows = torch.arange(size) % len(images)
            batch = images[rows], labels[rows]
            step(*batch)
            began = clock(device)
            for _ in range(3):
                step(*batch)
            times.append((clock(device) - began) / 3 / size)
        return min(times)

    def both(batch, classes):
        batch = batch.detach().requires_grad_()
        torch.autograd.grad(torch.nn.functional.cross_entropy(model(batch), classes), batch)

    return best(torch.no_grad()(lambda batch, _: model(batch))), best(both)


@contextmanager
def metered(device: str):
    """Seconds spent in calls of the model or its copy, and how many images got a gradient."""
    meter = Counter()

    def timed(name):
        method = getattr(Classifier, name)

        def call(self, images, *rest):
            began = clock(device)
            output = method(self, images, *rest)
            meter["seconds"] += clock(device) - began
            meter[name] += len(images)
            return output

        return call

    with mock.patch.multiple(Classifier, **{name: timed(name) for name in ("scores", "logits", "gradient")}):
        yield meter


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=list(JOBS), choices=list(JOBS))
    parser.add_argument("--methods", nargs="+", default=["saif", "auto"])
    parser.add_argument("--passes", type=int, default=300)
    parser.add_argument("--tuning", default="auto", help="float32 or bfloat16, to compare the two.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    device = arguments.device
    print(common.machine(device))
    common.print_row(
        "Model",
        "Method",
        "Passes spent",
        "ms a pass",
        "Bare loop",
        "Speed-up (range)",
        "Against the same mix",
        "Outside the model",
    )
    for name in arguments.models:
        count, stride, budget, sizes = JOBS[name]
        model, data = common.load(name, arguments.root)
        images, labels = (part.to(device) for part in common.first_correct(model, data, count, stride))
        model.to(device)
        for method in arguments.methods:
            rounds, after = [], bare(model, images, labels, sizes, device)
            for _ in range(arguments.repeats):
                with metered(device) as meter:
                    began = clock(device)
                    result = fp.attack(
                        model,
                        images,
                        labels,
                        budget,
                        method,
                        passes=arguments.passes,
                        tuning=arguments.tuning,
                    )
                    seconds = clock(device) - began
                before, after = after, bare(model, images, labels, sizes, device)
                forward, both = map(statistics.mean, zip(before, after, strict=True))
                passes = int(result.passes.sum())
                # A forward pass is cheaper than a backward one, and the attack makes more of them.
                same_mix = meter["gradient"] * both + (passes - 2 * meter["gradient"]) * forward
                rounds.append(
                    (
                        passes * both / 2 / seconds,
                        seconds / passes,
                        both / 2,
                        same_mix / seconds,
                        1 - meter["seconds"] / seconds,
                    )
                )
            gain, ours, theirs, matched, outside = sorted(rounds)[len(rounds) // 2]
            common.print_row(
                name, method, f"{passes:,}", f"{1000 * ours:.3g}", f"{1000 * theirs:.3g}",
                f"{gain:.2f} ({min(rounds)[0]:.2f}-{max(rounds)[0]:.2f})", f"{matched:.2f}", f"{outside:.1%}",
            )  # fmt: skip


if __name__ == "__main__":
    main()
