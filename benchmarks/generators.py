"""Train FSAA generators with the defaults or one change to them, and measure each on a whole test set."""

from pathlib import Path

import torch
from common import load, load_split, machine, parser, print_row

import fewpixels as fp
from fewpixels.metrics.rates import Rate
from fewpixels.metrics.similarity import global_ssim, windowed_ssim

SHORT = {"epochs": 7}
# The model, k, and what differs from the defaults.
JOBS = {
    "default": ("shufflenet", 7, {}),
    "three": ("shufflenet", 3, {}),
    "paper": ("shufflenet", 7, {"architecture": "paper", "epochs": 1, "batch_size": 4, "fooling_rate": 0.85}),
    "fixed": ("shufflenet", 7, {"architecture": "fixed", **SHORT}),
    "rate-85": ("shufflenet", 7, {"fooling_rate": 0.85}),
    "three-80": ("shufflenet", 3, {"fooling_rate": 0.8}),
    "no-amplitude": ("shufflenet", 7, {"amplitude_weight": 0, **SHORT}),
    "no-sparsity": ("shufflenet", None, {"sparsity_weight": 0, **SHORT}),
    "free-count": ("shufflenet", None, SHORT),
    "chipnet": ("chipnet", 7, {}),
    "chipnet-fixed": ("chipnet", 7, {"architecture": "fixed"}),
    "cifar": ("resnet20", 16, {}),
}


@torch.no_grad()
def accuracy(model, images, labels) -> Rate:
    predicted = torch.cat([model(part).argmax(1) for part in images.split(64)])
    return Rate(int((predicted == labels).sum()), len(labels))


def with_others_changes(clean, changed, donors):
    """Each image with the moves that were made for its donor."""
    return (clean + (changed - clean)[donors]).clamp(0, 1)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("out", type=Path, help="A folder for the generators. Finished ones are kept.")
    options.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    options.add_argument("--swapped", action="store_true", help="Also give each image another's changes.")
    arguments = options.parse_args()
    root, device = arguments.root, arguments.device
    print(machine(device))
    for job in arguments.jobs:
        name, k, settings = JOBS[job]
        model, budget = load(name, root)[0].to(device), fp.Budget(k)
        out = arguments.out / f"{job}.safetensors"
        generator = fp.train_generator(model, load_split(name, root, "train"), budget, out=out, **settings)
        test = load_split(name, root, "test")
        clean, labels = torch.stack([image for image, _ in test]).to(device), test.labels.to(device)
        changed = generator.perturb(clean)
        assert all(
            budget.allows(*pair).all() for pair in zip(clean.split(64), changed.split(64), strict=True)
        )
        # As in the paper, every figure is over all test images, fooled or not.
        print_row(
            job,
            accuracy(model, changed, labels),
            f"{budget.count(clean, changed).float().mean():.1f}",
            *(f"{ssim(clean, changed).mean():.4f}" for ssim in (global_ssim, windowed_ssim)),
            f"{generator.record['seconds'] / 60:.1f} min, {generator.record['threads']} threads",
        )
        if arguments.swapped:
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).to(device)
            # Shuffled within each class: sort the shuffled images by label, and undo the plain sort.
            classmates = order[labels[order].argsort(stable=True)][labels.argsort(stable=True).argsort()]
            for title, donors in (("a random image", order), ("an image of its class", classmates)):
                print_row(
                    f"{job}, changes of {title}",
                    accuracy(model, with_others_changes(clean, changed, donors), labels),
                )


if __name__ == "__main__":
    main()
