"""The certificate, against brute force."""

from itertools import combinations, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot

import fewpixels as fp
from fewpixels.voting.model import count_votes
from fewpixels.voting.radius import proved_at, radius_of
from fewpixels.voting.views import Views
from tests import votes

CLASSES, ABSTAINS, UNSURE = 3, 3, 4


def fewest_changes(choices, winner, ties):
    """Over every other way for the views to vote or abstain. An unsure view changes at no cost."""
    ballots = torch.cartesian_prod(*[torch.arange(CLASSES + 1)] * len(choices))
    counts = one_hot(ballots, CLASSES + 1).sum(1)[:, :CLASSES]
    level = (counts >= counts[:, winner : winner + 1]).sum(1) > 1
    lost = counts.argmax(1) != winner if ties else level
    choices = torch.tensor(choices)
    return int(((ballots != choices) & (choices < CLASSES)).sum(1)[lost].min())


@given(
    st.lists(st.sampled_from([0, 1, 1, 1, 1, 1, 2, ABSTAINS, UNSURE]), min_size=2, max_size=7),
    st.permutations(range(CLASSES)),
    st.booleans(),
)
def test_the_radius_is_one_less_than_the_fewest_votes_that_must_change(choices, names, ties):
    choices = [names[choice] if choice < CLASSES else choice for choice in choices]
    kinds = torch.cat([5 * torch.eye(CLASSES), torch.tensor([[9, torch.nan, 0], [5.001, 5, 0]])])
    scores = kinds[choices].unsqueeze(0)
    winner = count_votes(scores).argmax(1)
    assert radius_of(scores, winner, ties=ties) == max(fewest_changes(choices, int(winner), ties) - 1, 0)


@pytest.mark.parametrize(
    ("odd", "radius"),
    [([5, 0], 2), ([torch.nan, 0], 1), ([torch.inf, 0], 1), ([5, 4.999], 1), ([0, 0], 1), ([5, 4.9], 2)],
)
def test_a_view_that_is_not_sure_counts_against_the_certificate(odd, radius):
    scores = torch.tensor([[[5.0, 0]] * 4 + [odd]])
    assert radius_of(scores, torch.tensor([0])) == radius
    assert radius_of(1e6 * scores, torch.tensor([0])) == radius
    assert radius_of(1e-6 * scores, torch.tensor([0])) == 0


def test_a_view_with_any_score_that_is_not_finite_has_no_vote():
    scores = torch.tensor([[[0, 5.0], [9, torch.nan], [torch.inf, 0]]])
    assert count_votes(scores).tolist() == [[0, 1]]


def test_a_tie_counts_against_the_certificate_and_half_precision_needs_a_wider_lead():
    unanimous, first = torch.tensor([[[5.0, 4.97]] * 4]), torch.tensor([0])
    assert (radius_of(unanimous, first), radius_of(unanimous, first, ties=True)) == (1, 2)
    assert radius_of(unanimous.half(), first) == 0


def test_a_radius_covers_values_too_but_no_free_count():
    budgets = [fp.Budget(2), fp.Budget(2, unit="value"), fp.Budget(3, 0.1), fp.Budget()]
    assert proved_at(torch.tensor([-1, 2]), budgets).tolist() == [[False] * 4, [True, True, False, False]]


@given(st.data())
def test_each_pixel_lies_in_one_view_at_most(data):
    image = data.draw(st.tuples(st.integers(2, 9), st.integers(2, 9)))
    window = tuple(data.draw(st.integers(2, side)) for side in image)
    views = Views(image, window, (data.draw(st.integers(2, window[0])), data.draw(st.integers(1, window[1]))))
    numbers = torch.arange(1, image[0] * image[1] + 1).view(image)
    seen = views.split(torch.stack([numbers, -numbers]).unsqueeze(0))[0]
    assert torch.equal(seen[:, 0], -seen[:, 1]) and seen[:, 0].count_nonzero() == window[0] * window[1]
    for number, view in enumerate(seen[:, 0]):
        assert view[view > 0].tolist() == numbers[views.owners() == number].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_no_change_of_pixels_within_the_radius_changes_the_class(seed):
    """Out-of-range values and NaN too. With those, a pixel can turn its view, so the radius is also tight."""
    shape, values = (1, 3, 4), (-50.0, 0.5, 50.0, torch.nan)
    model, clean = votes.voting(shape, (3, 2), classes=2, seed=seed), votes.images(8, shape, seed)
    proof = fp.certify(model, clean)
    assert proof.radius.max() == 2
    for image, predicted, radius in zip(clean, proof.predicted, proof.radius.tolist(), strict=True):

        def leads(count, image=image, predicted=predicted):
            places, new = zip(
                *product(combinations(range(12), count), product(values, repeat=count)), strict=True
            )
            changed = (
                image.flatten().repeat(len(places), 1).scatter(1, torch.tensor(places), torch.tensor(new))
            )
            with torch.no_grad():
                scores = model(changed.view(-1, *shape))
            return bool((scores[:, predicted] > scores[:, 1 - predicted]).all())

        assert all(leads(count) for count in range(1, radius + 1)) and not leads(radius + 1)


def test_a_wrong_image_has_no_radius():
    model, clean = votes.voting(), votes.images()
    free = fp.certify(model, clean)
    labels = free.predicted.where(torch.arange(24) < 18, (free.predicted + 1) % 3)
    proof = fp.certify(model, (clean * 255).round().byte(), labels)
    assert torch.equal(proof.predicted, model(clean).argmax(1)) and (free.radius >= 0).all()
    assert proof.radius.tolist() == free.radius[:18].tolist() + [-1] * 6
    assert proof.certified_accuracy(0) == 0.75 and 0 < proof.certified_accuracy(4) < 0.75
