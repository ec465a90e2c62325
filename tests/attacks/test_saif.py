import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fewpixels as fp
from tests import toys


def algorithm_2(model, image, label, k, trials, loss_of):
    """The paper's algorithm for one image, with gradients left to autograd. Returns the last mask."""

    def loss(s, p):
        return loss_of(model(image + s * p), label)

    def box_vertex(s, p):
        point = (image + s * p).requires_grad_()
        return torch.where(torch.autograd.grad(loss_of(model(point), label), point)[0] < 0, 1 - image, -image)

    def mask_vertex(s, p):
        s = s.clone().requires_grad_()
        slope = torch.autograd.grad(loss(s, p), s)[0].flatten()
        lowest = slope.argsort()[:k]
        return torch.zeros_like(slope).index_put((lowest,), (slope[lowest] < 0).double()).view_as(s)

    zero = torch.zeros_like(image)
    p = box_vertex(zero, zero)
    s = mask_vertex(zero, p)
    t, r = 1, 0
    for _ in range(trials):
        eta = 1 / (2**r * math.sqrt(t + 1))
        next_s, next_p = s + eta * (mask_vertex(s, p) - s), p + eta * (box_vertex(s, p) - p)
        if loss(next_s, next_p) < loss(s, p):
            s, p, t = next_s, next_p, t + 1
        else:
            r += 1
    return next_s


LOSSES = {
    ("ce", False): lambda scores, label: -F.cross_entropy(scores, label),
    ("ce", True): F.cross_entropy,
    ("cw", False): lambda scores, label: scores[0, 0] - scores[0, 1:].max(),
    ("cw", True): lambda scores, label: scores[0, [0, 2]].max() - scores[0, 1],
}


@pytest.mark.parametrize(("loss", "targeted"), LOSSES)
def test_the_batched_iterates_are_those_of_the_paper(loss, targeted):
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(48, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)
    ).double()
    with torch.no_grad():
        network[1].weight *= 40
        network[4].bias[0] = 9
    clean = toys.images(5, (3, 4, 4)).double()
    saif, target = fp.attacks.SAIF(steps=9, loss=loss, restart_after=None), 1 if targeted else None
    result = fp.attack(network, clean, [0] * 5, fp.Budget(3, unit="value"), saif, targets=target)
    assert not result.success.any() and (result.passes == 27).all()
    masks = result.diagnostics["saif.mask"]
    for image, mask in zip(clean, masks, strict=True):
        expected = algorithm_2(
            network, image[None], torch.tensor([int(targeted)]), 3, 8, LOSSES[loss, targeted]
        )
        assert torch.allclose(mask, expected[0], atol=1e-6)
    assert masks.flatten(1).sum(1).max() <= 3 + 1e-6 and masks.flatten(1).count_nonzero(1).max() > 3


def test_the_raw_iterate_may_pass_k_but_is_no_success():
    def needs_two(images):
        total = (images.flatten(1) + 0.01).sqrt().sum(1)
        return torch.stack([torch.full_like(total, 2.65), total], 1)

    # One white pixel gives 2.505. The same mass, spread out, gives more.
    result = fp.attack(needs_two, torch.zeros(1, 1, 4, 4), [0], fp.Budget(1), "saif", passes=60)
    assert not result.success and result.changed == 0
    assert result.diagnostics["saif.relaxed_success"] and result.diagnostics["saif.relaxed_changed"] > 1


def test_a_fixed_mask_reaches_an_example_that_lies_at_no_corner():
    def wants_mid_grey(images):
        distance = (images.flatten(1)[:, :16] - 0.5).square().sum(1)
        return torch.stack([distance, torch.full_like(distance, 0.5)], 1)

    def attack(method):
        return fp.attack(wants_mid_grey, torch.zeros(1, 1, 8, 8), [0], fp.Budget(16), method, passes=300)

    assert not attack(fp.attacks.SAIF(restart_after=None)).success
    assert attack("saif").changed == 16


def test_the_mask_marks_the_vulnerable_pixel():
    def watches_one(images):
        return torch.stack([torch.full((len(images),), 0.9), images[:, :, 2, 5].mean(1)], 1)

    result = fp.attack(watches_one, torch.zeros(1, 3, 4, 7), [0], fp.Budget(3), "saif")
    assert result.diagnostics["saif.mask"].nonzero().tolist() == [[0, 0, 2, 5]]
    assert result.changed == 1


def test_the_dense_method_says_when_it_is_cut_to_k():
    model, clean = toys.linear(), toys.images()
    dense = fp.attack(model, clean, None, fp.Budget(None, 0.1), "frank-wolfe")
    assert dense.success.all() and (dense.changed == 64).all() and "dense-method-cut" not in toys.codes(dense)
    assert "dense-method-cut" in toys.codes(
        fp.attack(model, clean, None, fp.Budget(3), "frank-wolfe", passes=9)
    )
