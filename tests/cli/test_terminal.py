"""Users' names on a terminal, and commands that must neither lose a file nor send the user in circles."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.runs import export
from tests import toys

CLEAN = toys.images(9)
EVALUATE = f"evaluate {toys.__file__}:linear data.npz --k 9 --passes 9 --out run --classes classes.json"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", images=CLEAN, labels=toys.predictions(toys.linear(), CLEAN))
    (tmp_path / "classes.json").write_text(
        json.dumps([f"猫\x1b]0;{number}\x07\x9b2J" for number in range(3)])
    )


@pytest.mark.slow
def test_names_neither_steer_a_terminal_nor_break_one_that_lacks_their_letters():
    done = subprocess.run(
        [sys.executable, "-m", "fewpixels", *EVALUATE.split(), "--verbose"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        check=True,
    )
    assert rb"\u732b\x1b]0;" in done.stdout and b"\x1b" not in done.stdout + done.stderr


def test_an_export_that_was_stopped_can_be_repeated(tmp_path, monkeypatch):
    CliRunner().invoke(app, EVALUATE)
    write = export.write_image

    def stopped(pixels, stem):
        write(pixels, stem)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(export, "write_image", stopped)
        assert "repeat the command" in CliRunner().invoke(app, "export run --out out").output
    count = fp.export("run", "out")
    assert count > 1 and len(list((tmp_path / "out").iterdir())) == count + 1
    assert CliRunner().invoke(app, "export run --out out").exit_code == 2


def test_a_report_overwrites_only_a_report(tmp_path):
    CliRunner().invoke(app, EVALUATE)
    assert [CliRunner().invoke(app, "report run").exit_code for _ in range(2)] == [0, 0]
    (page := tmp_path / "run/report.html").write_text("My notes")
    assert "--out" in CliRunner().invoke(app, "report run").output and page.read_text() == "My notes"


def test_a_fit_with_no_size_names_the_option():
    assert "add --size" in CliRunner().invoke(app, f"{EVALUATE} --fit crop").output
