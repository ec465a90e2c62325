"""A run that grows keeps its examples, pays only for what is new, and claims no more than was searched."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from fewpixels.data.selection import Selection, nested_sample
from fewpixels.report.conditions import conditions_of
from fewpixels.runs.store import folder as folder_module
from tests import jobs, toys

SIDE = 12
# Each image has one weak value, at this place. Those with 255 have none.
WEAK = torch.tensor([3, 8, 15, 25, 35, 70, 255, 255])
CLEAN = torch.zeros(len(WEAK), 1, SIDE, SIDE)
CLEAN[:, 0, -1, -1] = WEAK / 255


def weak_spot(images):
    """Class 1 once the value that the last one points at is lit."""
    flat = images.flatten(1)
    points_at = torch.arange(flat.shape[1]) == (flat[:, -1:] * 255).round()
    return torch.stack([0.5 + 0 * flat[:, 0], (flat * points_at).sum(1) + flat[:, :-1].sum(1) / 100], 1)


@dataclass(frozen=True)
class Walk:
    """Lights value n in its n-th pass, so it fools an image in one pass more than the weak value's place."""

    def run(self, search):
        for _ in search.steps():
            units = (search.passes.spent % (SIDE**2 - 1)).unsqueeze(1)
            search.propose(search.at(search.upper, units), units)
            PAID.append(len(units))


@dataclass(frozen=True)
class AnytimeWalk:
    anytime = True

    def run(self, search):
        STARTS.append(search.nearest.clone())
        search.stage(Walk(), effort="scores")


PAID, STARTS = [], []


def walk(out, passes, ks=(1,), method=None, data=CLEAN, **more):
    """The run, and the passes that this call paid for."""
    PAID.clear()
    STARTS.clear()
    options = {"method": method or AnytimeWalk(), "passes": passes, "tuning": "off", "progress": False} | more
    return fp.evaluate(weak_spot, data, [fp.Budget(k) for k in ks], out, **options), sum(PAID)


def cost(passes, weak=WEAK):
    return int((weak + 1).clamp(max=passes).sum())


def fooled(run):
    return [row["fooled"] for row in run.summary["results"]]


def files(path):
    return {file.name: file.read_bytes() for file in sorted(path.glob("shards/0*"))}


@pytest.mark.slow
def test_more_passes_cost_an_anytime_attack_the_difference_and_any_other_a_new_start(tmp_path):
    assert walk(tmp_path / "a", 10)[1] == cost(10)
    run, paid = walk(tmp_path / "a", 40)
    assert paid == cost(40) - cost(10) and fooled(run) == [5, 5]
    # It went on from its nearest misses.
    assert ((STARTS[0].flatten(1) != CLEAN[2:].flatten(1)).sum(1) == 1).all()
    assert run.summary == walk(tmp_path / "whole", 40)[0].summary and walk(tmp_path / "a", 40)[1] == 0

    walk(tmp_path / "b", 10, method=Walk())
    run, paid = walk(tmp_path / "b", 40, method=Walk())
    assert paid == cost(40, WEAK[2:]) and fooled(run) == [5, 5]
    assert run.summary["results"][0]["passes"] == cost(10) + paid == next(run.shards()).total_passes.sum()


@pytest.mark.slow
def test_a_larger_limit_pays_for_the_new_images_alone_and_ends_as_one_run(tmp_path):
    options = {"shard_size": 2, "targets": "random"}
    _, first = walk(tmp_path / "run", 30, limit=3, **options)
    full_shard = files(tmp_path / "run")["000000.safetensors"]
    paid = [walk(tmp_path / "run", 30, limit=limit, **options)[1] for limit in (6, None)]
    run, whole = fp.open_run(tmp_path / "run"), walk(tmp_path / "whole", 30, **options)[0]
    assert first + sum(paid) == cost(30) and files(run.path)["000000.safetensors"] == full_shard
    assert run.summary == whole.summary and run.manifest.data.sha256 == whole.manifest.data.sha256


def test_a_new_attack_or_budget_is_searched_and_nothing_else_is(tmp_path):
    walk(tmp_path, 10, ks=[2])
    # The examples so far change one pixel, so they count for k = 1 as they are.
    run, paid = walk(tmp_path, 10, ks=[1, 2])
    assert paid == cost(10, WEAK[2:]) and fooled(run) == [2, 2, 2, 2]
    run, paid = walk(tmp_path, 10, ks=[1, 2], method=[Walk(), AnytimeWalk()])
    assert paid == cost(10) + cost(10, WEAK[2:]) and fooled(run) == [2] * 6
    spent = [row["passes"] for row in run.summary["results"][:4]]
    assert spent == [cost(10), cost(10, WEAK[2:]), cost(10, WEAK[2:]), cost(10)]
    assert walk(tmp_path, 10, ks=[1, 2], method=[AnytimeWalk(), Walk()])[1] == 0


