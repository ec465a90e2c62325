"""Both reproductions from end to end, on toy data and at a toy scale."""

import csv
import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.models.model import Model, ModelSource, Network
from fewpixels.workflows.papers.fsaa import protocols as fsaa_protocols
from fewpixels.workflows.papers.fsaa.protocols import FSAAProtocol, TrainingConfig
from fewpixels.workflows.papers.saif import jobs as saif
from fewpixels.workflows.papers.saif import protocols as saif_protocols
from fewpixels.workflows.papers.saif.protocols import Workload
from tests import radar, toys

pytestmark = pytest.mark.slow

TOY_FSAA = FSAAProtocol(
    "toy",
    {
        "shufflenet": TrainingConfig(
            "chip", {"epochs": 12, "batch_size": 8, "augment": "none"}, 1, ablate=True
        )
    },
    "compact",
    test_images=None,
    baseline_images=4,
    timed_images=2,
    passes=dict.fromkeys(("laa", "sparsefool", "trpg", "tsaa-peng"), 30),
    side=16,
)
TOY_WORKLOAD = Workload(6, {"others": 12}, columns=(2,), epsilons=(255,), baseline_epsilons=(255,))
TOY_SAIF = replace(saif_protocols.PROTOCOLS["quick"], name="toy", cifar=TOY_WORKLOAD, imagenet=TOY_WORKLOAD)


def command(*arguments):
    return CliRunner().invoke(app, ["reproduce", *map(str, arguments), "--device", "cpu"])


