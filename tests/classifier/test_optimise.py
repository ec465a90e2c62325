import threading

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fewpixels as fp
from fewpixels.classifier.health import probe_loss
from fewpixels.classifier.optimise import kernels, recipes
from fewpixels.classifier.prepared import prepare
from tests import toys


def tuned_copy(model, clean, setting="auto"):
    with prepare(model, clean, 0) as prepared:
        return recipes.optimise(prepared.health, recipes.recipes_for(prepared.health, setting))


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, std=0.2)
    with torch.no_grad():
        model.train()(toys.images(8, (3, 64, 64), seed=9))
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (torchvision.models.resnet18, "add_into"),
        (torchvision.models.shufflenet_v2_x0_5, "join_and_shuffle"),
        (lambda: timm.create_model("mobilenetv3_small_050"), "keep_layout"),
        (lambda: timm.create_model("resnet10t"), "add_into"),
    ],
)
def test_the_copy_has_no_batch_norm_and_computes_the_same(build, expected):
    model = with_statistics(build())
    optimised = tuned_copy(model, toys.images(2, (3, 64, 64)), "float32")
    assert optimised.recipe == recipes.Recipe(copied=True, folded=True, channels_last=True)
    copy = optimised.classifier.model
    assert expected in copy.code and "batch_norm" not in copy.code
    assert not any(type(module) is nn.BatchNorm2d for module in copy.modules())
    assert all(weight.requires_grad for weight in model.parameters())

    others, labels = toys.images(3, (3, 64, 64), seed=5).requires_grad_(), torch.arange(3)
    logits, gradient = optimised.classifier.gradient(others, labels, probe_loss)
    expected_logits = model(others)
    (expected_gradient,) = torch.autograd.grad(probe_loss(expected_logits, labels).sum(), others)
    assert torch.allclose(logits, expected_logits, atol=1e-3)
    assert torch.cosine_similarity(gradient.flatten(), expected_gradient.flatten(), 0) > 0.999


@given(*[st.integers(1, 7)] * 2, st.integers(2, 4), *[st.integers(0, 3)] * 2, *[st.integers(7, 16)] * 2)
def test_the_stems_gradient_equals_autograds(tall, wide, stride, pad_y, pad_x, height, width):
    conv = nn.Conv2d(3, 5, (tall, wide), stride, (pad_y, pad_x)).double()
    image = torch.rand(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(layer(image).sin().sum(), image)[0] for layer in (kernels.Stem(conv), conv)
    )
    assert torch.allclose(ours, theirs)


class Branching(toys.Then):
    def forward(self, images):
        return self.model(images if images.max() > 0 else 1 - images)


class Uncopyable(toys.Then):
    def __init__(self, model):
        super().__init__(model)
        self.lock = threading.Lock()


class Aliased(toys.Then):
    def forward(self, images):
        # Tracing reads this as a new tensor, so the traced copy is another function.
        same = doubled = images * 1
        doubled += images
        return self.model(same)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 255).round() / 255)
    backward = staticmethod(lambda ctx, gradient: gradient)


def hooked(model):
    model[1].register_forward_hook(lambda module, inputs, output: -output)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "copied"),
    [
        (Branching, True),
        (Aliased, True),
        (lambda model: toys.Then(model, before=StraightThrough.apply), True),
        (Uncopyable, False),
        (hooked, False),
        (lambda model: lambda x: model(x), False),
    ],
)
def test_what_cannot_be_folded_faithfully_is_searched_as_it_is(wrap, copied):
    model, clean = wrap(toys.convnet()), toys.images()
    optimised = tuned_copy(model, clean)
    assert optimised.recipe.copied == copied
    with torch.no_grad():
        assert torch.allclose(optimised.classifier.logits(clean), model(clean), atol=1e-4)
    auto, off = (
        fp.attack(model, clean, None, fp.Budget(2), "saif", passes=30, tuning=way) for way in ("auto", "off")
    )
    assert (
        auto.success.any() and torch.equal(auto.success, off.success) and toys.faults(auto) == {"unlabelled"}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "hardware", "expected"),
    [
        (torchvision.models.resnet18, True, True),
        (torchvision.models.resnet18, False, False),
        (torchvision.models.shufflenet_v2_x1_0, True, False),
        (toys.convnet, True, False),
    ],
)
def test_bfloat16_needs_the_hardware_and_a_large_dense_model(build, hardware, expected, monkeypatch):
    monkeypatch.setattr(recipes, "has_bfloat16", lambda device: hardware)
    with prepare(build().eval(), toys.images(1, (3, 32, 32)), 0) as prepared:
        assert recipes.recipes_for(prepared.health, "auto")[0].bfloat16 == expected


@pytest.mark.slow
def test_compiling_happens_only_on_request_and_may_fail(monkeypatch):
    graphs, compile_model = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def attack(way):
        return fp.attack(toys.convnet(), toys.images(), None, fp.Budget(1), passes=30, tuning=way)

    monkeypatch.setattr(torch, "compile", lambda model, **more: compile_model(model, backend=backend, **more))
    plain = attack("auto")
    assert not graphs
    compiled = attack("compiled")
    assert graphs and "compiled" in compiled.tuning and torch.equal(compiled.adversarial, plain.adversarial)
    monkeypatch.setattr(torch, "compile", lambda model, **more: 1 / 0)
    assert attack("compiled").tuning == plain.tuning


def test_a_bfloat16_search_is_judged_at_full_precision():
    model, clean = toys.convnet(), toys.images(32)
    low, full = (
        fp.attack(model, clean, None, fp.Budget(1), passes=60, tuning=way) for way in ("bfloat16", "float32")
    )
    assert "bfloat16" in low.tuning and "folded" in low.tuning and "bfloat16" not in full.tuning
    assert abs(int(low.success.sum() - full.success.sum())) <= 3 and low.success.any()
    assert (toys.predictions(model, low.adversarial) != low.labels)[low.success].all()
    assert model[0].weight.dtype == torch.float32
