import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fewpixels as fp
from fewpixels.models.model import Model, ModelSource, Network
from fewpixels.models.model_file import read_model_file, write_model_file
from fewpixels.training.certified import task, train
from fewpixels.training.certified.layouts import layouts_for
from tests import toys
from tests.cli.test_commands import cli

QUICK = {"epochs": 4, "batch_size": 16, "augment": "none", "device": "cpu", "progress": False}


def shades(count=60, seed=0):
    """Dark noise (class 0) or light noise (class 1), so that every view tells the class."""
    labels = torch.arange(count) % 2
    levels = torch.randint(0, 100, (count, 1, 8, 10), generator=torch.Generator().manual_seed(seed))
    return (levels + 120 * labels.view(-1, 1, 1, 1)) / 255, labels


@pytest.mark.parametrize("k", [1, 2, 5, 7, 16, 60])
def test_every_layout_can_certify_k(k):
    layouts = layouts_for(k, (128, 128), True, None, None)
    assert layouts and all(
        k <= views.largest_radius <= 4 * k and views.window == (96, 96) for views in layouts
    )
    assert layouts_for(k, (128, 128), False, None, None)[0].window == (128, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 30}, "Lower k"),
        ({"k": 0}, "k must be"),
        ({"stride": 2}, "4 views certify at most 1"),
        ({"stride": 9}, "Cannot take"),
        ({"window": 2}, "window must be"),
        ({"architecture": "net.py:build"}, "is a name"),
        ({"architecture": "vgg16"}, "cannot take views"),
        ({"teacher": toys.linear((1, 8, 10), classes=3)}, "teacher has 3 classes"),
    ],
)
def test_bad_settings_are_refused(tmp_path, options, message):
    with pytest.raises(fp.InputError, match=message):
        fp.train_certified(shades(), out=tmp_path / "m.safetensors", **{"k": 2} | QUICK | options)
    assert not (tmp_path / "m.safetensors").exists()


@pytest.mark.slow
def test_a_resumed_training_keeps_its_layout_and_ends_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "LEAST_EPOCHS_APART", 2)
    whole = fp.train_certified(shades(), 2, tmp_path / "whole.safetensors", **QUICK)
    assert [metrics is not None for metrics in whole.record["held_out"]] == [False, True, False, True]
    forward = task.CertifiedTask.forward

    def stopped(self, batch, progress):
        if progress > 0.75:
            raise KeyboardInterrupt
        return forward(self, batch, progress)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(task.CertifiedTask, "forward", stopped)
        fp.train_certified(shades(), 2, tmp_path / "resumed.safetensors", **QUICK)
    resumed = fp.train_certified(shades(), 2, tmp_path / "resumed.safetensors", **QUICK)
    first, second = (load_file(tmp_path / f"{name}.safetensors") for name in ("whole", "resumed"))
    assert resumed.network.views == whole.network.views
    assert all(torch.equal(first[name], second[name]) for name in first)
    with pytest.raises(fp.InputError, match="not the result of this command"):
        fp.train_certified(shades(), 3, tmp_path / "whole.safetensors", **QUICK)


def test_a_teacher_pulls_the_views_towards_its_answer(tmp_path):
    images, labels = shades()

    def teacher(batch):
        return 20 * torch.stack([batch.mean((1, 2, 3)) * 0 + 1, batch.mean((1, 2, 3)) * 0], 1)

    def lean(name, **options):
        model = fp.train_certified((images, labels), 1, tmp_path / name, stride=2, **QUICK | options)
        views = model.network.views.split(model.standardised(images[labels == 1]))
        return model.network.network(views.flatten(0, 1)).softmax(1)[:, 0].mean()

    assert (
        lean("taught", teacher=teacher, allow_low_accuracy=True, epochs=12) > lean("alone", epochs=12) + 0.15
    )


def test_it_takes_its_input_as_its_teacher_does(tmp_path):
    steps = fp.Preprocessing((8, 10), "crop", 1)
    network = Network(toys.binary(lambda batch: batch.mean((1, 2, 3)), 0.4), steps, ["dark", "light"])
    model = fp.train_certified(
        shades(), 1, tmp_path / "m", teacher=Model(network, ModelSource("made up")), **QUICK
    )
    assert (model.preprocessing, model.classes) == (steps, ["dark", "light"])


@pytest.mark.slow
def test_from_the_data_to_a_passing_gate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (images, labels) in (("train", shades()), ("test", shades(20, seed=1))):
        np.savez(f"{name}.npz", images=images, labels=labels)
    training = (
        "train certified train.npz --k 3 --epochs 12 --batch-size 16 --augment none --out m.safetensors"
    )
    assert "100.0% certified at k = 3" in cli(f"{training} --device cpu").stdout

    proved = cli("certify m.safetensors test.npz --out run --fail-under 99 --json")
    summary = json.loads(proved.stdout)
    assert [(row["k"], row["certified_accuracy"]) for row in summary["results"]] == [(1, 1), (2, 1), (3, 1)]
    assert "Passed: certified accuracy is 100.0%" in proved.stderr
    assert "20 radii again: 0 mismatches" in cli("verify run").stdout
    cli("report run")
    assert "fewpixels certify" in (tmp_path / "run/report.html").read_text()
    cli("certify m.safetensors test.npz --k 40 --out wide --fail-under 50", 1)
    table = cli("evaluate m.safetensors test.npz --k 3,40 --passes 20 --out both").stdout
    assert "Certified accuracy" in table and "Robust accuracy" in table

    # The file's word is not taken: other views give other radii, and impossible ones are refused.
    card, state = read_model_file(tmp_path / "m.safetensors", "classifier")
    card.settings["views"]["stride"] = [2, 2]
    write_model_file(tmp_path / "fewer.safetensors", card, state)
    assert fp.certify(fp.load_model("fewer.safetensors"), *shades(20, seed=1)).radius.max() == 1
    assert "does not prove the stored radius" in cli("verify run --model fewer.safetensors", 1).stderr
    card.settings["views"]["window"] = [80, 80]
    write_model_file(tmp_path / "bad.safetensors", card, state)
    assert "bad.safetensors is damaged" in cli("certify bad.safetensors test.npz --out bad", 2).stderr

    assert "cannot be hardened" in cli("harden m.safetensors train.npz --out h.safetensors", 2).stderr
    assert (
        "Give it as the MODEL"
        in cli("certify timm:resnet18 test.npz --weights m.safetensors --out no", 2).stderr
    )
    refused = cli(f"certify {toys.__name__}:linear test.npz --out no", 2)
    assert "fewpixels train certified DATA" in refused.stderr
