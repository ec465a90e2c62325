"""Throughput against workers, and time and the driver's memory against images. Each run is a new command."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import CIFAR_MEAN, CIFAR_STD, machine, parser, print_row

RECORD = 3073


def write_batch(root: Path, count: int, path: Path) -> Path:
    """CIFAR-10's test images, and then the same rolled sideways, so that no two are equal."""
    records = np.fromfile(root / "data/cifar10/test_batch.bin", np.uint8).reshape(-1, RECORD)
    images = records[:, 1:].reshape(-1, 3, 32, 32)
    rolled = [np.roll(images, shift, 3).reshape(len(images), -1) for shift in range(-(-count // len(images)))]
    np.concatenate([np.column_stack([records[:, 0], each]) for each in rolled])[:count].tofile(path)
    return path


def timed(root: Path, data: Path, out: Path, options: str) -> tuple[float, float, str]:
    """Seconds for the whole command, the driver's peak megabytes, and the summary."""
    model = [f"{root}/models/reference.py:cifar_resnet", "--weights", f"{root}/models/resnet20-12fca82f.th"]
    model += ["--mean", ",".join(map(str, CIFAR_MEAN)), "--std", ",".join(map(str, CIFAR_STD))]
    command = [sys.executable, "-m", "fewpixels", "evaluate", *model, data, "--out", out, *options.split()]
    began, peak = time.perf_counter(), 0
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while driver.poll() is None:
        peak = max(peak, driver.memory_info().rss)
        time.sleep(0.1)
    return time.perf_counter() - began, peak / 2**20, (out / "summary.json").read_text()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--part", choices=["workers", "images"], action="append")
    options = arguments.parse_args()
    root, common = options.root.resolve(), f"--threads 1 --device {options.device}"
    print(machine(options.device))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "workers" in (options.part or ["workers"]):
            data = write_batch(root, 1024, folder / "few.bin")
            job = f"--k 1,2,4,8 --passes 200 --shard-size 64 {common}"
            runs = {
                count: timed(root, data, folder / f"w{count}", f"{job} --workers {count}") for count in (1, 2)
            }
            print_row("Workers", "Seconds", "Images a second", "Speed-up", "Same summary")
            for count, (seconds, _, summary) in runs.items():
                gain, same = runs[1][0] / seconds, summary == runs[1][2]
                print_row(
                    count, f"{seconds:.1f}", f"{1024 / seconds:.1f}", f"{gain:.2f}", "yes" if same else "no"
                )
        if "images" in (options.part or ["images"]):
            print_row("Images", "Seconds", "Milliseconds an image", "Driver's peak memory, MiB", "Fooled")
            for count in (5_000, 15_000, 50_000):
                data = write_batch(root, count, folder / "many.bin")
                job = f"--k 8 --attack saif --passes 7 --workers 2 {common}"
                seconds, peak, summary = timed(root, data, folder / f"n{count}", job)
                fooled = json.loads(summary)["results"][-1]["fooled"]
                print_row(
                    f"{count:,}",
                    f"{seconds:.1f}",
                    f"{1000 * seconds / count:.2f}",
                    f"{peak:.0f}",
                    f"{fooled:,}",
                )


if __name__ == "__main__":
    main()
