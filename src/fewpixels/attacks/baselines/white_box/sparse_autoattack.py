"""Sparse-AutoAttack, the field's standard ensemble.

Zhong et al., "Towards Efficient Training and Evaluation of Robust Models against l0 Bounded Adversarial
Perturbations", ICML 2024. docs/reference/attacks.md lists the departures.
"""

from dataclasses import dataclass

from fewpixels.attacks.baselines.black_box.sparse_rs import SparseRS
from fewpixels.attacks.baselines.white_box.sparse_pgd import SparsePGD
from fewpixels.core.findings import Code
from fewpixels.search.search import Search

# Each stage, with its published passes: 10,000 steps of two, twice, and then 10,000 of one.
STAGES = (
    (SparsePGD(variant="unprojected"), 20_000),
    (SparsePGD(variant="projected"), 20_000),
    (SparseRS(alpha=0.8, loss="ce"), 10_000),
)


@dataclass(frozen=True)
class SparseAutoAttack:
    """Two variants of Sparse-PGD and then Sparse-RS, each on the images that are left (Zhong et al., 2024).

    It has no settings, so that its figures compare with published ones. By default it gets their 50,000
    passes. With another number, each stage keeps its share.
    """

    default_passes = sum(passes for _, passes in STAGES)

    def run(self, search: Search) -> None:
        given = search.passes.most_left
        if given != self.default_passes:
            search.warn(Code.NOT_AS_PUBLISHED)
        for attack, passes in STAGES:
            search.stage(attack, most=passes * given // self.default_passes)
