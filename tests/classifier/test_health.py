"""Models on which an attack could fail quietly."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fewpixels as fp
from tests import toys

BUDGET = fp.Budget(1, unit="value")


def run(model, labels, method="saif", passes=60, **more):
    return fp.attack(model, toys.images(32), labels, BUDGET, method, passes=passes, **more)


@pytest.fixture
def plain():
    model = toys.linear()
    labels = toys.predictions(model, toys.images(32))
    result = run(model, labels)
    assert 8 < result.success.sum() < 32 and not toys.faults(result)
    return SimpleNamespace(model=model, labels=labels, success=result.success)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "found"),
    [
        (lambda z: z.softmax(1), {"probabilities"}),
        (lambda z: nn.functional.softmax(1000 * z, dim=-1), {"probabilities"}),
        (lambda z: z.log_softmax(1).exp(), {"probabilities"}),
        (lambda z: z.log_softmax(1), set()),
        (lambda z: 1e6 * z, set()),
        (lambda z: 1e-6 * z, set()),
        (lambda z: (z, "features"), set()),
        (lambda z: z + 1e4, set()),
        (lambda z: z.softmax(1).log(), {"probabilities"}),
        (lambda z: torch.cat([z, torch.full_like(z, -1e9)], 1), set()),
        (lambda z: (z, z[:, :2]), {"several-outputs"}),
        (lambda z: {"features": z[:, :2], "logits": z}, set()),
        (lambda z: SimpleNamespace(logits=z), set()),
        (lambda z: z[:, :, None, None], set()),
        (lambda z: z.squeeze(), set()),
        (lambda z: torch.cat([z, torch.full_like(z, -torch.inf)], 1), set()),
    ],
)
def test_other_kinds_of_output_give_about_the_same_success(plain, after, found):
    result = run(toys.Then(plain.model, after), plain.labels)
    assert abs(int(result.success.sum() - plain.success.sum())) <= 2
    assert toys.faults(result) == found


@pytest.mark.slow
@pytest.mark.parametrize("targets", [None, "random"])
@pytest.mark.parametrize(
    "after",
    [
        lambda z: z,
        lambda z: z[:, 0],
        torch.sigmoid,
        nn.functional.logsigmoid,
        lambda z: torch.sigmoid(500 * z).squeeze(1),
        lambda z: 1 / (1 + (-z / 4).exp()),
    ],
)
def test_a_single_output_is_a_binary_classifier(after, targets):
    model, clean = toys.linear(classes=1), toys.images(32)
    twin = toys.linear(classes=2)
    with torch.no_grad():
        twin[1].weight.copy_(torch.cat([0 * model[1].weight, model[1].weight]))
        twin[1].bias.copy_(torch.cat([0 * model[1].bias, model[1].bias]))
    labels = toys.predictions(twin, clean)
    result = run(toys.Then(model, after), labels, targets=targets)
    assert result.clean_correct.all()
    assert torch.equal(result.success, toys.breakable(twin, clean, labels, BUDGET))


def test_a_single_logit_that_happens_to_lie_in_the_unit_range_is_still_a_logit():
    model = toys.Then(toys.linear(classes=1), lambda z: 0.3 + z / 200)
    result = run(model, [1] * 32)
    assert result.clean_correct.all() and not toys.faults(result)


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x: net(x), lambda net: net.forward])
def test_training_mode_is_mended_and_put_back(wrap):
    model = toys.convnet()
    labels = toys.predictions(model, toys.images(32))
    model.train()
    model[3].eval()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    result = run(wrap(model), labels)
    assert toys.faults(result) == {"training-mode"} and result.clean_correct.all() and result.success.any()
    assert model.training and model[1].training and not model[3].training
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(toys.predictions(model.eval(), result.adversarial), result.predicted)


BROKEN = {
    "zero": lambda x: (x * 255).round() / 255,
    "detached": torch.Tensor.detach,
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "nan": lambda x: x + (x * 0).sqrt(),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "code", "method"),
    [
        ("zero", "zero-gradients", "auto"),
        ("zero", "zero-gradients", "saif"),
        ("detached", "missing-gradients", "frank-wolfe"),
        ("numpy", "missing-gradients", "auto"),
        ("nan", "nan-gradients", "auto"),
        ("nan", "nan-gradients", "saif"),
    ],
)
def test_broken_gradients_are_reported_and_random_search_takes_over(plain, step, code, method, caplog):
    result = run(toys.Then(plain.model, after=BROKEN[step]), plain.labels, method, passes=600)
    assert code in toys.faults(result) and "gradient-free" in caplog.text
    assert result.success.sum() >= plain.success.sum() - 3


@pytest.mark.slow
@pytest.mark.parametrize("step", BROKEN)
@pytest.mark.parametrize("scale", [1, 255])
def test_a_step_with_no_gradient_before_the_first_layer_is_bypassed(step, scale):
    model, clean, budget = toys.linear(classes=2), toys.images(32), fp.Budget(30, 16 / 255, "value")
    labels = toys.predictions(model, clean)
    possible = toys.breakable(model, clean, labels, budget)
    fewest = toys.fewest(model, clean, labels, budget.eps, "value")
    model[1].weight.data /= scale
    filtered = toys.Then(model, before=lambda x: scale * BROKEN[step](x))
    result = fp.attack(filtered, clean, labels, budget, "vertex", passes=90, minimize=True)
    assert toys.faults(result) == {"straight-through"} and 5 < possible.sum() < 30
    assert torch.equal(result.changed, fewest * possible)


@pytest.mark.parametrize("move", [lambda x: x.flip(2, 3), lambda x: x.roll(1, 3), lambda x: x.flip(1)])
def test_a_step_that_moves_pixels_or_channels_is_not_bypassed(plain, move):
    smooth = torch.linspace(0.2, 0.8, 8).view(8, 1).expand(2, 3, 8, 8)
    moved = toys.Then(plain.model, before=lambda x: move(x.detach()))
    assert "missing-gradients" in toys.faults(fp.attack(moved, smooth, None, BUDGET, passes=3))


@pytest.mark.slow
def test_a_hard_vote_beside_a_part_with_gradients_is_not_sound(plain):
    side = toys.linear(seed=1)

    def ensemble(x):
        return 5 * torch.eye(3)[plain.model(x).argmax(1)] + side(x) / 100

    result = fp.attack(ensemble, toys.images(32), plain.labels, fp.Budget(1, 0.1), passes=1000)
    assert result.trust == "doubtful" and "scores-jump" in toys.faults(result)


def test_state_outside_the_weights_is_put_back_too(plain):
    class Tent(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.mean = toys.linear(), torch.zeros(())
            self.optimiser = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)

        def forward(self, images):
            scores = self.model(images - self.mean)
            self.mean = self.mean + 0.01
            self.model[1].bias.grad = torch.tensor([1.0, 0, 0])
            with torch.no_grad():
                self.optimiser.step()
            return scores

    result = run(model := Tent(), plain.labels)
    assert toys.faults(result) == {"adapts"} and torch.equal(result.success, plain.success)
    assert model.mean == 0 and not model.optimiser.state


class Adapting(nn.Module):
    """From its `start`-th call on, each call makes class 0 likelier."""

    def __init__(self, start=0):
        super().__init__()
        self.model, self.calls, self.start = toys.linear(), 0, start

    def forward(self, images):
        scores, self.calls = self.model(images), self.calls + 1
        if self.calls > self.start:
            self.model[1].bias.data[0] += 0.5
        return scores


def test_a_model_that_adapts_is_attacked_as_it_was_given_and_comes_back_so(plain, tmp_path):
    result = run(model := Adapting(), plain.labels)
    assert toys.faults(result) == {"adapts"} and torch.equal(result.success, plain.success)
    assert torch.equal(model.model[1].bias, plain.model[1].bias)
    assert fp.verify(fp.evaluate(model, toys.images(), BUDGET, tmp_path, passes=3), model).ok


def test_a_model_that_starts_to_adapt_during_the_search_voids_the_figures(plain):
    result = run(model := Adapting(start=20), plain.labels, tuning="off")
    assert "weights-drifted" in toys.faults(result) and result.trust == "void"
    assert torch.equal(model.model[1].bias, plain.model[1].bias)


@pytest.mark.slow
def test_gradients_that_vanish_on_some_images_only_are_found(plain):
    def gate(x):
        return torch.where(x[:, :1, :1, :1] > 0.8, x.detach(), x)

    gated = toys.images(32)[:, 0, 0, 0] > 0.8
    assert gated.any() and not gated[:2].any()
    result = run(toys.Then(plain.model, before=gate), plain.labels, passes=600)
    assert "zero-gradients" in toys.faults(result) and result.success[gated].any()


def test_nan_output_is_never_a_success():
    def fragile(x):
        scores = torch.stack([x.flatten(1).mean(1) + 5, x.flatten(1).mean(1) * 2], 1)
        return torch.where((x == 1).flatten(1).any(1, keepdim=True), torch.nan, scores)

    clean = torch.full((3, 1, 4, 4), 0.4)
    clean[2, 0, 0, 0] = 1
    result = fp.attack(fragile, clean, [0, 0, 0], fp.Budget(3), passes=60)
    assert not result.success.any() and "nan-outputs" in toys.faults(result)
    assert result.clean_correct.tolist() == [True, True, False] and result.predicted[2] == -1


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise",
    [
        lambda z: torch.randn_like(z),
        lambda z: torch.tensor(np.random.normal(size=z.shape), dtype=z.dtype),
        lambda z: torch.tensor([0.0, 9]) * (random.random() < 0.1),
    ],
)
def test_one_lucky_pass_is_not_a_success(noise):
    def steady(x):
        scores = torch.tensor([1.5, 0.0]) + 0.001 * x.flatten(1)[:, :2]
        return scores + noise(scores)

    result = run(steady, [0] * 32, "auto")
    assert "random-outputs" in toys.faults(result) and result.clean_correct.all() and not result.success.any()


def test_luck_that_the_health_check_missed_is_withdrawn():
    calls = []

    def wrong_twice(x):
        # The search's first proposal, and the judge's look at it.
        calls.append(bool((x[:, 0, 0, 0] == 1).all()))
        return torch.tensor([1.0, 5.0 * (calls[-1] and sum(calls) <= 2)]) + x.flatten(1)[
            :, :1
        ] * torch.tensor([0, 0.1])

    result = fp.attack(wrong_twice, torch.zeros(1, 1, 4, 4), [0], fp.Budget(1), "saif")
    assert not result.success and not result.adversarial.any() and toys.faults(result) == {"unstable"}
    assert result.trust == "void"


def test_a_masked_class_does_not_hide_noise(plain):
    def noisy(z):
        return torch.cat([z + 0.01 * torch.randn_like(z), torch.full_like(z, -1e4)], 1)

    assert "random-outputs" in toys.faults(run(toys.Then(plain.model, noisy), plain.labels, passes=3))


def test_a_module_from_torch_export_works(plain):
    batch = {"input": {0: torch.export.Dim("batch")}}
    exported = torch.export.export(plain.model, (toys.images(),), dynamic_shapes=batch).module()
    assert torch.equal(run(exported, plain.labels).success, plain.success)


def test_a_noisy_model_can_still_be_fooled(plain):
    result = run(toys.Then(plain.model, lambda z: z + 0.05 * torch.randn_like(z)), plain.labels)
    assert result.success.sum() >= plain.success.sum() - 3 and not (result.success & ~plain.success).any()


@pytest.mark.parametrize("before", [lambda x: x - x.mean() + 0.5, lambda x: x / x.max()])
def test_scores_that_depend_on_the_batch_are_taken_one_image_at_a_time(plain, before):
    model = toys.Then(plain.model, before=before)
    result = run(model, None, passes=12)
    assert "batch-dependent" in toys.faults(result) and result.success.any()
    assert torch.equal(
        torch.cat([toys.predictions(model, image[None]) for image in result.adversarial]), result.predicted
    )


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        (nn.Conv2d(1, 2, 3), "size and channels"),
        (nn.Conv2d(3, 2, 3), "N x classes"),
        (lambda x: x.flatten(1).argmax(1), "class numbers"),
        (lambda x: {"a": x, "b": x}, "'logits'"),
        ("timm:resnet18", "load_model"),
    ],
)
def test_an_unusable_model_gets_a_clear_error(model, hint):
    with pytest.raises(fp.InputError, match=hint):
        run(model, None)
