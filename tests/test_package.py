import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fewpixels as fp
from tests import toys

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def test_the_built_package_runs_the_main_job_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True
    )
    assert (site / "fewpixels/py.typed").exists()
    assert "MIT" in (site / f"fewpixels-{fp.__version__}.dist-info/licenses/LICENSE").read_text()

    torch.save(toys.linear(), tmp_path / "model.pt")
    np.savez(
        tmp_path / "data.npz", images=toys.images(), labels=toys.predictions(toys.linear(), toys.images())
    )
    job = (
        "from fewpixels import cli; print(cli.__file__)\n"
        "for words in 'evaluate model.pt data.npz --trust --passes 9 --out run', 'report run':\n"
        "    cli.app(words.split(), standalone_mode=False)"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    shown = subprocess.check_output([sys.executable, "-c", job], cwd=tmp_path, env=environment, text=True)
    assert shown.startswith(str(site)) and "Adversarial image" in (tmp_path / "run/report.html").read_text()
