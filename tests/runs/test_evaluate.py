import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from fewpixels.data.selection import sample_across_classes
from fewpixels.metrics.similarity import global_ssim
from fewpixels.runs.store.folder import RunFolder
from tests import toys

LADDER = [fp.Budget(k) for k in (4, 1, 2)]


def labelled(count=20):
    clean = toys.images(count)
    return clean, toys.predictions(toys.linear(), clean)


def evaluate(out, model=None, data=None, budgets=LADDER, **more):
    return fp.evaluate(model or toys.linear(), data or labelled(), budgets, out, **{"passes": 30} | more)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def row(run, attack="worst-case"):
    return next(row for row in run.summary["results"] if row["attack"] == attack)


def two_switches(x):
    """Class 1 if either of the first two values is lit, unless the third guards the image."""
    flat = x.flatten(1)
    return torch.stack([0.5 + 9 * flat[:, 2], flat[:, :2].sum(1)], 1)


def test_success_and_robust_accuracy_have_their_own_bases(tmp_path):
    clean = torch.zeros(10, 1, 2, 2)
    clean[6:, 0, 1, 0] = 1
    top_row = torch.tensor([[True, True], [False, False]])
    run = evaluate(tmp_path, two_switches, (clean, [1, 1] + [0] * 8), fp.Budget(1), region=top_row)
    assert (run.summary["images"], run.summary["clean_correct"]) == (10, 8)
    assert (row(run)["fooled"], row(run)["success_rate"], row(run)["robust_accuracy"]) == (4, 0.5, 0.4)
    assert json.loads((tmp_path / "summary.json").read_text()) == run.summary == fp.open_run(tmp_path).summary


@dataclass(frozen=True)
class BreaksOneHalf:
    marker: float

    def run(self, search):
        values = search.clean.clone()
        values[:, 0, 0] = (values[:, 0, 3] == self.marker).float()
        search.propose(values)


def test_the_worst_case_is_taken_per_image(tmp_path):
    clean = torch.zeros(10, 1, 2, 2)
    clean[5:, 0, 1, 1] = 1
    run = evaluate(
        tmp_path, two_switches, (clean, [0] * 10), fp.Budget(1), method=[BreaksOneHalf(0), BreaksOneHalf(1)]
    )
    accuracies = {row["attack"]: row["robust_accuracy"] for row in run.summary["results"]}
    assert accuracies == {"BreaksOneHalf:marker=0": 0.5, "BreaksOneHalf:marker=1": 0.5, "worst-case": 0}


def test_every_budget_gets_its_closed_form_count_and_small_ones_carry_over(tmp_path):
    model, clean = toys.linear(classes=2), toys.images(40)
    labels = toys.predictions(model, clean)
    budgets = [
        fp.Budget(k, eps, unit) for k in (6, 1, 3) for eps in (1.0, 0.2) for unit in ("pixel", "value")
    ]
    run = evaluate(
        tmp_path,
        model,
        torch.utils.data.TensorDataset(clean, labels),
        budgets,
        method="saif",
        passes=3,
        shard_size=16,
    )
    for result in run.summary["results"]:
        budget = fp.Budget(result["k"], result["eps"], result["unit"])
        assert result["fooled"] == toys.breakable(model, clean, labels, budget).sum()
    last = run.summary["results"][-1]
    assert last["k"] == 6 and last["passes"] < 3 * 40 / 2
    assert fp.verify(run, model).ok


def test_a_targeted_run_gives_no_robust_accuracy(tmp_path):
    run = evaluate(tmp_path, targets=1)
    attacked = int((labelled()[1] != 1).sum())
    assert row(run)["robust_accuracy"] is None and row(run)["success_rate"] == row(run)["fooled"] / attacked
    assert {example.predicted for example in run.examples()} == {1}


def test_a_run_from_python_has_no_command_and_is_advised_in_python(tmp_path):
    run = evaluate(tmp_path, budgets=fp.Budget(1, 1 / 255))
    assert run.manifest.command is None and "'auto' with passes=2000" in run.warnings[0]


