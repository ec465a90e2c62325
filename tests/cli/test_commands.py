import ast
import csv
import functools
import html
import inspect
import json
import re
import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app, evaluate, options, train
from fewpixels.runs.paths import without_home
from tests import toys

NET = """
from torch import nn
print("a model that talks")
def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
"""
EVALUATE = "evaluate net.py:net data --weights w.pt --out run --device cpu"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    torch.save(toys.linear().state_dict(), "w.pt")
    clean = toys.images(18)
    for number, (image, label) in enumerate(zip(clean, toys.predictions(toys.linear(), clean), strict=True)):
        (folder := tmp_path / "data" / ("ant", "bee", "cow")[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(folder / f"{number}.png")


def cli(command, status=0):
    outcome = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert outcome.exit_code == status, outcome.output
    return outcome


@pytest.mark.slow
def test_evaluate_verify_export_and_report(tmp_path):
    summary = json.loads(
        cli(f"{EVALUATE} --k 1,3 --attack saif --attack sparse-rs --passes 30 --json").stdout
    )
    assert summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["images"], summary["clean_correct"], summary["trust"]) == (18, 18, "doubtful")
    assert [row["attack"] for row in summary["results"][::2]] == ["saif", "sparse-rs", "worst-case"]

    table = cli(f"{EVALUATE} --k 1,3 --attack saif --attack sparse-rs --passes 30 --verbose").stdout
    fooled = summary["results"][-1]["fooled"]
    assert "Clean accuracy: 100.0% (18 of 18; 82.4-100.0)" in table and f"({fooled} of 18;" in table
    assert "3 pixels" in table and "not within k" in table

    assert "0 mismatches" in cli("verify run").stdout
    cli("export run --out out")
    with (tmp_path / "out/index.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == fooled > 0
    for row in rows:
        example, source = (
            np.array(Image.open(path)) for path in (tmp_path / "out" / row["file"], row["source"])
        )
        assert (example != source).any(2).sum() == int(row["changed"])
        assert toys.predictions(toys.linear(), torch.tensor(example).permute(2, 0, 1)[None] / 255) == int(
            row["predicted"]
        )
    cli("report run")
    assert "<b>ant</b>" in (tmp_path / "run/report.html").read_text()


def test_options_reach_the_run(tmp_path):
    np.save("mask.npy", np.tri(8))
    threat = "--k 40 --eps 100/255 --unit value --target bee --region mask.npy"
    cli(f"{EVALUATE} {threat} --limit 9 --passes 9 --seed 4")
    run = fp.open_run("run")
    assert run.manifest.settings.budgets == [fp.Budget(40, 100 / 255, "value")] and run.summary["images"] == 9
    assert {example.predicted for example in run.examples()} == {1}
    assert not any((example.adversarial - example.clean).triu(1).any() for example in run.examples())


@pytest.mark.parametrize(
    ("verb", "function"),
    [
        (evaluate.evaluate, fp.evaluate),
        (train.harden, fp.harden),
        (train.classifier, fp.train_classifier),
        (train.generator, fp.train_generator),
    ],
)
def test_each_option_is_read_by_its_verb_or_passed_on_by_name(verb, function):
    """Otherwise a renamed parameter would leave its option without effect, and nobody would be told."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(verb))))
    declared = {node.arg for node in nodes if isinstance(node, ast.arg)}
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    context = SimpleNamespace(params=dict.fromkeys(declared))
    assert declared - read <= set(options.pass_options(context, function).keywords)


@pytest.mark.parametrize(("attack", "ks"), [("auto", [1, 2, 4, 8, 16, 32, 64]), ("frank-wolfe", [None])])
def test_the_default_k(attack, ks):
    results = json.loads(cli(f"{EVALUATE} --attack {attack} --passes 6 --json").stdout)["results"]
    assert [row["k"] for row in results if row["attack"] == "worst-case"] == ks


FAINT = f"{EVALUATE} --k 1 --eps 1/255"


@pytest.mark.slow
def test_fail_under_passes_a_robust_model_by_default_and_fails_a_weak_one():
    assert "Passed" in cli(f"{FAINT} --fail-under 80").stderr
    assert "under 80%" in cli(f"{EVALUATE} --out b --k 1,30 --passes 10 --fail-under 80", 1).stderr
    assert "not really attacked" in cli(f"{EVALUATE} --out c --k 1 --eps 0.001 --fail-under 80", 1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--passes 12 --shard-size 9", "the search was too short"),
        ("--attack sparse-rs --attack vertex --passes 1000", "no search of full strength"),
    ],
)
def test_weak_evidence_fails_the_gate_and_the_suggested_command_settles_it(options, reason, tmp_path):
    outcome = cli(f"{FAINT} {options} --fail-under 80", 1)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    headline = fp.open_run("run").warnings[0]
    assert summary["trust"] == "doubtful" and reason in headline
    assert summary["warnings"][0] == headline.replace(without_home(str(tmp_path / "run")), "RUN_FOLDER")
    answer, verdict, _, purpose, command = outcome.stdout.splitlines()[:5]
    assert reason in verdict and purpose == "To settle the figures:"
    page = re.sub("<.*?>", "", fp.write_report("run").read_text().partition("</h1>")[2])
    assert html.unescape(page).split("\n")[2:4] == [answer, verdict]
    assert "Passed" in cli(command.removeprefix("  fewpixels ")).stderr
    assert fp.open_run("run").trust == "sound"


def test_the_command_on_record_is_what_was_typed_less_what_changes_no_figure(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli(f"{EVALUATE} --passes 9 --seed=0 --k=5 --passes=3 --region otsu --trust --json --fail-under 100", 1)
    assert " ".join(fp.open_run("run").manifest.command) == (
        "~/net.py:net ~/data --k 5 --region otsu --attack auto --passes 3 --seed 0 --weights ~/w.pt "
        "--trust --device cpu"
    )


def test_the_command_on_record_has_no_ray_address(monkeypatch):
    evaluate, addresses = fp.evaluate, []

    @functools.wraps(evaluate)
    def without_a_cluster(*arguments, ray, **settings):
        addresses.append(ray)
        return evaluate(*arguments, **settings)

    monkeypatch.setattr(fp, "evaluate", without_a_cluster)
    cli(f"{EVALUATE} --k 1 --passes 3 --ray our-cluster")
    page = fp.write_report("run").read_text()
    assert addresses == ["our-cluster"] and "fewpixels evaluate" in page and "our-cluster" not in page


def test_the_home_folder_is_hidden_behind_a_prefix_and_through_a_link(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path / "data")
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    assert without_home(f"hf:{tmp_path}/link/vit") == "hf:~/vit"
    assert without_home(f"{tmp_path}/data/net.py:net") == "~/net.py:net"
    assert without_home("hf:google/vit") == "hf:google/vit"


@pytest.mark.parametrize("attack", ["exhaustive", "frank-wolfe"])
def test_the_suggested_command_keeps_a_default_k_that_came_from_the_attack(attack):
    cli(f"{EVALUATE} --attack {attack} --eps 1/255 --passes 3 --limit 3")
    run = fp.open_run("run")
    words = shlex.split(run.warnings[0].partition("run: fewpixels ")[2])
    cli(f"{shlex.join(words)} --passes 3")
    settings = fp.open_run(words[-1]).manifest.settings
    assert settings.budgets == run.manifest.settings.budgets and list(settings.attacks) == [attack, "auto"]


@pytest.mark.slow
def test_on_a_sample_the_gate_uses_the_lower_end_of_the_interval():
    """Wilson's interval for 9 of 9 starts at 70.1%."""
    assert "interval reaches under 71%" in cli(f"{FAINT} --limit 9 --passes 1000 --fail-under 71", 1).stderr
    cli(f"{FAINT} --limit 9 --passes 1000 --fail-under 70")


def test_fail_under_does_not_pass_on_a_model_that_hides_its_scores(tmp_path):
    (tmp_path / "hard.py").write_text(
        "from tests.toys import linear\nimport torch\n"
        "def net():\n    return lambda x, model=linear(): torch.eye(3)[model(x).argmax(1)]"
    )
    command = "evaluate hard.py:net data --out run --device cpu --k 1 --eps 1/255 --passes 40 --fail-under 80"
    assert "nothing to follow" in cli(command, 1).stderr.splitlines()[-1]


def test_other_class_names_in_the_same_folder_are_refused():
    np.savez("data.npz", images=(clean := toys.images(18)), labels=toys.predictions(toys.linear(), clean))
    command = "evaluate net.py:net data.npz --weights w.pt --out run --k 1 --passes 3 --classes"
    cli(f"{command} a,b,c")
    assert "other class names" in cli(f"{command} x,y,z", 2).stderr


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        (f"{EVALUATE} --eps 10", "10/255"),
        (f"{EVALUATE} --eps 0,5", "with a point"),
        (f"{EVALUATE} --k 1,x", "--k"),
        (f"{EVALUATE} --attack pgd", "sparse-rs"),
        (f"{EVALUATE} --size 9", "size and channels"),
        (f"{EVALUATE} --fit crop", "needs a size"),
        (f"{EVALUATE} --target dog", "not a class"),
        (f"{EVALUATE} --target 1 --fail-under 5", "targeted"),
        (f"{EVALUATE} --classes bee,cow,ant", "near chance"),
        (f"{EVALUATE} --classes ant,bee,cow,dog", "the model has 3"),
        (f"{EVALUATE} --device meta", "meta"),
        (f"{EVALUATE} --out net.py/run", "net.py"),
        ("evaluate w.pt data --out run", "timm:NAME"),
        ("verify data", "not a run"),
        ("report nowhere", "not a run"),
    ],
)
def test_bad_input_exits_2_with_one_line(command, hint):
    outcome = cli(command, 2)
    assert hint in outcome.stderr.splitlines()[-1] and not outcome.stdout


