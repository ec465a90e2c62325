"""Peak resident memory of `fewpixels evaluate`, each in a process of its own. Linux only."""

import os
import subprocess
import sys
import tempfile
import time

import common


def peak_mib(*arguments: object) -> tuple[float, float]:
    """Also the seconds that it took."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fewpixels", "evaluate", *map(str, arguments), "--out", out]
        began = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0, command
    return usage.ru_maxrss / 1024, time.perf_counter() - began


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    root, device = arguments.root, ["--device", arguments.device]
    print(common.machine(arguments.device))
    cifar = [
        f"{root}/models/reference.py:cifar_resnet", root / "data/cifar10",
        "--weights", root / "models/resnet20-12fca82f.th",
        "--mean", ",".join(map(str, common.CIFAR_MEAN)), "--std", ",".join(map(str, common.CIFAR_STD)),
    ]  # fmt: skip
    jobs = {
        "ResNet-50, 32 ImageNet images": [
            "timm:resnet50.tv_in1k",
            root / "data/imagenet/native.csv",
            "--limit",
            32,
        ],
        "ResNet-20, 1,000 CIFAR-10 images": [*cifar, "--limit", 1000],
        "ResNet-20, 10,000 CIFAR-10 images": cifar,
    }
    common.print_row("Job", "Peak MiB", "Seconds")
    for title, job in jobs.items():
        common.print_row(
            title, *(f"{figure:.0f}" for figure in peak_mib(*job, "--k", "2,8", "--passes", 18, *device))
        )


if __name__ == "__main__":
    main()
