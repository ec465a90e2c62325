from dataclasses import dataclass, replace

import pytest
import torch

import fewpixels as fp
from fewpixels.classifier.optimise.recipes import OptimisedModel, Recipe
from fewpixels.classifier.prepared import prepare
from fewpixels.core.batch import Batch
from fewpixels.search import search as search_module
from fewpixels.search.runner import Runner
from tests import toys


@dataclass(frozen=True)
class Lights:
    """Sets so many pixels to white, step by step."""

    counts: tuple[int, ...]
    minimises = True

    def run(self, search):
        for step in search.steps(most=len(self.counts)):
            search.propose(torch.ones(1, 1, self.counts[step]), torch.arange(self.counts[step])[None])


def lit(level):
    return toys.binary(lambda x: x.sum((1, 2, 3)) / 100, level / 100)


def searched(model, copy, attack):
    clean = torch.zeros(1, 1, 4, 4)
    with prepare(model, clean, 0) as prepared:
        optimised = OptimisedModel(replace(prepared.health.classifier, model=copy), Recipe())
        batch = Batch(clean, torch.tensor([0]))
        runner = Runner(batch, fp.Budget(9), optimised, prepared.judge, attack, attack, passes=20, seed=0)
        return runner.run(torch.tensor([True]), down_to=1)


@pytest.mark.parametrize("syncs", [{"cpu": 1}, {}], ids=["cpu", "accelerator"])
@pytest.mark.parametrize(("counts", "kept"), [((4, 2), 4), ((8, 5, 3, 7), 3)])
def test_the_sparsest_candidate_that_holds_is_kept(syncs, counts, kept, monkeypatch):
    monkeypatch.setattr(search_module, "STEPS_PER_SYNC", syncs)
    assert searched(lit(2.5), lit(1.5), Lights(counts)).changed == kept


def test_an_example_that_fails_its_second_look_gives_way_to_the_one_before():
    looks = []

    def forgetful(x):
        if len(x) == 1 and x.sum() == 3:
            looks.append(x)
            return lit(2.5 * len(looks))(x)
        return lit(2.5)(x)

    ledger = searched(forgetful, lit(2.5), Lights((6, 3)))
    assert ledger.found and ledger.changed == 6 == ledger.examples.sum() and ledger.flags["unstable"]


@pytest.mark.slow
def test_judging_every_few_steps_as_on_a_gpu_finds_the_same_curve(monkeypatch):
    monkeypatch.setattr(search_module, "STEPS_PER_SYNC", {})
    model, clean = toys.linear(classes=2), toys.images(24)
    labels = toys.predictions(model, clean)
    result = fp.attack(model, clean, labels, fp.Budget(None, 0.2, "value"), passes=400, minimize=True)
    assert torch.equal(result.changed, toys.fewest(model, clean, labels, 0.2, "value"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "sigma-zero"])
def test_a_minimised_result_does_not_depend_on_batch_mates_without_gradients(method):
    linear = toys.linear()

    def model(x):
        scores = linear(x)
        return torch.where(x[:, 0, 0, :1] > 0.5, scores.detach(), scores)

    clean, budget = toys.images(10), fp.Budget(None, 0.05, "value")
    whole = fp.attack(model, clean, None, budget, method, passes=120, minimize=True)
    assert "zero-gradients" in toys.codes(whole) and whole.success.any()
    for rows in (clean[:, 0, 0, 0] > 0.5, clean[:, 0, 0, 0] <= 0.5):
        part = fp.attack(model, clean[rows], None, budget, method, passes=120, minimize=True)
        assert torch.equal(whole.adversarial[rows], part.adversarial)


def test_a_stage_may_run_inside_a_loop_of_steps():
    class Rounds:
        def run(self, search):
            for _ in search.steps(most=3):
                search.stage(fp.attacks.SparseRS(), 0.3)

    result = fp.attack(toys.linear(), toys.images(24), None, fp.Budget(1), Rounds(), passes=100)
    assert 0 < result.success.sum() < 24 and (result.passes[~result.success] == 30 + 21 + 14).all()


@pytest.mark.parametrize(
    ("counts", "late"), [((9, 8, 7, 6, 5, 4, 3, 2), True), ((9, 5, 2, 2, 2, 2, 2, 2), False)]
)
def test_any_minimising_search_reports_that_its_counts_were_still_falling(counts, late):
    class Lighting(Lights):
        minimises = True

        def run(self, search):
            for step in search.steps():
                units = torch.arange(self.counts[step // 8]).expand(len(search.clean), -1)
                search.propose(torch.ones_like(units).unsqueeze(1), units)

    clean = torch.zeros(3, 1, 4, 4)
    result = fp.attack(lit(1.5), clean, [0] * 3, fp.Budget(9), Lighting(counts), passes=64, minimize=True)
    assert (result.changed == 2).all() and ("still-rising" in toys.codes(result)) == late


def test_a_unit_that_repeats_in_one_of_many_examples_takes_its_first_value():
    class Repeats:
        def run(self, search):
            values, units = (
                torch.tensor([[0.2, 0.4, 0.6], [1.0, 0.8, 0.2]]),
                torch.tensor([[1, 2, 3], [5, 0, 5]]),
            )
            losses.append(search.propose_many(values.view(1, 2, 1, 3), units[None], "cw").loss)

    losses = []
    result = fp.attack(lit(1.5), torch.zeros(1, 1, 4, 4), [0], fp.Budget(3), Repeats())
    assert losses[0][0].tolist() == pytest.approx([0.003, -0.003], abs=1e-6)
    assert result.changed == 2 and result.passes == 2 and result.adversarial.flatten()[5] == 1


def test_an_attack_is_still_watched_after_a_stage_of_its_own():
    class StagesFirst(Lights):
        minimises = True

        def run(self, search):
            search.stage(Lights(()), 0.1)
            for step in search.steps():
                units = torch.arange(self.counts[step // 8]).expand(len(search.clean), -1)
                search.propose(torch.ones_like(units).unsqueeze(1), units)

    attack, clean = StagesFirst((9, 8, 7, 6, 5, 4, 3, 2)), torch.zeros(3, 1, 4, 4)
    result = fp.attack(lit(1.5), clean, [0] * 3, fp.Budget(9), attack, passes=64, minimize=True)
    assert "still-rising" in toys.codes(result)
