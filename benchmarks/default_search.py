"""The default search beside an earlier release and the peers: strength, passes and time.

The peers take hours, so results are kept in --out, and only the images that are missing there are run.
Every example is rounded to 8 bits, recounted and classified here. `make peers` installs adv-lib.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import common
import torch

import fewpixels as fp

VIT_TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# The fastest of 25, 50, 100 and 200 for adv-lib on the CIFAR set.
PEER_BATCH = 50
SIGMA_ZERO_STEPS = 1000
ENSEMBLE_PASSES = 10_000


@dataclass
class Job:
    network: str
    images: int
    ks: tuple[int, ...]
    """With none, each image's sparsest example is sought."""
    rivals: tuple[str, ...] = ()
    unit: str = "value"
    targets: str | None = None
    passes: int | None = None
    stride: int = 1
    hardened: bool = False
    labels_only: bool = False


JOBS = {
    "cifar": Job("resnet20", 200, (1, 2, 5, 10), ("release", "sigma-zero")),
    "cifar-quick": Job("resnet20", 200, (1, 2, 5, 10), passes=60),
    "sar": Job("chipnet", 100, (2, 4, 7, 16), ("release",)),
    "resnet50": Job("resnet50", 32, (10, 20, 50), ("release",)),
    "resnet50-count": Job("resnet50", 12, (), ("sigma-zero",)),
    "vit-count": Job(VIT_TINY, 12, (), ("sigma-zero",)),
    "targeted": Job("resnet50", 12, (100, 200), targets="random"),
    "hardened-resnet20": Job("resnet20", 50, (5,), ("ensemble",), "pixel", stride=2, hardened=True),
    "hardened-shufflenet": Job("shufflenet", 50, (7,), ("ensemble",), "pixel", stride=46, hardened=True),
    "labels": Job("resnet20", 200, (8, 20), ("release",), "pixel", passes=5000, labels_only=True),
}


class LabelsOnly(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, images):
        scores = self.model(images)
        return torch.nn.functional.one_hot(scores.argmax(1), scores.shape[1]).float()


def search(job: Job, model, images, labels, **options):
    """Each image's sparsest example or else the image itself, the passes in all, and the verdict."""
    options |= {"targets": job.targets} | ({"passes": job.passes} if job.passes else {})
    if not job.ks:
        result = fp.attack(model, images, labels, fp.Budget(unit=job.unit), minimize=True, **options)
        return result.adversarial, int(result.passes.sum()), str(result.trust)
    budgets, examples = [fp.Budget(k, unit=job.unit) for k in job.ks], images.clone()
    with tempfile.TemporaryDirectory() as folder:
        run = fp.evaluate(model, (images, labels), budgets, folder, progress=False, **options)
        found = sorted(run.examples(), key=lambda each: -int((each.adversarial != each.clean).sum()))
        summary = json.loads(Path(folder, "summary.json").read_text())
        passes = run.figures.worst_case[0].passes
    for example in found:
        assert example.target in (None, int(model(example.adversarial[None]).argmax()))
        examples[example.index] = example.adversarial
    return examples, passes, summary.get("trust", "")


def ensemble(job: Job, model, images, labels):
    variants = [fp.attacks.SparsePGD(variant) for variant in ("projected", "unprojected")]
    return search(job, model, images, labels, method=["sparse-rs", *variants], passes=ENSEMBLE_PASSES)


@torch.enable_grad()
def sigma_zero(job: Job, model, images, labels):
    # adv-lib imports this dashboard, and does not use it here.
    sys.modules.setdefault("visdom", SimpleNamespace(Visdom=None))
    from adv_lib.attacks import sigma_zero

    model.requires_grad_(False)
    batches = zip(images.split(PEER_BATCH), labels.split(PEER_BATCH), strict=True)
    examples = torch.cat([sigma_zero(model, *batch, num_steps=SIGMA_ZERO_STEPS) for batch in batches])
    return examples.detach(), 2 * SIGMA_ZERO_STEPS * len(images), ""


METHODS = {"default": search, "release": search, "ensemble": ensemble, "sigma-zero": sigma_zero}


@torch.no_grad()
def measure(job: Job, method: str, rows: slice, arguments) -> dict:
    model, data = common.load(job.network, arguments.root)
    if job.hardened:
        file = arguments.models / f"{job.network}-default.safetensors"
        model = common.hardened(job.network, arguments.root, fp.Budget(*job.ks), file, arguments.device)
    images, labels = (part[rows] for part in common.first_correct(model, data, rows.stop, job.stride))
    model = LabelsOnly(model) if job.labels_only else model
    images, labels, model = (part.to(arguments.device) for part in (images, labels, model))

    began, began_on_cpu = time.perf_counter(), time.process_time()
    examples, passes, trust = METHODS[method](job, model, images, labels)
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - began_on_cpu

    examples = (examples * 255).round()
    fooled = torch.cat([model(batch / 255).argmax(1) for batch in examples.split(PEER_BATCH)]) != labels
    changed = examples != (images * 255).round()
    counts = (changed.any(1) if job.unit == "pixel" else changed).flatten(1).sum(1)
    return {
        "version": fp.__version__,
        "machine": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {arguments.device}",
        "threads": torch.get_num_threads(),
        "seconds": round(seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "passes": passes,
        "trust": trust,
        "changed": counts.where(fooled, 0).tolist(),
    }


def stored(file: Path) -> list[dict]:
    """One part for each time that images were added."""
    return json.loads(file.read_text()) if file.exists() else []


def show(job: Job, method: str, parts: list[dict]) -> None:
    counts = [count for part in parts for count in part["changed"]]
    fooled = [count for count in counts if count]
    rates = [f"{100 * sum(count <= k for count in fooled) / len(counts):.3g}" for k in job.ks]
    costs = (sum(part[cost] for part in parts) / len(counts) for cost in ("passes", "seconds", "cpu_seconds"))
    common.print_row(
        method,
        len(counts),
        *(f"{cost:,.2f}" for cost in costs),
        *(rates or [f"{statistics.geometric_mean(fooled):.1f}, of {len(fooled)} fooled"]),
        parts[-1]["trust"],
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--release", type=Path, help="A checkout of the earlier release.")
    parser.add_argument("--images", type=int, help="A sample: only so many of each job's.")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--models", type=Path, default=Path("runs/hardening"), help="For hardened models.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    is_release = arguments.release and Path(fp.__file__).is_relative_to(arguments.release.resolve())
    for name in arguments.jobs:
        job = JOBS[name]
        columns = [f"k = {k}" for k in job.ks] or ["Geometric mean"]
        if not is_release:
            common.print_row(name, "Images", "Passes each", "Seconds", "CPU seconds", *columns, "Verdict")
        for method in ("default", *job.rivals):
            file = arguments.out / f"{name}-{method}.json"
            rows = slice(sum(len(part["changed"]) for part in stored(file)), arguments.images or job.images)
            if rows.start < rows.stop and method in arguments.methods.split(","):
                if method != "release" or is_release:
                    file.write_text(json.dumps([*stored(file), measure(job, method, rows, arguments)]) + "\n")
                elif arguments.release:
                    source = {"PYTHONPATH": str(arguments.release.resolve() / "src")}
                    command = [sys.executable, *sys.argv, "--methods", "release"]
                    subprocess.run(command, env=os.environ | source, check=True)
            if file.exists() and not is_release:
                show(job, method, stored(file))


if __name__ == "__main__":
    main()
