"""Models and preprocessing from other libraries, against those libraries' own results."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from maite.protocols import image_classification as maite
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import fewpixels as fp
from tests import toys

pytestmark = pytest.mark.filterwarnings("ignore")
CLEAN, LINEAR = toys.images(12), toys.linear()
LABELS, BUDGET = toys.predictions(LINEAR, CLEAN), fp.Budget(1)
POSSIBLE = toys.breakable(LINEAR, CLEAN, LABELS, BUDGET)
SIZES = (70, 91), (93, 50), (64, 64), (20, 33), (48, 101)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, size in enumerate(SIZES):
        pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def opened(folder):
    return [Image.open(file) for file in sorted(folder.iterdir())]


def stacked(data):
    return torch.stack([image for image, _ in data])


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("fraction", [0.875, 1.0, 1.15])
def test_timms_crop_modes(photos, tmp_path, monkeypatch, mode, fraction):
    create = timm.create_model
    overlay = {"crop_mode": mode, "crop_pct": fraction, "input_size": (3, 32, 32), "mean": (0.2, 0.4, 0.6)}
    network = create("test_resnet", pretrained_cfg_overlay=overlay)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(network.pretrained_cfg))
    model = fp.load_model("timm:test_resnet")
    ours = (stacked(fp.load_data(photos, model)) - model.mean) / model.std
    assert torch.allclose(ours, torch.stack([transform(each) for each in opened(photos)]), atol=1e-5)


def saved_classifier(folder, processor, kind=None):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, id2label={0: "ant", 1: "bee", 2: "cow"})
    (network := (kind or transformers.ResNetForImageClassification)(config).eval()).save_pretrained(folder)
    processor.save_pretrained(folder)
    return network


SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "ViT": {"size": SQUARE, "image_mean": [0.2, 0.4, 0.6], "image_std": [0.3, 0.2, 0.1]},
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.875},
    "Bit": {"size": {"shortest_edge": 37}, "crop_size": SQUARE},
    "DeiT": {"size": {"height": 37, "width": 37}, "crop_size": SQUARE},
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE, "resample": 2, "rescale_offset": True, "rescale_factor": 1 / 127.5},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROCESSORS)
def test_a_saved_folder_gives_its_processors_own_logits(photos, tmp_path, name):
    processor = getattr(transformers, f"{name}ImageProcessor")(**PROCESSORS[name])
    network = saved_classifier(tmp_path / "saved", processor)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "saved")
    wanted = network(**processor(opened(photos), return_tensors="pt")).logits
    model = fp.load_model(tmp_path / "saved")
    assert torch.allclose(model(stacked(fp.load_data(photos, model))).logits, wanted, atol=1e-4)
    assert model.classes == ["ant", "bee", "cow"] and model.source.spec == f"hf:{tmp_path / 'saved'}"


@pytest.mark.slow
def test_such_a_model_is_evaluated_verified_and_hardened(photos, tmp_path, monkeypatch):
    saved_classifier(tmp_path / "saved", transformers.ViTImageProcessor(size=SQUARE))
    monkeypatch.chdir(tmp_path)
    model = fp.load_model("hf:saved")
    monkeypatch.chdir(photos)
    run = fp.evaluate(model, fp.load_data(photos, model), fp.Budget(200), tmp_path / "run", passes=30)
    assert "missing-gradients" not in toys.codes(run.figures) and fp.verify(run).ok
    data, options = (toys.images(12, (3, 32, 32)), LABELS), {"report_images": 0, "allow_low_accuracy": True}
    hardened = fp.harden(model, data, BUDGET, tmp_path / "hard", epochs=1, method="noise", **options).model
    again = fp.load_model(tmp_path / "saved", weights=tmp_path / "hard")
    assert (
        torch.equal(again(data[0]).logits, hardened(data[0]).logits)
        and again.preprocessing == model.preprocessing
    )


def test_a_backbone_with_no_trained_head_is_refused(tmp_path):
    saved_classifier(tmp_path, transformers.ViTImageProcessor(), transformers.ResNetModel)
    with pytest.raises(fp.InputError, match="not a trained classifier"):
        fp.load_model(tmp_path)


def test_another_folder_is_not_called_missing(tmp_path):
    with pytest.raises(fp.InputError, match="is a folder"):
        fp.load_model(tmp_path)


def finds_all(model, images=CLEAN, labels=LABELS):
    result = fp.attack(model, images, labels, BUDGET, "vertex", passes=60)
    return toys.faults(result) <= {"probabilities"} and torch.equal(result.success, POSSIBLE)


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_clips_scores_are_those_for_each_image(kind):
    assert finds_all(lambda x: kind(logits_per_text=LINEAR(x).T, logits_per_image=LINEAR(x)))


def test_weights_made_in_inference_mode_still_give_gradients():
    with torch.inference_mode():
        model = toys.linear()
        weight, bias = (each.clone() for each in model.parameters())
    assert finds_all(model) and finds_all(lambda x: x.flatten(1) @ weight.T + bias)


class MaiteModel:
    def __init__(self):
        self.metadata = {"id": "linear"}

    def __call__(self, batch):
        return list(LINEAR(torch.stack(batch)))


class MaiteData:
    def __init__(self):
        self.metadata = {"id": "noise"}

    def __len__(self):
        return len(CLEAN)

    def __getitem__(self, index):
        return CLEAN[index].numpy(), np.eye(3)[LABELS[index]], {"id": index}


@pytest.mark.slow
def test_maites_protocols(tmp_path):
    model, data = MaiteModel(), MaiteData()
    assert isinstance(model, maite.Model) and isinstance(data, maite.Dataset)
    # With as many images as classes, one image's scores could pass for a score for each image.
    summary = fp.evaluate(model, data, BUDGET, tmp_path, passes=200, shard_size=3).summary
    assert (summary["clean_correct"], summary["results"][-1]["fooled"]) == (12, POSSIBLE.sum())
    assert finds_all(model)


def graph(path, shape, before=(), after=(), gain=1.0, outputs=None, **metadata):
    """The linear model in ONNX, from x to y, with other nodes before and after."""
    weight, bias = (each.detach().numpy() for each in LINEAR.parameters())
    constants = {"w": np.float32(gain) * weight.T, "b": bias, "last": np.array(-1), "axes": np.array([1])}
    nodes = [
        *before,
        helper.make_node("Flatten", [before[-1].output[0] if before else "x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w", "b"], ["y"]),
        *after,
    ]
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    outputs = outputs or [helper.make_tensor_value_info("y", TensorProto.FLOAT, [shape[0], 3])]
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "", [given], outputs, tensors), opset_imports=opsets, ir_version=9
    )
    helper.set_model_props(model, {f"Image.{key}": value for key, value in metadata.items()})
    onnx.save(model, path / "model.onnx")
    return fp.load_model(path / "model.onnx")


def as_file(path, images):
    np.savez(path / "data.npz", images=(images * 255).round().byte().numpy(), labels=LABELS)
    return path / "data.npz"


def scores(model, data):
    return model(stacked(data))[0]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [[1, 192, 1], ["n", 1, 192], ["n", 1, 1, 192], [1, 192, 1, 1]])
def test_a_flat_input_with_unit_axes_gets_the_images_as_they_are(tmp_path, shape):
    model = graph(tmp_path, shape)
    assert torch.equal(stacked(fp.load_data(as_file(tmp_path, CLEAN), model)), CLEAN) and finds_all(model)


@pytest.mark.parametrize(
    ("declared", "fed"),
    [
        ("NominalRange_0_255", 255 * CLEAN),
        ("normalized_1_1", 2 * CLEAN - 1),
        ("NominalRange_16_235", 16 + 219 * CLEAN),
        ("Normalized_0_1", CLEAN),
    ],
)
def test_a_declared_pixel_range_is_given(tmp_path, declared, fed):
    model = graph(tmp_path, ["n", 3, 8, 8], NominalPixelRange=declared)
    assert torch.allclose(model(CLEAN)[0], LINEAR(fed), atol=1e-2)


@pytest.mark.slow
def test_a_model_that_declares_bgr_gets_it_and_its_examples_are_exported_in_rgb(tmp_path):
    model = graph(tmp_path, ["n", 3, 8, 8], BitmapPixelFormat="Bgr8")
    file = as_file(tmp_path, CLEAN.flip(1))
    for channels in (None, 3, "BGR"):
        assert torch.equal(stacked(fp.load_data(file, model, channels=channels)), CLEAN)
    assert torch.equal(stacked(fp.load_data(file, model, channels="rgb")), CLEAN.flip(1))
    run = fp.evaluate(model, fp.load_data(file, model), BUDGET, tmp_path / "run", passes=200)
    assert fp.verify(run).ok and fp.export(run, tmp_path / "out") == POSSIBLE.sum()
    exported = stacked(fp.load_data(tmp_path / "out"))
    assert ((exported != CLEAN.flip(1)[POSSIBLE]).any(1).sum((1, 2)) == 1).all()
    assert "takes-bgr" in toys.codes(fp.attack(model, CLEAN, None, BUDGET, passes=3)) - toys.codes(
        run.figures
    )


def test_a_gather_at_a_negative_index_keeps_its_gradient(tmp_path):
    steps = [
        helper.make_node("Unsqueeze", ["x", "axes"], ["one"]),
        helper.make_node("Neg", ["one"], ["other"]),
        helper.make_node("Concat", ["other", "one"], ["both"], axis=1),
        helper.make_node("Gather", ["both", "last"], ["picked"], axis=-4),
    ]
    assert finds_all(graph(tmp_path, ["n", 3, 8, 8], steps))


def test_scikit_learns_zip_map_gives_scores_and_class_names(tmp_path):
    steps = [
        helper.make_node("Softmax", ["y"], ["p"]),
        helper.make_node("ArgMax", ["p"], ["label"], axis=1),
        helper.make_node("ZipMap", ["p"], ["map"], domain="ai.onnx.ml", classlabels_strings=["b", "c", "a"]),
    ]
    entries = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.INT64, None),
        helper.make_value_info("map", helper.make_sequence_type_proto(entries)),
    ]
    model = graph(tmp_path, ["n", 192], after=steps, outputs=outputs)
    assert model.classes == ["b", "c", "a"] and finds_all(model)


def test_a_converter_that_fails_prints_nothing(tmp_path, monkeypatch, capfd):
    failing = torch.fx.symbolic_trace(lambda images: images.flatten(1)[:, 999])
    monkeypatch.setattr("onnx2fx.convert", lambda _: SimpleNamespace(forward=failing))
    result = fp.attack(graph(tmp_path, ["n", 3, 8, 8]), CLEAN, LABELS, BUDGET, passes=3)
    assert "not-converted" in toys.codes(result) and "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["traced.pt", "exported.pt2"])
def test_a_file_that_was_saved_on_a_gpu_loads(name):
    """They hold `test_devices.Naming`, saved by torch 2.11 on CUDA, less the paths of its source."""
    model = fp.load_model(Path(__file__).parent / "saved-on-cuda" / name, trust=True)
    assert torch.allclose(model(CLEAN), toys.convnet()(CLEAN), atol=1e-4) and model.preprocessing.size == (
        8,
        8,
    )
