"""ONNX, TorchScript and torch.export files, against the Python model that each was made from."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn

import fewpixels as fp
from fewpixels.classifier.health import probe_loss
from fewpixels.classifier.optimise.recipes import optimise, recipes_for
from fewpixels.classifier.outputs import scores_in
from fewpixels.classifier.prepared import prepare
from tests import radar, toys

pytestmark = pytest.mark.filterwarnings("ignore")
CLEAN = toys.images(13)


class Fixed(nn.Module):
    """It works for one batch size only."""

    def __init__(self, count: int):
        super().__init__()
        self.count, self.body, self.head = count, toys.convnet()[:5], toys.convnet()[6:]
        self.eval()

    def forward(self, images):
        return self.head(self.body(images).reshape(self.count, -1))


class Last(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = toys.convnet()
        self.eval()

    def forward(self, images):
        return self.model(images.permute(0, 3, 1, 2))


def to_onnx(model, example, path, free=False, **options):
    axes = {"x": {0: "n"}} if free else None
    torch.onnx.export(model, (example,), path, dynamo=False, input_names=["x"], dynamic_axes=axes, **options)


def to_pt2(model, example, path, batch=None):
    program = torch.export.export(model, (example,), dynamic_shapes=batch and ({0: batch},))
    with path.open("wb") as file:
        torch.export.save(program, file)


def last(count):
    return CLEAN[:count].permute(0, 2, 3, 1).contiguous()


SAVES = {
    "onnx": lambda path: to_onnx(toys.convnet(), CLEAN[:2], path, free=True),
    "onnx, batch of 1": lambda path: to_onnx(Fixed(1), CLEAN[:1], path),
    "onnx, batch of 5, channels last": lambda path: to_onnx(Last(), last(5), path),
    "onnx, from the new exporter": lambda path: torch.onnx.export(toys.convnet(), (CLEAN[:1],), path),
    "pt2, batch of 4": lambda path: to_pt2(toys.convnet(), CLEAN[:4], path),
    "pt2, 2 to 6, channels last": lambda path: to_pt2(
        Last(), last(3), path, torch.export.Dim("n", min=2, max=6)
    ),
    "traced": lambda path: torch.jit.trace(toys.convnet(), CLEAN[:1]).save(path),
    "traced, batch of 3": lambda path: torch.jit.trace(Fixed(3), CLEAN[:3]).save(path),
    "scripted in training mode": lambda path: torch.jit.script(toys.convnet().train()).save(path),
    "scripted, batch of 8": lambda path: torch.jit.script(Fixed(8)).save(path),
    "frozen, batch of 5": lambda path: torch.jit.freeze(torch.jit.script(Fixed(5))).save(path),
    "frozen, channels last": lambda path: torch.jit.freeze(torch.jit.script(Last())).save(path),
}


def smooth_gradient(model):
    with prepare(model, CLEAN, 0) as prepared:
        optimised = optimise(prepared.health, recipes_for(prepared.health, "auto"))
        return optimised.classifier.gradient(CLEAN, torch.arange(13) % 3, probe_loss, smooth=True)[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAVES)
def test_a_file_is_attacked_as_its_python_model_is(tmp_path, kind):
    SAVES[kind](path := tmp_path / "model.bin")
    model, original = fp.load_model(path, trust="onnx" not in kind), toys.convnet()
    for count in (13, 1):
        assert torch.allclose(scores_in(model(CLEAN[:count]), count), original(CLEAN[:count]), atol=1e-4)
    assert torch.allclose(smooth_gradient(model), smooth_gradient(original), atol=1e-4)
    labels = toys.predictions(original, CLEAN)
    ours, theirs = (fp.attack(each, CLEAN, labels, fp.Budget(2), passes=40) for each in (model, original))
    assert ours.clean_correct.all() and ours.success.sum() > 0 and torch.equal(ours.success, theirs.success)
    assert torch.equal(toys.predictions(original, ours.adversarial), ours.predicted)
    assert "converted" in ours.tuning and toys.codes(ours) == toys.codes(theirs)


@pytest.mark.slow
def test_a_transformer_of_batch_1_is_searched_in_batches(tmp_path):
    from timm.models.vision_transformer import VisionTransformer

    original = VisionTransformer(8, 4, num_classes=4, embed_dim=8, depth=1, num_heads=2).eval()
    to_pt2(original, CLEAN[:1], path := tmp_path / "vit.pt2")
    assert torch.allclose(
        smooth_gradient(fp.load_model(path, trust=True)), smooth_gradient(original), atol=1e-4
    )
    assert (
        "converted" in fp.attack(fp.load_model(path, trust=True), CLEAN, None, fp.Budget(1), passes=3).tuning
    )


class Branching(nn.Module):
    def forward(self, images):
        scores = images.mean((2, 3))
        return scores if bool(images.max() > 0.5) else -scores


def test_a_branch_on_the_image_is_not_built_into_the_copy():
    result = fp.attack(torch.jit.script(Branching()), CLEAN, None, fp.Budget(8), passes=9)
    assert result.tuning == "the original model" and result.success.any()
    assert "script-as-it-is" in toys.codes(result)


def graph(path, nodes, shape=("n", 3, 8, 8), kind=TensorProto.FLOAT, outputs=None, name="x", **constants):
    """`nodes` make "flat"; a linear model follows, which makes "scores"."""
    layer = toys.linear()[1]
    constants |= {"weight": layer.weight.detach().numpy(), "bias": layer.bias.detach().numpy()}
    outputs = outputs or {"scores": TensorProto.FLOAT}
    made = [helper.make_node(op, inputs, [result], **more) for op, inputs, result, more in nodes]
    made.append(helper.make_node("Gemm", ["flat", "weight", "bias"], ["scores"], transB=1))
    made.append(helper.make_node("Softmax", ["scores"], ["probabilities"]))
    made.append(helper.make_node("ArgMax", ["scores"], ["label"], axis=1))
    stored = helper.make_graph(
        made,
        "toy",
        [helper.make_tensor_value_info(name, kind, shape)],
        [helper.make_tensor_value_info(each, outputs[each], None) for each in outputs],
        [numpy_helper.from_array(np.asarray(value), key) for key, value in constants.items()],
    )
    onnx.save(helper.make_model(stored, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


FLATTEN = ("Flatten", ["x"], "flat", {})
GRAPHS = {
    "bytes": {
        "nodes": [
            ("Cast", ["x"], "levels", {"to": TensorProto.FLOAT}),
            ("Div", ["levels", "full"], "unit", {}),
            ("Flatten", ["unit"], "flat", {}),
        ],
        "kind": TensorProto.UINT8,
        "full": np.float32(255),
    },
    "flat": {"nodes": [("Identity", ["x"], "flat", {})], "shape": (1, 192)},
    "no shape": {"nodes": [FLATTEN], "shape": None},
    "label first": {
        "nodes": [FLATTEN],
        "outputs": {"label": TensorProto.INT64, "probabilities": TensorProto.FLOAT},
    },
    "a name like code": {"nodes": [("Flatten", ["x=exit()"], "flat", {})], "name": "x=exit()"},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GRAPHS)
def test_onnx_reaches_the_closed_form(tmp_path, kind):
    model, linear = fp.load_model(graph(tmp_path / "m.onnx", **GRAPHS[kind])), toys.linear()
    labels, budget = toys.predictions(linear, CLEAN), fp.Budget(1)
    result = fp.attack(model, CLEAN, labels, budget, passes=60)
    assert torch.equal(result.success, toys.breakable(linear, CLEAN, labels, budget))
    assert "converted" in result.tuning and toys.faults(result) <= {"probabilities", "quantised"}


def test_onnxruntime_judges_where_the_copy_is_wrong(tmp_path, monkeypatch):
    path = graph(tmp_path / "m.onnx", [FLATTEN])
    monkeypatch.setattr("onnx2fx.convert", lambda stored: toys.linear(seed=1))
    result = fp.attack(fp.load_model(path), CLEAN, None, fp.Budget(3), passes=200)
    assert "not-converted" in toys.codes(result) and "missing-gradients" not in toys.codes(result)
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"x": result.adversarial.numpy()})
    assert result.success.sum() > 6 and scores.argmax(1).tolist() == result.predicted.tolist()


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_model_is_searched_with_gradients(tmp_path, per_channel):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Samples(CalibrationDataReader):
        batches = iter([{"x": toys.images(200).numpy()}])

        def get_next(self):
            return next(self.batches, None)

    to_onnx(toys.convnet()[:7], CLEAN[:2], tmp_path / "float.onnx", free=True)
    quantize_static(
        tmp_path / "float.onnx", path := tmp_path / "int8.onnx", Samples(), per_channel=per_channel
    )
    ours, theirs = smooth_gradient(fp.load_model(path)), smooth_gradient(toys.convnet()[:7])
    assert torch.cosine_similarity(ours.flatten(1), theirs.flatten(1)).min() > 0.99
    result = fp.attack(fp.load_model(path), CLEAN, None, fp.Budget(6), passes=40)
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"x": result.adversarial.numpy()})
    assert "quantised" in toys.codes(result) and scores.argmax(1).tolist() == result.predicted.tolist()


@pytest.mark.parametrize("squash", [nn.Sigmoid(), nn.LogSigmoid(), nn.Identity()])
def test_one_output_changes_class_where_the_python_model_does(tmp_path, squash):
    logit = nn.Sequential(toys.linear(classes=1), nn.Linear(1, 1, bias=False))
    nn.init.constant_(logit[1].weight, 0.3)
    torch.jit.trace(nn.Sequential(logit, squash).eval(), CLEAN[:2]).save(path := tmp_path / "m.pt")
    labels = (logit(CLEAN)[:, 0] > 0).long()
    result = fp.attack(fp.load_model(path, trust=True), CLEAN, labels, fp.Budget(8), passes=20)
    assert result.clean_correct.all() and result.success.all() and "converted" in result.tuning


def test_a_graph_brings_its_size_and_radar_chips_are_cropped_to_it(tmp_path):
    to_onnx(
        toys.Then(toys.linear((1, 6, 9)), before=lambda x: x[..., 0]), torch.rand(1, 6, 9, 1), tmp_path / "m"
    )
    model = fp.load_model(tmp_path / "m")
    Image.new("RGB", (30, 20)).save(tmp_path / "photo.png")
    assert fp.load_data(tmp_path / "photo.png", model)[0][0].shape == (1, 6, 9)
    chip = radar.write_chip(tmp_path / "HB1.000", radar.magnitudes(12, 12))
    assert fp.load_data(chip, model, classes=["T72", "b", "c"]).origin.preprocessing.fit == "crop"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["traced", "pt2, batch of 4", "pickled"])
def test_a_file_that_can_run_code_needs_trust_each_time(tmp_path, kind):
    SAVES.get(kind, lambda path: torch.save(toys.convnet(), path))(path := tmp_path / "model.onnx")
    with pytest.raises(fp.InputError, match=r"can run any code.*--trust"):
        fp.load_model(path)
    run = fp.evaluate(fp.load_model(path, trust=True), CLEAN, fp.Budget(2), tmp_path / "run", passes=9)
    with pytest.raises(fp.InputError, match="--trust"):
        fp.verify(run)
    assert fp.verify(run, trust=True).ok


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoints_code_runs_only_with_trust(tmp_path):
    torch.save({"model": toys.convnet(), "note": Marker(tmp_path / "ran")}, path := tmp_path / "w.pt")
    for arguments in ({"spec": path}, {"spec": "tests.toys:convnet", "weights": path}):
        with pytest.raises(fp.InputError, match="--trust"):
            fp.load_model(**arguments)
    assert not (tmp_path / "ran").exists()
    assert torch.equal(fp.load_model(**arguments, trust=True)(CLEAN), toys.convnet()(CLEAN))


def test_other_weights_beside_the_same_onnx_file_are_noticed(tmp_path):
    stored = onnx.load(path := graph(tmp_path / "m.onnx", [FLATTEN]))
    onnx.save(stored, path, save_as_external_data=True, location="m.data")
    run = fp.evaluate(fp.load_model(path), CLEAN, fp.Budget(2), tmp_path / "run", passes=9)
    assert fp.verify(run).ok and run.manifest.versions["onnxruntime"] == onnxruntime.__version__
    weights = (tmp_path / "m.data").read_bytes()
    (tmp_path / "m.data").write_bytes(bytes([weights[0] ^ 1]) + weights[1:])
    assert "weights" in fp.verify(run).mismatches[0]


def cut_off(kind):
    def write(path):
        SAVES[kind](path)
        path.write_bytes(path.read_bytes()[:700])

    return write


def weights_elsewhere(path):
    stored = onnx.load(graph(path, [FLATTEN]))
    onnx.save(stored, path, save_as_external_data=True, location="m.data")
    path.write_bytes(path.read_bytes().replace(b"m.data", b"../m.d"))
    (path.parent / "m.data").rename(path.parent.parent / "m.d")


@pytest.mark.parametrize(
    ("save", "hint"),
    [
        (cut_off("onnx"), "cannot be loaded as ONNX"),
        (cut_off("traced"), "cut off"),
        (weights_elsewhere, "cannot be loaded as ONNX"),
        (lambda path: to_pt2(toys.convnet().train(), CLEAN, path), "training mode"),
        (lambda path: torch.jit.trace(toys.convnet().train(), CLEAN).save(path), "training mode"),
        (
            lambda path: torch.jit.trace(nn.Bilinear(2, 2, 2), (CLEAN[0, 0, :, :2],) * 2).save(path),
            "2 inputs",
        ),
        (lambda path: graph(path, [FLATTEN], outputs={"label": TensorProto.INT64}), "no float scores"),
        (lambda path: graph(path, [FLATTEN], shape=("n", 3, 2, 4, 8)), "not a batch of"),
        (lambda path: graph(path, [FLATTEN], shape=(10**9, 3, 8, 8)), "limits"),
        (lambda path: torch.save(toys.convnet().state_dict(), path), "--weights"),
    ],
)
def test_a_file_that_cannot_serve_is_named_with_the_cause(tmp_path, save, hint):
    (tmp_path / "in").mkdir()
    save(path := tmp_path / "in/model.pt")
    with pytest.raises(fp.InputError, match=f"model.pt.*{hint}"):
        fp.load_model(path, trust=True)


@pytest.mark.slow
def test_onnxruntime_is_told_to_send_nothing_before_it_is_imported(tmp_path):
    """With a fake of it, so that a failure here sends nothing either."""
    (tmp_path / "onnxruntime.py").write_text(
        "import os; print(os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True); os._exit(0)"
    )
    code = f"import fewpixels as fp; fp.load_model({str(graph(tmp_path / 'm.onnx', [FLATTEN]))!r})"
    plain = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    shown = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=plain, capture_output=True, text=True
    )
    assert shown.stdout == "1\n"


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["auto", "off"])
def test_a_softmax_is_read_in_a_batch_that_is_padded_or_split(tmp_path, tuning):
    original = nn.Sequential(toys.convnet(), nn.Softmax(1)).eval()
    to_pt2(original, CLEAN[:4], path := tmp_path / "m.pt2")
    models = fp.load_model(path, trust=True), original
    ours, theirs = (fp.attack(each, CLEAN, None, fp.Budget(2), passes=40, tuning=tuning) for each in models)
    assert ours.success.any() and torch.equal(ours.success, theirs.success)


def test_a_sigmoid_for_each_class_keeps_its_converted_copy(tmp_path):
    original = nn.Sequential(toys.convnet(), nn.Sigmoid()).eval()
    to_onnx(original, CLEAN[:1], path := tmp_path / "m.onnx")
    assert torch.allclose(smooth_gradient(fp.load_model(path)), smooth_gradient(original), atol=1e-4)


def test_a_quantisers_range_stays_in_the_copy(tmp_path):
    nodes = [
        ("QuantizeLinear", ["x", "step", "zero"], "q", {}),
        ("DequantizeLinear", ["q", "step", "zero"], "d", {}),
    ]
    path = graph(
        tmp_path / "m.onnx",
        [*nodes, ("Flatten", ["d"], "flat", {})],
        step=np.float32(0.002),
        zero=np.uint8(0),
    )
    gradient = smooth_gradient(fp.load_model(path))
    assert gradient[CLEAN < 0.5].any() and not gradient[CLEAN > 0.52].any()


def test_a_frozen_double_and_a_network_within_a_checkpoint_load_quietly(tmp_path, capfd):
    torch.jit.freeze(torch.jit.script(toys.convnet().double())).save(tmp_path / "a.pt")
    torch.save({"epoch": 3, "loss": nn.CrossEntropyLoss(), "model": toys.convnet()}, tmp_path / "b.pt")
    for name in ("a.pt", "b.pt"):
        assert torch.allclose(
            fp.load_model(tmp_path / name, trust=True)(CLEAN).float(), toys.convnet()(CLEAN), atol=1e-4
        )
    assert not capfd.readouterr().err


class OneAtATime(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = toys.linear()[1]
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, images):
        return self.layer((images - self.mean.view(3, 1, 1)).view(1, -1))


def test_a_reshape_of_something_else_is_not_taken_for_a_scripted_models_batch(tmp_path):
    torch.jit.script(OneAtATime().eval()).save(tmp_path / "model.pt")
    scores = fp.load_model(tmp_path / "model.pt", trust=True)(toys.images(4))
    assert torch.allclose(scores, toys.linear()(toys.images(4)), atol=1e-5)