def test_an_unlabelled_run_reports_no_accuracy(tmp_path):
    run = fp.evaluate(toys.linear(), toys.images(), LADDER, tmp_path, passes=9)
    assert (
        run.summary["clean_accuracy"] is None
        and not run.summary["labelled"]
        and "unlabelled" in run.warnings[-1]
    )


def test_accuracy_near_chance_stops_the_run_before_it_writes(tmp_path):
    clean, labels = labelled()
    with pytest.raises(fp.InputError, match=r"near chance.*class order"):
        evaluate(tmp_path / "run", data=(clean, (labels + 1) % 3))
    with pytest.raises(fp.InputError, match="count from 1"):
        evaluate(tmp_path / "run", data=(clean, labels + 1))
    assert not (tmp_path / "run").exists()
    run = evaluate(tmp_path / "run", data=(clean, (labels + 1) % 3), allow_low_accuracy=True)
    assert "near chance" in run.warnings[0] and row(run)["success_rate"] is None


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_run_resumes_to_the_same_examples_and_keeps_finished_shards(tmp_path, noise):
    model = toys.Then(toys.linear(), lambda z: z + noise * torch.randn_like(z) if noise else z)
    whole = evaluate(tmp_path / "whole", model, shard_size=6)
    shutil.copytree(whole.path, cut := tmp_path / "cut")
    (cut / "summary.json").unlink()
    (cut / "shards/000001.safetensors").rename(cut / "shards/.000001.safetensors.unfinished")
    partial = fp.open_run(cut)
    assert partial.summary["images"] == 14 and "partial" in partial.warnings[0]
    kept = (cut / "shards/000000.safetensors").stat().st_mtime_ns
    resumed = evaluate(cut, model)
    assert resumed.summary == whole.summary and (cut / "shards/000000.safetensors").stat().st_mtime_ns == kept
    for ours, theirs in zip(resumed.examples(), whole.examples(), strict=True):
        assert torch.equal(ours.adversarial, theirs.adversarial)


