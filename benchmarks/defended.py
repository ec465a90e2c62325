"""The default attack on defended models, beside an attack that knows each defence.

Every example is recounted, and classified again by the defended model. The attack's settings were chosen with
other thresholds, on other images.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import common
import defences
import torch

import fewpixels as fp


@dataclass(frozen=True)
class Job:
    title: str
    defence: Callable[..., defences.Defended]
    setting: float
    k: int
    network: str = "resnet20"
    targeted: bool = False
    """Untargeted, a rejected image would count as fooled. The target is the clean image's runner-up."""


JOBS = {
    "despeckle": Job("Median filter, for values over 0.35 from it", defences.despeckle, 0.35, 4),
    "despeckle-sar": Job("The same at 0.3, before `chipnet`", defences.despeckle, 0.3, 12, "chipnet"),
    "mean": Job("9 x 9 mean filter, for values over 0.45 from it", defences.despeckle_by_mean, 0.45, 3),
    "median": Job("Plain 3 x 3 median filter", defences.plain_median, 0, 6),
    "clipping": Job("Clipping to 0.15 to 0.85", defences.clipping, 0.15, 2),
    "clipping-sar": Job("Clipping at 0.6, before `chipnet`", defences.clipping_above, 0.6, 7, "chipnet"),
    "extremes": Job("Values within 0.03 of 0 or 1 removed", defences.no_extremes, 0.03, 2),
    "bits": Job("3 bits", defences.fewer_bits, 3, 2),
    "detector": Job("A reject class, from 0.55 off the median", defences.detector, 0.55, 3, targeted=True),
    "normalisation": Job("Per-image normalisation", defences.normalisation, 0.22, 2),
    "jpeg": Job("JPEG-like, with steps from 0.02", defences.jpeg_like, 0.02, 2),
}


@torch.no_grad()
def success(model, given, images, labels, targets, budget, method, region=None, device="cpu") -> str:
    """The attack runs on `given`, which has the same outputs as `model`."""
    result = fp.attack(given, images, labels, budget, method, targets=targets, region=region, device=device)
    predicted = model(result.adversarial).argmax(1)
    fooled = predicted != labels if targets is None else predicted == targets
    assert (result.adversarial != images).any(1).sum((1, 2)).max() <= budget.k
    assert torch.equal(fooled, result.success)
    return f"{100 * fooled.float().mean():.3g}"


def nested(model, images, labels, device: str) -> None:
    """Each of the later budgets lies inside the first."""
    middle = torch.zeros(images.shape[2:], dtype=torch.bool)
    middle[8:24, 8:24] = True
    common.print_row("Budget", "`auto`")
    for budget, region in [
        (fp.Budget(4), None),
        (fp.Budget(4, 0.5), None),
        (fp.Budget(4, 0.35), None),
        (fp.Budget(3), None),
        (fp.Budget(4), middle),
    ]:
        rate = success(model, model, images, labels, None, budget, "auto", region, device)
        common.print_row(f"{budget}{'' if region is None else ', central quarter'}", rate)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "nested"], help=", ".join([*JOBS, "nested"]))
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--default-only", action="store_true", help="For another release of fewpixels.")
    arguments = parser.parse_args()
    logging.getLogger("fewpixels").addHandler(logging.NullHandler())
    print(common.machine(arguments.device))
    common.print_row("Defence", "Images", "k", "`auto`", "Adaptive")
    for name in arguments.jobs:
        job = JOBS["despeckle" if name == "nested" else name]
        network, data = common.load(job.network, arguments.root)
        defended = job.defence(network, job.setting)
        model = defended.model
        images, labels = common.first_correct(model, data, arguments.images)
        if name == "nested":
            nested(model, images, labels, arguments.device)
            continue
        targets = network(images).topk(2).indices[:, 1] if job.targeted else None
        attacks = [(model, "auto"), (defended.surrogate or model, defended.attack)]
        rates = [
            success(model, given, images, labels, targets, fp.Budget(job.k), method, device=arguments.device)
            for given, method in (attacks[:1] if arguments.default_only else attacks)
        ]
        common.print_row(job.title, len(images), job.k, *rates)


if __name__ == "__main__":
    main()
