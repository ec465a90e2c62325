"""The command line on real ImageNet photos; then the exported PNG files, checked without fewpixels.

Each command is a process of its own. This one loads the files with timm's own transforms, and compares them
with the source photos.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import timm
import torch
from PIL import Image
from torchvision import transforms

JOBS = {
    "resnet50.tv_in1k": "--k 10,50,200 --limit 24 --passes 150",
    "inception_v3.tv_in1k": "--k 200,2000 --limit 12 --passes 150 --target random --attack saif",
}


def fewpixels(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "fewpixels", *map(str, arguments)], check=True)


@torch.no_grad()
def check_export(name: str, folder: Path) -> int:
    model = timm.create_model(name, pretrained=True).eval()
    *steps, standardise = timm.data.create_transform(**timm.data.resolve_data_config(model=model)).transforms
    with (folder / "index.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        example = transforms.ToTensor()(Image.open(folder / row["file"]))
        clean = transforms.Compose(steps)(Image.open(row["source"]).convert("RGB"))
        before, after = (int(model(standardise(image)[None]).argmax()) for image in (clean, example))
        assert before == int(row["label"]) != after == int(row["predicted"]), row
        assert row["target"] in ("", str(after)) and (example != clean).sum() == int(row["changed"]), row
    return len(rows)


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    print(common.machine(arguments.device))
    data, device = arguments.root / "data/imagenet/native.csv", ["--device", arguments.device]
    for name, options in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            run, out, began = Path(scratch, "run"), Path(scratch, "out"), time.perf_counter()
            print(f"\n{name} --unit value {options}", flush=True)
            fewpixels(
                "evaluate", f"timm:{name}", data, "--out", run, "--unit", "value", *options.split(), *device
            )
            print(f"{time.perf_counter() - began:.0f} seconds", flush=True)
            fewpixels("verify", run, *device)
            fewpixels("export", run, "--out", out)
            fooled = json.loads((run / "summary.json").read_text())["results"][-1]["fooled"]
            assert check_export(name, out) == fooled > 0
            print(f"All {fooled} PNG files fool timm's own model, with the stated count.", flush=True)


if __name__ == "__main__":
    main()