def one_value_changed():
    clean, labels = labelled()
    clean[-1, 0, 0, 0] = 1 - clean[-1, 0, 0, 0]
    return clean, labels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"passes": 29}, "passes"),
        ({"budgets": LADDER[:2]}, "budgets"),
        ({"method": fp.attacks.Auto(0.25)}, "attacks"),
        ({"targets": "random"}, "targets"),
        ({"region": torch.ones(8, 8)}, "region"),
        ({"shard_size": 3}, "shard size"),
        ({"data": one_value_changed()}, "data"),
        ({"model": toys.linear(seed=1), "allow_low_accuracy": True}, "weights"),
        ({"model": toys.Then(toys.linear(), before=lambda x: x * 0.95)}, "model outputs"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(tmp_path, change, named):
    evaluate(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(fp.InputError, match=f"with other {named}"):
        evaluate(tmp_path, **change)
    assert contents(tmp_path) == before


def test_another_noise_level_is_another_run(tmp_path):
    def noisy(level):
        return toys.Then(toys.linear(), lambda z: z + level * torch.randn_like(z))

    evaluate(tmp_path, noisy(0.01), passes=3)
    with pytest.raises(fp.InputError, match="model outputs"):
        evaluate(tmp_path, noisy(0.5), passes=3)


def test_an_unfinished_run_is_not_continued_by_another_version(tmp_path, monkeypatch):
    evaluate(tmp_path, shard_size=10)
    (tmp_path / "shards/000001.safetensors").unlink()
    monkeypatch.setattr("fewpixels.runs.extension.__version__", "9.0")
    with pytest.raises(fp.InputError, match="begun by"):
        evaluate(tmp_path)


def test_a_folder_with_other_files_or_in_use_is_refused(tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(fp.InputError, match="Another command"):
        evaluate(tmp_path / "run")
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(fp.InputError, match="neither an empty folder nor a run"):
        evaluate(tmp_path)
    assert (tmp_path / "summary.json").read_text() == "mine"


def test_a_crash_is_never_stored_as_unbroken(tmp_path):
    class Crashes:
        def run(self, search):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        evaluate(tmp_path, method=Crashes())
    assert fp.open_run(tmp_path).summary["images"] == 0 and not (tmp_path / "summary.json").exists()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0.01, 1), st.integers(0, 99))
def test_a_sample_gives_each_class_its_share(sizes, share, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    count = max(1, int(share * len(labels)))
    sample = sample_across_classes(labels, count, seed)
    assert len(sample.unique()) == count
    assert (
        labels[sample].bincount(minlength=len(sizes)) - torch.tensor(sizes) * count / len(labels)
    ).abs().max() < 1.001


def test_limit_takes_a_seeded_sample_with_its_own_targets_and_regions(tmp_path):
    clean, labels = labelled(60)
    targets, region = (labels + 1 + torch.arange(60) % 2) % 3, toys.images(60, (1, 8, 8), 4) > 0.5
    chosen = []
    for seed in (0, 1):
        run = evaluate(
            tmp_path / str(seed), data=(clean, labels), limit=12, seed=seed, targets=targets, region=region
        )
        chosen.append({example.index for example in run.examples()})
        assert run.summary["images"] == 12
        for example in run.examples():
            assert (
                torch.equal(example.clean, clean[example.index])
                and example.predicted == targets[example.index]
            )
            assert not ((example.clean != example.adversarial) & ~region[example.index]).any()
    assert chosen[0] and chosen[0] != chosen[1]


def test_format_1_still_opens(tmp_path):
    """The folder was written by release 0.1.0, from made-up images. Never write it again."""
    shutil.copytree(Path(__file__).parent / "format-1", folder := tmp_path / "run")
    run, stored = fp.open_run(folder), json.loads((folder / "summary.json").read_text())
    assert [row["fooled"] for row in run.summary["results"]] == [row["fooled"] for row in stored["results"]]
    assert fp.export(run, tmp_path / "out") == 3
    examples = list(run.examples())
    similarity = global_ssim(
        *(torch.stack([getattr(example, name) for example in examples]) for name in ("clean", "adversarial"))
    )
    widest = max(run.figures.worst_case, key=lambda row: row.success.count)
    assert widest.changes.global_ssim == pytest.approx(float(similarity.mean()))
    assert {row["seconds_per_image"] for row in run.timing} == {None}
    assert fp.verify(run, two_switches).ok and fp.write_report(run).exists()


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(fp.InputError, match="Upgrade"):
        fp.open_run(tmp_path)


def test_format_2_still_opens():
    """The folder was written by release 0.2.0, from made-up images. Never write it again."""
    run = fp.open_run(folder := Path(__file__).parent / "format-2")
    stored = json.loads((folder / "summary.json").read_text())["results"]
    for row, old in zip(run.summary["results"], stored, strict=True):
        assert [row[key] for key in ("fooled", "predicted")] == [old["fooled"], old["predicted"]]
        assert row["windowed_ssim"] == pytest.approx(old["windowed_ssim"])
    assert run.timing == json.loads((folder / "timing.json").read_text()) and fp.verify(run, two_switches).ok


def test_format_3_still_opens():
    """The folder was written by release 0.3.0, from made-up images. Never write it again."""
    run = fp.open_run(folder := Path(__file__).parent / "format-3")
    stored = json.loads((folder / "summary.json").read_text())["results"]
    assert [row["fooled"] for row in run.summary["results"]] == [row["fooled"] for row in stored]
    assert [(finding.code, finding.images) for finding in run.figures.findings] == [
        ("earlier-search", 1),
        ("gradients-mislead", 4),
    ]
    assert fp.verify(run, two_switches).ok


def test_format_4_still_opens():
    """The folder was written by release 0.5.0, from made-up images. Never write it again."""
    run = fp.open_run(folder := Path(__file__).parent / "format-4")
    stored = json.loads((folder / "summary.json").read_text())["results"]
    assert [row["fooled"] for row in run.summary["results"]] == [row["fooled"] for row in stored] == [4, 4]
    assert [(finding.code, finding.images) for finding in run.figures.findings] == [("earlier-search", 2)]
    assert fp.verify(run, two_switches).ok
