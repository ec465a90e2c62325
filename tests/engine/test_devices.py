"""The tests on accelerators run only where the hardware is."""

import pytest
import torch

import fewpixels as fp
from fewpixels.engine.isolation import true_float32
from tests import radar, toys

on_accelerators = pytest.mark.parametrize(
    "device",
    [
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
        ),
        pytest.param(
            "mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
        ),
    ],
)


@on_accelerators
def test_an_accelerator_finds_the_closed_form_optimum(device):
    model, clean, budget = toys.linear(classes=2), toys.images(64), fp.Budget(2)
    labels = toys.predictions(model, clean)
    result = fp.attack(model, clean, labels, budget, passes=100, device=device)
    assert torch.equal(result.success, toys.breakable(model, clean, labels, budget))
    assert model[1].weight.device.type == "cpu"


@on_accelerators
@pytest.mark.parametrize("tuning", ["auto", "bfloat16"])
def test_a_run_on_an_accelerator_repeats_and_verifies(device, tuning, tmp_path):
    model, clean = toys.convnet().to(device), toys.images(40)
    runs = [
        fp.evaluate(
            model,
            clean,
            [fp.Budget(1), fp.Budget(3)],
            tmp_path / name,
            method=toys.SEARCHES,
            passes=60,
            tuning=tuning,
        )
        for name in "ab"
    ]
    assert runs[0].summary == runs[1].summary and runs[0].summary["results"][-1]["fooled"] > 0
    assert fp.verify(runs[0], model).ok


def test_the_judge_switches_off_cudas_short_mantissas_and_back():
    with true_float32(torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32


def test_a_missing_device_is_named():
    with pytest.raises(fp.InputError, match="cuda:99"):
        fp.attack(toys.linear(), toys.images(), None, fp.Budget(1), device="cuda:99")


@on_accelerators
def test_both_trainings_run_on_an_accelerator(device, tmp_path):
    images, labels = data = radar.bars(160)
    model = fp.train_classifier("chip", data, tmp_path / "net", epochs=4, batch_size=8, device=device)
    assert torch.equal(toys.predictions(model, images), labels)
    generator = fp.train_generator(model, data, fp.Budget(60), out=tmp_path / "g", epochs=8, device=device)
    assert fp.attack(model, images, labels, fp.Budget(60), generator, device=device).success.any()


@on_accelerators
@pytest.mark.parametrize("method", toys.SEARCHES)
def test_an_accelerators_examples_hold_on_the_cpu(device, method):
    model, clean, budget = toys.linear(), toys.images(32), fp.Budget(6, 200 / 255)
    labels, region = toys.predictions(model, clean), torch.arange(64).view(8, 8) % 3 > 0
    result = fp.attack(model, clean, labels, budget, method, passes=200, region=region, device=device)
    examples = result.adversarial.cpu()
    changed = (examples != clean).any(1)
    assert torch.equal(toys.predictions(model, examples) != labels, result.success.cpu())
    assert torch.equal(examples, (examples * 255).round() / 255)
    assert changed.sum((1, 2)).max() <= 6 and not (changed & ~region).any()
    assert (examples - clean).abs().max() <= budget.eps + 1e-6


@on_accelerators
def test_hardening_runs_on_an_accelerator(device, tmp_path):
    images, labels = data = radar.bars(160)
    model = fp.train_classifier("chip", data, tmp_path / "net", epochs=4, batch_size=8, device=device).to(
        device
    )
    done = fp.harden(model, data, fp.Budget(1), tmp_path / "hard", epochs=4, batch_size=8, passes=20)
    assert torch.equal(toys.predictions(done.model, images.to(device)).cpu(), labels)
    assert fp.verify(done.after, fp.load_model(tmp_path / "hard")).ok
