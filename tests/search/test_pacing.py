"""Stopping early, and its audit. A scripted attack closes a known share of each margin at each pass."""

import pytest
import torch

import fewpixels as fp
from fewpixels.attacks.drafts import FunctionStage
from fewpixels.search.pacing import DEFAULT_PASSES, MOST_PASSES
from tests import toys

MODEL = toys.binary(lambda x: x[:, 0, 0, 0], 0.5)


class Scripted:
    minimises = True
    anytime = True

    def __init__(self, closed):
        self.closed = closed

    def run(self, search):
        search.stage(FunctionStage(lambda search: search.measure_clean()))
        search.stage(FunctionStage(self.climb), most=150, effort="gradients")
        while search.next_turn():
            search.stage(FunctionStage(self.climb), most=search.turn.left // 2, effort="gradients")
            search.stage(FunctionStage(self.climb), most=search.turn.left, effort="scores")

    def climb(self, search):
        """One step for each length of turn."""
        for _ in search.steps():
            size = search.passes.least_left
            values = (self.closed(search.passes.spent + size) / 2).view(-1, 1, 1, 1).expand(-1, size, 1, 1)
            search.propose_many(values, torch.zeros(values.shape[:3], dtype=torch.long))


def attacked(closed, count=60, kind=Scripted, **options):
    # Off the 8-bit grid, so that no change is rounded.
    clean = 0.99 * toys.images(count, (1, 4, 4))
    clean[:, 0, 0, 0] = 0
    return fp.attack(MODEL, clean, [0] * count, fp.Budget(1), kind(closed), **options)


def jumps_at(passes):
    return lambda spent: torch.where(spent < passes, 0.2, 1.5)


def test_hopeless_images_stop_and_a_seeded_few_get_the_full_effort():
    first, second, again = (attacked(jumps_at(10**6), 200, seed=seed) for seed in (0, 1, 0))
    audited = first.passes == DEFAULT_PASSES
    assert 2 <= audited.sum() <= 20 and (first.passes[~audited] == 152).all() and first.trust == "sound"
    assert torch.equal(first.passes, again.passes) and not torch.equal(first.passes, second.passes)


def test_a_lone_image_is_always_audited():
    assert attacked(jumps_at(1500), 1).success.all()


@pytest.mark.parametrize("passes", [300, 1900])
def test_a_fall_in_the_audit_sends_the_others_on(passes):
    assert attacked(jumps_at(passes)).success.all()


@pytest.mark.parametrize(("failing", "least"), [(3, 152), (30, DEFAULT_PASSES)])
def test_gradients_that_fail_on_many_images_are_trusted_on_none(failing, least):
    class Doubting(Scripted):
        minimises = anytime = True

        def run(self, search):
            search.owe_full_effort(torch.arange(60) < failing)
            super().run(search)

    passes = attacked(jumps_at(10**6), kind=Doubting).passes
    assert (passes[:failing] == DEFAULT_PASSES).all() and passes.min() == least


def test_a_given_limit_stops_no_image_early():
    assert (attacked(jumps_at(10**6), passes=1234).passes == 1234).all()


def test_an_image_that_is_closing_in_goes_past_the_full_effort():
    result = attacked(lambda spent: (spent / 4000) ** 0.12, 4)
    assert result.success.all() and (result.passes > 4000).all()


def test_no_image_goes_past_the_most():
    assert (attacked(lambda spent: 1 - 30 / spent, 4).passes == MOST_PASSES).all()


@pytest.mark.slow
def test_auto_stops_at_the_closed_form_whatever_the_scale_of_the_logits():
    model, budget, clean = toys.linear(classes=2), fp.Budget(2, 64 / 255, "value"), toys.images(12)
    labels = toys.predictions(model, clean)
    small, large = (
        fp.attack(toys.Then(model, lambda scores, scale=scale: scale * scores), clean, labels, budget)
        for scale in (0.25, 256)
    )
    for result in (small, large):
        assert torch.equal(result.success, toys.breakable(model, clean, labels, budget))
        assert result.trust == "sound" and result.passes[~result.success].median() < 200
    assert torch.equal(small.passes < 200, large.passes < 200)
