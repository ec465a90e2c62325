"""What a training saves is the model that it trained, and a repeat is the same training."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import fewpixels as fp
from fewpixels.core.files import write_tensors
from tests import radar, toys

DATA = radar.bars(80)
SHORT = {"epochs": 1, "batch_size": 8, "progress": False}
NET = """
import numpy as np
import torch
from torch import nn

class LoRA(nn.Linear):
    def __init__(self):
        super().__init__(16, 2)
        self.a, self.b = nn.Parameter(torch.randn(2, 16)), nn.Parameter(torch.randn(2, 2))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.b.data @ self.a.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.a.T @ self.b.T)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gain = LoRA(), 1.0

    def forward(self, x):
        return self.head(nn.functional.adaptive_avg_pool2d(x.clamp(max=7.5), 4).flatten(1) * self.gain)

def fresh():
    return Net()

def ready():
    return Net().eval()

def unsaved():
    net = Net()
    del net.gain
    gain = torch.tensor(np.random.default_rng().normal(size=16)).float()
    net.register_buffer("gain", gain, persistent=False)
    return net
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)


def harden(spec, **options):
    options = {"report_images": 0, "allow_low_accuracy": True, "method": "noise"} | options
    return fp.harden(fp.load_model(spec, std=0.5), DATA, fp.Budget(1), "out", **SHORT | options).model


def train(spec, **options):
    return fp.train_classifier(spec, DATA, "out", **SHORT | options)


@pytest.mark.slow
@pytest.mark.parametrize("build", ["fresh", "ready"])
def test_a_layer_that_merges_in_eval_is_merged_once(build):
    """With next to no learning rate, the hardened model is the original."""
    spec = f"net.py:{build}"
    expected, returned = fp.load_model(spec, std=0.5)(DATA[0]), harden(spec, learning_rate=1e-12)
    (plain := fp.load_model(spec).network.train()).load_state_dict(load_file("out"))
    for model in (returned, fp.load_model(spec, weights="out"), lambda x: plain.eval()(x / 0.5)):
        assert torch.allclose(model(DATA[0]), expected, atol=1e-4)


def test_a_trained_classifier_with_such_a_layer_has_the_accuracy_on_its_card():
    model = train("net.py:fresh", epochs=30, learning_rate=0.03, augment="none")
    assert max(model.record["accuracy_by_epoch"]) == 1
    assert torch.equal(toys.predictions(model, DATA[0]), DATA[1])


def test_format_2_saved_such_a_layer_merged_and_now_loads_it_so(tmp_path):
    expected = harden("net.py:fresh")
    with safe_open("out", "pt") as file:
        card = json.loads(file.metadata()["fewpixels"]) | {"format": 2}
    del card["mode"]
    write_tensors(tmp_path / "old", expected.network.state_dict(), "fewpixels", json.dumps(card))
    assert torch.allclose(fp.load_model("net.py:fresh", weights="old")(DATA[0]), expected(DATA[0]), atol=1e-4)


@pytest.mark.parametrize("job", [train, harden])
def test_a_model_that_does_not_load_again_as_it_was_is_not_called_saved(job, tmp_path):
    with pytest.raises(fp.InputError, match="not written.*other outputs"):  # noqa: RUF043
        job("net.py:unsaved")
    assert not (tmp_path / "out").exists() and "head.a" in load_file("out.unchecked")


def generate(spec):
    model = fp.load_model(spec)
    return fp.train_generator(model, DATA, fp.Budget(9), out="out", allow_low_accuracy=True, **SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("job", [train, harden, generate])
def test_a_repeat_after_the_networks_code_has_changed_is_refused(job, tmp_path):
    first = job("net.py:fresh").record
    assert job("net.py:fresh").record == first
    (tmp_path / "net.py").write_text(NET.replace("7.5", "8.5"))
    with pytest.raises(fp.InputError, match="code may have changed"):
        job("net.py:fresh")
