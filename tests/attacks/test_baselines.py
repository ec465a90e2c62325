"""Each baseline against a closed form, or against its published steps written out for one image."""

import itertools
import math

import pytest
import torch

import fewpixels as fp
from fewpixels.attacks import (
    JSMA,
    LAA,
    PGD0,
    SAMOO,
    SAPF,
    TRPG,
    CornerSearch,
    GreedyFool,
    Homotopy,
    OnePixel,
    SparseFool,
    StrAttack,
    TSAAPeng,
)
from fewpixels.data.segmentation import segment
from fewpixels.search import search as search_module
from tests import toys

VALUES = fp.Budget(unit="value")
WHITE_BOX = ["sparsefool", "greedyfool", "pgd0", "homotopy", "sapf", "jsma", "strattack", "trpg", "tsaa-peng"]
BLACK_BOX = ["sa-moo", "corner-search", "one-pixel", "laa"]


def off_grid(count, shape=(3, 8, 8)):
    return toys.images(count, shape) * 0.98 + 0.0101


def weights_of(model):
    return model[1].weight.detach()


def watching(model, seen):
    def watched(images):
        seen.append(images.detach().clone())
        return model(images)

    return watched


def plane(weights, clean, margin):
    """Class 1 once the weighted sum of the changes passes `margin`."""
    return toys.binary(lambda x: ((x - clean) * weights).sum((1, 2, 3)), margin)


def chip():
    """Dark speckle with a bright target, off the 8-bit grid."""
    image = 0.05 + 0.1 * toys.images(1, (1, 48, 48))
    image[..., 17:31, 19:33] += 0.35 + 0.2 * toys.images(1, (1, 14, 14), seed=1)
    return image


def gaussian(like, seed=0):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("lam", [1.0, 3.0])
def test_sparsefool_fills_the_steepest_values_up_to_the_plane_of_the_nearest_class(lam):
    model, clean = toys.linear(classes=5), 0.3 + 0.4 * off_grid(12)
    labels = toys.predictions(model, clean)
    result = fp.attack(model, clean, labels, VALUES, SparseFool(lam))
    for image, label, ours in zip(clean, labels, result.adversarial, strict=True):
        normals, scores = weights_of(model) - weights_of(model)[label], model(image[None])[0].detach()
        nearest = ((scores[label] - scores) / normals.norm(dim=1)).nan_to_num(math.inf).argmin()
        normal, needed = normals[nearest], lam * (scores[label] - scores[nearest])
        needed, point = needed + 1e-3 * normal.norm(), image.flatten().clone()
        for place in normal.abs().argsort(descending=True):
            moved = (point[place] + needed / normal[place]).clamp(0, 1)
            needed, point[place] = needed - normal[place] * (moved - point[place]), moved
            if needed < 1e-6:
                break
        expected = (image + 1.02 * (point.view_as(image) - image)).clamp(0, 1)
        assert torch.allclose(ours, expected, atol=2e-3)


def test_sparsefool_pays_one_pass_for_each_rival():
    model, clean = toys.linear(classes=12), 0.3 + 0.4 * off_grid(4)
    few, many = (fp.attack(model, clean, None, VALUES, SparseFool(rivals=count)) for count in (2, 9))
    # A look at the clean image, and two rounds: one to reach the boundary, and one beyond it.
    assert (few.passes == 1 + 2 * 4).all() and (many.passes == 1 + 2 * 11).all()


def test_greedyfool_adds_the_steepest_pixel_and_steps_by_half_of_eps():
    clean, seen = off_grid(1), []
    weights = gaussian(clean)
    model = toys.recording(plane(weights, clean, 1e3), seen)
    fp.attack(model, clean, [0], fp.Budget(3), "greedyfool", passes=400)
    start = max(place for place, image in enumerate(seen) if torch.equal(image, clean))
    image, chosen = clean, torch.zeros(64, dtype=torch.bool)
    for pixel, ours in zip(weights.abs().sum(1).flatten().topk(6).indices, seen[start + 1 :], strict=False):
        chosen[pixel] = True
        step = weights * chosen.view(8, 8)
        image = (image + 0.5 * step / step.abs().max()).clamp(0, 1)
        assert torch.allclose(ours, image, atol=1e-6)
    assert chosen.sum() == 6


