import json
import logging

import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fewpixels as fp
from fewpixels.core.batch import Batch
from fewpixels.core.files import checksum
from fewpixels.core.progress import Bars
from fewpixels.models.architectures import build
from fewpixels.training import loop
from fewpixels.training.augmentation import Augmentation
from fewpixels.training.data import TrainingData
from tests import radar, toys


def train(out, data=None, architecture="chip", **options):
    options = {"epochs": 2, "batch_size": 8, "device": "cpu", "progress": False} | options
    return fp.train_classifier(architecture, radar.bars() if data is None else data, out, **options)


def same_weights(first, second):
    one, two = load_file(first), load_file(second)
    return one.keys() == two.keys() and all(torch.equal(one[name], two[name]) for name in one)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 16, 16), (5, 13, 20)])
def test_it_learns_and_the_file_is_a_model_by_itself(tmp_path, shape):
    before = torch.get_rng_state()
    train(
        path := tmp_path / "net.safetensors", radar.bars(shape=shape), epochs=6, classes=["flat", "upright"]
    )
    assert torch.equal(before, torch.get_rng_state()) and not list(tmp_path.glob("*.resume"))
    model, (images, labels) = fp.load_model(path), radar.bars(shape=shape, seed=1)
    assert torch.equal(toys.predictions(model, images), labels)
    assert (model.classes, model.preprocessing.size, model.preprocessing.channels) == (
        ["flat", "upright"],
        shape[1:],
        shape[0],
    )
    assert model.record["confusion"] == [[0, 0, 3], [1, 1, 3]]
    run = fp.evaluate(model, (images[:4], labels[:4]), fp.Budget(40), tmp_path / "run", passes=20)
    assert fp.verify(run).ok


def test_a_tenth_of_each_class_is_held_out_and_never_trained_on(tmp_path, monkeypatch):
    images, labels = radar.bars(200)
    rows, holdout = TrainingData((images, labels), None, 0, Bars(False)).split()
    assert labels[holdout].bincount().tolist() == [10, 10] and sorted([*rows, *holdout]) == list(range(200))
    seen = []
    monkeypatch.setattr(Augmentation, "__call__", lambda self, batch: seen.append(batch.images) or batch)
    train(tmp_path / "a", (images, labels), epochs=1, batch_size=32)
    assert torch.equal(torch.cat(seen).unique(dim=0), images[rows].unique(dim=0))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 6, 10])
def test_a_stopped_training_resumes_to_the_same_weights(tmp_path, monkeypatch, stop):
    train(tmp_path / "whole")
    steps = []

    def count(self, step):
        steps.append(step)
        if len(steps) == stop + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop.Task, "after_step", count)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "resumed")
    with pytest.raises(fp.InputError, match="other settings"):
        train(tmp_path / "resumed", seed=1)
    train(tmp_path / "resumed")
    assert len(steps) == 12 + 1 and same_weights(tmp_path / "whole", tmp_path / "resumed")


def test_a_damaged_checkpoint_and_a_second_command_are_refused(tmp_path):
    (tmp_path / "a.resume").write_text("cut off")
    with pytest.raises(fp.InputError, match=r"a\.resume is damaged"):
        train(tmp_path / "a")
    with FileLock(tmp_path / ".b.lock"), pytest.raises(fp.InputError, match="Another command"):
        train(tmp_path / "b")


def test_data_too_large_for_memory_gives_the_same_weights(tmp_path, monkeypatch):
    train(tmp_path / "kept")
    monkeypatch.setattr("fewpixels.training.data.MAX_CACHE_BYTES", 0)
    train(tmp_path / "read")
    assert same_weights(tmp_path / "kept", tmp_path / "read")


def test_nothing_is_overwritten(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    train(path := tmp_path / "net")
    written = path.read_bytes()
    train(path)
    for where, options in (
        (notes, {}),
        (path, {"epochs": 1}),
        (path, {"data": radar.bars(seed=1)}),
        (tmp_path, {}),
    ):
        with pytest.raises(fp.InputError, match="Nothing is overwritten"):
            train(where, **options)
    assert path.read_bytes() == written and notes.read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("DenseNet121", (1, 32, 32)),
        ("googlenet", (2, 32, 32)),
        ("InceptionV3", (1, 75, 75)),
        ("resnet50", (4, 32, 32)),
        ("ShuffleNet", (1, 32, 32)),
        ("VGG-16", (3, 32, 32)),
        ("timm:vit_tiny_patch16_224", (1, 32, 48)),
        ("torchvision:mobilenet_v3_small", (2, 32, 32)),
    ],
)
def test_each_architecture_takes_any_channels_in_training(name, shape):
    assert build(name, shape, 7).train()(toys.images(2, shape)).shape == (2, 7)


