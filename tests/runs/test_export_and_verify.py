import csv
import json
from dataclasses import replace

import pytest
import torch

import fewpixels as fp
from fewpixels.core.images import as_images
from fewpixels.data.formats.image_files import read_image
from tests import toys


@pytest.fixture
def run(tmp_path):
    budgets = [fp.Budget(1), fp.Budget(4)]
    return fp.evaluate(
        toys.linear(), toys.images(), budgets, tmp_path / "run", method=["sparse-rs", "saif"], passes=9
    )


def index(folder):
    with (folder / "index.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("grid", [True, False])
def test_exported_files_hold_the_examples_exactly(tmp_path, channels, grid):
    shape = (channels, 5, 7)
    model, clean = toys.linear(shape), toys.images(8, shape) * (1 if grid else 0.987)
    run = fp.evaluate(model, clean, fp.Budget(3), tmp_path / "run", passes=20)
    out = tmp_path / "out"
    assert fp.export(run, out) == run.summary["results"][0]["fooled"] > 0
    for row in index(out):
        assert row["file"].endswith(".png" if grid and channels <= 4 else ".tiff")
        image = as_images(read_image(out / row["file"], channels)[None])
        assert (image[0] != clean[int(row["index"])]).any(0).sum() == int(row["changed"]) <= 3
        assert toys.predictions(model, image) == int(row["predicted"]) != int(row["label"])


def test_the_sparsest_example_is_exported(run, tmp_path):
    fp.export(run, tmp_path / "out")
    rows, (at_one, at_four) = index(tmp_path / "out"), run.summary["results"][-2:]
    assert len(rows) == at_four["fooled"] and sum(row["changed"] == "1" for row in rows) == at_one["fooled"]
    assert run.summary["results"][0]["fooled"] < at_one["fooled"]


def test_export_overwrites_nothing(run, tmp_path):
    fp.export(run, tmp_path / "out")
    with pytest.raises(fp.InputError, match="not an empty folder"):
        fp.export(run, tmp_path / "out")


def rewrite(run, **changes):
    run.folder.write_shard(run.manifest, 0, replace(next(run.shards()), **changes))


def test_names_stay_text_in_paths_and_cells(run, tmp_path):
    rewrite(run, notes=next(run.shards()).notes | {"sources": ["=cmd|../../up"] * 16})
    fp.export(run, out := tmp_path / "out")
    assert all(row["source"].startswith("'=") and (out / row["file"]).parent == out for row in index(out))


def test_verify_passes_the_model_that_was_attacked_and_no_other(run):
    outcome = fp.verify(run, toys.linear())
    assert outcome.ok and outcome.examples > 10
    assert "weights" in fp.verify(run, toys.linear(seed=1)).mismatches[0]
    code, example, *_ = fp.verify(run, toys.Then(toys.linear(), torch.neg)).mismatches
    assert "model's code" in code and "not classified as its label" in example
    with pytest.raises(fp.InputError, match="held in Python"):
        fp.verify(run)


@pytest.mark.parametrize(
    ("column", "change", "found"),
    [
        ("example_fits", torch.ones_like, "over a budget"),
        ("example_pixels", torch.zeros_like, "count of changes"),
        ("example_predicted", lambda classes: (classes + 1) % 3, "another class"),
        ("edit_values", lambda values: 1 - values, "does not fool"),
    ],
)
def test_verify_does_not_take_a_shards_word(run, column, change, found):
    rewrite(run, **{column: change(getattr(next(run.shards()), column))})
    assert any(found in mismatch for mismatch in fp.verify(run, toys.linear()).mismatches)


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-9], lambda raw: raw[:-900] + bytes([raw[-900] ^ 1]) + raw[-899:]]
)
def test_a_damaged_shard_is_never_added_up(run, damage):
    path = run.folder.shard_path(0)
    path.write_bytes(damage(path.read_bytes()))
    assert path.name in fp.verify(run, toys.linear()).mismatches[0]
    with pytest.raises(fp.InputError, match=path.name):
        _ = fp.open_run(run.path).summary


def test_verify_finds_an_edited_summary_and_a_lost_shard(run):
    path, original = run.path / "summary.json", run.summary
    path.write_text(json.dumps(original | {"clean_correct": 3}))
    assert not fp.verify(run, toys.linear()).ok
    path.write_text(json.dumps(original))
    run.folder.shard_path(0).unlink()
    assert not fp.verify(run, toys.linear()).ok
