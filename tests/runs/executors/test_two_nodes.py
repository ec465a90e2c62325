"""Ray on two nodes that share no data folder, of which one is lost on the way.

Both live in namespaces of this test's own, joined by one virtual cable, with no route to anywhere else.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

import fewpixels as fp
from tests import jobs, toys

pytestmark = pytest.mark.slow

HEAD, OTHER = "10.9.0.1", "10.9.0.2"
APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=1", f"--object-store-memory={2**27}"]
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    "RAY_worker_niceness": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    # So that the lost node is given up within seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "CUDA_VISIBLE_DEVICES": "",
}


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


class Held(toys.Then):
    """The head waits while the other node computes some shards. Then that one hangs in the next."""

    def __init__(self, folder):
        super().__init__(toys.convnet())
        self.folder = folder
        self.register_forward_pre_hook(_hold)


def _hold(module, inputs):
    (images,) = inputs
    if not images.requires_grad or len(images) > 2:
        return
    if os.environ["NODE"] == "head":
        wait_for(module.folder / "lost")
    elif ((images[:, None] == jobs.CLEAN[6:]).flatten(2).sum(2) > 150).any():
        (module.folder / "hanging").touch()
        threading.Event().wait()


def run(*words):
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def on_the_head(folder):
    script = f"""
        mount -t tmpfs none {folder}; mount -t tmpfs none "$RAY_TMPDIR"; echo apart; read cabled
        ip link set lo up; ip address add {OTHER}/24 dev other; ip link set other up
        "$@" --address={HEAD}:6379 --node-ip-address={OTHER} --block > /dev/null
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"NODE": "other"}}
    other = subprocess.Popen([*APART, "sh", "-ec", script, "sh", *RAY], **pipes)
    other.stdout.readline()
    run("ip", "link", "add", "head", "type", "veth", "peer", "name", "other", "netns", other.pid)
    run("sh", "-ec", f"ip link set lo up; ip address add {HEAD}/24 dev head; ip link set head up")
    # The cable goes with the other node, but the head keeps its address.
    run("ip", "address", "add", f"{HEAD}/32", "dev", "lo")
    run(*RAY, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false")
    other.stdin.write(b"\n")
    other.stdin.flush()

    def lose_it():
        wait_for(Path(f"/proc/{other.pid}/root{folder}/hanging"))
        print(len(list(folder.glob("run/shards/0*"))), flush=True)
        other.kill()
        (folder / "lost").touch()

    threading.Thread(target=lose_it, daemon=True).start()
    jobs.evaluate(folder / "run", Held(folder), ray=f"{HEAD}:6379", workers=2, device="cpu")


def test_a_run_survives_the_loss_of_a_node(tmp_path):
    inside = [*APART, "--map-root-user"]
    trial = [*inside, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("it needs namespaces of its own")
    code = f"import {__name__} as here; here.on_the_head(here.Path({str(tmp_path)!r}))"
    # Ray's socket names must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the cloud providers' metadata addresses.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        places = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": os.pathsep.join(sys.path), "NODE": "head"}
        done = subprocess.run(
            [*inside, sys.executable, "-c", code],
            env=os.environ | SETTINGS | places,
            capture_output=True,
            text=True,
            timeout=150,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout.split()[0]) >= 2 and not (tmp_path / "hanging").exists()
    jobs.assert_same(fp.open_run(tmp_path / "run"), jobs.evaluate(tmp_path / "local", device="cpu"))
