import argparse
import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

import fewpixels as fp
from tests import toys

SPEC = "tests.toys:convnet"


def trained():
    model = toys.convnet()
    torch.nn.init.normal_(model[0].weight, generator=torch.Generator().manual_seed(7))
    return model


def prefixed(prefix):
    return {prefix + key: value for key, value in trained().state_dict().items()}


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(prefixed(""), path),
        lambda path: torch.save(prefixed("module."), path, _use_new_zipfile_serialization=False),
        lambda path: torch.save(
            {"model": prefixed("_orig_mod.module."), "epoch": 3, "args": argparse.Namespace()}, path
        ),
        lambda path: torch.save({"state_dict": prefixed("model."), "ema": {"x": torch.zeros(1)}}, path),
        lambda path: torch.save(
            {"best": {"mine": prefixed("")}, "accuracy": np.float64(0.9), "loss": torch.ones(1)}, path
        ),
        lambda path: torch.save(prefixed("") | {"epoch": 3}, path),
        lambda path: save_file(
            {key: value for key, value in prefixed("").items() if "tracked" not in key}, path
        ),
    ],
)
def test_every_form_of_checkpoint_gives_equal_logits(tmp_path, save):
    save(tmp_path / "model.pt")
    assert torch.equal(
        fp.load_model(SPEC, weights=tmp_path / "model.pt")(toys.images()), trained()(toys.images())
    )


def cut_off(save):
    def write(path):
        save(prefixed(""), path)
        path.write_bytes(path.read_bytes()[:900])

    return write


@pytest.mark.parametrize(
    ("save", "hint"),
    [
        (lambda path: path.write_text("<!DOCTYPE html><html>"), "web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_text(""), "cut off"),
        (cut_off(torch.save), "cut off"),
        (cut_off(save_file), "cut off"),
        (lambda path: torch.save(trained(), path), "state_dict"),
        (lambda path: torch.save({"epoch": 1}, path), "no weights"),
        (lambda path: torch.save({"a": prefixed(""), "b": prefixed("")}, path), "several sets"),
        (lambda path: torch.save(dict(list(prefixed("").items())[1:]), path), "lacks '0.weight'"),
        (lambda path: torch.save(prefixed("") | {"head": torch.zeros(1)}, path), "extra 'head'"),
        (lambda path: torch.save(toys.convnet(classes=5).state_dict(), path), "another shape"),
    ],
)
def test_a_bad_checkpoint_gets_one_line_that_names_it(tmp_path, save, hint):
    save(tmp_path / "model.pt")
    with pytest.raises(fp.InputError, match=f"model.pt.*{hint}") as caught:
        fp.load_model(SPEC, weights=tmp_path / "model.pt")
    assert "\n" not in str(caught.value)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": prefixed(""), "extra": MakesAFolder()}, tmp_path / "model.pt")
    with pytest.raises(fp.InputError):
        fp.load_model(SPEC, weights=tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_file_may_import_its_neighbours_and_standardisation_goes_inside(tmp_path):
    (tmp_path / "neighbour_of_net.py").write_text("from tests.toys import convnet")
    (tmp_path / "net.py").write_text("import torch\nfrom neighbour_of_net import convnet\ntorch.rand(1)")
    state = torch.get_rng_state()
    model = fp.load_model(f"{tmp_path}/net.py:convnet", mean=[0.1, 0.2, 0.3], std=0.5)
    assert torch.equal(state, torch.get_rng_state()) and model.preprocessing.channels == 3
    shifted = toys.images() - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)
    assert torch.equal(model(toys.images()), toys.convnet()(shifted / 0.5))


@pytest.mark.parametrize(
    ("spec", "more", "hint"),
    [
        ("resnet50", {}, "timm:NAME"),
        ("timm:no_such_net", {}, "no_such_net"),
        ("torchvision:fcn_resnet50", {}, "no classifier"),
        ("nowhere.py:net", {}, "does not exist"),
        ("no_such_module:net", {}, "cannot be imported"),
        ("sys:exit", {}, "SystemExit"),
        ("tests.toys:net", {}, "no function"),
        ("tests.toys:predictions", {}, "needs the arguments model, images.*def build"),
        ("tests.toys:images", {}, "must return a model"),
        (SPEC, {"weights": "nowhere.pt"}, "does not exist"),
        (SPEC, {"std": 0}, "above 0"),
        (SPEC, {"mean": [123.7, 116.3, 103.5]}, "255"),
        (SPEC, {"mean": [0, 0], "std": [1, 1, 1]}, "channels"),
    ],
)
def test_a_bad_model_names_the_cause(spec, more, hint):
    with pytest.raises(fp.InputError, match=hint):
        fp.load_model(spec, **more)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 410, 3), dtype=np.uint8)).save(
        tmp_path / "p.png"
    )
    return tmp_path / "p.png"


@pytest.mark.slow
@pytest.mark.parametrize("classes", [1000, 7])
@pytest.mark.parametrize("zoo", ["timm", "torchvision"])
def test_a_named_model_gives_the_logits_of_its_own_librarys_pipeline(tmp_path, photo, zoo, classes):
    if zoo == "timm":
        name, network = "resnet10t", timm.create_model("resnet10t", num_classes=classes).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    else:
        name, network = "squeezenet1_1", torchvision.models.squeezenet1_1(num_classes=classes).eval()
        transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    torch.save(network.state_dict(), tmp_path / "w.pt")
    model = fp.load_model(f"{zoo}:{name}", weights=tmp_path / "w.pt")
    assert torch.allclose(
        model(fp.load_data(photo, model)[0][0][None]), network(transform(Image.open(photo))[None]), atol=1e-6
    )
    assert model.classes is None if classes == 7 else model.classes[1].startswith("goldfish")


def test_torchvisions_published_weights_come_from_its_cache(tmp_path, monkeypatch):
    network = torchvision.models.squeezenet1_1().eval()
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    name = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    torch.save(network.state_dict(), tmp_path / "hub/checkpoints" / name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("it tried to download")
    )
    model = fp.load_model("torchvision:squeezenet1_1.imagenet1k_v1")
    assert torch.equal(model.network.features[0].weight, network.features[0].weight)