def test_the_papers_recipe(tmp_path):
    for seed in range(6):
        radar.write_chip(tmp_path / f"raw/{seed}.000", radar.magnitudes(seed=seed), target="ab"[seed % 2])
    model = fp.train_classifier("chip", fp.load_data(tmp_path / "raw"), tmp_path / "a", paper=True, epochs=1)
    assert model.preprocessing == fp.Preprocessing((128, 128), "resize", 1, scale="peak")
    assert [model.record[key] for key in ("batch_size", "learning_rate", "anneal")] == [32, 0.001, False]
    assert not any(model.record["augmentation"].values())


def test_chips_whose_size_follows_the_class_are_cropped(tmp_path, caplog):
    for name, side in (("a", 12), ("b", 20)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("L", (side, side + 1), number).save(tmp_path / f"data/{name}/{number}.png")
    data = fp.load_data(tmp_path / "data")
    assert train(tmp_path / "1", data).preprocessing == fp.Preprocessing((13, 12), "crop", 1)
    assert train(tmp_path / "2", data, size=8).preprocessing == fp.Preprocessing((8, 8), "crop", 1)
    with caplog.at_level(logging.WARNING):
        assert not caplog.text
        assert train(tmp_path / "3", data, size=8, fit="resize").preprocessing.fit == "resize"
    assert "gives the class away" in caplog.text


def test_the_users_own_network_is_trained_but_never_named_in_the_file(tmp_path):
    (code := tmp_path / "mine.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(256, 2))"
    )
    train(path := tmp_path / "net", architecture=f"{code}:build", classes=["x", "y"], augment="none")
    model, (images, labels) = fp.load_model(f"{code}:build", weights=path), radar.bars(seed=1)
    assert model.classes == ["x", "y"] and torch.equal(toys.predictions(model, images), labels)
    assert b"mine" not in path.read_bytes()
    with pytest.raises(fp.InputError, match="your own code"):
        fp.load_model(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "resnet-5O"}, "no architecture"),
        ({"architecture": "inception_v3"}, "cannot take images of 1 x 16 x 16"),
        ({"pretrained": True}, "Only timm"),
        ({"data": radar.bars()[0]}, "no labels"),
        ({"data": (radar.bars()[0], torch.zeros(60))}, "two classes"),
        ({"data": (radar.bars()[0], torch.arange(60) * 10**6)}, "limits"),
        ({"epochs": 0}, "epochs"),
        ({"learning_rate": 1e30}, "diverged"),
        ({"augment": "all"}, "chips, photos"),
    ],
)
def test_bad_settings_write_no_model(tmp_path, options, cause):
    with pytest.raises(fp.InputError, match=cause):
        train(tmp_path / "net", **options)
    assert not list(tmp_path.glob("net*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 5}, "Upgrade"),
        ({"architecture": "timm:hf-hub:someone/model"}, "no architecture"),
        ({"architecture": "os:getcwd"}, "no architecture"),
        ({"outputs": 10**9}, "limits"),
        ({"outputs": 3}, "another shape"),
        ({"kind": "generator"}, "holds a generator"),
    ],
)
def test_a_card_can_name_nothing_but_a_known_architecture(tmp_path, change, cause):
    train(path := tmp_path / "net", epochs=1)
    with safe_open(path, "pt") as file:
        card = json.dumps(json.loads(file.metadata()["fewpixels"]) | change)
    save_file(
        state := load_file(path),
        altered := tmp_path / "altered",
        {"fewpixels": card, "sha256": checksum(card, state)},
    )
    with pytest.raises(fp.InputError, match=cause):
        fp.load_model(altered)


def test_a_damaged_file_is_named(tmp_path):
    train(path := tmp_path / "net", epochs=1)
    whole = path.read_bytes()
    for damaged, cause in ((whole[:-9], "cut off"), (whole[:-9] + b"123456789", "checksum")):
        path.write_bytes(damaged)
        with pytest.raises(fp.InputError, match=f"net.*{cause}"):
            fp.load_model(path)


def test_augmentation_moves_the_region_with_the_image():
    images = torch.zeros(200, 2, 20, 30)
    images[..., 10, 8] = 0.25
    changed = Augmentation(0.1, 0.5, True)(Batch(images, torch.zeros(200), region=images[:, :1] > 0))
    assert torch.equal(changed.region, changed.images[:, 1:] > 0)
    _, _, rows, columns = changed.region.nonzero().T
    assert rows.unique().tolist() == [8, 9, 10, 11, 12]
    assert columns.unique().tolist() == [6, 7, 8, 9, 10, 19, 20, 21, 22, 23]
    gains = (4 * changed.images.amax((1, 2, 3))).log()
    assert -0.5 <= gains.min() < -0.45 and 0.45 < gains.max() <= 0.5


def test_numbered_classes_keep_the_order_that_they_were_trained_in(tmp_path):
    for name in "012":
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / f"data/{name}/a.png")
    data = fp.load_data(tmp_path / "data", classes="1,0,2")
    assert fp.load_data(tmp_path / "data", train(tmp_path / "net", data)).labels.tolist() == [1, 0, 2]
    with pytest.raises(fp.InputError, match="names its classes"):
        train(tmp_path / "renamed", data, classes=["0", "1", "2"])
