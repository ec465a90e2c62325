"""Every command that is suggested runs, as it is printed, and keeps the user's options."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.core.commands import Images
from fewpixels.report.next_steps import images_beside
from tests import toys

pytestmark = pytest.mark.slow
SHAPE = (1, 16, 16)
MODEL = "net.py:build --weights 'my w.pt' --mean 0.5 --std 0.9"
# Later options win, so these cut each job short.
SHORTER = {"harden": "--epochs 1 --passes 8", "train": "--epochs 4 --batch-size 8 --augment none"}
OWN_ATTACK = """
from dataclasses import dataclass

@dataclass
class Flood:
    level: float = 1.0

    def run(self, search):
        for _ in search.steps(most=1):
            units = search.clean[:, 0].topk(search.k, largest=False).indices
            search.propose(self.level * search.at(search.upper, units), units)
"""


def build():
    """Class 1 if the image is bright."""
    layer = torch.nn.Linear(256, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[-1.0], [1.0]]).repeat(1, 256), torch.zeros(2)
    return torch.nn.Sequential(torch.nn.Flatten(), layer)


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (home := tmp_path / "a user's home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    Path("net.py").write_text("from tests.cli.test_suggestions import build")
    torch.save(build().state_dict(), "my w.pt")
    for seed, (name, count) in enumerate((("Train", 40), ("val", 8))):
        labels = torch.arange(count) % 2
        levels = 125 + 4 * labels.view(-1, 1, 1, 1) + (toys.images(count, SHAPE, seed) > 0.5)
        np.savez(f"{name} set.npz", images=levels.byte(), labels=labels)


def run(command, statuses=(0,)):
    """The outcome, and the commands that it suggests under each purpose."""
    outcome = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert outcome.exit_code in statuses, outcome.output
    steps = re.findall(r"^(\S.*):\n((?:  fewpixels .*\n)+)", outcome.output, re.MULTILINE)
    return outcome, {purpose: re.findall(r"  fewpixels (.*)", lines) for purpose, lines in steps}


def paste(lines, statuses=(0,)):
    """From another folder. Returns what the last one suggests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("..")
        return [run(f"{line} {SHORTER.get(line.split()[0], '')}", statuses) for line in lines][-1]


def test_from_a_first_look_to_each_remedy():
    options = "--k 1 --limit 4 --seed 3 --shard-size 4 --passes 8 --allow-low-accuracy"
    _, steps = run(f"evaluate {MODEL} 'val set.npz' {options} --fail-under 20 --out run", (1,))
    assert list(steps) == ["To settle the figures", "For a page to hand on"]
    (settle,) = steps["To settle the figures"]
    assert all(option in settle for option in ("--fail-under 20", "--shard-size 4", "--seed 3", "--mean 0.5"))
    outcome, steps = paste([settle])
    assert "Passed" in outcome.stderr and outcome.stdout.startswith("The attacks fooled none of the 4 images")

    _, steps = paste(steps["To see how many it takes"], (1,))
    assert fp.open_run("run").summary["median_changed"] == 4
    assert len(steps) == 5
    for purpose, lines in steps.items():
        _, further = paste(
            [line.replace("--passes 1000", "--passes 8") if "hardened" in line else line for line in lines],
            (0, 1),
        )
        if purpose.startswith("To narrow"):
            assert fp.open_run("run").summary["images"] == 8 and not any("narrow" in each for each in further)
    for name in ("hardened", "certified"):
        made = fp.open_run(f"run-{name}").manifest
        assert (made.settings.limit, made.settings.seed, len(made.settings.budgets)) == (4, 3, 3)
        assert (
            fp.load_model(
                "net.py:build" if name == "hardened" else "run-certified.safetensors",
                weights=made.model.source.weights,
            ).record["images"]
            == 40
        )
    assert Path("run-examples/index.csv").exists() and Path("run/report.html").exists()


def test_a_run_that_stops_at_its_smallest_k_suggests_smaller_ones():
    _, steps = run(f"evaluate {MODEL} 'val set.npz' --k 16 --passes 64 --out run")
    paste(steps["To see how few it takes"])
    assert [budget.k for budget in fp.open_run("run").manifest.settings.budgets] == [1, 2, 4, 8, 16]


