"""Success against k on the reference sets. Every example is recounted and classified again here.

A minimising method gets one search for its whole row, and any other a search of its own for each k.
"""

import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import common
import torch

import fewpixels as fp
from fewpixels.attacks import SparsePGD, Vertex
from fewpixels.attacks.auto import vertex
from fewpixels.search.protocol import minimises


@dataclass
class Entry:
    method: object
    passes: int
    ks: tuple[int, ...] = ()
    """Those of the job that it runs at; by default all."""
    title: str = ""
    constants: dict[str, float] = field(default_factory=dict)
    """Of vertex.py, replaced for an ablation."""


@dataclass
class Job:
    network: str
    images: int
    ks: tuple[int, ...]
    entries: list[Entry]
    eps: float = 1.0
    unit: str = "value"
    targets: str | None = None
    stride: int = 1
    hardened_for: int | None = None
    """In pixels. The model is the one that hardening.py makes with the defaults."""


def sparse_pgd(ks: tuple[int, ...]) -> list[Entry]:
    variants = ("projected", "unprojected", "both")
    return [Entry(SparsePGD(variant), 200, ks, f"`sparse-pgd`, {variant}") for variant in variants]


def equals(passes: int, names: str = "auto vertex saif sigma-zero sparse-pgd sparse-rs local-search"):
    return [Entry(name, passes) for name in names.split()]


def ablations(passes: int) -> list[Entry]:
    return [
        Entry("vertex", passes, title="Scouts barely made (0.01)", constants={"SCOUT_STRENGTH": 0.01}),
        Entry("vertex", passes, title="Scouts made in full", constants={"SCOUT_STRENGTH": 1.0}),
        Entry("vertex", passes, title="Held moves made in full", constants={"HELD_STRENGTH": 1.0}),
        Entry(Vertex(scouts=1), passes, title="`scouts=1`"),
        Entry(Vertex(nearby_share=0), passes, title="`nearby_share=0`"),
        Entry(Vertex(smooth=False), passes, title="`smooth=False`"),
        Entry(Vertex(restart_after=None), passes, title="`restart_after=None`"),
    ]


CIFAR_KS, SAR_KS = (1, 2, 5, 10, 20), (1, 2, 4, 7, 16, 32)
SIGMA_ZERO = [Entry("sigma-zero", 200), Entry("sigma-zero", 2000)]
STRONGEST = "auto vertex sigma-zero sparse-pgd"
JOBS = {
    "cifar": Job("resnet20", 200, CIFAR_KS, [Entry("vertex", 200), Entry("auto", 2000)]),
    "sar": Job("chipnet", 100, SAR_KS, [Entry("vertex", 400), Entry("auto", 2000)]),
    "imagenet": Job("resnet50", 32, (10, 20, 50), [Entry("auto", 2000)]),
    "cifar-baselines": Job("resnet20", 200, CIFAR_KS, [*SIGMA_ZERO, *sparse_pgd((5, 10))]),
    "sar-baselines": Job("chipnet", 100, SAR_KS, [*SIGMA_ZERO, *sparse_pgd((7,))]),
    "one-value": Job(
        "resnet20", 100, (1,), [Entry("exhaustive", 6144), Entry("auto", 2000), Entry("vertex", 200)]
    ),
    "small-eps": Job("resnet20", 100, (30,), equals(1000), eps=10 / 255),
    "targeted": Job("resnet20", 100, (8,), equals(1000), targets="random"),
    "pixels": Job("resnet20", 100, (2,), equals(1000), unit="pixel"),
    "shufflenet": Job("shufflenet", 50, (4,), equals(300, STRONGEST), eps=64 / 255, stride=47),
    "transformer": Job("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 16, (10,), equals(150, STRONGEST)),
    "hardened": Job("resnet20", 100, (5,), equals(500), unit="pixel", hardened_for=5),
    "cifar-ablation": Job("resnet20", 200, CIFAR_KS, ablations(200)),
    "sar-ablation": Job("chipnet", 100, SAR_KS, ablations(400)),
}  # fmt: skip


def fooled(
    job: Job, entry: Entry, model, data, ks: tuple[int, ...], device: str, seed: int
) -> tuple[dict[int, str], set]:
    """The success rate at each k, and the codes of the findings."""
    budgets = [fp.Budget(k, job.eps, job.unit) for k in ks]
    ablated = mock.patch.multiple(vertex, **entry.constants) if entry.constants else nullcontext()
    with tempfile.TemporaryDirectory() as folder, ablated:
        run = fp.evaluate(
            model, data, budgets, folder,
            method=entry.method, passes=entry.passes, targets=job.targets, device=device, seed=seed,
            progress=False,
        )  # fmt: skip
        counts = []
        for example in run.examples():
            change = example.adversarial - example.clean
            predicted = int(model(example.adversarial[None]).argmax())
            assert predicted != example.label and example.target in (None, predicted)
            assert change.abs().max() <= job.eps + 1e-6
            counts.append(int((change != 0).any(0).sum() if job.unit == "pixel" else change.count_nonzero()))
        rows = run.figures.worst_case
    assert all(row.success.count == sum(count <= row.budget.k for count in counts) for row in rows)
    assert all(row.passes <= entry.passes * job.images for row in rows)
    rates = {row.budget.k: f"{100 * row.success.value:.3g}" for row in rows}
    return rates, {finding.code for finding in run.figures.findings}


@torch.no_grad()
def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--out", type=Path, default=Path("runs/hardening"), help="For hardened models.")
    parser.add_argument("--methods", help="Only these, such as auto,local-search.")
    parser.add_argument("--images", type=int, help="In place of each job's own number.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(common.machine(arguments.device))
    for name in arguments.jobs:
        job = JOBS[name]
        if arguments.images:
            job = replace(
                job, images=arguments.images, stride=max(1, job.stride * job.images // arguments.images)
            )
        model, data = common.load(job.network, arguments.root)
        if job.hardened_for:
            file = arguments.out / f"{job.network}-default.safetensors"
            model = common.hardened(
                job.network, arguments.root, fp.Budget(job.hardened_for), file, arguments.device
            )
        data = common.first_correct(model, data, job.images, job.stride)
        common.print_row(name, "Passes", *(f"k = {k}" for k in job.ks), "Findings")
        for entry in job.entries:
            if arguments.methods and entry.method not in arguments.methods.split(","):
                continue
            ks, rates, codes = entry.ks or job.ks, {}, set()
            for group in [ks] if minimises(fp.attacks.resolve(entry.method)) else [(k,) for k in ks]:
                more_rates, more_codes = fooled(
                    job, entry, model, data, group, arguments.device, arguments.seed
                )
                rates, codes = rates | more_rates, codes | more_codes
            cells = (rates.get(k, "") for k in job.ks)
            common.print_row(
                entry.title or f"`{entry.method}`", f"{entry.passes:,}", *cells, ", ".join(codes)
            )


if __name__ == "__main__":
    main()
