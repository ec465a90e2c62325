"""The report's figures, against cases whose answers are known."""

import base64
import html
import io
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.report.answer import caution_for, how_few
from fewpixels.report.class_tables import rates_by_class
from fewpixels.report.conditions import conditions_of
from fewpixels.report.gallery import gallery_of
from fewpixels.runs.analysis.breakdown import break_down
from tests import toys


def pictures(page, alt):
    encoded = re.findall(rf'alt="{alt}" src="data:image/png;base64,([^"]+)"', page)
    return [torch.tensor(np.array(Image.open(io.BytesIO(base64.b64decode(png))))) / 255 for png in encoded]


def test_the_page_shows_the_real_example_with_its_change_ringed(tmp_path):
    clean = toys.images(1, (3, 6, 9))
    run = fp.evaluate(toys.linear((3, 6, 9)), clean, [fp.Budget(1), fp.Budget(8)], tmp_path, passes=9)
    page, (example,) = fp.write_report(run).read_text(), run.examples()
    changed = (example.adversarial != clean[0]).any(0)
    assert torch.equal(pictures(page, "Clean image")[0].permute(2, 0, 1), clean[0])
    assert torch.equal(pictures(page, "Adversarial image")[0].permute(2, 0, 1), example.adversarial)
    assert torch.equal(pictures(page, "Changes")[0].any(2), changed)
    rings = [[int(y), int(x)] for x, y in re.findall(r'cx="(\d+).5" cy="(\d+).5"', page)]
    assert rings == 2 * changed.nonzero().tolist()
    assert "Predictions kept against k" in page and "unlabelled" in page and "Clean accuracy" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)


def switches(x):
    """Class 1 if the last pixel of the first row is lit, and class 2 if the first two of the last row are."""
    return torch.stack(
        [0.9 + 9 * x[:, 0, 5, 5], x[:, 0, 0, -1] - 9 * x[:, 0, 6, 6], x[:, 0, -1, :2].mean(1)], 1
    )


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """Of class 0: three images fall to one pixel, two to two, and one to none. One of class 2 is wrong."""
    clean, region = torch.zeros(7, 1, 130, 70), torch.zeros(130, 70, dtype=torch.bool)
    clean[3:5, 0, 6, 6] = clean[5, 0, 5, 5] = 1
    region[0, -1] = region[-1, :2] = True
    budgets, out = [fp.Budget(1), fp.Budget(2)], tmp_path_factory.mktemp("known")
    method = ["sparse-rs", "local-search"]
    return fp.evaluate(
        switches, (clean, [0] * 6 + [2]), budgets, out, method=method, region=region, passes=100, shard_size=3
    )


def test_the_verdict_and_the_tables_by_class(known):
    breakdown = break_down(known)
    assert how_few(known.figures) == (
        "Half of the 6 images that the model gets right fall to 1 pixel (95% interval: 1 or more), and 5 in "
        "all to 2. Changes had to keep to a region."
    ) and "7 images give wide" in caution_for(known.figures.planned)
    assert "within a given mask" in conditions_of(known)["Threat model"]
    rows = {name: [text for text, _ in cells] for name, cells in rates_by_class(known, breakdown, 99).rows}
    assert rows == {"class 2": ["1", "0%", "0%", "0%"], "class 0": ["6", "100%", "50%", "17%"]}
    assert breakdown.turns == {(0, 1): 3, (0, 2): 2}


def test_classes_take_turns_in_the_gallery_each_with_its_sparsest_example_first(tmp_path):
    budgets = [fp.Budget(k) for k in (1, 2, 4, 9)]
    run = fp.evaluate(toys.linear(), toys.images(30), budgets, tmp_path, passes=30)
    sizes = sorted((example.changed, example.label) for example in run.examples())
    sparsest = {label: changed for changed, label in reversed(sizes)}
    assert len(sparsest) == 3 and sizes[0][0] < sizes[-1][0]
    cards = gallery_of(run, break_down(run), most_cards=6, most_bytes=10**6)
    assert [card.label for card in cards] == 2 * sorted(sparsest, key=lambda label: (sparsest[label], label))
    assert {card.label: int(card.changed.split()[0]) for card in cards[:3]} == sparsest
    assert gallery_of(run, break_down(run), 6, cards[0].page_bytes + cards[1].page_bytes) == cards[:2]


def test_the_heat_map_counts_changed_pixels_where_they_are(known):
    breakdown = break_down(known)
    expected = torch.zeros(44, 24, dtype=torch.long)
    expected[0, 23], expected[43, 0] = 3, 4
    assert breakdown.cell == 3 and torch.equal(breakdown.heat, expected)


def test_a_large_image_has_a_close_up_of_its_change(known):
    page = fp.write_report(known).read_text()
    before, after = (pictures(page, f"Close-up {when}")[0] for when in ("before", "after"))
    assert before.shape == (7, 15) and (after != before).nonzero().tolist() == [[0, 14]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "sparse-rs"])
def test_the_passes_on_record_are_those_that_the_model_saw(tmp_path, method):
    """No example can succeed, so each search spends all that it may."""
    budgets = [fp.Budget(k, 1 / 255) for k in (1, 2, 3)]
    run = fp.evaluate(toys.linear(), toys.images(2), budgets, tmp_path, method=method, passes=120)
    assert not any(row.success.count for row in run.figures.rows)
    assert break_down(run).passes == 2 * 120 * (1 if method == "auto" else 3)


