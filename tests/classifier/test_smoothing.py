import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fewpixels as fp
from fewpixels.classifier.gradients.smoothing import ATTENTION_SHARE, SHARPNESS, WIDTH, smooth_slopes
from tests import toys


def for_its_side_effect(z):
    z.relu_()
    return z


@pytest.mark.parametrize("shape", [(3, 40), (3, 4, 5, 5)])
@pytest.mark.parametrize("relu", [F.relu, torch.relu, nn.ReLU(), nn.ReLU(True), for_its_side_effect])
def test_outputs_stay_and_the_slope_is_a_sigmoid_at_each_images_own_scale(relu, shape):
    z = (torch.randn(shape).transpose(0, -1) * torch.tensor([0.02, 1, 50])).transpose(0, -1).requires_grad_()
    with smooth_slopes():
        output = relu(z.clone())
    output.sum().backward()
    expected = torch.stack([torch.sigmoid(SHARPNESS * each / each.std(correction=0)) for each in z])
    assert torch.equal(output, z.clamp(min=0)) and torch.allclose(z.grad, expected, atol=1e-5)


def test_a_constant_layer_gives_a_finite_slope():
    z = torch.zeros(2, 5, requires_grad=True)
    with smooth_slopes():
        z.relu().sum().backward()
    assert (z.grad == 0.5).all()


def test_it_sees_past_a_unit_that_is_off():
    def score(x):
        hidden = torch.stack([x[:, 0, 7, 31] - 0.9, x.mean((1, 2, 3)) + 3], 1).relu()
        return hidden @ torch.tensor([20, 0.01])

    arguments = toys.binary(score, 1), torch.zeros(1, 1, 40, 40), [0], fp.Budget(1)
    assert fp.attack(*arguments, fp.attacks.Vertex(), passes=3).success
    assert not fp.attack(*arguments, fp.attacks.Vertex(smooth=False), passes=3).success


def slope_of(model, images):
    images = images.clone().requires_grad_()
    with smooth_slopes():
        scores = model(images)
    return torch.autograd.grad(scores[:, 0].sum(), images)[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, images: lambda x: checkpoint(model, x, use_reentrant=False),
        lambda model, images: torch.compile(model, backend="eager", dynamic=True),
        lambda model, images: torch.export.export(model, (images,)).module(),
    ],
    ids=["checkpointed", "compiled", "exported"],
)
def test_a_wrapped_model_has_the_same_slopes(wrap):
    model, images = toys.convnet(), toys.images(4)
    assert torch.allclose(slope_of(wrap(model, images), images), slope_of(model, images), atol=1e-6)


def test_a_sequence_that_comes_first_does_not_mix_the_images():
    def model(x):
        return x.flatten(2).permute(1, 0, 2).relu().sum(0)

    images = torch.randn(2, 3, 4, 4) * torch.tensor([1, 30]).view(2, 1, 1, 1)
    assert torch.allclose(slope_of(model, images)[:1], slope_of(model, images[:1]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_the_default_attack_takes_other_precisions(dtype):
    assert (
        fp.attack(toys.convnet().to(dtype), toys.images(8), None, fp.Budget(2), passes=60).success.sum() >= 7
    )


@pytest.mark.parametrize("curve", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.SiLU(inplace=True)])
def test_another_activations_slope_is_its_mean_slope_nearby(curve):
    z = (torch.randn(2, 30) * torch.tensor([[0.5], [4]])).requires_grad_()
    with smooth_slopes():
        output = curve(z.clone())
    output.sum().backward()
    offsets = torch.linspace(-WIDTH, WIDTH, 2001).view(-1, 1, 1) * z.std(1, correction=0, keepdim=True)
    around = (z + offsets).detach().requires_grad_()
    curve(around.clone()).sum().backward()
    assert torch.equal(output, curve(z.clone())) and torch.allclose(z.grad, around.grad.mean(0), atol=1e-3)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, nn.MultiheadAttention(4, 2).eval()])
def test_attention_passes_on_a_share_of_the_gradient_of_its_queries_and_keys(attend):
    parts = [torch.randn(2, 5, 4, requires_grad=True) for _ in range(3)]
    exact = torch.autograd.grad(attend(*parts)[0].square().sum(), parts)
    with smooth_slopes():
        ours = torch.autograd.grad(attend(*parts)[0].square().sum(), parts)
    for share, before, after in zip((ATTENTION_SHARE, ATTENTION_SHARE, 1), exact, ours, strict=True):
        assert before.any() and torch.allclose(after, share * before, atol=1e-6)
