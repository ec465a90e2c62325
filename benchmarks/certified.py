"""Certified models on whole test sets: accuracy, time, the bracket under attack, and randomised ablation."""

import tempfile
import time
from pathlib import Path

import ablation
import common
import torch

import fewpixels as fp

# The data, and the k that the model is trained for.
JOBS = {
    "bright-7": ("mstar-bright", 7),
    "peak-7": ("mstar-peak", 7),
    "bright-16": ("mstar-bright", 16),
    "peak-16": ("mstar-peak", 16),
    "cifar-5": ("cifar10", 5),
    "cifar-5-taught": ("cifar10", 5),
    "imagenet-5": ("imagenet", 5),
}
# ImageNet's classes 151 to 268 are dogs, and the others below 398 are animals too.
DOGS, ANIMALS = range(151, 269), range(398)
COLUMNS = (
    "Job",
    "Views",
    "Epochs",
    "Minutes",
    "Clean",
    "Certified",
    "Robust",
    "Median radius",
    "CPU ms to certify",
)


def options_for(job: str, root: Path) -> dict:
    if job == "imagenet-5":
        return {"architecture": "timm:resnet18.tv_in1k", "epochs": 40}
    return {"teacher": common.load("resnet20", root)[0]} if job == "cifar-5-taught" else {}


def coarse_imagenet(root: Path, split: str):
    """Dog, other animal or thing, since 500 photos are too few for 1,000 classes. A quarter test."""
    images, labels = stacked(fp.load_data(root / "data/imagenet/square.csv", size=224, fit="crop"))
    coarse = [0 if label in DOGS else 1 if label in ANIMALS else 2 for label in labels.tolist()]
    return [
        pair
        for row, pair in enumerate(zip(images, coarse, strict=True))
        if (row % 4 == 0) == (split == "test")
    ]


def load(root: Path, name: str, split: str, model=None):
    if name == "imagenet":
        return coarse_imagenet(root, split)
    if name == "cifar10":
        return fp.load_data(root / "data" / name, model, split=split)
    return fp.load_data(root / "data" / name / split, model)


def stacked(data) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = zip(*data, strict=True)
    return torch.stack(images), torch.tensor(labels)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--models", type=Path, default=Path("runs/certified"), help="They are trained once.")
    parser.add_argument("--epochs", type=int, help="A shorter training than the default.")
    parser.add_argument("--attacked", type=int, help="Attack only a sample of so many, or with 0 none.")
    parser.add_argument("--ablation", type=int, default=0, help="Test the baseline on so many images.")
    arguments = parser.parse_args()
    root, device = arguments.root, arguments.device
    print(common.machine(device))
    common.print_row(*COLUMNS)
    for job in arguments.jobs:
        name, k = JOBS[job]
        file = arguments.models / f"{job}-{arguments.epochs or 'default'}.safetensors"
        options = options_for(job, root) | ({"epochs": arguments.epochs} if arguments.epochs else {})
        model = fp.train_certified(load(root, name, "train"), k, file, device=device, **options)
        test = images, labels = stacked(load(root, name, "test", model))
        began = time.process_time()
        proof = fp.certify(model, images, labels, device=device)
        milliseconds = 1000 * (time.process_time() - began) / len(images)

        robust = ""
        if arguments.attacked != 0:
            with tempfile.TemporaryDirectory() as folder:
                run = fp.evaluate(model, test, fp.Budget(k), folder, limit=arguments.attacked, device=device)
                row = run.figures.weakest
                robust = f"{row.robust}, over {row.certified}; {run.trust}, {row.passes:,} passes"
        accuracies = (f"{100 * proof.certified_accuracy(count):.2f}" for count in (0, k))
        training = model.network.views.count, model.record["epochs"], f"{model.record['seconds'] / 60:.1f}"
        common.print_row(
            job, *training, *accuracies, robust, int(proof.radius.median()), f"{milliseconds:.1f}"
        )

        if arguments.ablation:
            sample = torch.linspace(0, len(images) - 1, arguments.ablation).long()
            views, train = model.network.views, stacked(load(root, name, "train", model))
            network = ablation.train(*train, views, model.record["seconds"], device)
            began = time.process_time()
            radius = ablation.certify(network, images[sample], labels[sample], views, device)
            milliseconds = 1000 * (time.process_time() - began) / len(sample)
            for title, radii in (("The vote", proof.radius[sample]), ("Ablation", radius)):
                rates = (f"{100 * (radii >= count).float().mean():.1f}" for count in (0, k))
                print(f"{title} on {len(sample)} images: {' clean, and '.join(rates)} certified")
            print(f"Ablation took {milliseconds:,.0f} CPU ms for each.")


if __name__ == "__main__":
    main()