@pytest.mark.slow
def test_growing_every_way_at_once_reaches_the_closed_form_and_keeps_each_example(tmp_path):
    model, clean = toys.linear(classes=2), toys.images(24)
    labels, out = toys.predictions(model, clean), tmp_path / "run"
    first = fp.evaluate(model, (clean, labels), fp.Budget(4), out, passes=60, limit=9)
    before = [shard.rebuild(torch.arange(len(shard.example_row)))[1] for shard in first.shards()]
    budgets = [fp.Budget(k) for k in (2, 4, 6)]
    run = fp.evaluate(model, (clean, labels), budgets, out, method=["vertex", "auto"], passes=90)
    for row in run.figures.rows:
        assert row.success.count == toys.breakable(model, clean, labels, row.budget).sum()
    assert len(before[0]) and torch.equal(
        next(run.shards()).rebuild(torch.arange(len(before[0])))[1], before[0]
    )
    assert fp.verify(run, model).ok and fp.export(run, tmp_path / "out") == run.figures.weakest.success.count
    with pytest.raises(fp.InputError, match="Open it again"):
        list(first.examples())


def test_a_new_k_starts_from_the_examples_and_leaves_the_old_evidence(tmp_path):
    @dataclass(frozen=True)
    class Sheds:
        """From the clean image it lights three values. From an example it drops the first change."""

        anytime = minimises = True

        def run(self, search):
            values = search.nearest.clone()
            lit = values[:, 0, 2] == 1
            values[:, 0, 1:4], values[:, 0, 1] = 1, (~lit).float()
            search.probe(values)

    first, _ = walk(tmp_path, 60, ks=[3], method=Sheds())
    old = next(first.shards())
    run, _ = walk(tmp_path, 60, ks=[2, 3], method=Sheds())
    new = next(run.shards())
    assert fooled(run)[:2] == [1, 1] and new.example_pixels.tolist() == [3, 2]
    assert torch.equal(new.passes[:, :, 1:], old.passes) and (new.passes[:, :, 0] == 1).all()


def test_from_the_default_to_a_number_only_the_images_under_it_go_on(tmp_path, monkeypatch):
    def stops_two_early(_, search):
        spent = search.passes.spent
        search.passes.cap(torch.where(spent > 0, 99, torch.where(search.clean[:, 0, -1] == 1, 5, 30)))
        Walk().run(search)

    monkeypatch.setattr(AnytimeWalk, "run", stops_two_early)
    first, _ = walk(tmp_path, None)
    shard = next(first.shards())
    first.folder.write_shard(first.manifest, 0, replace(shard, stopped_at=(~shard.fooled()).long()))
    run, paid = walk(tmp_path, 20)
    shard = next(run.shards())
    assert paid == 2 * 15 and shard.passes.flatten().tolist() == [4, 9, 16, 26, 30, 30, 20, 20]
    assert shard.stopped_at.flatten().tolist() == [0, 0, 0, 0, 1, 1, 0, 0]
    assert conditions_of(run)["Attacks"].endswith("were the default, then 20")


def test_a_fixed_schedule_is_not_run_again_with_fewer_passes_than_its_default(tmp_path):
    @dataclass(frozen=True)
    class Once:
        def run(self, search):
            search.propose(search.clean)
            PAID.append(len(search.clean))

    paid = [walk(tmp_path, passes, method=Once())[1] for passes in (5, None, 50, 2000, 2001, None)]
    assert paid == [8, 8, 0, 0, 8, 0]


@pytest.mark.parametrize(
    ("passes", "late", "closing"), [(31, [3], [4, 5, 6, 7]), (40, [3, 4], [5, 6, 7]), (144, [], [])]
)
def test_only_a_much_longer_search_lifts_the_doubt(tmp_path, passes, late, closing):
    first, _ = walk(tmp_path, 30)
    shard = next(first.shards())
    marks = {"fell_late": (WEAK == 25).view(-1, 1, 1), "closing_in": ~shard.fooled()}
    first.folder.write_shard(first.manifest, 0, replace(shard, **marks))
    shard = next(walk(tmp_path, passes)[0].shards())
    assert shard.fell_late.flatten().nonzero().flatten().tolist() == late
    assert shard.closing_in.flatten().nonzero().flatten().tolist() == closing
    assert torch.equal(shard.score_passes.flatten(), (WEAK + 1).clamp(max=passes))


def test_a_fault_stays_on_record_unless_the_new_search_overrules_it(tmp_path):
    def codes(passes, budgets):
        run = fp.evaluate(weak_spot, CLEAN[:, :, -2:], budgets, tmp_path, method="exhaustive", passes=passes)
        return {finding.code for finding in run.figures.findings} & {"no-room", "not-exhausted"}

    budgets = [fp.Budget(1), fp.Budget(1, 0.001)]
    assert codes(4, budgets) == {"no-room", "not-exhausted"} and codes(99, budgets) == {"no-room"}


