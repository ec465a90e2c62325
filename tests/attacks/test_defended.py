"""Quick versions of benchmarks/defended.py, and the rule that a larger budget is never clearly weaker."""

import pytest
import torch
from torch.nn import functional as F

import fewpixels as fp
from benchmarks import defences
from fewpixels.attacks.auto.size_search import SizeSearch
from fewpixels.attacks.common.moves import is_narrowed
from tests import toys

SHAPE, COUNT = (1, 24, 24), 40
LINEAR = toys.linear(SHAPE, 3)
# Smooth, so that a filter leaves the clean images alone.
SMOOTH = F.interpolate(0.3 + 0.4 * toys.images(COUNT, (1, 6, 6)), SHAPE[1:], mode="bilinear")
# Each class shows faintly in its images, so that they need several changes.
SIGNAL = LINEAR[1].weight.detach()[toys.predictions(LINEAR, SMOOTH)].view_as(SMOOTH).sign()
CLEAN = ((SMOOTH + SIGNAL * torch.linspace(0, 0.012, COUNT).view(-1, 1, 1, 1)) * 255).round() / 255


def fooled(model, budget, method="auto", **options):
    return int(fp.attack(model, CLEAN, None, budget, method, **{"passes": 1000} | options).success.sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defence", "setting", "k"),
    [
        (defences.despeckle, 0.2, 4),
        (defences.despeckle_by_mean, 0.3, 3),
        (defences.plain_median, 0, 6),
        (defences.clipping, 0.28, 3),
        (defences.no_extremes, 0, 2),
        (defences.no_extremes, 0.2, 3),
        (defences.fewer_bits, 3, 2),
        (defences.detector, 0.3, 4),
        (defences.normalisation, 0.1, 2),
        (defences.jpeg_like, 0.02, 2),
    ],
)
def test_the_default_comes_close_to_an_attack_that_knows_the_defence(defence, setting, k):
    defended, budget = defence(LINEAR, setting), fp.Budget(k)
    targets = LINEAR(CLEAN).topk(2).indices[:, 1] if defence is defences.detector else None
    knowing = fooled(defended.surrogate or defended.model, budget, defended.attack, targets=targets)
    assert 8 <= knowing < COUNT
    # On so small an image, the attack on the plain median tries nearly half of all blocks.
    slack = 4 if defence is defences.plain_median else 2
    assert fooled(defended.model, budget, targets=targets) >= knowing - slack


def gated(stops):
    """The linear model, behind a step that undoes the changes which `stops` marks."""

    def model(images):
        clean = CLEAN[torch.cdist(images.detach().flatten(1), CLEAN.flatten(1), p=1).argmin(1)]
        return LINEAR(torch.where(stops((images - clean).abs()), clean, images))

    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("levels", "after"), [(70, lambda scores: scores), (15, torch.Tensor.detach)], ids=["gradients", "none"]
)
def test_a_larger_eps_finds_as_much_as_the_smaller_that_the_filter_lets_through(levels, after):
    model, k = toys.Then(gated(lambda change: change > (levels + 0.5) / 255), after), 300 // levels
    smaller = fooled(model, fp.Budget(k, levels / 255))
    # With no gradients, many steps go on blocks and sizes before the search learns that they do not help.
    slack = 4 if after is torch.Tensor.detach else 2
    assert 8 <= smaller < COUNT and fooled(model, fp.Budget(k)) >= smaller - slack


@pytest.mark.slow
def test_a_larger_k_finds_what_the_closed_form_finds_at_the_smaller():
    possible = int(toys.breakable(LINEAR, CLEAN, toys.predictions(LINEAR, CLEAN), fp.Budget(2)).sum())
    model = gated(lambda change: (change > 0).sum((1, 2, 3), keepdim=True) > 2)
    assert possible >= 8 and fooled(model, fp.Budget(64)) >= possible - 2


@pytest.mark.slow
def test_the_whole_image_finds_what_the_closed_form_finds_in_a_region():
    region = torch.zeros(1, *SHAPE, dtype=torch.bool)
    region[..., 4:14, 4:14] = True
    fewest = toys.fewest(LINEAR, CLEAN, toys.predictions(LINEAR, CLEAN), 1, "pixel", region)
    possible = int(((fewest > 0) & (fewest <= 3)).sum())
    model = gated(lambda change: (change > 0.05) & ~region)
    assert possible >= 8 and fooled(model, fp.Budget(3)) >= possible - 2


@pytest.mark.parametrize(
    ("defended", "narrowed"), [(LINEAR, 0), (defences.despeckle(LINEAR, 0.2).model, COUNT)]
)
def test_the_size_search_stops_just_short_of_the_threshold_and_finds_none_on_a_plain_model(
    defended, narrowed
):
    class Looking:
        def run(self, search):
            search.stage(SizeSearch())
            seen.append(
                (
                    is_narrowed(search),
                    search.ends[1] - defences.median(search.clean.view(-1, *SHAPE), 1).flatten(2),
                )
            )

    seen = []
    result = fp.attack(defended, CLEAN, None, fp.Budget(1), Looking())
    ((found, distance),) = seen
    assert found.sum() == (narrowed and COUNT - result.success.sum())
    levels = (distance[found] * 255).round()
    assert ((levels >= 44) & (levels <= 51)).sum() >= 0.9 * levels.numel()


@pytest.mark.slow
def test_a_model_that_a_filter_really_makes_robust_is_sound():
    model = toys.binary(lambda x: defences.median(x).mean((1, 2, 3)), 0.9)
    result = fp.attack(model, CLEAN[:4], [0] * 4, fp.Budget(3))
    assert not result.success.any() and (result.trust, result.warnings) == ("sound", [])


@pytest.mark.slow
def test_a_search_that_was_closing_in_is_doubtful_before_any_image_has_fallen():
    """Each image needs 573 of its 576 values raised, and the gradient points the other way."""
    total = toys.binary(lambda x: 2 * x.detach().sum((1, 2, 3)) - x.sum((1, 2, 3)), 572.5 / 255)
    short, long = (
        fp.attack(total, torch.zeros(3, *SHAPE), [0] * 3, fp.Budget(None, 1 / 255), passes=passes)
        for passes in (1000, 4000)
    )
    assert not short.success.any() and long.success.all()
    assert short.trust == "doubtful" and "still-rising" in toys.codes(short)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defence", "setting"), [(defences.despeckle_by_mean, 0.3), (defences.no_extremes, 0)]
)
def test_a_patch_gets_past_a_filter_that_stops_the_corners_of_the_box(defence, setting):
    model, patch = defence(LINEAR, setting).model, fp.Budget(1, unit="patch:2")
    assert fooled(model, patch) >= max(fooled(model, patch, "sparse-rs"), fooled(model, fp.Budget(1))) + 5
