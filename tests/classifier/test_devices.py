"""The tests on accelerators run only where the hardware is."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fewpixels as fp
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
    assert result.success.any() and torch.equal(result.success, toys.breakable(model, clean, labels, budget))
    assert model[1].weight.device.type == "cpu"


@on_accelerators
@pytest.mark.parametrize("tuning", ["auto", "bfloat16"])
def test_a_run_on_an_accelerator_verifies_on_the_cpu(device, tuning, tmp_path):
    model, clean = toys.convnet().to(device), toys.images(40)
    budgets = [fp.Budget(1), fp.Budget(3)]
    run = fp.evaluate(model, clean, budgets, tmp_path, method=toys.SEARCHES, passes=60, tuning=tuning)
    # On a CPU, the weakest method fools 16 of the 40 at k = 1, and 24 at k = 3.
    rows = run.summary["results"]
    assert {row["attack"] for row in rows} >= set(toys.SEARCHES)
    assert [row["attack"] for row in rows if row["fooled"] < {1: 8, 3: 16}[row["k"]]] == []
    assert fp.verify(run, model).ok and fp.verify(run, model, device="cpu").ok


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
    # One pixel is enough for 22 of the images. On a CPU, the weakest method fools 18 of those.
    easy = toys.fewest(model, clean, labels, budget.eps, budget.unit, region) == 1
    assert result.success.cpu()[easy].sum() >= 14
    assert torch.equal(toys.predictions(model, examples) != labels, result.success.cpu())
    assert torch.equal(examples, (examples * 255).round() / 255)
    assert changed.sum((1, 2)).max() <= 6 and not (changed & ~region).any()
    assert (examples - clean).abs().max() <= budget.eps + 1e-6


@on_accelerators
def test_hardening_runs_on_an_accelerator(device, tmp_path):
    images, labels = data = radar.bars(160)
    model = fp.train_classifier("chip", data, tmp_path / "net", epochs=4, batch_size=8, device=device)
    done = fp.harden(
        model.to(device), data, fp.Budget(1), tmp_path / "hard", epochs=4, batch_size=8, passes=20
    )
    assert torch.equal(toys.predictions(done.model, images.to(device)).cpu(), labels)
    assert done.after.summary["results"][0]["passes"] > 0
    assert fp.verify(done.after, fp.load_model(tmp_path / "hard")).ok


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.LSTM(24, 16, batch_first=True), nn.Linear(16, 3)
        self.eval()

    def forward(self, images):
        return self.head(self.rows(images.transpose(1, 2).flatten(2) - 0.5)[0].sum(1))


@on_accelerators
def test_a_recurrent_layer_has_gradients_in_evaluation_mode(device):
    model, clean = Recurrent(), toys.images(32)
    there, here = (
        fp.attack(model, clean, None, fp.Budget(2), passes=60, device=each) for each in (device, "cpu")
    )
    assert "missing-gradients" not in toys.codes(there) and there.success.sum() >= here.success.sum() - 2 > 0


@on_accelerators
def test_auto_takes_the_cpu_for_a_numpy_model_and_workers_take_the_accelerator(device, tmp_path):
    model, clean = toys.linear(), toys.images(8)
    in_numpy = fp.evaluate(
        lambda x: model(torch.tensor(x.numpy())), clean, fp.Budget(1), tmp_path / "a", passes=9, device="auto"
    )
    chosen = None if device == "cuda" else device
    spread = fp.evaluate(
        model, clean, fp.Budget(1), tmp_path / "b", passes=9, workers=2, shard_size=4, device=chosen
    )
    assert in_numpy.manifest.device == "cpu"
    assert {shard.notes["device"] for shard in spread.shards()} == {device}
    assert in_numpy.summary["results"][0]["fooled"] > 0 and spread.summary["results"][0]["fooled"] > 0


class Naming(nn.Module):
    """A saved graph holds the device of the tensors that it makes."""

    def __init__(self):
        super().__init__()
        self.model = toys.convnet()
        self.eval()

    def forward(self, images):
        return self.model(images + torch.zeros(8, device=images.device))


@on_accelerators
def test_files_saved_on_an_accelerator_load_where_there_is_none(device, tmp_path):
    model, clean = Naming().to(device), toys.images(2)
    torch.jit.trace(model, clean.to(device)).save(tmp_path / "traced.pt")
    torch.export.save(torch.export.export(model, (clean.to(device),)), tmp_path / "exported.pt2")
    torch.save((clean, model.cpu()(clean).detach()), tmp_path / "expected")
    code = """
import torch, fewpixels as fp
clean, scores = torch.load("expected")
for file in "traced.pt", "exported.pt2":
    model = fp.load_model(file, trust=True)
    assert model.preprocessing.size == (8, 8) and torch.allclose(model(clean), scores, atol=1e-4), file
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=hidden, check=True)
