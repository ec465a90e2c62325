from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fewpixels as fp
from fewpixels.attacks.auto import local_search
from fewpixels.attacks.auto.patch_search import PatchDescent, PatchWalk
from fewpixels.attacks.baselines.white_box import greedyfool
from fewpixels.attacks.drafts import FunctionStage
from fewpixels.classifier.optimise.recipes import OptimisedModel, Recipe
from fewpixels.classifier.prepared import prepare
from fewpixels.classifier.wrapper import Chunks, Classifier
from fewpixels.core import randomness
from fewpixels.core.batch import Batch
from fewpixels.search import search as search_module
from fewpixels.search.job import Handover, Job
from fewpixels.search.ledger import Ledger
from fewpixels.search.pacing import Pacing
from fewpixels.search.protocol import minimises
from fewpixels.search.runner import Runner
from fewpixels.search.top_k import top
from tests import toys


@dataclass(frozen=True)
class Adds:
    """A user's own attack: it adds `amount` to the first `units`."""

    units: int
    amount: float

    def run(self, search):
        for _ in search.steps(most=1):
            values = search.clean.clone()
            values[:, :, : self.units] += self.amount
            search.propose(values)


def threshold(level):
    return lambda x: torch.stack([torch.full((len(x),), level), x[:, 0, 0, 0]], 1)


GREY = torch.full((2, 1, 4, 4), 100 / 255)


def test_a_users_own_attack_needs_no_base_class():
    result = fp.attack(threshold(105 / 255), GREY, [0, 0], fp.Budget(3, 8 / 255), Adds(3, 8 / 255))
    assert result.success.all() and result.changed.tolist() == [3, 3] and result.passes.tolist() == [1, 1]


@pytest.mark.parametrize("level", [0.4, 5.0], ids=["would fool", "would not"])
@pytest.mark.parametrize(
    ("attack", "region"),
    [
        (Adds(4, 8 / 255), None),
        (Adds(3, 9 / 255), None),
        (Adds(1, torch.nan), None),
        (Adds(2, 8 / 255), torch.eye(4)),
    ],
)
def test_a_proposal_over_budget_raises(attack, region, level):
    with pytest.raises(fp.BudgetError):
        fp.attack(threshold(level), GREY, [0, 0], fp.Budget(3, 8 / 255), attack, region=region)


def test_a_fraction_of_a_grey_level_counts_only_off_the_grid():
    nudge = Adds(1, 0.3 / 255)
    assert not fp.attack(threshold(100.2 / 255), GREY, [0, 0], fp.Budget(1), nudge).success.any()
    assert fp.attack(threshold(100.3 / 255), GREY + 0.1 / 255, [0, 0], fp.Budget(1), nudge).success.all()


def test_an_attack_that_ignores_its_steps_is_still_stopped():
    class Endless:
        def run(self, search):
            while True:
                search.propose(search.clean)

    assert fp.attack(threshold(5.0), GREY, [0, 0], fp.Budget(1), Endless(), passes=7).passes.tolist() == [
        7,
        7,
    ]


def test_reported_passes_are_the_ones_that_the_model_saw():
    model, clean, seen = toys.linear(), toys.images(20), []

    def counted(x):
        seen.append(len(x) * (2 if x.requires_grad else 1))
        return model(x)

    labels = toys.predictions(model, clean)
    fp.attack(counted, clean, (labels + 1) % 3, fp.Budget(1))
    set_up, seen[:] = sum(seen), []
    result = fp.attack(counted, clean, labels, fp.Budget(1), passes=50)
    assert result.passes.min() < 10 and result.passes.max() == 50
    assert sum(seen) == set_up + result.passes.sum() + 2 * result.success.sum()


def test_too_few_passes_for_one_step_are_reported():
    assert "not-searched" in toys.codes(
        fp.attack(toys.linear(), toys.images(), None, fp.Budget(9), "saif", passes=2)
    )


@pytest.mark.parametrize(("head_start", "found"), [(0.05, set()), (2.0, {"judge-disagrees"})])
def test_a_candidate_that_the_judge_rejects_goes_back_into_the_search(head_start, found):
    def total(x):
        return torch.stack([torch.full((len(x),), 1.0), x.flatten(1)[:, :3].sum(1)], 1)

    class Climbs:
        def run(self, search):
            for step in search.steps():
                search.propose(
                    torch.full((len(search.clean), 1, 3), (84 + step) / 255), torch.arange(3)[None]
                )

    clean = torch.zeros(1, 1, 4, 4)
    with prepare(total, clean, 0) as prepared:
        eager = replace(prepared.health.classifier, model=lambda x: total(x) + torch.tensor([0, head_start]))
        batch = Batch(clean, torch.tensor([0]))
        optimised = OptimisedModel(eager, Recipe())
        runner = Runner(batch, fp.Budget(3), optimised, prepared.judge, Climbs(), Climbs(), passes=9, seed=0)
        ledger = runner.run(torch.tensor([True]))
    assert ledger.found and ledger.passes == 3 and ledger.examples.max() == 86 / 255
    assert {code for code, flags in ledger.flags.items() if flags.any()} == found


@pytest.mark.slow
@pytest.mark.parametrize("method", toys.SEARCHES)
def test_judging_every_few_steps_as_on_a_gpu_fools_the_same_images(method, monkeypatch):
    arguments = toys.convnet(), toys.images(24), None, fp.Budget(1), method
    eager = fp.attack(*arguments, passes=100)
    monkeypatch.setattr(search_module, "STEPS_PER_SYNC", {})
    lazy = fp.attack(*arguments, passes=100)
    assert torch.equal(lazy.success, eager.success) and lazy.success.any()
    assert eager.passes.sum() <= lazy.passes.sum() and lazy.passes.max() <= 100
    if method == "auto":
        assert eager.passes.sum() < lazy.passes.sum(), "the judge was not asked any later"