def test_a_partial_run_and_one_on_a_tuned_model_have_commands_too():
    from fewpixels.core.commands import settle
    from fewpixels.core.findings import Rerun
    from fewpixels.report.next_steps import next_steps

    run(f"evaluate {MODEL} 'val set.npz' --k 16 --passes 8 --out run")
    fp.open_run("run").folder.shard_path(0).unlink()
    ((command,),) = (step.lines for step in next_steps(fp.open_run("run")))
    untuned = settle(fp.open_run("run").command, Rerun(8, untuned=True), "~/run")
    paste([str(each).removeprefix("fewpixels ") for each in (command, untuned)])
    assert (
        fp.open_run("run").summary["complete"]
        and fp.open_run("run-untuned").manifest.settings.tuning == "off"
    )


@pytest.mark.parametrize(
    ("training", "kept"),
    [
        ("train classifier chip", {}),
        ("train certified --k 1 --unit patch:2", {"unit": "patch:2"}),
        (f"train generator {MODEL} --k 3 --region otsu", {"k": 3}),
        (
            f"harden {MODEL} --k 2 --eps 0.5 --unit value --report-images 2",
            {"k": 2, "eps": 0.5, "unit": "value"},
        ),
    ],
)
def test_each_training_ends_with_the_command_that_measures_it(training, kept):
    outcome, steps = run(f"{training} 'Train set.npz' --out made.safetensors {SHORTER[training.split()[0]]}")
    ((command,),) = steps.values()
    paste([f"{command} --allow-low-accuracy" + " --passes 8" * command.startswith("evaluate")])
    made = fp.open_run("made-run")
    assert made.summary["images"] == 8 and kept.items() <= made.summary["results"][-1].items()
    assert ("otsu" in training) == str(made.manifest.settings.region).startswith("otsu")
    assert "generator-mismatch" not in toys.codes(made.figures)
    if "harden" in training:
        assert re.match("Before: .*\nAfter: ", outcome.stdout)
    if "generator" in training:
        # The advice to add auto, followed word for word. It also names what differs.
        more, _ = run(f"{command.replace('--region otsu', '')} --attack auto --k 2 --passes 8 --out other")
        assert list(fp.open_run("other").manifest.settings.attacks) == ["fsaa", "auto"]
        assert (
            "budget 3 pixels, eps 1, not 2 pixels, eps 1; and with the region otsu, not none" in more.stderr
        )


def test_your_own_attack_runs_on_workers_and_is_repeated_from_any_folder():
    Path("mine.py").write_text(OWN_ATTACK)
    assert "level" in run("attacks mine.py:Flood")[0].stdout
    options = "--attack mine.py:Flood:level=0.99 --k 8 --shard-size 4 --workers 2 --threads 1 --json"
    outcome, steps = run(f"evaluate {MODEL} 'val set.npz' {options} --out run")
    first = json.loads(outcome.stdout)["results"][0]
    assert (first["attack"], first["fooled"]) == ("Flood:level=0.99", 4)
    paste([steps["To settle the figures"][0].replace("--workers 2", "")])
    assert fp.open_run("run").summary["results"][-1]["fooled"] == 8


def test_training_is_never_suggested_on_the_images_that_were_measured():
    for name in ("contest", "train", "a/test", "a/training"):
        Path(name).mkdir(parents=True)
    blank = np.zeros((2, 1, 4, 4))
    np.savez("both.npz", x_train=blank, y_train=[0, 1], x_test=blank, y_test=[0, 1])
    assert images_beside("a/test", None, "train") == Images("~/a/training")
    assert images_beside("both.npz", None, "train") == Images("both.npz", "train")
    for path, split in (("contest", None), ("train", None), ("both.npz", "train"), ("gone/test", None)):
        assert images_beside(path, split, "train") is None


def test_test_images_that_hold_training_images_are_not_suggested():
    for number, image in enumerate(toys.images(12, SHAPE)):
        (folder := Path("all", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).save(folder / f"{number}.png")
    Path("some.csv").write_text(
        "file,label\n" + "".join(f"all/{row % 2}/{row}.png,{row % 2}\n" for row in range(8))
    )
    _, steps = run("train classifier chip some.csv --test all --epochs 1 --out made.safetensors")
    assert list(steps.values()) == [["evaluate '~/made.safetensors' DATA --out '~/made-run'"]]


def test_adding_auto_leaves_each_attack_its_own_passes():
    _, steps = run(f"evaluate {MODEL} 'val set.npz' --k 1 --limit 2 --attack jsma --out run")
    assert (
        "--attack jsma" in steps["To settle the figures"][0]
        and "--passes" not in steps["To settle the figures"][0]
    )