def test_verify_exits_1_if_the_weights_or_the_data_changed(tmp_path):
    cli(f"{EVALUATE} --k 2 --passes 9")
    Image.new("RGB", (8, 8)).save(next(tmp_path.glob("data/ant/*")))
    assert "have changed" in cli("verify run", 1).stderr
    (tmp_path / "data").rename("moved")
    assert "not at hand" in cli("verify run").stderr
    torch.save(toys.linear(seed=1).state_dict(), "w.pt")
    assert "weights" in cli("verify run", 1).stderr


def test_a_run_from_someone_else_runs_no_code_unasked(tmp_path, monkeypatch):
    cli(f"{EVALUATE} --k 2 --passes 9")
    monkeypatch.setattr("fewpixels.models.code.user_state_path", lambda name: tmp_path / "another-user")
    refusal = cli("verify run", 2).stderr
    assert "--trust" in refusal and "talks" not in refusal
    assert "talks" in cli("verify run --trust").stderr
    cli("verify run --model tests.toys:linear")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    settings = "--k 1,2 --passes 300 --shard-size 2 --json"
    process = subprocess.Popen([sys.executable, "-m", "fewpixels", *f"{EVALUATE} {settings}".split()])
    while not (tmp_path / "run/shards/000001.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert not fp.open_run("run").summary["complete"]
    assert cli(f"{EVALUATE} {settings}").stdout == cli(f"{EVALUATE} {settings} --out undisturbed").stdout
    for resumed, whole in zip(
        fp.open_run("run").examples(), fp.open_run("undisturbed").examples(), strict=True
    ):
        assert torch.equal(resumed.adversarial, whole.adversarial)


def test_a_run_beside_the_class_folders_resumes():
    assert len({cli(f"{EVALUATE} --out data/run --k 1 --passes 3").stdout for _ in range(2)}) == 1


def test_a_model_that_fails_during_the_search_exits_2(tmp_path):
    (tmp_path / "picky.py").write_text(
        "def net():\n    return lambda x: x.mean((2, 3)) * (1 // (len(x) < 9))"
    )
    outcome = cli("evaluate picky.py:net data --out run --device cpu", 2)
    assert "The model failed (ZeroDivisionError" in outcome.stderr


def test_the_demo_prints_a_table_and_writes_pictures(tmp_path, monkeypatch):
    """On a toy model, so that the tests download nothing."""
    model = fp.load_model("tests.toys:linear")
    model.preprocessing = fp.Preprocessing((8, 8), channels=3)
    monkeypatch.setattr("fewpixels.workflows.demo.load_model", lambda name: model)
    assert "100.0% (6 of 6" in cli("demo --device cpu").stdout
    assert (tmp_path / "runs/demo/report.html").read_text().count('alt="Adversarial image"') == 6
    cli("verify runs/demo")


def test_attacks_lists_every_name():
    assert {line.split()[0] for line in cli("attacks").stdout.splitlines()} >= set(fp.attacks.names())


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from fewpixels.cli import main; main()"
    shown = subprocess.run(
        [sys.executable, "-c", code, "evaluate", "--help"], capture_output=True, text=True, check=True
    )
    assert "MODEL" in shown.stdout


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(1, 999)), min_size=1, max_size=4))
def test_fractions_parse(fractions):
    text = ", ".join(f"{above}/{below}" for above, below in fractions)
    assert options.parse_numbers(text, "--eps") == [above / below for above, below in fractions]


