"""The reference models and image sets, and a line that names the machine."""

import argparse
import platform
from pathlib import Path

import torch

import fewpixels as fp

CIFAR_MEAN, CIFAR_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "root", type=Path, help="The folder with data/ and models/; see docs/reference/benchmarks.md."
    )
    parser.add_argument("--device", default="cpu")
    return parser


def machine(device: str) -> str:
    from fewpixels.classifier.optimise.recipes import has_bfloat16

    where = torch.device(device)
    name = torch.cuda.get_device_name(where) if where.type == "cuda" else platform.machine()
    return (
        f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads, "
        f"bfloat16 {'yes' if has_bfloat16(where) else 'no'}, torch {torch.__version__}"
    )


def load(name: str, root: Path):
    """A reference model and its data."""
    code, weights, data = root / "models/reference.py", root / "models", root / "data"
    if name == "resnet20":
        model = fp.load_model(
            f"{code}:cifar_resnet", weights=weights / "resnet20-12fca82f.th", mean=CIFAR_MEAN, std=CIFAR_STD
        )
        return model, fp.load_data(data / "cifar10/test_batch.bin")
    if name == "chipnet":
        model = fp.load_model(f"{code}:chipnet", weights=weights / "chipnet-bright.safetensors")
        return model, fp.load_data(data / "mstar-bright-100.csv", size=128, fit="crop")
    if name == "shufflenet":
        model = fp.load_model(f"{code}:shufflenet", weights=weights / "shufflenet-peak.safetensors")
        return model, fp.load_data(data / "mstar-peak/test", size=128, fit="resize")
    model = fp.load_model(f"timm:{name}" if "." in name else f"timm:{name}.tv_in1k")
    return model, fp.load_data(data / "imagenet/square.csv", model, fit="crop")


def load_split(name: str, root: Path, split: str):
    """A reference model's whole training or test set."""
    if name == "resnet20":
        return fp.load_data(root / "data/cifar10", split=split)
    rendering, fit = ("bright", "crop") if name == "chipnet" else ("peak", "resize")
    return fp.load_data(root / f"data/mstar-{rendering}/{split}", size=128, fit=fit)


def hardened(name: str, root: Path, budget: fp.Budget, out: Path, device: str, **options):
    """A reference model after `fp.harden`. It is trained once, and kept in `out`."""
    model, train = load(name, root)[0], load_split(name, root, "train")
    return fp.harden(model, train, budget, out, report_images=0, device=device, **options).model


@torch.no_grad()
def first_correct(model, data, count: int, stride: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `count` images that the model gets right, taking every `stride`-th."""
    kept = []
    for index in range(0, len(data), stride):
        image, label = data[index]
        if model(image[None]).argmax() == label:
            kept.append((image, label))
        if len(kept) == count:
            break
    return torch.stack([image for image, _ in kept]), torch.tensor([label for _, label in kept])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
