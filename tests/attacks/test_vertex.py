import pytest
import torch

import fewpixels as fp
from fewpixels.attacks import Vertex
from tests import toys


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vertex", "auto"])
@pytest.mark.parametrize(
    ("classes", "eps", "unit", "confined"),
    [
        (2, 1.0, "value", False),
        (5, 0.4, "pixel", True),
        (5, 16 / 255, "value", False),
        (3, 4 / 255, "pixel", False),
    ],
)
def test_one_search_finds_the_fewest_units_on_a_linear_model(method, classes, eps, unit, confined):
    model, clean = toys.linear(classes=classes), toys.images(24)
    labels = toys.predictions(model, clean)
    region = toys.images(24, (1, 8, 8), seed=1) > 0.6 if confined else None
    fewest = toys.fewest(model, clean, labels, eps, unit, region)
    assert len(fewest.unique()) >= 3
    passes = 500 if method == "vertex" else 1000
    result = fp.attack(
        model, clean, labels, fp.Budget(None, eps, unit), method, passes=passes, region=region, minimize=True
    )
    assert torch.equal(result.changed, fewest)


def test_a_target_is_reached_with_the_fewest_units():
    model, clean = toys.linear(classes=2), toys.images(24)
    labels = toys.predictions(model, clean)
    result = fp.attack(
        model, clean, labels, fp.Budget(), "vertex", passes=200, targets=1 - labels, minimize=True
    )
    assert torch.equal(result.changed, toys.fewest(model, clean, labels, 1.0, "pixel"))


def test_scouts_find_what_the_gradient_at_the_clean_image_does_not_show():
    """Only a bright pixel near one place counts, and its effect starts at a third of the way."""
    rows = torch.arange(32.0)
    hill = torch.exp(-((rows[:, None] - 9) ** 2 + (rows - 22) ** 2) / 72)
    decoys = torch.rand(32, 32) / 100
    model = toys.binary(lambda x: ((x - 0.3).clamp(min=0) * hill + x * decoys).sum((1, 2, 3)), 0.69)
    clean = toys.images(12, (1, 32, 32)) * 255 // 100 / 255
    ours, plain = (
        fp.attack(model, clean, [0] * 12, fp.Budget(1), method, passes=60) for method in ("vertex", "saif")
    )
    assert ours.success.all() and not plain.success.any()


def test_a_restart_aims_at_a_class_that_the_loss_ignores():
    """The runner-up is near but out of reach, and the last class is far but one value away."""

    def model(x):
        flat = x.flatten(1)
        return torch.stack([flat[:, 0] * 0 + 1, flat[:, 1:].mean(1), 200 * flat[:, 0] - 198], 1)

    clean = torch.zeros(1, 1, 40, 40)
    with_restarts, without = (
        fp.attack(model, clean, [0], fp.Budget(1), Vertex(restart_after=after), passes=150)
        for after in (5, None)
    )
    assert with_restarts.predicted == 2 and not without.success


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_logits_does_not_matter(scale):
    model, clean = toys.linear(classes=2), toys.images(16)
    labels = toys.predictions(model, clean)
    scaled = toys.Then(model, lambda scores: scores * scale)
    result = fp.attack(scaled, clean, labels, fp.Budget(), "vertex", passes=200, minimize=True)
    assert torch.equal(result.changed, toys.fewest(model, clean, labels, 1.0, "pixel"))


def test_few_passes_still_reach_a_large_k():
    model = toys.binary(lambda x: x.sum((1, 2, 3)), 700.5)
    result = fp.attack(
        model, torch.zeros(1, 1, 64, 64), [0], fp.Budget(1000), "vertex", passes=30, minimize=True
    )
    assert 701 <= result.changed <= 1000


@pytest.mark.parametrize("settings", [{"scouts": 0}, {"nearby_share": 1}, {"restart_after": 0.5}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(fp.InputError, match=next(iter(settings))):
        Vertex(**settings)
