"""Our attacks beside the installed peers, on the same images and under our judge. `make peers` installs them.

Each point is a run of its own, untargeted, with eps 1, minimising the count of values. Our times include the
health checks, the tuning and the judge. A peer gets the plain model with frozen weights; its example is then
rounded to 8 bits, recounted and classified, outside its time.
"""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import common
import torch
from matplotlib.figure import Figure

import fewpixels as fp
from fewpixels.core.batch import Batch
from fewpixels.core.images import from_levels, to_levels
from fewpixels.core.judge import Judge

SETS = {"cifar": ("resnet20", 200, (1, 2, 5, 10, 20)), "sar": ("chipnet", 100, (2, 4, 7, 16))}
BUDGET = fp.Budget(unit="value")
# The fastest of 25, 50, 100 and 200 for adv-lib on the CIFAR set.
PEER_BATCH = 50
REFERENCE = "adv-lib sigma-zero", 2000


def adv_lib_sigma_zero(model, images, labels, passes):
    from adv_lib.attacks import sigma_zero

    return sigma_zero(model, images, labels, num_steps=passes // 2)


def adv_lib_fmn(model, images, labels, passes):
    from adv_lib.attacks import fmn

    return fmn(model, images, labels, norm=0, steps=passes // 2)


def foolbox_fmn(model, images, labels, passes):
    import foolbox

    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
    return foolbox.attacks.L0FMNAttack(steps=passes // 2).run(
        wrapped, images, foolbox.Misclassification(labels)
    )


def torchattacks_sparsefool(model, images, labels, _):
    import torchattacks

    return torchattacks.SparseFool(model)(images, labels)


# The package, the attack and its pass limits. SparseFool takes none, and runs with its defaults.
METHODS = {
    "vertex": ("fewpixels", "vertex", (20, 60, 100, 200, 600)),
    "auto": ("fewpixels", "auto", (60, 200, 600)),
    "adv-lib sigma-zero": ("adv_lib", adv_lib_sigma_zero, (60, 200, 600, 2000)),
    "adv-lib FMN": ("adv_lib", adv_lib_fmn, (60, 200, 600)),
    "Foolbox FMN": ("foolbox", foolbox_fmn, (60, 200, 600)),
    "torchattacks SparseFool": ("torchattacks", torchattacks_sparsefool, (None,)),
}


class Counted(torch.nn.Module):
    """Counts one pass for each image forward, and one for each image backward."""

    def __init__(self, model):
        super().__init__()
        self.model, self.passes = model, 0
        self.eval()

    def forward(self, images):
        scores = self.model(images)
        self.add(scores)
        if scores.requires_grad:
            scores.register_hook(self.add)
        return scores

    def add(self, rows) -> None:
        self.passes += len(rows)


def judged(model, images, labels, examples) -> tuple[torch.Tensor, torch.Tensor]:
    """The examples rounded to 8 bits, and which of them fool the model."""
    examples = from_levels(to_levels(examples.detach().to(images.device).clamp(0, 1)))
    with torch.no_grad():
        return examples, Judge(model).decide(Batch(images, labels), examples, BUDGET)[0]


def measure(attack, limit, model, images, labels, ks) -> dict:
    counted, began = Counted(model), time.perf_counter()
    if isinstance(attack, str):
        result = fp.attack(model, images, labels, BUDGET, attack, passes=limit, minimize=True)
        examples, passes = result.adversarial.cpu(), int(result.passes.sum())
    else:
        batches = zip(images.split(PEER_BATCH), labels.split(PEER_BATCH), strict=True)
        examples = torch.cat([attack(counted, *batch, limit).detach().cpu() for batch in batches])
        passes = counted.passes
    seconds = time.perf_counter() - began
    examples, success = judged(model, images, labels, examples)
    changed = BUDGET.count(images, examples)[success]
    rates = [100 * int((changed <= k).sum()) / len(images) for k in ks]
    return {"limit": limit, "passes": passes / len(images), "seconds": seconds, "success": rates}


def plot(points: dict[str, list[dict]], ks, path: Path) -> None:
    figure = Figure(figsize=(2.4 * len(ks), 5.4), layout="constrained")
    axes = figure.subplots(2, len(ks), sharey=True, sharex="row")
    for row, (key, label) in zip(axes, (("passes", "Passes an image"), ("seconds", "Seconds")), strict=True):
        for place, (k, panel) in enumerate(zip(ks, row, strict=True)):
            for name, runs in points.items():
                style = "o-" if METHODS[name][0] == "fewpixels" else "s--"
                rates = [run["success"][place] for run in runs]
                panel.plot([run[key] for run in runs], rates, style, markersize=4, label=name)
            panel.set(xscale="log", xlabel=label, title=f"k = {k}", ylim=(-2, 102))
            panel.grid(alpha=0.3)
        row[0].set_ylabel("Success, %")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(points))
    figure.savefig(path, dpi=90)


def compare(points: dict[str, list[dict]]) -> None:
    """How soon vertex is level with the strongest peer at every k."""
    name, limit = REFERENCE
    for theirs in (run for run in points.get(name, []) if run["limit"] == limit):
        level = [
            ours
            for ours in points.get("vertex", [])
            if all(one >= other for one, other in zip(ours["success"], theirs["success"], strict=True))
        ]
        if level:
            ratio = theirs["seconds"] / level[0]["seconds"]
            print(f"vertex, {level[0]['limit']} passes, reaches {name}'s curve {ratio:.1f} times as fast.")
        else:
            print(f"vertex does not reach {name}'s curve.")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("out", type=Path, help="The picture. The figures go beside it, as JSON.")
    parser.add_argument("--set", default="cifar", choices=list(SETS))
    parser.add_argument("--images", type=int)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    arguments = parser.parse_args()
    # adv-lib imports this dashboard, and no attack here uses it.
    sys.modules.setdefault("visdom", SimpleNamespace(Visdom=None))

    network, count, ks = SETS[arguments.set]
    model, data = common.load(network, arguments.root)
    images, labels = common.first_correct(model, data, arguments.images or count)
    images, labels, model = (part.to(arguments.device) for part in (images, labels, model))
    model.requires_grad_(False)
    print(common.machine(arguments.device))
    common.print_row("Method", "Limit", "Passes an image", "Seconds", *(f"k = {k}" for k in ks))
    points = {}
    for name in arguments.methods:
        package, attack, limits = METHODS[name]
        if find_spec(package) is None:
            print(f"{name} is not installed.", file=sys.stderr)
            continue
        # Imports and first calls stay out of the times.
        measure(attack, 6, model, images[:2], labels[:2], ks)
        for limit in limits:
            run = measure(attack, limit, model, images, labels, ks)
            points.setdefault(name, []).append(run)
            rates = (f"{rate:g}" for rate in run["success"])
            common.print_row(name, limit or "", f"{run['passes']:,.0f}", f"{run['seconds']:.1f}", *rates)
    arguments.out.with_suffix(".json").write_text(json.dumps({"k": ks, "runs": points}, indent=1))
    plot(points, ks, arguments.out)
    compare(points)


if __name__ == "__main__":
    main()
