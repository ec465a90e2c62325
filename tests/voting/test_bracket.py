"""Attacking a certified model: the certificate from below, and the search from above."""

import html
import json

import pytest
import torch

import fewpixels as fp
from fewpixels.runs.analysis.gate import why_it_fails
from tests import pretend, toys, votes

MODEL, CLEAN = votes.voting(), votes.images()
PROOF = fp.certify(MODEL, CLEAN)
DATA, KS = (CLEAN, PROOF.predicted), (1, 2, 3, 6)
BUDGETS = [fp.Budget(k) for k in KS]


def fewest_with_one_unit_in_a_view(model, image, unit):
    """By brute force on each view. It is an upper bound on the fewest of all."""
    channels, owners = len(image), model.views.owners().flatten()
    corners = torch.cartesian_prod(*[torch.tensor([0.0, 1])] * channels).view(-1, channels)
    if unit == "value":
        corners = torch.cat(
            [torch.full((channels, channels), torch.nan).fill_diagonal_(end) for end in (0, 1)]
        )
    tried = image.flatten(1).repeat(len(owners), len(corners), 1, 1)
    for pixel in range(len(owners)):
        tried[pixel, :, :, pixel] = corners.where(corners.isfinite(), tried[pixel, :, :, pixel])
    clean = model(image[None])[0]
    moved = model(tried.view(-1, *image.shape)).view(len(owners), len(corners), -1) - clean
    winner, counts = int(clean.argmax()), []
    for rival in set(range(len(clean))) - {winner}:
        gains = (moved[:, :, rival] - moved[:, :, winner]).amax(1)
        by_view = torch.stack([gains[owners == view].max() for view in range(model.views.count)])
        lead = clean[rival] - clean[winner] + by_view.sort(descending=True)[0].cumsum(0)
        counts += [count + 1 for count in (lead >= (rival > winner)).nonzero().flatten().tolist()]
    return min(counts, default=0)


@pytest.mark.parametrize(("channels", "unit"), [(1, "pixel"), (3, "pixel"), (3, "value")])
def test_the_view_search_is_as_good_as_brute_force_on_each_view(channels, unit):
    model, clean = votes.voting((channels, 6, 6)), votes.images(12, (channels, 6, 6))
    with torch.no_grad():
        expected = torch.tensor([fewest_with_one_unit_in_a_view(model, image, unit) for image in clean])
    result = fp.attack(model, clean, None, fp.Budget(9, unit=unit), passes=240, minimize=True)
    assert expected.count_nonzero() >= 5 and result.success[expected > 0].all()
    assert (result.changed <= expected)[expected > 0].all() and (result.changed > result.radius)[
        result.success
    ].all()
    # An example that the proof shows to be the sparsest ends the search.
    optimal = result.changed == result.radius + 1
    assert optimal.any() and result.passes[optimal].median() < 100


def test_targets_and_regions_hold():
    region = torch.arange(36).view(6, 6) < 30
    targets = (PROOF.predicted - 1).abs()
    result = fp.attack(MODEL, *DATA, fp.Budget(9), targets=targets, region=region, passes=40)
    assert result.success.sum() >= 12 and (result.predicted == targets)[result.success].all()
    assert torch.equal(result.adversarial[:, :, 5], CLEAN[:, :, 5])


@pytest.mark.parametrize("method", ["auto", "saif"])
def test_no_pass_goes_to_what_is_proved(method):
    result = fp.attack(MODEL, *DATA, fp.Budget(2), method, passes=24)
    assert torch.equal(result.radius, PROOF.radius) and result.success.any() and not toys.faults(result)
    assert not result.passes[PROOF.radius >= 2].any() and result.passes[PROOF.radius == 0].all()


def test_a_figure_that_is_all_proved_is_sound_with_any_effort():
    safe = PROOF.radius >= 3
    result = fp.attack(MODEL, CLEAN[safe], PROOF.predicted[safe], fp.Budget(3), "saif", passes=3)
    assert (result.trust, result.robust_accuracy, result.warnings) == ("sound", 1, [])


@pytest.mark.slow
def test_it_keeps_to_the_rules_of_an_accelerator():
    with pretend.accelerator():
        proof = fp.certify(MODEL, *DATA, device="auto")
        result = fp.attack(MODEL, *DATA, fp.Budget(6), passes=20, device="auto")
    assert torch.equal(proof.radius, PROOF.radius) and result.success.any()


@pytest.fixture(scope="module")
def attacked(tmp_path_factory):
    return fp.evaluate(MODEL, DATA, BUDGETS, tmp_path_factory.mktemp("run"), passes=60, shard_size=16)


def test_the_bracket_is_in_the_summary_and_on_the_page(attacked):
    for row in attacked.summary["results"]:
        assert row["certified_accuracy"] == PROOF.certified_accuracy(row["k"]) <= row["robust_accuracy"]
    assert row["robust_accuracy"] < 0.5 and attacked.summary["median_radius"] == PROOF.radius.sort()[0][12]
    assert torch.equal(attacked.certificate().radius, PROOF.radius) and fp.verify(attacked, MODEL)
    page = html.unescape(fp.write_report(attacked).read_text())
    assert f"{int((PROOF.radius >= 3).sum())} of 24 images are proved" in page and "A vote of 9 views" in page


def test_a_run_with_no_attack_only_certifies_and_an_attack_extends_it(attacked, tmp_path):
    run = fp.evaluate(MODEL, DATA, BUDGETS[:2], tmp_path, method=[], shard_size=16)
    stored = json.loads((tmp_path / "summary.json").read_text())
    assert [
        (row["attack"], row["robust_accuracy"], row["certified_accuracy"]) for row in stored["results"]
    ] == [("worst-case", None, PROOF.certified_accuracy(k)) for k in KS[:2]]
    assert stored["trust"] == "sound" and not stored["warnings"] and fp.verify(run, MODEL)
    proved = 100 * PROOF.certified_accuracy(2)
    assert why_it_fails(run, proved - 0.01) is None and "certified accuracy is" in why_it_fails(
        run, proved + 1
    )
    page = fp.write_report(run, attacked).read_text()
    assert "Certified accuracy at 2 pixels" in page and "Proved, with no search" in page

    more = fp.evaluate(MODEL, DATA, BUDGETS, tmp_path, method=[])
    assert more.figures.least_certified.value == 0
    extended = fp.evaluate(MODEL, DATA, BUDGETS, tmp_path, passes=60)
    assert extended.summary["results"] == attacked.summary["results"]


def test_an_ordinary_model_has_no_certified_figure(tmp_path):
    run = fp.evaluate(toys.linear(), toys.images(4), fp.Budget(1), tmp_path, passes=3)
    assert run.summary["results"][0]["certified_accuracy"] is None is run.summary["median_radius"]
    with pytest.raises(fp.InputError, match="no certificate"):
        run.certificate()


@pytest.mark.slow
def test_a_worker_proves_the_same():
    proof = fp.certify(MODEL, *DATA, workers=2, threads=1, device="cpu")
    assert torch.equal(proof.radius, PROOF.radius) and torch.equal(proof.predicted, PROOF.predicted)
