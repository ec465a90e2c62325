"""The time that a generator takes to turn chips into changed chips, in a batch and one at a time."""

import statistics
import time
from pathlib import Path

import torch
from common import load_split, machine, parser, print_row

import fewpixels as fp


def milliseconds(generator, batches) -> float:
    """The median for each image, after one call to warm up."""
    times = []
    for batch in [batches[0], *batches]:
        began = time.perf_counter()
        generator.perturb(batch).cpu()
        times.append(1000 * (time.perf_counter() - began) / len(batch))
    return statistics.median(times[1:])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("generators", type=Path, nargs="+")
    options.add_argument("--batches", type=int, default=30)
    arguments = options.parse_args()
    print(machine(arguments.device))
    test = load_split("shufflenet", arguments.root, "test")
    chips = torch.stack([test[index][0] for index in range(64 * arguments.batches)]).to(arguments.device)
    for path in arguments.generators:
        generator = fp.attacks.FSAA(path)
        times = (milliseconds(generator, chips.split(size)[: arguments.batches]) for size in (64, 1))
        print_row(generator.architecture, *(f"{each:.2f} ms" for each in times))


if __name__ == "__main__":
    main()
