import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.core.errors import WorkerDiedError
from fewpixels.runs.executors.placement import placement_for
from fewpixels.runs.executors.worker_spec import RemoteWorker, worker_spec_for
from fewpixels.runs.shard_input import ShardInput
from tests import jobs, toys


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return jobs.evaluate(tmp_path_factory.mktemp("undisturbed"))


@pytest.mark.slow
def test_two_workers_give_the_result_of_one_though_one_is_killed(tmp_path, undisturbed, capsys, monkeypatch):
    shown = []
    monkeypatch.setattr(
        "fewpixels.core.progress.Bars.add", lambda _, name, *__: shown.append(name) or shown.append
    )
    jobs.assert_same(jobs.evaluate(tmp_path / "run", jobs.ordering(tmp_path, "die"), workers=2), undisturbed)
    assert "killed by SIGKILL during shard 3" in capsys.readouterr().err
    # Two workers and the one that took over, each once.
    assert len(list(tmp_path.glob("loaded-by-*"))) == 3
    assert [name for name in shown if isinstance(name, str)] == ["Reading images", "Attacking"]
    assert shown[-1] == 12
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert not any("executors.child" in command for command in commands)


@pytest.mark.slow
def test_a_worker_that_keeps_dying_stops_only_its_shard(tmp_path, undisturbed, monkeypatch):
    monkeypatch.setattr("fewpixels.runs.executors.local.RETRIES", 0)
    with pytest.raises(WorkerDiedError, match=r"SIGKILL during shard 3.*memory"):
        jobs.evaluate(tmp_path / "run", jobs.ordering(tmp_path, "die"), workers=2)
    assert fp.open_run(tmp_path / "run").finished_shards() == [0, 1, 2, 4, 5]
    jobs.assert_same(jobs.evaluate(tmp_path / "run"), undisturbed)


NET = """
import os, time
from pathlib import Path
import torch
from torch import nn
from torch.utils.data import DataLoader
from helper import build

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build()

    def forward(self, images):
        print("a model that talks")
        if not Path(f"forked-{os.getpid()}").exists():
            Path(f"forked-{os.getpid()}").touch()
            list(DataLoader([1], num_workers=1, generator=torch.Generator()))
        if Path("slow").exists() and list(Path("run").glob("shards/0*")):
            Path("waiting").touch()
            time.sleep(60)
        return self.inner(images)
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_driver(tmp_path, monkeypatch, stop):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "helper.py").write_text("from tests.toys import convnet as build")
    (tmp_path / "slow").touch()
    np.savez("data.npz", images=jobs.CLEAN)
    command = "evaluate net.py:Net data.npz --k 2 --passes 30 --shard-size 2 --threads 1 --device cpu"
    driver = subprocess.Popen(
        [sys.executable, "-m", "fewpixels", *f"{command} --workers 2 --out run".split()],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=(log := (tmp_path / "log").open("w")),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (tmp_path / "waiting").exists():
        assert driver.poll() is None, (tmp_path / "log").read_text()
        time.sleep(0.05)
    workers = psutil.Process(driver.pid).children()
    # As a terminal sends it.
    os.killpg(driver.pid, stop)
    assert driver.wait(30) == (130 if stop == signal.SIGINT else -stop)
    lingering = psutil.wait_procs(workers, 1)[1]
    deadline = time.monotonic() + 30
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in lingering):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    log.close()
    said = (tmp_path / "log").read_text()
    assert (
        len(workers) == 2 and "Traceback" not in said and ("work is kept" in said or stop == signal.SIGKILL)
    )

    (tmp_path / "slow").unlink()
    assert 0 < len(fp.open_run("run").finished_shards()) < 6
    for out in ("run", "whole"):
        assert CliRunner().invoke(app, f"{command} --out {out}").exit_code == 0
    jobs.assert_same(fp.open_run("run"), fp.open_run("whole"))


class Unreadable:
    def __reduce__(self):
        return open, ("no such file",)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "status", "said"),
    [
        (pickle.dumps("cut off in the middle")[:-9], 0, []),
        (
            pickle.dumps(Unreadable()),
            1,
            ["FileNotFoundError: [Errno 2] No such file or directory: 'no such file'"],
        ),
    ],
    ids=["a closed pipe", "another OSError"],
)
def test_only_a_closed_pipe_ends_a_worker_in_silence(sent, status, said):
    worker = subprocess.run(
        [sys.executable, "-m", "fewpixels.runs.executors.child"], input=sent, capture_output=True
    )
    assert (worker.returncode, worker.stderr.decode().splitlines()[-1:]) == (status, said)


def remote(run, model):
    """A worker's side, without the cost of a process."""
    spec = worker_spec_for(
        run.manifest, model, [fp.attacks.resolve("saif")], jobs.CLEAN[:2], torch.get_num_threads()
    )
    worker = RemoteWorker(spec, "cpu", lambda *_: None)
    shard_input = ShardInput(0, torch.arange(12), jobs.CLEAN, torch.full((12,), -1), None, None, [""] * 12)
    try:
        return worker.outcome(shard_input, run.manifest.recipe).result
    finally:
        worker.close()


def locked():
    model = toys.convnet()
    model.lock = threading.Lock()
    return model


def traced(path):
    torch.jit.trace(toys.convnet(), jobs.CLEAN[:1]).save(path)
    return fp.load_model(path, trust=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda _: (lambda net: lambda x: net(x))(toys.convnet()),
        lambda _: fp.load_model(f"{__name__}:locked"),
        traced,
    ],
    ids=["a function", "one that cannot be pickled", "a file"],
)
def test_any_model_reaches_a_worker(tmp_path, make):
    run = fp.evaluate(
        model := make(tmp_path / "m.pt"), jobs.CLEAN, fp.Budget(3), tmp_path / "run", method="saif", passes=9
    )
    shard = remote(run, model)
    assert len(shard.edit_values) and torch.equal(shard.edit_values, next(run.shards()).edit_values)


@pytest.mark.filterwarnings("ignore")
def test_a_worker_with_another_model_computes_nothing(tmp_path):
    run = fp.evaluate(
        model := traced(tmp_path / "m.pt"), jobs.CLEAN, fp.Budget(3), tmp_path / "run", passes=3
    )
    torch.jit.trace(toys.linear(classes=4), jobs.CLEAN[:1]).save(tmp_path / "m.pt")
    assert "other weights" in str(remote(run, model))
    # Loading it again would lose the hook.
    model.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(fp.InputError, match="cannot be sent"):
        remote(run, model)
    with pytest.raises(fp.InputError, match=r"cannot be sent.*load_model"):
        jobs.evaluate(tmp_path / "other", locked(), workers=2)


@pytest.mark.filterwarnings("ignore")
def test_a_worker_that_cannot_convert_the_model_computes_nothing(tmp_path, monkeypatch):
    model = traced(tmp_path / "m.pt")
    run = fp.evaluate(model, jobs.CLEAN, fp.Budget(3), tmp_path / "run", passes=3)
    monkeypatch.setattr("fewpixels.classifier.graphs.retrace.retraced", None)
    assert "cannot search the model as the driver can" in str(remote(run, model))


def test_threads_are_divided_and_gpus_are_shared_out(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        "fewpixels.runs.executors.placement.Processes", lambda local, spec, devices, say: devices
    )
    for device, expected in (("auto", ["cuda:0", "cuda:1", "cuda:0"]), ("cuda:1", ["cuda:1"] * 3)):
        with (
            placement_for(3, None, None, device) as placement,
            placement.executor(None, lambda: None, torch.device("cuda:1"), 9, print) as devices,
        ):
            assert (placement.threads, devices) == (5, expected)
