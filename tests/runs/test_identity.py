"""A repeated command never gives back the figures of another model, attack or release."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import pytest
import torch

import fewpixels as fp
from fewpixels.core.code_hash import hash_of_code
from fewpixels.runs.store import manifest
from tests import toys

# No clean value is near a threshold below.
CLEAN = (toys.images(8) * 51).round() / 255 + 102 / 255
CODE = """
import numpy as np
import torch
from tests import toys

CONFIG = dict(limit=0.9991)

def filtered(x):
    return {body}

def build():
    return toys.Then(toys.linear(), before=filtered)
"""


def evaluate(model, out, **options):
    return fp.evaluate(model, CLEAN, fp.Budget(1), out, **{"passes": 6} | options)


def in_place(limit):
    def filtered(images):
        images[:, 0].clamp_(max=limit)
        return images

    return filtered


@pytest.mark.parametrize(
    "filter_with",
    [
        lambda limit: lambda x: x.where(x < limit, 0.5),
        lambda limit: lambda x, held=torch.tensor(limit): x.minimum(held),  # noqa: B008
        lambda limit: lambda x: x / 2 if x.mean() > limit else x,
        in_place,
    ],
)
def test_a_threshold_that_no_probe_meets_is_noticed(tmp_path, filter_with):
    first = evaluate(toys.Then(toys.linear(), before=filter_with(0.9991)), tmp_path, tuning="off")
    again = evaluate(toys.Then(toys.linear(), before=filter_with(0.9991)), tmp_path, tuning="off")
    assert again.summary == first.summary
    with pytest.raises(fp.InputError, match="other model code"):
        evaluate(toys.Then(toys.linear(), before=filter_with(0.9992)), tmp_path, tuning="off")


def test_a_threshold_in_a_numpy_model_is_noticed_though_clean_images_pass_it(tmp_path):
    weight = toys.linear()[1].weight.detach().numpy()

    def model(limit):
        return lambda x: (x.numpy().clip(max=limit) - 0.5).reshape(len(x), -1) @ weight.T

    evaluate(model(0.9), tmp_path)
    with pytest.raises(fp.InputError, match="other model outputs"):
        evaluate(model(0.88), tmp_path)


class Counting(torch.nn.Module):
    """It clips only where exactly so many values are white, which no probe shows."""

    def __init__(self, whites: int):
        super().__init__()
        self.model, self.whites = toys.linear(), whites

    def forward(self, images):
        return self.model(images.clamp(max=0.5) if bool((images == 1).sum() == self.whites) else images)


class CountingInNumpy(Counting):
    def forward(self, images):
        return self.model(images / 2 if (images.detach().numpy() == 1).sum() == self.whites else images)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [CountingInNumpy, lambda whites: torch.jit.script(Counting(whites))])
def test_a_setting_that_torch_does_not_see_is_noticed(tmp_path, build):
    assert evaluate(build(9001), tmp_path).summary == evaluate(build(9001), tmp_path).summary
    with pytest.raises(fp.InputError, match="other model code"):
        evaluate(build(9002), tmp_path)


def test_any_edit_to_a_models_file_is_noticed_but_a_comment_is_not(tmp_path):
    def load(text):
        (tmp_path / "net.py").write_text(text)
        return fp.load_model(f"{tmp_path}/net.py:build")

    text = CODE.format(body="torch.from_numpy(np.minimum(x.detach().numpy(), CONFIG['limit']))")
    first = evaluate(load(text), tmp_path / "run")
    assert evaluate(load(f"# Mine.\n{text}\ndef other(): ...\n"), tmp_path / "run").summary == first.summary
    with pytest.raises(fp.InputError, match="other model code"):
        evaluate(load(text.replace("0.9991", "0.9992")), tmp_path / "run")


def test_other_code_under_the_same_attack_name_is_noticed(tmp_path):
    def attack(place):
        space = {"dataclass": dataclass, "__name__": __name__}
        units = f"search.classes[:, None] * 0 + {place}"
        run = f"search.propose(search.at(search.upper, {units}), {units})"
        exec(f"@dataclass\nclass Mine:\n    def run(self, search): {run}", space)
        return space["Mine"]()

    for _ in range(2):
        evaluate(toys.linear(), tmp_path, method=attack(1))
    with pytest.raises(fp.InputError, match="other attack code"):
        evaluate(toys.linear(), tmp_path, method=attack(2))


def test_a_constant_deep_in_the_default_attack_is_part_of_its_code(tmp_path, monkeypatch):
    evaluate(toys.linear(), tmp_path)
    monkeypatch.setattr("fewpixels.attacks.common.moves.REACH", 3.0)
    with pytest.raises(fp.InputError, match="other attack code"):
        evaluate(toys.linear(), tmp_path)


@pytest.mark.slow
def test_every_attacks_code_has_the_same_hash_in_another_process():
    code = (
        "import fewpixels as fp; from fewpixels.core.code_hash import hash_of_code\n"
        "print(*(hash_of_code(each.settings) for each in fp.attacks.METHODS.values()))"
    )
    theirs = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert theirs.split() == [hash_of_code(each.settings) for each in fp.attacks.METHODS.values()]


def test_a_finished_run_of_another_release_is_not_given_back(tmp_path, monkeypatch):
    evaluate(toys.linear(), tmp_path)
    monkeypatch.setattr("fewpixels.runs.extension.__version__", "9.0")
    with pytest.raises(fp.InputError, match=f"begun by fewpixels {fp.__version__}"):
        evaluate(toys.linear(), tmp_path)


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6])
def test_a_new_setting_leaves_every_stored_run_whole(number, monkeypatch):
    """Each folder was written by the release that brought in its format. Never write one again."""
    settings = make_dataclass("Settings", [("new", int, 7)], bases=(manifest.Settings,), frozen=True)
    later = make_dataclass("Manifest", [("settings", settings)], bases=(manifest.Manifest,), frozen=True)
    monkeypatch.setattr(manifest, "Manifest", later)
    run = fp.open_run(folder := Path(__file__).parent / f"format-{number}")
    stored = json.loads((folder / "summary.json").read_text())["results"]
    assert run.manifest.settings.new == 7
    assert [row["fooled"] for row in run.summary["results"]] == [row["fooled"] for row in stored]


@pytest.mark.parametrize(
    ("edit", "hint"),
    [
        (lambda stored: stored["settings"].update(passes=9999), "altered"),
        (lambda stored: stored.update(health=["probabilities"]), "altered"),
        (lambda stored: stored["data"].update(images="many"), r"Expected `int`.*data\.images"),
    ],
)
def test_an_edited_manifest_is_refused_but_another_layout_is_not(tmp_path, edit, hint):
    shutil.copytree(Path(__file__).parent / "format-5", tmp_path, dirs_exist_ok=True)
    path, summary = tmp_path / "manifest.json", fp.open_run(tmp_path).summary
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored, indent=4, sort_keys=True), newline="\r\n")
    assert fp.open_run(tmp_path).summary == summary
    edit(stored)
    path.write_text(json.dumps(stored))
    with pytest.raises(fp.InputError, match=hint):
        _ = fp.open_run(tmp_path).summary


@pytest.mark.slow
@pytest.mark.parametrize("passes", [9, 59, 200])
@pytest.mark.parametrize("method", ["auto", "vertex"])
def test_attack_and_evaluate_agree(tmp_path, method, passes):
    model, clean, ks = toys.convnet(), toys.images(24), (1, 2, 4, 8)
    result = fp.attack(model, clean, None, fp.Budget(8), method, passes=passes, minimize=True)
    run = fp.evaluate(model, clean, [fp.Budget(k) for k in ks], tmp_path, method=method, passes=passes)
    counts = [row.success.count for row in run.figures.worst_case]
    assert (
        counts == [int((result.success & (result.changed <= k)).sum()) for k in ks] and counts[0] < counts[-1]
    )
    assert result.warnings == run.warnings and result.trust == run.trust == "doubtful"
