"""After each fault, finished work is kept, the cause is named, and a repeat ends as an undisturbed run."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.runs.store.folder import RunFolder
from tests import jobs


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return jobs.evaluate(tmp_path_factory.mktemp("undisturbed"))


def kill_at_random_moments(root, count):
    """Forking spares each run the seconds that torch takes to import. CUDA does not survive it."""
    for name in ("warm", "timed"):
        began = time.monotonic()
        jobs.evaluate(root / name)
    duration, draws = time.monotonic() - began, random.Random(0)
    for number in range(count):
        if not (child := os.fork()):
            jobs.evaluate(root / f"killed-{number}")
            os._exit(0)
        time.sleep(duration * (number + draws.random()) / count)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@pytest.mark.slow
def test_a_driver_killed_at_10_random_moments(tmp_path):
    undisturbed = jobs.evaluate(tmp_path / "undisturbed")
    code = f"import {__name__} as here; here.kill_at_random_moments(here.Path({str(tmp_path)!r}), 10)"
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, capture_output=True)
    reached = set()
    for folder in (tmp_path / f"killed-{number}" for number in range(10)):
        kept = {path: path.stat().st_mtime_ns for path in folder.glob("shards/0*")}
        reached.add(len(kept))
        jobs.assert_same(jobs.evaluate(folder), undisturbed)
        assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert len(reached & {1, 2, 3, 4, 5}) > 1


@pytest.mark.slow
def test_a_model_that_raises_on_one_batch(tmp_path, undisturbed, capsys):
    with pytest.raises(FloatingPointError):
        jobs.evaluate(tmp_path / "run", jobs.ordering(tmp_path, "raise"))
    assert "Shard 3 (#6 to #7) failed" in capsys.readouterr().err
    run = fp.open_run(tmp_path / "run")
    assert run.finished_shards() == [0, 1, 2, 4, 5] and not (run.path / "summary.json").exists()
    # The crashed images are in no figure, so they cannot pass for unbroken.
    assert (run.summary["images"], run.summary["attacked"], run.summary["complete"]) == (10, 10, False)
    assert "2 images: Not finished yet" in fp.write_report(run).read_text()
    jobs.assert_same(jobs.evaluate(tmp_path / "run"), undisturbed)


def test_a_model_that_always_raises_is_not_given_every_shard(tmp_path, capsys):
    def fragile(images):
        return images.mean((2, 3)) * (1 // (len(images) != 2))

    with pytest.raises(ZeroDivisionError):
        jobs.evaluate(tmp_path, fragile)
    assert capsys.readouterr().err.count("failed") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content, _: content[: len(content) // 2], "cut off"),
        (lambda content, _: b"", "cut off"),
        (lambda content, _: content[:-1] + bytes([content[-1] ^ 1]), "altered"),
        (lambda _, neighbour: neighbour, "does not belong"),
    ],
)
def test_a_damaged_shard(tmp_path, undisturbed, capsys, spoil, cause):
    path, neighbour = map(jobs.evaluate(tmp_path).folder.shard_path, (2, 3))
    path.write_bytes(spoilt := spoil(path.read_bytes(), neighbour.read_bytes()))
    with pytest.raises(fp.InputError, match=f"000002.*{cause}.*Repeat"):
        fp.write_report(tmp_path)
    before = neighbour.stat().st_mtime_ns
    jobs.assert_same(jobs.evaluate(tmp_path), undisturbed)
    assert cause in capsys.readouterr().err and path.with_suffix(".damaged").read_bytes() == spoilt
    assert neighbour.stat().st_mtime_ns == before


def command(out):
    words = f"evaluate tests.toys:convnet data.npz --k 3 --passes 9 --shard-size 4 --device cpu --out {out}"
    return CliRunner().invoke(app, words.split(), catch_exceptions=False)


@pytest.fixture
def whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", images=jobs.CLEAN)
    assert command("whole").exit_code == 0
    return fp.open_run("whole")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize(("name", "kept"), [("shards/.000001.safetensors", 1), (".summary.json", 3)])
def test_a_full_disk(whole, name, kept):
    Path("run/shards").mkdir(parents=True)
    Path("run/manifest.json").write_bytes(Path("whole/manifest.json").read_bytes())
    Path(f"run/{name}.unfinished").symlink_to("/dev/full")
    outcome = command("run")
    assert outcome.exit_code == 2 and "No space left" in outcome.stderr and "work is kept" in outcome.stderr
    assert name.rpartition("/")[2][1:] in outcome.stderr and len(fp.open_run("run").finished_shards()) == kept
    assert command("run").exit_code == 0
    jobs.assert_same(fp.open_run("run"), whole)


@pytest.mark.slow
def test_a_second_command_in_the_same_folder(whole, monkeypatch):
    write, second = RunFolder.write_shard, []

    def write_and_meet_another(*arguments):
        write(*arguments)
        second.append(command("run"))

    with monkeypatch.context() as patched:
        patched.setattr("fewpixels.runs.store.folder.RunFolder.write_shard", write_and_meet_another)
        assert command("run").exit_code == 0
    assert [outcome.exit_code for outcome in second] == [2, 2, 2]
    assert all("Another command is writing" in outcome.stderr for outcome in second)
    jobs.assert_same(fp.open_run("run"), whole)


def test_bad_images_side_by_side_do_not_hide_those_behind_them_or_a_worse_error(tmp_path):
    def picky(images):
        if len(images) == 1 and any(torch.equal(images[0], bad) for bad in jobs.CLEAN[4:7]):
            raise ZeroDivisionError
        return images.mean((2, 3))

    with pytest.raises(ZeroDivisionError):
        jobs.evaluate(tmp_path, picky, shard_size=1)
    assert fp.open_run(tmp_path).finished_shards() == [0, 1, 2, 3, 7, 8, 9, 10, 11]

    class Vanishing(list):
        def __getitem__(self, index):
            if index == 11 and (tmp_path / "other/manifest.json").exists():
                raise OSError("image 11 is gone")
            return super().__getitem__(index)

    with pytest.raises(OSError, match="is gone"):
        fp.evaluate(picky, Vanishing(jobs.CLEAN), fp.Budget(1), tmp_path / "other", passes=3, shard_size=1)