def test_a_targeted_run_gives_no_robust_accuracy(tmp_path):
    clean = toys.images()
    data = clean, toys.predictions(toys.linear(), clean)
    run = fp.evaluate(toys.linear(), data, [fp.Budget(1), fp.Budget(9)], tmp_path, targets=1, passes=9)
    page = fp.write_report(run).read_text()
    assert "reach their target" in page and "Reached the target against k" in page
    assert "Robust accuracy" not in page


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"budgets": fp.Budget(1, 0.001)}, "not really attacked"),
        ({"method": "pgd0"}, "no search of full strength"),
    ],
)
def test_a_failed_attack_is_not_to_be_signed_off(tmp_path, options, reason):
    options = {"budgets": fp.Budget(1, 1 / 255)} | options
    run = fp.evaluate(toys.linear(), toys.images(4), out=tmp_path, passes=9, **options)
    assert re.search(f"Do not sign this off.*{reason}", fp.write_report(run).read_text())


def test_a_partial_run_says_so(tmp_path):
    run = fp.evaluate(toys.linear(), toys.images(4), fp.Budget(1), tmp_path, passes=3)
    run.folder.shard_path(0).unlink()
    assert "void: the run is partial" in fp.write_report(tmp_path).read_text()


@pytest.mark.slow
def test_runs_of_every_format_go_side_by_side(tmp_path):
    stored = sorted((Path(__file__).parents[1] / "runs").glob("format-*"))
    page = fp.write_report(*(shutil.copytree(each, tmp_path / each.name) for each in stored)).read_text()
    assert page.count("<article>") == len(stored) > 3 and "These runs differ in their" in page


@pytest.mark.slow
def test_the_page_stays_small_with_10000_images_in_1000_classes_and_with_photos(tmp_path):
    class Fragile(nn.Module):
        def forward(self, images):
            return nn.functional.one_hot((images.flatten(1).sum(1) * 255).round().long() % 1000, 1000).float()

    def run(name, images):
        budgets = [fp.Budget(k) for k in range(1, 8)]
        return fp.evaluate(
            Fragile(), images, budgets, tmp_path / name, method="sparse-rs", passes=2, shard_size=2500
        )

    many, photos = run("many", toys.images(10_000, (1, 4, 4))), run("photos", toys.images(20, (3, 256, 256)))
    assert many.figures.weakest.success.count > 9000 and photos.figures.weakest.success.count > 18
    for runs in ([many], [photos], [photos, many, photos]):
        page = fp.write_report(*runs)
        assert page.stat().st_size < 9_000_000 and page.read_text().count("<figure data-class") > 9


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--k 2,1 --eps 10/255,0.3 --unit value --attack saif --attack auto --limit 5 --seed 3",
        "--k all --attack frank-wolfe --target b --region mask.npy --mean 0.5 --std 0.1,0.2,0.3",
        "--classes names.txt --size 8x8 --fit resize-crop:0.9 --tuning off --shard-size 2 --target random",
    ],
)
def test_the_command_on_the_page_repeats_the_run_from_any_folder(tmp_path, monkeypatch, options):
    (home := tmp_path / "a user's home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    torch.save(toys.linear(seed=2).state_dict(), "w.pt")
    np.savez("my data.npz", images=toys.images(9), labels=list("abc") * 3)
    np.save("mask.npy", np.tri(8))
    Path("names.txt").write_text("c, sea\nb\na")
    first = (
        f"evaluate tests.toys:linear 'my data.npz' --weights w.pt --passes 6 --allow-low-accuracy {options}"
    )
    assert CliRunner().invoke(app, [*shlex.split(first), "--out", "run"]).exit_code == 0
    page = fp.write_report("run").read_text()
    program, *words = shlex.split(html.unescape(re.search('class="repeat">(.*?)</code>', page)[1]))
    monkeypatch.chdir(tmp_path)
    assert program == "fewpixels" and CliRunner().invoke(app, words).exit_code == 0
    one, two = fp.open_run(home / "run"), fp.open_run("run-again")
    assert one.manifest == two.manifest and one.summary == two.summary and "home" not in page


def test_a_run_from_python_shows_the_call_that_repeats_it(tmp_path):
    run = fp.evaluate(toys.linear(), toys.images(2), fp.Budget(1), tmp_path, passes=3)
    assert "fp.evaluate(model, data, [fp.Budget(1, 1.0," in fp.write_report(run).read_text()


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: (x * 255).round().byte()])
def test_a_result_shows_itself_in_a_notebook(convert):
    clean = toys.images(6)
    result = fp.attack(
        toys.linear(), convert(clean), toys.predictions(toys.linear(), clean), fp.Budget(9), passes=9
    )
    shown = result._repr_html_()
    assert "Robust accuracy" in shown and f"({int(result.success.sum())} of 6;" in shown
    assert torch.equal(
        convert(pictures(shown, "Adversarial image")[0].permute(2, 0, 1)), result.adversarial[0]
    )
    assert torch.equal(pictures(shown, "Clean image")[0].permute(2, 0, 1), clean[0])


def test_a_run_shows_itself_in_a_notebook(known):
    shown = known._repr_html_()
    assert how_few(known.figures) in shown and "<table" in shown and len(pictures(shown, "Changes")) == 4
    assert "<script" not in shown and "<body" not in shown


@pytest.mark.parametrize(
    "hide",
    [
        lambda x, scores: torch.eye(3)[scores.argmax(1)],
        lambda x, scores: scores.where(((x - 0.5).abs() < 0.3).flatten(1).all(1, keepdim=True), torch.nan),
    ],
)
def test_a_model_that_hides_its_scores_is_not_to_be_signed_off(tmp_path, hide):
    model, clean = toys.linear(), (toys.images(6) * 127 + 64).round() / 255
    run = fp.evaluate(lambda x: hide(x, model(x)), clean, fp.Budget(1), tmp_path, passes=25)
    assert re.search(
        "Do not sign this off.*(scores were flat|scores were NaN)", fp.write_report(run).read_text()
    )
