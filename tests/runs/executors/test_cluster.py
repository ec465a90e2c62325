"""On a real Ray instance that stays on this machine."""

import socket
import sys
import tempfile
from pathlib import Path

import pytest

import fewpixels as fp
from fewpixels.runs.executors.placement import _on_cluster
from tests import jobs, votes

pytestmark = pytest.mark.slow

LOCAL_ONLY = {
    # Otherwise Ray swaps 127.0.0.1 for the address from which it would reach 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would still report that the statistics are off. This is no URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
}


@pytest.fixture(scope="module")
def address():
    # Ray's socket names must be short, which pytest's folders are not.
    with pytest.MonkeyPatch.context() as patched, tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the cloud providers' metadata addresses, even with usage statistics off.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        # At Ray's own niceness, its workers would starve beside the other tests.
        for name, value in (
            LOCAL_ONLY | {"HOME": home, "RAY_TMPDIR": home, "RAY_worker_niceness": "0"}
        ).items():
            patched.setenv(name, value)
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER
        head = {"num_cpus": 2, "num_gpus": 0, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(True, head_node_args=head | {"object_store_memory": 2**27})
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster.address
        cluster.shutdown()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return jobs.evaluate(tmp_path_factory.mktemp("undisturbed"))


def test_a_cluster_gives_the_local_result_though_a_worker_is_killed(tmp_path, address, undisturbed):
    run = jobs.evaluate(tmp_path / "run", jobs.ordering(tmp_path, "die"), ray=address)
    jobs.assert_same(run, undisturbed)
    assert not list((tmp_path / "orders").iterdir()) and len(list(tmp_path.glob("loaded-by-*"))) in (2, 3)
    assert not sys.modules["ray"].is_initialized()


def test_a_models_error_comes_back_and_a_worker_with_no_room_holds_nothing_up(tmp_path, address, undisturbed):
    with pytest.raises(FloatingPointError, match="not this image"):
        jobs.evaluate(tmp_path / "run", jobs.ordering(tmp_path, "raise"), ray=address, workers=3)
    assert fp.open_run(tmp_path / "run").finished_shards() == [0, 1, 2, 4, 5]
    jobs.assert_same(jobs.evaluate(tmp_path / "run"), undisturbed)


def test_a_worker_that_has_raised_gets_no_other_shard(tmp_path, address):
    """After some CUDA errors, its process is of no more use."""
    with pytest.raises(FloatingPointError):
        jobs.evaluate(tmp_path / "run", jobs.ordering(tmp_path, "raise"), ray=address, workers=1)
    assert fp.open_run(tmp_path / "run").finished_shards() == [0, 1, 2, 4, 5]
    assert len(list(tmp_path.glob("loaded-by-*"))) == 2


def test_a_shard_that_keeps_killing_its_worker_holds_up_no_other(tmp_path, address, monkeypatch):
    monkeypatch.setattr("fewpixels.runs.executors.cluster.RETRIES", 0)
    with pytest.raises(OSError, match="Ray gave up"):
        jobs.evaluate(tmp_path / "run", jobs.ordering(tmp_path, "die"), ray=address)
    assert {0, 1, 2} < set(fp.open_run(tmp_path / "run").finished_shards()) <= {0, 1, 2, 4, 5}


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path, address):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(fp.InputError, match="No Ray cluster answers"):
            jobs.evaluate(tmp_path, ray=f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(fp.InputError, match="--workers"):
        jobs.evaluate(tmp_path, ray="local")


def test_a_cluster_is_used_for_its_gpus_if_it_has_any():
    mixed = {"CPU": 64.0, "GPU": 8.0}
    chosen = [_on_cluster(mixed, None, 2, device) for device in ("auto", "cpu")]
    assert [(each.cluster_device, each.workers) for each in chosen] == [("cuda", 8), ("cpu", 32)]
    with pytest.raises(fp.InputError, match="0 GPUs"):
        _on_cluster({"CPU": 4.0}, None, 1, "cuda")


def test_a_cluster_certifies_as_one_process_does(address):
    model, clean = votes.voting(), votes.images()
    here, there = fp.certify(model, clean), fp.certify(model, clean, ray=address, workers=1)
    assert here.radius.any() and there.radius.equal(here.radius) and there.predicted.equal(here.predicted)