@pytest.mark.slow
def test_growth_excuses_no_other_change(tmp_path):
    first, _ = walk(tmp_path, 2, ks=[1, 2], limit=4)
    changed = CLEAN.clone()
    changed[next(first.shards()).indices[-1], 0, 5, 5] = 1
    before = files(tmp_path), (tmp_path / "manifest.json").read_bytes()
    for named, change in {
        r"passes \(it has 2\)": {"passes": 1},
        r"limit \(it has 4\)": {"limit": 3},
        r"budgets \(it has 1 pixel, eps 1; 2 pixels": {"ks": [1, 3]},
        r"attacks \(it has AnytimeWalk": {"method": Walk()},
        "seed": {"seed": 1},
        "data": {"data": changed},
    }.items():
        with pytest.raises(fp.InputError, match=f"with other {named}"):
            walk(tmp_path, **{"passes": 20, "ks": [1, 2, 3], "limit": 6} | change)
    assert before == (files(tmp_path), (tmp_path / "manifest.json").read_bytes())


def stopped_after(writes, monkeypatch, *arguments, **options):
    write, allowed = folder_module.write_atomically, iter(range(writes))

    def write_or_stop(*what):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(*what)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(folder_module, "write_atomically", write_or_stop)
        walk(*arguments, **options)


@pytest.mark.slow
def test_an_extension_that_is_stopped_at_any_write_is_partial_and_resumes(tmp_path, monkeypatch):
    first, _ = walk(tmp_path / "first", 9, limit=6, shard_size=4)
    kept = {example.index for example in first.examples()}
    assert kept
    whole, _ = walk(shutil.copytree(first.path, tmp_path / "whole"), 16, ks=[1, 2])
    for writes in range(3):
        out = shutil.copytree(first.path, tmp_path / str(writes))
        stopped_after(writes, monkeypatch, out, 16, ks=[1, 2])
        run = fp.open_run(out)
        assert not (out / "summary.json").exists() and kept <= {example.index for example in run.examples()}
        if writes:
            assert (run.summary["images"], run.trust) == (4 * (writes - 1), "void")
            assert not run.summary["complete"] and fp.verify(run, weak_spot).ok
        jobs.assert_same(walk(out, 16, ks=[1, 2])[0], whole)


def test_an_extension_that_has_saved_nothing_can_be_taken_back(tmp_path, monkeypatch):
    summary = walk(tmp_path, 10)[0].summary
    stopped_after(1, monkeypatch, tmp_path, 50)
    run, paid = walk(tmp_path, 10)
    assert paid == 0 and run.summary == summary == json.loads((tmp_path / "summary.json").read_text())


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0.01, 1), st.integers(0, 99))
def test_a_larger_sample_contains_a_smaller_and_each_class_has_its_share(sizes, share, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).flip(0)
    count = max(1, int(share * len(labels)))
    sample = nested_sample(labels, count, seed)
    assert len(sample.unique()) == count and torch.isin(nested_sample(labels, count - 1, seed), sample).all()
    shares = torch.tensor(sizes) * count / len(labels)
    assert (labels[sample].bincount(minlength=len(sizes)) - shares).abs().max() < 2


def test_equal_classes_get_equal_parts_and_small_classes_a_fair_chance():
    labels = torch.arange(100) % 10
    assert labels[nested_sample(labels, 30, 5)].bincount().tolist() == [3] * 10
    labels = torch.cat([torch.zeros(20, dtype=torch.long), torch.arange(1, 21)])
    chances = torch.cat([nested_sample(labels, 10, seed) for seed in range(400)]).bincount() / 400
    assert (chances - 0.25).abs().max() < 0.08


def test_the_sample_of_an_earlier_release_is_still_known():
    """The folder was written by release 0.8.0, with a limit. Never write it again."""
    run = fp.open_run(Path(__file__).parent / "format-5-limit")
    indices = torch.cat([shard.indices for shard in run.shards()])
    assert run.was_made_from(CLEAN) and not torch.equal(indices, Selection(CLEAN, 4, 0).indices)
    # One search served both of its budgets.
    assert sum(shard.total_passes.sum() for shard in run.shards()) == run.summary["results"][0]["passes"]


def test_format_6_still_opens():
    """The folder was extended by release 0.9.0, and its first shard is tied to its first manifest."""
    run = fp.open_run(Path(__file__).parent / "format-6")
    assert fooled(run) == [4, 4] and run.summary["complete"] and fp.verify(run, weak_spot).examples == 4


def test_format_7_still_opens():
    """The folder was written by release 0.10.0, for a certified model."""
    run = fp.open_run(Path(__file__).parent / "format-7")
    assert fooled(run) == [0, 6, 0, 6] and run.certificate().radius.tolist() == [4, 4, 3, 4, 4, 4]
    assert [row["certified_accuracy"] for row in run.summary["results"]] == [1, 0, 1, 0]


def test_format_8_still_opens():
    """The folder was written by release 0.11.0, with patches."""
    run = fp.open_run(Path(__file__).parent / "format-8")
    assert (
        run.summary == json.loads((run.path / "summary.json").read_text())
        and fp.verify(run, toys.linear()).ok
    )
    assert [len(example.squares) for example in run.examples()] == [1, 1, 1]
