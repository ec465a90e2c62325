"""Training on two CPU processes under `accelerate launch`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fewpixels as fp
from fewpixels.core.files import hash_of
from tests import radar

pytestmark = pytest.mark.slow

# torch's store listens on every interface and looks names up, so the processes get only a loopback.
CUT_OFF = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# Some batches have 7 images, so that the two shares differ.
CLASSIFIER = (
    f"train classifier {__name__}:plain data.npz --epochs 3 --batch-size 6 --augment none --device cpu"
)


def plain():
    """With no batch norm or dropout, a shared batch must give the gradient of the whole."""
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.Tanh(), nn.Linear(8, 2))


def job():
    """What each process runs."""
    from fewpixels.cli import app
    from fewpixels.training.generator import train as generators

    for _ in range(2):
        app([*CLASSIFIER.split(), "--out", "two.safetensors", "--json"], standalone_mode=False)
    data = fp.load_data("data.npz")
    model = fp.train_classifier(
        "chip", data, "chip.safetensors", epochs=5, batch_size=8, device="cpu", augment="none"
    )
    fp.train_certified(data, 2, "certified.safetensors", epochs=2, batch_size=8, device="cpu")
    fit = generators.fit

    def fit_and_tell(task, *arguments):
        record = fit(task, *arguments)
        with open(f"state-{os.environ['RANK']}", "w") as file:  # noqa: PTH123
            file.write(hash_of(task.state_dict().values()))
        return record

    generators.fit = fit_and_tell
    fp.train_generator(model, data, fp.Budget(7), out="g.safetensors", epochs=3, allow_low_accuracy=True)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*CUT_OFF, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace of its own")
    folder, (images, labels) = tmp_path_factory.mktemp("distributed"), radar.bars(63)
    np.savez(folder / "data.npz", images=images, labels=labels)
    (folder / "job.py").write_text(f"from {__name__} import job\njob()")
    launch = "--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 job.py"
    local = {"GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(folder)}
    done = subprocess.run(
        [*CUT_OFF, sys.executable, "-m", "accelerate.commands.launch", *launch.split()],
        cwd=folder,
        env=os.environ | local | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return folder, done


def test_two_processes_learn_what_one_does(launched, monkeypatch):
    from fewpixels.cli import app

    monkeypatch.chdir(launched[0])
    app([*CLASSIFIER.split(), "--out", "one.safetensors"], standalone_mode=False)
    one, two = load_file("one.safetensors"), load_file("two.safetensors")
    assert all(torch.allclose(one[name], two[name], atol=1e-5) for name in one)


def test_only_the_main_process_prints_and_a_finished_training_is_not_repeated(launched):
    printed = launched[1].stdout
    record = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]
    assert record["processes"] == 2 and printed.count('"kept_epoch"') == 2
    assert launched[1].stderr.count("Epoch 3 of 3: held-out accuracy") == 2
    assert not list(launched[0].glob("*.resume")) and not list(launched[0].glob(".*.lock"))


def test_a_generator_and_its_loss_weights_stay_the_same_in_both(launched):
    first, second = (path.read_text() for path in launched[0].glob("state-*"))
    assert first == second and fp.attacks.FSAA(launched[0] / "g.safetensors").record["processes"] == 2
    assert fp.load_model(launched[0] / "chip.safetensors").record["accuracy_by_epoch"][-1] > 0.8


def test_a_certified_model_trains_on_both(launched):
    model = fp.load_model(launched[0] / "certified.safetensors")
    assert model.record["processes"] == 2 and model.network.views.largest_radius >= 2
