"""Checkpoints as training scripts write them. Each must give the very network, or be refused."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

import fewpixels as fp
from tests import toys

CLEAN = toys.images(6)


def network(seed=5):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4), "flat": nn.Flatten()}
        return nn.Sequential(OrderedDict(**layers, head=nn.Linear(144, 3))).eval()


def wrapped():
    return nn.Sequential(OrderedDict(backbone=network()))


def state(prefix="", seed=0):
    return {prefix + key: value for key, value in network(seed).state_dict().items()}


@pytest.fixture
def load(tmp_path):
    def loaded(content, entry="", save=torch.save, build="network", **options):
        save(content, tmp_path / "saved.pt")
        return fp.load_model(f"{__file__}:{build}", weights=f"{tmp_path}/saved.pt{entry}", **options)

    return loaded


def is_network(model, seed=0):
    return torch.allclose(model(CLEAN), network(seed)(CLEAN))


OPTIMISER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
PLAIN = {
    "any prefix": {"state_dict": state("learner.net.")},
    "a loss": state("model.") | {"criterion.weight": torch.ones(3), "loss_fn.pos_weight": torch.ones(1)},
    "a profiler": state() | {"total_ops": torch.zeros(1), "conv.total_params": torch.zeros(1)},
    "AveragedModel": AveragedModel(network(0)).state_dict(),
    "two equal copies": state("a.") | state("b.model."),
    "a list of parts": [state(), OPTIMISER, 17],
    "a list of tensors": list(state().values()),
    "a history": {"net": state(), "losses": [torch.tensor(0.5)] * 99, "avg_loss": {"sum": torch.ones(1)}},
    "other averages": {"clf": state(), "exp_avg": list(state(seed=1).values()), "rng": [torch.ones(9)]},
    "averaged gradients": {"model": state(), "avg_grads": state(seed=1)},
    "NumPy scalars": {"model": state(), "notes": [np.bool_(1), np.float16(1), np.uint8(1), np.str_("a")]},
    "MMEngine": {"state_dict": state(), "ema_state_dict": state("module.", 1) | {"steps": torch.tensor(9)}},
    "an average that is switched off": {"model": state(), "ema": None},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PLAIN)
def test_what_lies_around_the_weights_is_left_out(load, kind):
    assert is_network(load(PLAIN[kind]))


def test_the_network_may_be_the_one_with_a_prefix(load):
    assert is_network(load(state(), build="wrapped"))


def test_pruning_masks_are_applied(load):
    prune.l1_unstructured((pruned := network(0)).head, "weight", 0.5)
    model = load(pruned.state_dict())
    assert torch.allclose(model(CLEAN), pruned(CLEAN)) and not is_network(model)


AVERAGED = {
    "timm": {"state_dict": state(seed=1), "state_dict_ema": state()},
    "torchvision": {"model": state(seed=1), "model_ema": AveragedModel(network(0)).state_dict()},
    "Lightning": {"state_dict": state("model.", 1) | state("model_ema.module.")},
    "camel case": {"model": state(seed=1), "modelEma": state()},
    "beside a flat one": state(seed=1) | {"ema": state()},
    "a callback's": {"state_dict": state(seed=1), "callbacks": {"EMA": {"weights": state()}}},
    "torch_ema": {
        "model": state(seed=1),
        "ema": {"decay": 0.9, "shadow_params": list(network(0).parameters())},
    },
    "parameters alone": {"model": state(seed=1), "ema": dict(network(0).named_parameters())},
    "ema-pytorch": state("online_model.", 1) | state("ema_model.") | {"step": torch.tensor(9)},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", AVERAGED)
def test_averaged_weights_are_taken_unless_the_raw_ones_are_asked_for(load, kind, caplog):
    assert is_network(load(AVERAGED[kind], "#raw"), 1) and not caplog.text
    assert is_network(load(AVERAGED[kind])) and "saved.pt#raw" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "content", [{"teacher": state(seed=1), "student": state()}, state("teacher.", 1) | state("student.")]
)
def test_the_user_chooses_among_several_networks(load, content, tmp_path):
    with pytest.raises(fp.InputError, match="teacher, student.*saved.pt#teacher"):  # noqa: RUF043
        load(content)
    assert is_network(model := load(content, "#student"))
    assert fp.verify(fp.evaluate(model, CLEAN, fp.Budget(1), tmp_path / "run", passes=9)).ok
    with pytest.raises(fp.InputError, match="no set of weights named 'pupil'"):
        load(state(), "#pupil")


def test_a_run_of_format_4_was_made_with_the_raw_weights_and_no_declared_range():
    from fewpixels.runs.store.migrations import MANIFEST_STEPS

    graph = {"model": {"source": {"spec": "a.onnx"}}, "versions": {"onnxruntime": "1.20"}}
    assert MANIFEST_STEPS[4](graph)["model"]["source"] == {"spec": "a.onnx", "mean": [0], "std": [1]}
    stored = {"model": {"source": {"spec": "net.py:build", "weights": "saved.pt"}}, "versions": {}}
    assert MANIFEST_STEPS[4](stored)["model"]["source"]["weights"] == "saved.pt#raw"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (state("body.") | {"head2.weight": torch.ones(3, 3)}, "extra 'head2.weight'"),
        (state("body.") | {"loss.weight": torch.ones(3, 9)}, "extra 'loss.weight'"),
        ({"body": state(), "head2": {"weight": torch.ones(3, 3)}}, "several sets"),
        (state() | {"temperature": torch.ones(1)}, "extra 'temperature'"),
        (state() | {"bn2.running_mean": torch.ones(3), "bn2.running_std": torch.ones(3)}, "extra 'bn2"),
        ({key: value for key, value in state("net.").items() if key != "net.head.bias"}, "lacks"),
        (dict(list(state("a.").items())[:4] + list(state("b.").items())[4:]), "lacks"),
        (list(network().parameters()), "buffers included"),
        (state("body.") | {"head.weight": torch.ones(9, 3), "head.bias": torch.ones(9)}, "a second one"),
        (list(state().values())[::-1], "another shape"),
    ],
)
def test_a_missing_or_stray_layer_never_loads(load, content, hint):
    with pytest.raises(fp.InputError, match=hint):
        load(content)


NORMALISER = {"normalize.mean": torch.full((3, 1, 1), 0.5), "normalize.std": torch.full((3, 1, 1), 0.25)}


def test_the_users_code_may_standardise_itself_so_a_stored_normaliser_is_asked_about(load):
    with pytest.raises(fp.InputError, match=r"--mean 0\.5,0\.5,0\.5 --std 0\.25,0\.25,0\.25"):
        load(state("model.") | NORMALISER)
    model = load(state("model.") | NORMALISER, mean=0.5, std=0.25)
    assert torch.allclose(model(CLEAN), network(0)((CLEAN - 0.5) / 0.25))


def test_a_named_network_takes_the_stored_normaliser(tmp_path):
    inner, images = timm.create_model("test_resnet", num_classes=5).eval(), toys.images(2, (3, 32, 32))
    stored = {f"1.{key}": value for key, value in inner.state_dict().items()}
    save_file(stored | {"0.mean": torch.full((3,), 127.5), "0.std": torch.full((3,), 63.75)}, tmp_path / "w")
    model = fp.load_model("timm:test_resnet", weights=tmp_path / "w")
    assert torch.allclose(model(images), inner((images - 0.5) / 0.25), atol=1e-5)


@pytest.mark.parametrize(
    "save",
    [
        lambda content, path: torch.save(content, path, pickle_protocol=4),
        lambda content, path: torch.save(
            content, path, pickle_protocol=5, _use_new_zipfile_serialization=False
        ),
        lambda content, path: path.write_bytes(pickle.dumps(content)),
    ],
)
def test_a_newer_pickle_needs_trust_and_is_not_called_damaged(load, save):
    with pytest.raises(fp.InputError, match="--trust") as caught:
        load(state(), save=save)
    assert "damaged" not in str(caught.value) and is_network(load(state(), save=save, trust=True))


def test_of_whole_networks_the_averaged_one_is_taken(tmp_path):
    torch.save(
        {"model": network(1), "ema": network(0), "loss": nn.CrossEntropyLoss(torch.ones(3))}, tmp_path / "m"
    )
    assert is_network(fp.load_model(tmp_path / "m", trust=True))
    assert is_network(fp.load_model(tmp_path / "m#model", trust=True), 1)
    torch.save({"model": network(1), "ema": state()}, tmp_path / "m")
    assert is_network(fp.load_model(tmp_path / "m", trust=True))
