"""What differs on a GPU, a Mac or Windows, tried on a CPU."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fewpixels as fp
from fewpixels.classifier.batch_sizes import chunk_size
from fewpixels.classifier.precision import Switches, true_float32
from fewpixels.classifier.prepared import prepare
from fewpixels.core.files import read_tensors, write_tensors
from fewpixels.runs.executors import local
from fewpixels.runs.executors.placement import placement_for
from tests import jobs, pretend, toys

CLEAN, LINEAR, BUDGET = toys.images(12), toys.linear(classes=2), fp.Budget(1)
POSSIBLE = toys.breakable(LINEAR, CLEAN, toys.predictions(LINEAR, CLEAN), BUDGET)
WEIGHT, BIAS = (each.detach() for each in LINEAR.parameters())


def with_plain_attribute():
    model = toys.Then(toys.linear(classes=2))
    model.gain = torch.ones(3, 1, 1)
    model.before = lambda images: images * model.gain
    return model


def device_for(model, device="auto"):
    with prepare(model, CLEAN, 0, device) as prepared:
        return prepared.device.type


@pytest.mark.slow
def test_a_search_keeps_to_the_rules_of_an_accelerator():
    with pretend.accelerator():
        assert device_for(LINEAR) == "meta"
        result = fp.attack(LINEAR, CLEAN, None, BUDGET, passes=70, device="auto")
    assert POSSIBLE.any() and torch.equal(result.success, POSSIBLE)


@pytest.mark.slow
@pytest.mark.parametrize("method", toys.SEARCHES)
def test_every_method_finds_examples_on_an_accelerator(method):
    # Sigma-zero takes more steps than these to come down to a k.
    budget = fp.Budget(None if method == "sigma-zero" else 8)
    passes = 30 if method == "sparse-autoattack" else 9
    with pretend.accelerator():
        assert fp.attack(LINEAR, CLEAN, None, budget, method, passes=passes, device="auto").success.any()


def test_an_accelerator_meets_few_batch_sizes():
    sizes, clean = set(), toys.images(70)
    model = toys.Then(toys.linear(), before=lambda images: sizes.add(len(images)) or images)
    with pretend.accelerator(), prepare(model, clean, 0, "auto") as prepared:
        for count in range(1, 71):
            scores = prepared.health.classifier.scores(clean[:count].to(prepared.device)).cpu()
            assert torch.allclose(scores, toys.linear()(clean[:count]), atol=1e-5)
    assert sizes == {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96}


@pytest.mark.parametrize(
    "model",
    [
        lambda images: images.flatten(1) @ WEIGHT.T + BIAS,
        lambda images: images.flatten(1).numpy() @ WEIGHT.T.numpy() + BIAS.numpy(),
        with_plain_attribute(),
    ],
    ids=["closure", "NumPy", "plain attribute"],
)
def test_auto_takes_the_cpu_for_a_model_that_cannot_move(model, caplog):
    with pretend.accelerator():
        assert device_for(model) == "cpu" and "Working on the CPU" in caplog.text
        with pytest.raises(fp.InputError, match="on meta"):
            device_for(model, "meta")


def test_a_missing_operator_is_not_taken_for_missing_gradients():
    model = nn.Sequential(nn.Tanh(), LINEAR)
    with pretend.accelerator(lacking={"tanh_backward"}):
        assert device_for(model) == "cpu"
        with pytest.raises(fp.InputError, match="operator that meta lacks"):
            device_for(model, "meta")


def test_a_graph_that_stays_on_the_cpu_gets_the_cpus_chunks(tmp_path):
    torch.jit.trace(LINEAR, CLEAN).save(tmp_path / "traced.pt")
    model = fp.load_model(tmp_path / "traced.pt", trust=True)
    with pretend.accelerator(), prepare(model, CLEAN, 0, "auto") as prepared:
        assert prepared.device.type == "meta"
        assert prepared.health.classifier.chunks.size == chunk_size(192, torch.device("cpu"))


@pytest.mark.parametrize(
    ("workers", "given", "chosen"), [(8, None, "auto"), (8, "cpu", "cpu"), (1, None, None)]
)
def test_workers_take_the_gpus_unless_told_otherwise(workers, given, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with placement_for(workers, None, None, given) as placement:
        assert placement.driver_device == chosen


SWITCHES = {
    "none": lambda: None,
    "matmul": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "convolutions off": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    "older": lambda: torch.set_float32_matmul_precision("medium"),
}


def precisions():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)]


@pytest.fixture(params=SWITCHES)
def _switched(request):
    before = Switches.current()
    SWITCHES[request.param]()
    yield
    before.apply()


@pytest.mark.usefixtures("_switched")
def test_checks_and_verdicts_are_in_full_float32_and_the_switches_come_back():
    before, seen = precisions(), set()

    def model(images):
        seen.update(precisions())
        return LINEAR(images)

    with prepare(model, CLEAN, 0) as prepared:
        prepared.fingerprint()
        prepared.judge.predict(CLEAN)
    assert "tf32" not in seen and precisions() == before
    with true_float32(), torch.backends.cudnn.flags(enabled=False):
        assert torch.get_float32_matmul_precision() == "highest"
    assert precisions() == before


def test_a_switch_that_was_inherited_stays_so():
    torch.backends.fp32_precision = "tf32"
    try:
        fp.attack(LINEAR, CLEAN, None, BUDGET, passes=3)
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_stored_tensors_leave_no_file_mapped(tmp_path):
    write_tensors(tmp_path / "kept.bin", {"a": CLEAN}, "notes", "none")
    tensors, _ = read_tensors(tmp_path / "kept.bin")
    assert torch.equal(tensors["a"], CLEAN) and "kept.bin" not in Path("/proc/self/maps").read_text()


@pytest.mark.slow
def test_a_pipe_that_closes_as_on_windows_only_costs_a_worker(tmp_path, monkeypatch):
    ask, failures = local._Child._ask, [OSError(errno.EINVAL, "Invalid argument")]

    def failing_once(child, *arguments):
        if failures:
            raise failures.pop()
        return ask(child, *arguments)

    monkeypatch.setattr(local._Child, "_ask", failing_once)
    assert jobs.evaluate(tmp_path, workers=2, shard_size=12).summary["complete"] and not failures


@pytest.mark.slow
def test_without_torchs_private_names_the_result_is_the_same(tmp_path):
    torch.jit.trace(LINEAR, CLEAN).save(tmp_path / "traced.pt")
    code = f"""
import sys, torch, fewpixels as fp
from tests import toys
del torch.cpu._is_avx512_bf16_supported
sys.modules["fewpixels.classifier.graphs.retrace"] = None
for model in toys.linear(classes=2), fp.load_model({str(tmp_path / "traced.pt")!r}, trust=True):
    print(int(fp.attack(model, toys.images(12), None, fp.Budget(1), passes=200).success.sum()))
"""
    shown = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2])
    assert POSSIBLE.any() and shown.split() == [str(int(POSSIBLE.sum()))] * 2