def cells(out, number):
    with (out / f"tables/table-{number}.csv").open(newline="") as file:
        return {(row["block"], row["row"], row["column"]): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def chips(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("mstar"), np.random.default_rng(0)
    for split, count in (("TRAIN", 20), ("Test", 5)):
        for name, shape in (("BMP-2", np.s_[6:10, 2:14]), ("=T72|x", np.s_[2:14, 6:10])):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 30, (16, 16), np.uint8)
                pixels[shape] += 90
                Image.fromarray(pixels).save(root / split / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def fsaa_out(chips, tmp_path_factory):
    out = tmp_path_factory.mktemp("fsaa")
    fp.plan_fsaa(chips, out, protocol=TOY_FSAA, device="cpu").run()
    return out


def test_fsaa_tables_hold_the_runs_figures_beside_the_published_ones(fsaa_out):
    accuracy, changed = cells(fsaa_out, 3), cells(fsaa_out, 5)
    for row, method, published, images in (
        ("fsaa", "fsaa", 12.82, 10),
        ("laa (reconstruction)", "laa", 27.18, 4),
    ):
        run = fp.open_run(fsaa_out / "runs/shufflenet/attack" / method)
        cell = accuracy["Method", row, "ShuffleNet"]
        assert float(cell["ours"]) == pytest.approx(100 * run.summary["results"][0]["robust_accuracy"])
        assert (float(cell["published"]), int(cell["images"])) == (published, images)
        assert fp.verify(run).ok
    examples = fp.open_run(fsaa_out / "runs/shufflenet/attack/sparsefool").examples()
    share = np.mean([(example.clean != example.adversarial).float().mean() for example in examples])
    assert float(changed["Method", "sparsefool", "ShuffleNet"]["ours"]) == pytest.approx(100 * share)
    missing = accuracy["Method", "fsaa", "GoogLeNet"]
    assert (missing["ours"], missing["status"], missing["published"]) == ("", "not run", "4.58")
    assert "not run / 4.58" in (fsaa_out / "tables.md").read_text()

    seconds = {
        row: float(cell["ours"])
        for (_, row, model), cell in cells(fsaa_out, 6).items()
        if model == "ShuffleNet"
    }
    ratio, fsaa_seconds = seconds.pop("fastest baseline over fsaa"), seconds.pop("fsaa")
    assert len(seconds) == 4 and ratio == pytest.approx(min(seconds.values()) / fsaa_seconds)
    assert sum(cell["status"] == "run" for cell in cells(fsaa_out, 7).values()) == 12
    for name in ("figure-4", "figure-5"):
        assert np.asarray(Image.open(fsaa_out / f"pictures/{name}.png")).std() > 10


def test_class_names_are_matched_loosely_and_stay_text(fsaa_out):
    counts = cells(fsaa_out, 2)
    assert [counts["Class", "BMP-2", "Test"][key] for key in ("ours", "published")] == ["5", "196"]
    assert counts["Class", "'=T72|x", "Training"]["ours"] == "20"
    assert r"| =T72\|x | 20 | 5 |" in (fsaa_out / "tables/table-2.md").read_text()
    assert r"=T72$|$x & 20 & 5 \\" in (fsaa_out / "tables/table-2.tex").read_text()
    assert r"Pixels changed, \%" in (fsaa_out / "tables/table-7.tex").read_text()


def test_the_protocol_is_recorded_under_the_keys_of_format_1(fsaa_out):
    """They are the names of fields, so renaming one would lock every user out of their folder."""
    record = json.loads((fsaa_out / "reproduction.json").read_text())
    assert list(record) == ["format", "paper", "protocol", "seed", "data"] and record["format"] == 1
    fsaa, saif_protocol = record["protocol"], asdict(TOY_SAIF)
    for stored, keys in (
        (fsaa, "name recipes generator test_images baseline_images timed_images passes side"),
        (fsaa["recipes"]["shufflenet"], "architecture options generator_epochs ablate"),
        (saif_protocol["cifar"], "images passes columns epsilons baseline_epsilons"),
        (
            saif_protocol,
            "name cifar imagenet timed_images classifier classifier_epochs generator generator_epochs "
            "further_epsilons",
        ),
    ):
        assert set(stored) == set(keys.split())


def test_a_repeat_does_only_what_is_missing(chips, fsaa_out, tmp_path):
    out = shutil.copytree(fsaa_out, tmp_path / "copy")
    shutil.rmtree(out / "runs/shufflenet/attack/trpg")
    kept = {path: path.stat().st_mtime_ns for path in out.rglob("*.safetensors")}
    plan = fp.plan_fsaa([chips / "Test", chips / "TRAIN"], out, protocol=TOY_FSAA, device="cpu")
    assert list(plan.estimate().seconds) == ["shufflenet/attack/trpg"]
    assert plan.only("*/trpg", "*/fsaa").run().read_text() == (fsaa_out / "tables.md").read_text()
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_another_study_or_a_used_folder_is_refused(chips, fsaa_out, tmp_path):
    with pytest.raises(fp.InputError, match="another seed"):
        fp.plan_fsaa(chips, fsaa_out, protocol=TOY_FSAA, seed=1).run()
    (tmp_path / "tables.md").write_text("mine")
    for arguments, message in (
        ((chips, "--out", fsaa_out), "another protocol"),
        ((chips, "--out", tmp_path), "not an empty folder"),
        ((chips / "TRAIN", "--out", tmp_path / "a"), "neither the folders train and test"),
        ((chips / "TRAIN", chips / "TRAIN", "--out", tmp_path / "a"), "is a training image"),
        ((chips, "--out", tmp_path / "a", "--protocol", "huge"), "quick, medium, full"),
        ((chips, "--out", tmp_path / "a", "--only", "vgg*"), "No job matches"),
    ):
        result = command("fsaa", *arguments)
        assert result.exit_code == 2 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["tables.md"]


def test_the_estimate_writes_nothing_and_grows_with_the_work(chips, tmp_path, monkeypatch):
    monkeypatch.setitem(fsaa_protocols.PROTOCOLS, "full", TOY_FSAA)
    result = command("fsaa", chips, "--out", tmp_path / "a", "--protocol", "full", "--estimate")
    assert "19 jobs to do" in result.stdout and "shufflenet/train/classifier" in result.stdout
    assert not any(tmp_path.iterdir())
    seconds = fp.plan_fsaa(chips, tmp_path, protocol=TOY_FSAA).only("*laa").estimate().seconds
    assert seconds["shufflenet/attack/laa"] == pytest.approx(2 * seconds["time/shufflenet/laa"])


def cifar_folder(root, model):
    root.mkdir()
    for seed, name in enumerate(("test_batch.bin", "data_batch_1.bin")):
        images = toys.images(40, (3, 32, 32), seed)
        records = torch.cat([toys.predictions(model, images)[:, None], (images * 255).round().flatten(1)], 1)
        (root / name).write_bytes(records.byte().numpy().tobytes())
    return root


def test_saif_tables_on_cifar_and_imagenet(tmp_path, monkeypatch):
    cifar_model = toys.linear((3, 32, 32), classes=10)
    steps = fp.Preprocessing(size=(16, 16), channels=3)
    wide = nn.Sequential(toys.linear((3, 16, 16), classes=600))
    photo_model = Model(Network(wide, steps), ModelSource("toy"))
    monkeypatch.setattr(saif, "load_model", lambda _: photo_model)
    photos, lines = toys.images(8, (3, 16, 16)), ["file,label,x0,y0,x1,y1"]
    for number, (photo, label) in enumerate(zip(photos, toys.predictions(wide, photos), strict=True)):
        Image.fromarray((photo * 255).round().byte().permute(1, 2, 0).numpy()).save(
            tmp_path / f"{number}.png"
        )
        lines.append(f"{number}.png,{int(label)},0,0,15,14")
    (tmp_path / "photos.csv").write_text("\n".join(lines))
    data, out = [tmp_path / "photos.csv", cifar_folder(tmp_path / "cifar", cifar_model)], tmp_path / "out"
    plan = fp.plan_saif(data, out, protocol=TOY_SAIF, cifar_model=cifar_model, device="cpu")
    plan.only("cifar/*", "resnet50/*/saif", "*/frank-wolfe", "*/saif-cw", "loc*/saif", "time/sapf").run()

    table, block = cells(out, 7), "CIFAR-10, eps 255/255"
    for method in ("saif", "sparsefool", "tsaa-he", "strattack"):
        result = fp.open_run(out / "runs/cifar/untargeted/eps-255" / method).summary["results"][0]
        assert (result["k"], result["unit"]) == (5, "value")
        assert int(table[block, method, "k = 5"]["count"]) == result["fooled"]
    strict, raw = (table[block, row, "k = 5"] for row in ("saif", "saif, raw iterate (not within k)"))
    assert strict["published"] == raw["published"] == "94.46"
    assert int(raw["count"]) >= int(strict["count"]) > 0
    assert table[block, "saif", "k = 1"]["status"] == "not run"
    assert "dense-method-cut for strattack" in (out / "tables.md").read_text()
    for number in range(1, 9):
        assert {cell["status"] for cell in cells(out, number).values()} == {"run", "not run"}
    highest = [
        float(cells(out, 3)[f"k = {k}", "saif, untargeted", "Highest that k allows"]["ours"])
        for k in (200, 2000)
    ]
    assert highest == pytest.approx([200 / 240, 1])
    assert fp.open_run(out / "runs/cifar/targeted/eps-255/saif").summary["targeted"]
    assert (out / "pictures/figure-4-cifar.png").exists() and (out / "pictures/figure-6.png").exists()

    other = fp.plan_saif(data[1], out, protocol=TOY_SAIF, cifar_model=toys.linear((3, 32, 32), 10, seed=1))
    with pytest.raises(fp.InputError, match="another CIFAR-10 model"):
        other.only("*/jsma").run()
    with pytest.raises(fp.InputError, match="Give a --model"):
        fp.plan_saif(data[1] / "test_batch.bin", out)


def test_raw_chips_are_split_by_their_depression(tmp_path):
    vehicles = [("t72_tank", "132", 17)] * 3 + [("t72_tank", "132", 15), ("bmp2_tank", "9563", 17)]
    for number, (target, serial, depression) in enumerate([*vehicles, ("t72_tank", "132", 30)]):
        radar.write_chip(
            tmp_path / f"raw/HB{number}.000", target=target, serial=serial, depression=depression
        )
    fp.plan_fsaa(tmp_path / "raw", tmp_path / "out", protocol=TOY_FSAA, scale="db").only("chips").run()
    counts = cells(tmp_path / "out", 2)
    for name, expected in (("T72", ["3", "1"]), ("BMP2", ["1", "0"])):
        assert [counts["Class", name, split]["ours"] for split in ("Training", "Test")] == expected