@pytest.mark.slow
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    ("method", "cost"),
    [
        ("saif", 3),
        ("sparse-rs", 1),
        ("frank-wolfe", 3),
        ("vertex", 3),
        ("sigma-zero", 2),
        ("sparse-pgd", 2),
        ("local-search", 1),
        ("label-search", 1),
        (fp.attacks.Vertex(surplus=3), 3),
        (PatchDescent(), 2),
        (PatchWalk(), 1),
        (fp.attacks.SparseRS(), 1),
        ("pgd0", 2),
        ("sa-moo", 2),
        ("one-pixel", 12),
        (FunctionStage(fp.attacks.SparseFool()._cross), 3),
        (FunctionStage(greedyfool._grow), 2),
        (FunctionStage(fp.attacks.Homotopy()._follow), 3),
        (FunctionStage(fp.attacks.JSMA()._add_pairs), 4),
        (FunctionStage(fp.attacks.StrAttack()._solve), 3),
    ],
)
def test_no_step_reads_a_value_from_the_device(method, cost, targeted, monkeypatch):
    """Tensors on the meta device have no values, so any read, or any mix with a CPU tensor, raises."""
    steps = []

    def sync(self, *_, **__):
        steps.append(self.passes.since_sync)
        raise StopAsyncIteration

    monkeypatch.setattr(search_module.Search, "_sync", sync)
    monkeypatch.setattr(local_search, "_most_changed", lambda _: 1)
    # A stage may read once as it begins.
    monkeypatch.setattr(search_module.Search, "measure_clean", lambda self: self.gradient(self.clean))
    labels = torch.zeros(4, dtype=torch.long, device="meta")
    batch = Batch(
        toys.images(4).to("meta"),
        labels,
        labels if targeted else None,
        torch.ones(4, 1, 8, 8).bool().to("meta"),
    )
    optimised = OptimisedModel(Classifier(toys.convnet().to("meta"), torch.float32, Chunks(3)), Recipe())
    attack = fp.attacks.resolve(method)
    attack = replace(attack, variant="projected") if method == "sparse-pgd" else attack
    unit = (
        "patch:2"
        if isinstance(attack, PatchDescent | PatchWalk) or method == fp.attacks.SparseRS()
        else "pixel"
    )
    budget, down_to = fp.Budget(20, unit=unit), 1 if minimises(attack) else None
    ledger = Ledger(batch, None, budget.unit_type)
    job = Job(budget, down_to, optimised, ledger, Handover(batch, budget), Pacing(ledger, [20], labels, 99))
    with pytest.raises(StopAsyncIteration):
        search_module.run_stage(attack, job, torch.arange(4), torch.full((4,), 99), torch.arange(4))
    assert len(steps) == 1 and min(8 * cost, 32) <= steps[0] < min(8 * cost, 32) + cost


def test_out_of_memory_shrinks_the_batch_and_changes_nothing_else():
    model, clean = toys.linear(), toys.images(40)

    def cramped(x):
        if len(x) > 7:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(x)

    roomy, tight = (fp.attack(each, clean, None, fp.Budget(2), passes=30) for each in (model, cramped))
    assert tight.success.any() and torch.equal(roomy.adversarial, tight.adversarial)


@given(st.integers(1, 3000), st.integers(1, 9), st.sampled_from([2, 50, 10**6]))
def test_top_equals_a_sort(units, k, distinct):
    scores, k = torch.randint(distinct, (3, units)).float(), min(k, units)
    values, places = top(scores, k)
    assert torch.equal(values, scores.sort(descending=True).values[:, :k])
    assert torch.equal(scores.gather(1, places), values) and all(
        len(set(row)) == k for row in places.tolist()
    )


def test_draws_are_uniform_and_unrelated_between_steps_and_near_equal_images():
    images = torch.zeros(2000, 1, 45, 45)
    images.flatten(1)[torch.arange(2000), torch.arange(2000)] = 1 / 255
    keys = randomness.image_keys(images, 0)
    draws = torch.cat([randomness.uniform(randomness.branch(keys, step), 4) for step in range(4)], 1)
    assert len(keys.unique()) == 2000
    assert stats.kstest(draws.flatten().numpy(), "uniform").pvalue > 0.01
    assert (torch.corrcoef(draws.T) - torch.eye(16)).abs().max() < 0.1


def test_diagnostics_of_different_shapes_do_not_stop_a_run(tmp_path):
    budgets = [fp.Budget(1), fp.Budget(1, unit="value")]
    run = fp.evaluate(toys.linear(), toys.images(), budgets, tmp_path, method="saif", passes=9)
    assert all(row["fooled"] for row in run.summary["results"])


def test_a_finished_image_leaves_every_state_whether_object_or_dict():
    class Brightens:
        def run(self, search):
            first, second = {"value": search.clean[:, :, :1]}, SimpleNamespace(clean=search.clean)
            for _ in search.steps([first, second]):
                assert torch.equal(second.clean, search.clean)
                first["value"] = first["value"] + 1 / 255
                search.propose(first["value"], torch.zeros_like(first["value"][:, 0], dtype=torch.long))

    clean = GREY + torch.tensor([0, 3 / 255]).view(2, 1, 1, 1)
    assert fp.attack(threshold(105.5 / 255), clean, [0, 0], fp.Budget(1), Brightens()).passes.tolist() == [
        6,
        3,
    ]