def test_greedyfool_prunes_a_steep_value_that_has_no_room_to_matter():
    clean = torch.tensor([0.99, 0.98, 0.97, 0.0, 0.5, 0.5]).view(1, 1, 1, 6) * 0.999
    model = plane(torch.tensor([9.0, 8, 7, 6, 0.1, 0.1]), clean, 4.5)
    pruned = fp.attack(model, clean, [0], VALUES, GreedyFool(), minimize=True)
    assert pruned.changed == 1
    # The faintest tenth of the range that passes 4.5 / 6.
    assert pruned.adversarial.flatten()[3] == pytest.approx(0.8)
    assert fp.attack(model, clean, [0], VALUES, GreedyFool()).changed > 3


def test_pgd0_projects_exactly():
    clean, seen = off_grid(1, (2, 2, 3)), []
    weights, budget = gaussian(clean), fp.Budget(2, 0.3)
    fp.attack(toys.recording(plane(weights, clean, 1e3), seen), clean, [0], budget, PGD0(rate=2.0), passes=12)
    for before, after in itertools.pairwise(seen[-6:]):
        stepped = before + 2.0 * 0.3 * weights / weights.abs().mean()
        masks = (
            torch.isin(torch.arange(6), torch.tensor(pair)) for pair in itertools.combinations(range(6), 2)
        )
        options = [stepped.clamp(*budget.box(clean)).where(mask.view(2, 3), clean) for mask in masks]
        assert torch.allclose(after, min(options, key=lambda option: (option - stepped).norm()), atol=1e-6)


