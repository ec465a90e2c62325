"""What must hold for every attack. A new row of `fp.attacks.METHODS` is tested here with no further line."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fewpixels as fp
from tests import toys

every_attack = pytest.mark.parametrize("method", toys.SEARCHES)


@dataclass
class Job:
    shape: tuple[int, int, int]
    budget: fp.Budget
    passes: int = 40
    seed: int = 0
    grid: bool = True
    targeted: bool = False
    confined: bool = False
    minimize: bool = False
    least_fooled: int = 0


jobs = st.builds(
    Job,
    shape=st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(1, 7)),
    budget=st.builds(
        fp.Budget,
        st.one_of(st.none(), st.integers(1, 60)),
        st.sampled_from([1.0, 0.3, 8 / 255]),
        st.sampled_from(["pixel", "value"]),
    ),
    passes=st.integers(1, 40),
    seed=st.integers(0, 1000),
    **dict.fromkeys(["grid", "targeted", "confined", "minimize"], st.booleans()),
)


@pytest.mark.slow
@every_attack
@settings(max_examples=12)
@given(job=jobs)
# A drawn job may have no example. In these two, all five correct images have one.
@example(job=Job((3, 2, 2), fp.Budget(3), least_fooled=2))
@example(
    job=Job(
        (2, 2, 3),
        fp.Budget(5, unit="value"),
        grid=False,
        targeted=True,
        confined=True,
        minimize=True,
        least_fooled=2,
    )
)
def test_every_result_survives_an_independent_recount(method, job):
    model, clean = toys.linear(job.shape, seed=job.seed), toys.images(6, job.shape, job.seed)
    clean = clean if job.grid else clean * 0.987
    labels = toys.predictions(model, clean)
    labels[0] = (labels[0] + 1) % 3
    targets = (labels + 1) % 3 if job.targeted else None
    region = toys.images(6, (1, *job.shape[1:]), job.seed + 1) > 0.4 if job.confined else None
    options = {"passes": job.passes, "minimize": job.minimize, "seed": job.seed}
    result = fp.attack(model, clean, labels, job.budget, method, targets=targets, region=region, **options)

    k, eps, unit = job.budget.k, job.budget.eps, job.budget.unit
    assert result.success.sum() >= job.least_fooled
    differs = result.adversarial != clean
    counted = (differs.any(1) if unit == "pixel" else differs).flatten(1).sum(1)
    predicted = toys.predictions(model, result.adversarial)
    assert torch.equal(result.changed, counted) and (counted <= (k or 1000)).all()
    assert torch.equal(counted > 0, result.success) and not result.success[0]
    assert (result.adversarial.double() - clean.double()).abs().max() <= eps + (1e-7 if job.grid else 0)
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    assert torch.equal(result.predicted, predicted)
    assert (predicted == targets if job.targeted else predicted != labels)[result.success].all()
    # A short search for the sparsest example is one search for each power of two.
    searches = 1 + (k or clean[0].numel()).bit_length() if job.minimize else 1
    assert result.passes.max() <= job.passes * searches
    if job.grid:
        assert torch.equal(result.adversarial, (result.adversarial * 255).round() / 255)
    if job.confined:
        assert not (differs & ~region).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "passes", "budget"),
    [
        ("saif", 3, fp.Budget(3, unit="value")),
        ("saif", 3, fp.Budget(2)),
        ("saif", 3, fp.Budget(40, 16 / 255, "value")),
        ("frank-wolfe", 3, fp.Budget(None, 8 / 255)),
        ("sparse-rs", 2000, fp.Budget(3, unit="value")),
        ("auto", 100, fp.Budget(2)),
        ("vertex", 3, fp.Budget(3, unit="value")),
        ("vertex", 3, fp.Budget(None, 8 / 255)),
        ("sparse-pgd", 400, fp.Budget(2)),
        ("sigma-zero", 1000, fp.Budget(3, unit="value")),
        ("exhaustive", 512, fp.Budget(1)),
        ("corner-search", 513, fp.Budget(1)),
        ("sa-moo", 1500, fp.Budget(1, unit="value")),
    ],
)
def test_reaches_the_closed_form_optimum_of_a_linear_model(method, passes, budget):
    model, clean = toys.linear(classes=2), toys.images(64)
    labels = toys.predictions(model, clean)
    possible = toys.breakable(model, clean, labels, budget)
    assert 10 < possible.sum() < 60
    assert torch.equal(fp.attack(model, clean, labels, budget, method, passes=passes).success, possible)


@pytest.mark.slow
@every_attack
def test_an_images_result_does_not_depend_on_its_batch(method):
    model, clean = toys.convnet(), toys.images(12)

    def attack(batch):
        return fp.attack(model, batch, None, fp.Budget(2), method, passes=60, targets="random", seed=3)

    whole = attack(clean)
    order = whole.success.argsort(stable=True)[[-1, 0, 5]]
    part = attack(clean[order])
    assert part.success.any()
    for name in ("adversarial", "passes", "targets"):
        assert torch.equal(getattr(whole, name)[order], getattr(part, name))


def test_another_seed_gives_another_search():
    first, second = (
        fp.attack(toys.linear(), toys.images(), None, fp.Budget(8), "sparse-rs", seed=seed) for seed in (0, 1)
    )
    assert not torch.equal(first.adversarial, second.adversarial)


# Sigma-zero treats equal values alike, so it changes all or none; exhaustive changes one. One-pixel's
# population is too small here to get five colours right.
@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(set(toys.SEARCHES) - {"sigma-zero", "exhaustive", "one-pixel"}))
def test_equal_scores_never_add_to_the_count(method):
    def brightness(images):
        total = (images - 128 / 255).flatten(1).sum(1) * 255
        return torch.stack([torch.full_like(total, 4.5), total], 1)

    clean = torch.full((1, 1, 40, 40), 128 / 255)
    assert not fp.attack(brightness, clean, [0], fp.Budget(4, 1 / 255), method, passes=99).success
    assert fp.attack(brightness, clean, [0], fp.Budget(5, 1 / 255), method, passes=300).changed == 5


@pytest.mark.slow
@every_attack
def test_a_constant_classifier_stops_at_the_limit(method):
    result = fp.attack(
        lambda x: torch.tensor([[2.0, 0]]).expand(len(x), 2),
        toys.images(3),
        [0] * 3,
        fp.Budget(4),
        method,
        passes=50,
    )
    assert not result.success.any() and (result.passes == 50).all()
    assert "flat-scores" in toys.codes(result)


@pytest.mark.slow
@every_attack
def test_memory_is_linear_in_the_pixels(method):
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            self.seen = max(self.seen, output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    clean, budget = toys.images(2, (3, 224, 224)), fp.Budget(2000, 1 / 255, "value")
    with Largest() as largest:
        result = fp.attack(lambda x: x.mean((2, 3)), clean, None, budget, method, passes=9)
    assert (result.passes >= 5).all()
    assert clean.numel() <= largest.seen <= 4 * clean.numel()


def test_every_method_is_exported_and_documented():
    for method in fp.attacks.METHODS.values():
        name = method.settings.__name__
        assert name in fp.attacks.__all__ and getattr(fp.attacks, name) is method.settings
        # With no docstring, a dataclass gives itself its signature for one.
        assert not method.settings.__doc__.startswith(f"{name}(")


def test_unknown_methods_and_settings_are_refused():
    with pytest.raises(fp.InputError, match="sparse-rs"):
        fp.attacks.resolve("pgd")
    with pytest.raises(fp.InputError, match="run"):
        fp.attacks.resolve(fp.attacks.SAIF)
    with pytest.raises(fp.InputError, match="Carlini"):
        fp.attacks.SAIF(loss="l2")
