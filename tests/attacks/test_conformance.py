"""What must hold for every attack."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fewpixels as fp
from tests import toys

every_attack = pytest.mark.parametrize("method", toys.SEARCHES)


@every_attack
@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(1, 7)),
    k=st.one_of(st.none(), st.integers(1, 60)),
    eps=st.sampled_from([1.0, 0.3, 8 / 255]),
    unit=st.sampled_from(["pixel", "value"]),
    flags=st.tuples(*[st.booleans()] * 4),
    passes=st.integers(1, 40),
    seed=st.integers(0, 1000),
)
def test_every_result_survives_an_independent_recount(method, shape, k, eps, unit, flags, passes, seed):
    grid, targeted, confined, minimize = flags
    model, clean = toys.linear(shape, seed=seed), toys.images(6, shape, seed)
    clean = clean if grid else clean * 0.987
    labels = toys.predictions(model, clean)
    labels[0] = (labels[0] + 1) % 3
    targets = (labels + 1) % 3 if targeted else None
    region = toys.images(6, (1, *shape[1:]), seed + 1) > 0.4 if confined else None
    result = fp.attack(
        model, clean, labels, fp.Budget(k, eps, unit), method,
        passes=passes, targets=targets, region=region, minimize=minimize, seed=seed,
    )  # fmt: skip

    differs = result.adversarial != clean
    counted = (differs.any(1) if unit == "pixel" else differs).flatten(1).sum(1)
    predicted = toys.predictions(model, result.adversarial)
    assert torch.equal(result.changed, counted) and (counted <= (k or 1000)).all()
    assert torch.equal(counted > 0, result.success) and not result.success[0]
    assert (result.adversarial.double() - clean.double()).abs().max() <= eps + (1e-7 if grid else 0)
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    assert torch.equal(result.predicted, predicted)
    assert (predicted == targets if targeted else predicted != labels)[result.success].all()
    # A short search for the sparsest example is one search for each power of two.
    searches = 1 + (k or clean[0].numel()).bit_length() if minimize else 1
    assert result.passes.max() <= passes * searches
    if grid:
        assert torch.equal(result.adversarial, (result.adversarial * 255).round() / 255)
    if confined:
        assert not (differs & ~region).any()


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


@every_attack
def test_an_images_result_does_not_depend_on_its_batch(method):
    model, clean = toys.convnet(), toys.images(12)

    def attack(batch):
        return fp.attack(model, batch, None, fp.Budget(2), method, passes=60, targets="random", seed=3)

    whole = attack(clean)
    order = whole.success.argsort(stable=True)[[-1, 0, 5]]
    part = attack(clean[order])
    assert whole.success[order].any() or method == "frank-wolfe"
    for name in ("adversarial", "passes", "targets"):
        assert torch.equal(getattr(whole, name)[order], getattr(part, name))


def test_another_seed_gives_another_search():
    first, second = (
        fp.attack(toys.linear(), toys.images(), None, fp.Budget(8), "sparse-rs", seed=seed) for seed in (0, 1)
    )
    assert not torch.equal(first.adversarial, second.adversarial)


# Sigma-zero treats equal values alike, so it changes all or none; exhaustive changes one. One-pixel's
# population is too small here to get five colours right.
@pytest.mark.parametrize("method", sorted(set(toys.SEARCHES) - {"sigma-zero", "exhaustive", "one-pixel"}))
def test_equal_scores_never_add_to_the_count(method):
    def brightness(images):
        total = (images - 128 / 255).flatten(1).sum(1) * 255
        return torch.stack([torch.full_like(total, 4.5), total], 1)

    clean = torch.full((1, 1, 40, 40), 128 / 255)
    assert not fp.attack(brightness, clean, [0], fp.Budget(4, 1 / 255), method, passes=99).success
    assert fp.attack(brightness, clean, [0], fp.Budget(5, 1 / 255), method, passes=300).changed == 5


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


@every_attack
def test_memory_is_linear_in_the_pixels(method):
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            self.seen = max(self.seen, output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    clean = toys.images(2, (3, 224, 224))
    with Largest() as largest:
        fp.attack(lambda x: x.mean((2, 3)), clean, None, fp.Budget(2000, 1 / 255, "value"), method, passes=9)
    assert clean.numel() <= largest.seen <= 4 * clean.numel()


def test_unknown_methods_and_settings_are_refused():
    with pytest.raises(fp.InputError, match="sparse-rs"):
        fp.attacks.resolve("pgd")
    with pytest.raises(fp.InputError, match="run"):
        fp.attacks.resolve(fp.attacks.SAIF)
    with pytest.raises(fp.InputError, match="Carlini"):
        fp.attacks.SAIF(loss="l2")
