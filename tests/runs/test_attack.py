import random

import numpy as np
import pytest
import torch

import fewpixels as fp
from tests import toys


def attack(images, labels=None, model=None, **more):
    return fp.attack(model or toys.linear(), images, labels, fp.Budget(3), passes=30, **more)


@pytest.mark.parametrize(
    ("convert", "hint"),
    [
        (lambda x: (x - 0.5) / 0.25, r"\[-2, 2\].*standardisation inside the model"),
        (lambda x: x * 255, "divide by 255"),
        (lambda x: x * 1.0001, "Clamp"),
        (lambda x: x / x.floor(), "NaN"),
        (lambda x: x[0, 0], "N x C x H x W"),
        (lambda x: x[:0], "not empty"),
        (lambda x: x.long(), "int64"),
        (lambda x: "photos/", "tensor or an array"),
    ],
)
def test_bad_images_are_refused_with_the_fix(convert, hint):
    with pytest.raises(fp.InputError, match=hint):
        attack(convert(toys.images()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: (x * 255).round().to(torch.uint8),
        lambda x: (x * 255).round().double() / 255,
        lambda x: x.double(),
        lambda x: (x * 255).round() * (1 / 255),
        lambda x: x.contiguous(memory_format=torch.channels_last).requires_grad_(),
        lambda x: x.numpy(),
    ],
)
def test_other_types_of_image_give_the_same_result_in_their_own_type(convert):
    given = convert(toys.images())
    expected, result = attack(toys.images()), attack(given)
    given = torch.as_tensor(given)
    assert result.adversarial.dtype == given.dtype and result.success.any()
    assert torch.equal(result.adversarial != given, expected.adversarial != toys.images())


def test_sixteen_bit_images_come_back_as_the_floats_that_were_judged():
    given = (toys.images() * 60000).to(torch.uint16)
    result = fp.attack(toys.linear(), given, None, fp.Budget(20, 0.05), passes=9)
    assert result.success.any() and (result.adversarial - given.float() / 65535).abs().max() <= 0.05


def test_the_callers_autocast_does_not_reach_the_judge():
    model, seen = toys.linear(), set()
    model.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        attack(toys.images(), model=model)
    assert seen == {torch.float32}


def test_models_of_other_precision_are_fed_their_own():
    for dtype in (torch.float64, torch.bfloat16):
        model = toys.linear().to(dtype)
        for callable_model in (model, lambda x, model=model: model(x)):
            result = attack(toys.images(), model=callable_model)
            assert result.success.any()
            assert torch.equal(toys.predictions(model, result.adversarial.to(dtype)), result.predicted)


@pytest.mark.parametrize(
    ("more", "hint"),
    [
        ({"labels": [1, 2, 3, 1]}, "count from 1"),
        ({"labels": [0, 1]}, "each of 4 images"),
        ({"labels": [0, 1, 0.5, 1]}, "whole"),
        ({"targets": 3}, "0 to 2"),
        ({"targets": "cat"}, "'random'"),
        ({"region": torch.ones(5, 5).bool()}, "8 x 8"),
        ({"region": torch.full((8, 8), 0.5)}, "bool"),
        ({"tuning": "fast"}, "bfloat16"),
    ],
)
def test_bad_goals_are_refused(more, hint):
    with pytest.raises(fp.InputError, match=hint):
        attack(toys.images(4), **more)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_nothing_of_the_callers_changes(context):
    class Meddler(toys.Then):
        def forward(self, images):
            self.calls += 1
            return self.model(images.sub_(0.5).add_(0.5))

    model = Meddler(toys.convnet())
    model.register_buffer("calls", torch.zeros(()))
    state = {name: value.clone() for name, value in model.train().state_dict().items()}
    generators = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with context():
        clean = toys.images()
        result = attack(clean, model=model)
    assert result.success.any() and toys.codes(result) == {"training-mode", "adapts", "unlabelled"}
    assert torch.equal(clean, toys.images()) and model.training
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[2] == random.getstate()
    assert np.array_equal(generators[1], np.random.get_state()[1])


def test_unlabelled_images_are_judged_against_the_prediction_and_reported():
    result = attack(toys.images())
    assert not result.labelled and "unlabelled" in result.warnings[0] and result.clean_correct.all()
    assert torch.equal(result.labels, toys.predictions(toys.linear(), toys.images()))


def test_a_targeted_attack_leaves_out_images_of_that_class():
    result = attack(toys.images(30), targets=2)
    assert torch.equal(result.attacked, result.labels != 2) and not result.attacked.all()
    assert not result.success[~result.attacked].any() and result.robust_accuracy is None
    assert result.success_rate == int(result.success.sum()) / int((result.labels != 2).sum())


def test_random_targets_cover_the_other_classes_evenly():
    result = fp.attack(toys.linear(), toys.images(600), None, fp.Budget(1), targets="random", passes=1)
    offsets = ((result.targets - result.labels) % 3).bincount()
    assert offsets[0] == 0 and offsets[1:].min() > 260


@pytest.mark.parametrize(("eps", "region"), [(1.0, torch.zeros(8, 8).bool()), (0.001, None)])
def test_a_budget_with_no_room_says_so(eps, region):
    result = fp.attack(toys.linear(), toys.images(), None, fp.Budget(5, eps), region=region)
    assert not result.success.any() and not result.passes.any() and "no-room" in toys.codes(result)


def test_labels_in_another_order_are_reported():
    labels = toys.predictions(toys.linear(), toys.images(30))
    assert "near-chance" in toys.codes(attack(toys.images(30), (labels + 1) % 3))


@pytest.mark.slow
@pytest.mark.parametrize("k", [12, None])
def test_minimize_finds_the_closed_form_count(k):
    model, clean = toys.linear(classes=2), toys.images(24)
    labels = toys.predictions(model, clean)
    within = torch.stack(
        [toys.breakable(model, clean, labels, fp.Budget(n, unit="value")) for n in range(1, (k or 40) + 1)]
    )
    sparsest = torch.where(within.any(0), (~within).sum(0) + 1, 0)
    result = fp.attack(model, clean, labels, fp.Budget(k, unit="value"), minimize=True, passes=200)
    assert len(sparsest.unique()) > 4 and torch.equal(result.changed, sparsest)
