"""Time and memory to open and read many images, for each reader. Each runs in a process of its own."""

import argparse
import gzip
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

READ = """
import sys, time, torch, fewpixels as fp
from fewpixels.data.selection import Selection

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1024

class Pictures:
    def __len__(self): return int(sys.argv[2])
    def __getitem__(self, index): return {"image": Image.new("RGB", (32, 32), index), "label": index % 10}

from PIL import Image
load, before, start = fp.load_data, peak(), time.perf_counter()
Selection(load(sys.argv[1]) if sys.argv[1] else torch.utils.data.DataLoader(Pictures(), 64), None, 0).scan()
print(f"{time.perf_counter() - start:.1f} s, {peak() - before:.0f} MiB")
"""


def written(folder: Path, count: int) -> dict[str, Path | str]:
    """Noise of 32 x 32 x 3, or 32 x 32 for idx."""
    draws = np.random.default_rng(0)
    images, labels = draws.integers(0, 256, (count, 32, 32, 3), np.uint8), draws.integers(0, 10, count)
    np.savez(folder / "all.npz", x_test=images, y_test=labels, x_train=images[:9], y_train=labels[:9])
    np.save(folder / "images.npy", images)
    np.save(folder / "labels.npy", labels)
    savemat(
        folder / "test_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": labels + 1}, do_compression=True
    )
    np.column_stack([labels.astype("u1")] * 2 + [images.reshape(count, -1)]).tofile(folder / "test.bin")
    for name, values in (("images-idx3", images[..., 0]), ("labels-idx1", labels.astype("u1"))):
        head = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
        (folder / f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(head + values.tobytes(), 1))
    for name in ("photos", *(f"chips/{label}" for label in range(10))):
        (folder / name).mkdir(parents=True)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        np.save(folder / f"chips/{label}/{number}.npy", image)
        Image.fromarray(image).save(folder / f"photos/{number}.bmp")
    (folder / "val.txt").write_text("".join(f"{number}.bmp {label}\n" for number, label in enumerate(labels)))
    files = {
        "`.npz` with splits": "all.npz",
        "One `.npy`": "images.npy",
        "idx, packed": "t10k-images-idx3-ubyte.gz",
        "SVHN, packed": "test_32x32.mat",
        "CIFAR-100, binary": "test.bin",
        "An `.npy` for each image": "chips",
        "A list with no header, beside its folder": "val.txt",
    }
    return {title: folder / name for title, name in files.items()} | {"A DataLoader of PIL images": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[25_000, 100_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            for title, path in written(Path(folder), count).items():
                shown = subprocess.check_output([sys.executable, "-c", READ, path, str(count)], text=True)
                print(f"| {title} | {count:,} | {shown.strip()} |", flush=True)


if __name__ == "__main__":
    main()