def test_homotopy_lets_values_in_by_their_worth_as_the_price_falls():
    clean = torch.full((1, 1, 4, 4), 0.5001)
    weights, seen = (0.7 ** torch.arange(16.0)).view_as(clean), []
    method = Homotopy(first_price=900, growth=16, faint=1e-3)
    result = fp.attack(watching(plane(weights, clean, 1.3), seen), clean, [0], VALUES, method, passes=600)
    # Five values at their ends give 1.39, and four give 1.27. With no price, all 16 would change at once.
    assert torch.equal((result.adversarial != clean).flatten(), torch.arange(16) < 5)
    assert {int((image != clean).sum()) for image in seen[-int(result.passes) // 2 :]} >= {2, 3, 4, 5}


def test_sapf_finds_the_mask_that_matters_and_aims_at_the_runner_up():
    clean = torch.full((1, 1, 10, 10), 0.5001)
    weights = 0.02 * gaussian(clean)
    places = torch.tensor([7, 31, 58, 90])
    weights.view(-1)[places] = torch.tensor([1.0, -1, 1, -1])

    def model(images):
        change = (images - clean).flatten(1)
        # The third class is further behind, but far steeper.
        return torch.stack([0 * change[:, 0], change @ weights.flatten() - 1.8, 50 * change[:, 99] - 9], 1)

    result = fp.attack(model, clean, [0], fp.Budget(4), SAPF(), passes=400)
    assert result.predicted == 1
    assert torch.equal((result.adversarial != clean).flatten().nonzero()[:, 0], places)


def test_sa_moo_goes_on_to_lower_the_l2_norm():
    model, clean = toys.linear(classes=2), toys.images(24)
    first, refined = (
        fp.attack(model, clean, None, fp.Budget(6), SAMOO(refine=refine), passes=500) for refine in (0, 300)
    )
    assert torch.equal(first.success, refined.success) and first.success.sum() > 20
    before, after = ((each.adversarial - clean).flatten(1).norm(dim=1) for each in (first, refined))
    assert (after <= before + 1e-6).all() and after.mean() < 0.7 * before.mean()
    assert set(refined.adversarial[refined.adversarial != clean].tolist()) == {0.0, 1.0}


@pytest.mark.parametrize("theta", [1.0, -0.5])
def test_jsma_takes_the_most_salient_pair_towards_the_runner_up(theta):
    shape, seen = (1, 4, 5), []
    model, clean = toys.linear(shape, classes=4), 0.1 + 0.8 * off_grid(1, shape)
    scores = model(clean)[0].detach()
    label, target = scores.topk(2).indices
    lifted = toys.Then(model, lambda z: z + 100 * (torch.arange(4) == label))
    fp.attack(toys.recording(lifted, seen), clean, [label], fp.Budget(4), JSMA(theta), passes=400)
    a = math.copysign(1, theta) * weights_of(model)[target]
    b = math.copysign(1, theta) * weights_of(model).sum(0) - a
    start = max(place for place, image in enumerate(seen) if torch.equal(image, clean))
    free, image = set(range(20)), clean.flatten().clone()
    for ours in seen[start + 1], seen[start + 2]:
        pairs = [list(pair) for pair in itertools.combinations(sorted(free), 2)]
        valid = [pair for pair in pairs if a[pair].sum() > 0 > b[pair].sum()]
        best = max(valid, key=lambda pair: -a[pair].sum() * b[pair].sum())
        image[best], free = (image[best] + theta).clamp(0, 1), free - set(best)
        assert torch.allclose(ours.flatten(), image)


def test_corner_search_combines_the_changes_that_help_one_rival():
    clean = torch.full((1, 1, 16, 16), 0.25)

    def model(images):
        change = (images - clean).flatten(1)
        # Half of the pixels lift class 1 a little, which the margin favours, but it can never win.
        decoy = -0.5 + 0.4 * change[:, :128].sum(1).tanh()
        return torch.stack([0 * decoy, decoy, change[:, [200, 222, 250]].sum(1) - 2], 1)

    result = fp.attack(model, clean, [0], fp.Budget(3), CornerSearch(shortlist=6), passes=1500)
    assert (result.adversarial != clean).flatten().nonzero()[:, 0].tolist() == [200, 222, 250]


@pytest.mark.slow
def test_strattack_changes_whole_blocks_and_comes_near_the_least_norm_in_them():
    clean = torch.full((1, 2, 12, 12), 0.5001)
    weights = 0.05 * gaussian(clean)
    weights[..., 4:8, 8:12] = 1 + 0.2 * gaussian(clean, 1)[..., :4, :4]
    result = fp.attack(plane(weights, clean, 2.0), clean, [0], VALUES, StrAttack(block=4), passes=1500)
    change = result.adversarial - clean
    assert change[..., 4:8, 8:12].count_nonzero() == result.changed >= 28
    assert change.norm() < 1.15 * 2.0 / weights[..., 4:8, 8:12].norm()


@pytest.mark.parametrize(("population", "passes"), [(40, 3000), (100, 2400)])
def test_one_pixel_homes_in_on_a_place_and_a_colour_inside_the_box(population, passes):
    clean = torch.full((1, 3, 40, 40), 0.0001)
    rows, columns = torch.meshgrid(torch.arange(40.0), torch.arange(40.0), indexing="ij")
    far = ((rows - 29).square() + (columns - 7).square()) / 100
    colour = torch.tensor([0.3, 0.6, 0.8]).view(3, 1, 1)
    model = toys.binary(
        lambda x: -(far + (x - colour).square().sum(1)).where((x > 0.001).any(1), 99).amin((1, 2)), -0.003
    )
    # A random draw succeeds about once in two million.
    result = fp.attack(model, clean, [0], fp.Budget(1), OnePixel(population), passes=passes)
    assert torch.allclose(result.adversarial[0, :, 29, 7], colour.flatten(), atol=0.06)


def test_laa_keeps_to_a_cluster_in_the_otsu_region():
    clean = chip()
    target = segment(clean, "otsu")
    # Every pixel helps, and those outside the target help most.
    result = fp.attack(
        plane(3.0 - 2 * target, clean, 4.0), clean, [0], fp.Budget(), LAA(reach=3), passes=1500
    )
    changed = result.adversarial != clean
    places = changed[0, 0].nonzero()
    assert 8 < result.changed <= 30 and not (changed & ~target).any()
    assert (places.amax(0) - places.amin(0) <= 7).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", [TRPG(steps=300, rate=0.004), TSAAPeng(steps=300, rate=0.002)])
def test_trpg_and_tsaa_peng_come_near_the_least_norm_in_their_region(method):
    clean = chip()
    weights = gaussian(clean)
    result = fp.attack(plane(weights, clean, 3.0), clean, [0], fp.Budget(), method)
    change = result.adversarial - clean
    region = change != 0
    if isinstance(method, TRPG):
        assert torch.equal(region, segment(clean, "gabor"))
    else:
        assert region.sum() == region[..., 17:31, 19:33].sum() == pytest.approx(0.045 * 48**2, rel=0.15)
    assert 1 <= change.norm() / (3.0 / weights[region].norm()) < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("method", WHITE_BOX + BLACK_BOX)
def test_a_short_limit_is_enough_for_an_easy_untargeted_job(method):
    model, clean = toys.linear((1, 16, 16), classes=10), toys.images(20, (1, 16, 16))
    result = fp.attack(model, clean, None, fp.Budget(40), method, passes=40)
    assert result.success_rate >= (0.5 if fp.attacks.METHODS[method].reconstruction else 0.9)


@pytest.mark.parametrize("method", ["sparsefool", "greedyfool", "homotopy", "jsma"])
def test_few_passes_still_reach_a_large_k(method):
    clean = torch.full((1, 1, 64, 64), 100 / 255)
    model = plane(1 + 0.1 * gaussian(clean), clean, 600 * 10 / 255)
    assert fp.attack(model, clean, [0], fp.Budget(700, 10 / 255), method, passes=80).success


@pytest.mark.parametrize("method", ["sparsefool", "strattack", "tsaa-peng"])
def test_a_result_over_k_is_cut_to_its_largest_changes(method):
    clean = chip()
    model = plane(gaussian(clean) * segment(clean, "otsu"), clean, 2.5)
    free = fp.attack(model, clean, [0], fp.Budget(), method, passes=300)
    k = 5 if method != "sparsefool" else int(free.changed) - 1
    cut = fp.attack(model, clean, [0], fp.Budget(k), method, passes=300)
    assert free.changed > k >= cut.changed > 0
    assert ("dense-method-cut" in toys.codes(cut)) == (method != "sparsefool")
    assert "dense-method-cut" not in toys.codes(free)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (SparseFool, {"lam": 0}),
        (GreedyFool, {"amplitudes": -1}),
        (PGD0, {"rate": "fast"}),
        (Homotopy, {"decay": 1.5}),
        (SAPF, {"groups": 0}),
        (SAMOO, {"idle": 1}),
        (JSMA, {"theta": 0}),
        (CornerSearch, {"shortlist": 0.5}),
        (StrAttack, {"block": 0}),
        (OnePixel, {"population": 3}),
        (LAA, {"reach": 0}),
        (TRPG, {"steps": 0}),
        (TSAAPeng, {"share": 2}),
    ],
)
def test_bad_settings_are_refused(kind, settings):
    with pytest.raises(fp.InputError, match=next(iter(settings))):
        kind(**settings)