@given(st.text("0123456789/.,-ex² nalif", max_size=8))
def test_any_option_text_parses_or_is_refused(text):
    for parse in (options.parse_ks, options.parse_size, lambda text: options.parse_numbers(text, "--eps")):
        try:
            assert all(value is None or np.isfinite(value) for value in parse(text))
        except fp.InputError as error:
            assert repr(text) in str(error)


@pytest.mark.slow
def test_fail_under_refuses_a_fraction_that_matters():
    cli(f"{FAINT} --passes 1000 --fail-under 0.8")
    assert "did you mean 99?" in cli(f"{EVALUATE} --k 1 --passes 1000 --out c --fail-under 0.99", 2).stderr


def test_another_standardisation_in_the_same_folder_is_named():
    cli(f"{EVALUATE} --k 1 --passes 3")
    assert "other mean or std" in cli(f"{EVALUATE} --k 1 --passes 3 --mean 0.001", 2).stderr


@pytest.mark.slow
def test_a_report_goes_to_another_file_but_over_nothing_else(tmp_path):
    cli(f"{EVALUATE} --k 1 --passes 3")
    for _ in range(2):
        cli("report run run --out both.html")
    assert (
        "side by side" in (tmp_path / "both.html").read_text() and not (tmp_path / "run/report.html").exists()
    )
    assert "not a report" in cli("report run --out net.py", 2).stderr
