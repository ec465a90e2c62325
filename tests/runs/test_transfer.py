import html
import shutil

import numpy as np
import pytest
import torch

import fewpixels as fp
from tests import toys
from tests.cli.test_commands import cli

CLEAN = toys.images(40)
LABELS = toys.predictions(toys.linear(), CLEAN).index_fill(0, torch.arange(4), 0)


def cousin():
    model = toys.linear()
    model[1].weight.data += 0.08 * toys.linear(seed=5)[1].weight
    model[1].bias.data += 0.08 * toys.linear(seed=5)[1].bias
    return model


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("transfer")
    np.savez(root / "data.npz", images=CLEAN, labels=LABELS)
    data, budgets = fp.load_data(root / "data.npz", size=8), [fp.Budget(1), fp.Budget(3)]
    return fp.evaluate(toys.linear(), data, budgets, root / "run", passes=64, shard_size=16)


@pytest.fixture
def run(stored, tmp_path):
    return fp.open_run(shutil.copytree(stored.path, tmp_path / "run"))


def test_on_the_same_model_it_gives_the_runs_own_figures(run):
    summary = fp.transfer(run, toys.linear())
    assert set(summary) == set(run.summary) and summary["median_changed"] == run.summary["median_changed"]
    for ours, theirs in zip(summary["results"], run.summary["results"], strict=True):
        assert ours | {"passes": 0} == theirs | {"passes": 0}


def test_an_image_counts_if_the_other_model_is_right_when_clean_and_wrong_on_the_example(run):
    right = toys.predictions(cousin(), CLEAN) == LABELS
    sizes = [
        example.changed
        for example in run.examples()
        if right[example.index] and toys.predictions(cousin(), example.adversarial[None]) != example.label
    ]
    summary = fp.transfer(run, cousin())
    assert 0 < len(sizes) < run.summary["results"][-1]["fooled"] and summary["attacked"] == right.sum()
    assert [row["fooled"] for row in summary["results"][-2:]] == [sizes.count(1), len(sizes)]
    assert summary["trust"] == "doubtful" and "fail to transfer" in summary["warnings"][0]


def test_without_the_data_it_covers_the_fooled_images_and_says_so(tmp_path):
    run = fp.evaluate(toys.linear(), (CLEAN, LABELS), fp.Budget(1), tmp_path, passes=9, shard_size=3)
    fooled = run.summary["results"][0]["fooled"]
    whole, part = fp.transfer(run, cousin(), (CLEAN, LABELS)), fp.transfer(run, cousin())
    assert (whole["images"], part["images"]) == (40, fooled) and "not at hand" in part["warnings"][-1]
    assert whole["results"][0]["fooled"] == part["results"][0]["fooled"] > 0
    with pytest.raises(fp.InputError, match="not the ones"):
        fp.transfer(run, cousin(), (CLEAN.flip(0), LABELS))


def test_another_input_or_other_classes_are_refused(run):
    for steps, message in (
        (fp.Preprocessing((9, 9)), "size"),
        (fp.Preprocessing((8, 8), channels=1), "channels 1, not 3"),
        (fp.Preprocessing((8, 8), bgr=True), "BGR, not RGB"),
        (fp.Preprocessing((8, 8), "crop"), "fit crop, not resize"),
    ):
        model = fp.load_model("tests.toys:linear")
        model.preprocessing = steps
        with pytest.raises(fp.InputError, match=f"input differs.*{message}"):
            fp.transfer(run, model)
    for model, message in (
        (toys.linear(classes=4), "has 4 classes"),
        (toys.linear((3, 9, 9)), "8 x 8"),
        (toys.Then(toys.linear(), lambda scores: scores.roll(1, 1)), "near chance"),
    ):
        with pytest.raises(fp.InputError, match=message):
            fp.transfer(run, model)
    assert not (run.path / "transfers").exists()


@pytest.mark.slow
def test_transfers_make_a_matrix_until_the_run_is_extended(run):
    assert "fool this model on" in cli(f"transfer {run.path} tests.toys:linear").stdout
    summary = fp.transfer(run, cousin())
    cell = f"({summary['results'][-1]['fooled']} of {summary['attacked']};"
    matrix = fp.write_report(run, out=run.path / "tables.md").read_text().split("## ")[1]
    assert matrix.startswith("Transfer") and all(
        text in matrix for text in (cell, "Sequential", "toys:linear")
    )
    assert "Transfer to other models" in html.unescape(fp.write_report(run).read_text())
    budgets = [fp.Budget(k) for k in (1, 3, 4)]
    longer = fp.evaluate(toys.linear(), run.load_data(), budgets, run.path, passes=64)
    assert "Transfer" not in fp.write_report(longer, out=run.path / "tables.md").read_text()


@pytest.mark.filterwarnings("ignore")
def test_models_whose_weights_are_out_of_sight_keep_apart(run):
    for model in (toys.linear(), cousin()):
        fp.transfer(run, torch.ao.quantization.quantize_dynamic(model))
    assert len(list((run.path / "transfers").iterdir())) == 2