def test_a_reconstruction_is_labelled_wherever_it_is_shown(tmp_path):
    data = toys.images(6)
    run = fp.evaluate(toys.linear(), data, fp.Budget(20), tmp_path / "run", method=["laa", "pgd0"], passes=40)
    assert [row.get("reconstruction") for row in run.summary["results"]] == [True, None, None]
    page = fp.write_report(run).read_text()
    assert page.count("laa (reconstruction)") >= 3 and "laa<" not in page and "pgd0 (" not in page
    fp.export(run, tmp_path / "out")
    assert "laa (reconstruction)" in (tmp_path / "out/index.csv").read_text()


def test_images_that_withstood_only_a_baseline_are_reported():
    model, clean = toys.linear(), toys.images(6)
    weak = fp.attack(model, clean, None, fp.Budget(1, 1 / 255), "pgd0", passes=9)
    assert [each.images for each in weak.findings if each.code == "no-full-search"] == [6]
    assert "baseline-only" not in toys.codes(fp.attack(model, clean, None, fp.Budget(60), "pgd0", passes=30))


@pytest.mark.parametrize("method", ["sparsefool", "jsma", "greedyfool", "trpg"])
def test_judging_every_few_steps_returns_the_same_first_success(method, monkeypatch):
    arguments = toys.linear(), toys.images(8), None, fp.Budget(), method
    eager = fp.attack(*arguments, passes=200)
    monkeypatch.setattr(search_module, "STEPS_PER_SYNC", {})
    lagged = fp.attack(*arguments, passes=200)
    assert eager.success.any() and torch.equal(lagged.adversarial, eager.adversarial)


@pytest.mark.parametrize("method", ["sparsefool", "homotopy"])
def test_the_cut_keeps_the_most_useful_of_equally_large_changes(method):
    model, clean, budget = toys.linear(classes=2), toys.images(48), fp.Budget(40, 16 / 255, "value")
    possible = toys.breakable(model, clean, toys.predictions(model, clean), budget)
    assert fp.attack(model, clean, None, budget, method, passes=40).success.sum() >= possible.sum() - 1 > 10


def test_a_dense_method_that_fails_is_not_replaced_by_a_loud_change():
    clean = chip()
    model = plane(gaussian(clean), clean, 20.0)
    assert not fp.attack(model, clean, [0], fp.Budget(), TRPG(steps=2, rate=1e-3)).success
    assert fp.attack(model, clean, [0], fp.Budget(99), "trpg").success


def test_sparsefool_lengthens_its_stride_when_the_passes_run_short():
    clean = torch.full((1, 1, 32, 32), 0.5001)
    weights = 1 + 0.1 * gaussian(clean)
    # Each value saturates at once, so every plane promises twenty times what it gives.
    model = toys.binary(lambda x: (weights * (40 * (x - clean)).tanh()).sum((1, 2, 3)), 400)
    assert fp.attack(model, clean, [0], fp.Budget(), "sparsefool", passes=40).success
