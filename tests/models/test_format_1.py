"""Model files of format 1 must open for good. Never change the cards and figures of release 0.2.0 here.

Weights follow a formula of their names, so that no checkpoint has to be stored.
"""

import hashlib
import json
import math
import zlib

import pytest
import torch
from safetensors.torch import save_file

import fewpixels as fp
from fewpixels.models.architectures import build
from fewpixels.models.generators import build_generator

STEPS = {
    "size": [96, 96],
    "fit": "crop",
    "channels": 1,
    "crop_fraction": 1.0,
    "interpolation": "bilinear",
    "scale": "peak",
}
CARD = {
    "format": 1,
    "shape": [1, 96, 96],
    "outputs": 2,
    "classes": ["a", "b"],
    "preprocessing": STEPS,
    "training": {},
}
IMAGE = torch.arange(96 * 96).double().square().sin().abs().float().view(1, 1, 96, 96) / 2


def write(path, network, **card):
    state = {}
    for name, tensor in sorted(network.state_dict().items()):
        wave = (
            (torch.arange(tensor.numel()).double().square() + zlib.crc32(name.encode()))
            .sin()
            .view(tensor.shape)
        )
        positive = tensor.ndim == 1 and name.endswith(("running_var", "weight"))
        spread = 2 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.1
        state[name] = (positive + spread * wave).to(tensor.dtype)
    text = json.dumps(CARD | card)
    digest = hashlib.sha256(f"torch.uint8({len(text)},){text}".encode())
    for tensor in state.values():
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode() + tensor.numpy().tobytes())
    save_file(state, path, {"fewpixels": text, "sha256": digest.hexdigest()})
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "logits"), [("chip", [1.2059, 0.43564]), ("vgg16-cifar", [-4.4705, -1.1868])]
)
def test_a_classifier_gives_the_same_logits(tmp_path, name, logits):
    settings = {"mean": [0.25], "std": [0.5]}
    network = build(name, (1, 96, 96), 2)
    model = fp.load_model(
        write(tmp_path / "a", network, kind="classifier", architecture=name, settings=settings)
    )
    assert (model.classes, model.preprocessing) == (
        ["a", "b"],
        fp.Preprocessing((96, 96), "crop", 1, scale="peak"),
    )
    assert model(IMAGE)[0].tolist() == pytest.approx(logits, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("compact", {857: 0.5, 7761: 0.5}),
        ("paper", {1589: 0.5, 2571: -0.0118}),
        ("fixed", {0: 0.3598, 9201: 0.3586}),
    ],
)
def test_a_generator_makes_the_same_changes(tmp_path, name, changes):
    settings = {"budget": {"k": 2, "eps": 0.5, "unit": "pixel"}, "threshold": 0.5}
    network = build_generator(name, (1, 96, 96), 2, fp.Budget(2))
    generator = fp.attacks.FSAA(
        write(tmp_path / "a", network, kind="generator", architecture=name, settings=settings)
    )
    moves = (generator.perturb(IMAGE) - IMAGE).flatten()
    assert {place: float(moves[place]) for place in moves.nonzero().flatten().tolist()} == pytest.approx(
        changes, abs=1e-3
    )


def test_format_2_adds_the_method_of_a_generator(tmp_path):
    """From release 0.4.0. A fixed pattern, so the two largest amplitudes follow from the weights' formula."""
    settings = {"budget": {"k": 2, "eps": 0.5, "unit": "pixel"}, "threshold": 0.5, "method": "tsaa-he"}
    network = build_generator("fixed", (1, 96, 96), 2, fp.Budget(2))
    card = {"format": 2, "kind": "generator", "architecture": "fixed", "settings": settings}
    generator = fp.attacks.load_generator(write(tmp_path / "a", network, **card))
    moves = generator.perturb(IMAGE) - IMAGE
    assert isinstance(generator, fp.attacks.TSAAHe) and moves.count_nonzero() == 2
    assert moves[moves != 0].tolist() == pytest.approx([0.5 * math.tanh(0.7 + 3 * 2 / 96)] * 2, abs=1e-4)
