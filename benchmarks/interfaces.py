"""The time of each interface, on a small and a large input. Commands run in a process of their own."""

import os
import shlex
import subprocess
import sys
import tempfile
import time

import common

import fewpixels as fp

# CIFAR-10 test images that no setting was chosen on.
FIRST_IMAGE = 3000


def timed(title: str, work) -> None:
    began, before = time.perf_counter(), sum(os.times()[:4])
    work()
    common.print_row(title, f"{time.perf_counter() - began:.1f}", f"{sum(os.times()[:4]) - before:.1f}")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--large", type=int, default=2000, help="The images of the large run.")
    arguments = parser.parse_args()
    root, device = arguments.root.resolve(), arguments.device
    print(common.machine(device))
    common.print_row("Job", "Seconds", "CPU seconds")

    model, data = common.load("resnet20", root)
    images, labels = common.first_correct(model, [data[FIRST_IMAGE + index] for index in range(20)], 10)
    for k in (16, 1):
        timed(
            f"`fp.attack` ten times on one image, k = {k}",
            lambda k=k: [
                fp.attack(model, image[None], label[None], fp.Budget(k), device=device)
                for image, label in zip(images, labels, strict=True)
            ],
        )
    for name in ("resnet20", "chipnet"):
        timed(
            f"Load and read {name}'s test set", lambda name=name: list(common.load_split(name, root, "test"))
        )

    quoted = shlex.quote(str(root))
    mean, std = (",".join(map(str, each)) for each in (common.CIFAR_MEAN, common.CIFAR_STD))
    network = f"{quoted}/models/reference.py:cifar_resnet"
    loading = f"--weights {quoted}/models/resnet20-12fca82f.th --mean {mean} --std {std} --device {device}"
    both = f"{network} {quoted}/data/cifar10 {loading}"
    commands = {"start": "--help", "first pass": f"evaluate {both} --limit 1 --passes 3 --out first"}
    for count in (20, arguments.large):
        commands |= {
            f"evaluate {count}": f"evaluate {both} --limit {count} --passes 60 --out {count}",
            f"report {count}": f"report {count} --out {count}.html",
            f"export {count}": f"export {count} --out {count}-files",
            f"verify {count}": f"verify {count} --model {network} {loading}",
        }
    for count in (200, arguments.large):
        short = f"--limit {count} --epochs 1 --device {device} --out {count}"
        commands |= {
            f"classifier {count}": f"train classifier chip {quoted}/data/cifar10 {short}c.safetensors",
            f"generator {count}": f"train generator {both} {short}g.safetensors",
            f"harden {count}": f"harden {both} --k 5 --report-images 0 {short}h.safetensors",
        }
    with tempfile.TemporaryDirectory() as folder:
        for title, command in commands.items():
            words = [sys.executable, "-m", "fewpixels", *shlex.split(command)]
            timed(
                title, lambda words=words: subprocess.run(words, cwd=folder, check=True, capture_output=True)
            )


if __name__ == "__main__":
    main()
