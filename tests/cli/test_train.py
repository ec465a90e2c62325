import json

import numpy as np
import pytest

import fewpixels as fp
from tests import radar
from tests.cli.test_commands import cli

TRAIN = "--split train --batch-size 8 --device cpu"


@pytest.fixture(autouse=True)
def _raw_chips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vehicles = ("bmp2_tank", "9563"), ("t72_tank", "132")
    for number, (image, label) in enumerate(zip(*radar.bars(60, (1, 18, 18)), strict=True)):
        (target, serial), depression = vehicles[label], 17 if number < 48 else 15
        magnitude = 3 * np.pad(image[0].numpy(), 2 * int(label), "reflect")
        radar.write_chip(
            tmp_path / f"raw/HB{number}.000", magnitude, target=target, serial=serial, depression=depression
        )


@pytest.mark.slow
def test_from_raw_chips_to_a_verified_one_step_attack():
    command = f"train classifier chip raw --out net.safetensors --epochs 8 --scale qpm --test raw {TRAIN}"
    lines = cli(command).stdout.splitlines()
    assert lines[0].startswith("Test accuracy: 100.0% (12 of 12")
    assert [line.split() for line in lines[3:5]] == [["BMP2", "6", "0"], ["T72", "0", "6"]]
    assert json.loads(cli(f"{command} --json").stdout)["test_confusion"] == [[1, 1, 6], [7, 7, 6]]
    steps = fp.load_model("net.safetensors").preprocessing
    assert steps == fp.Preprocessing((18, 18), "crop", 1, scale="quarter-power")

    made = cli(
        f"train generator net.safetensors raw --out g.safetensors --k 60 --eps 0.9 --epochs 12 {TRAIN}"
    )
    assert "Trained for 60 pixels, eps 0.9" in made.stdout
    evaluate = "evaluate net.safetensors raw --split test --generator g.safetensors --device cpu"
    summary = json.loads(cli(f"{evaluate} --attack fsaa --out run --json").stdout)
    row = summary["results"][0]
    assert (summary["images"], len(summary["warnings"]), row["attack"], row["k"], row["eps"]) == (
        12,
        1,
        "fsaa",
        60,
        0.9,
    )
    assert row["fooled"] > 0 and row["passes"] == 12 == sum(row["predicted"].values())
    table = cli(f"{evaluate} --out run --verbose").stdout
    assert "Windowed SSIM" in table and "Predicted classes" in table
    assert "0 mismatches" in cli("verify run").stdout
    cli("report run")
    cli(f"{evaluate} --out run --fail-under 0")
    assert (
        "with the region none, not otsu"
        in cli(f"{evaluate} --region otsu --out confined --fail-under 0", 1).stderr
    )
    assert fp.open_run("confined").manifest.settings.region == "otsu"

    for wrong, cause in (
        (f"{evaluate} --target random --out other", "untargeted"),
        ("evaluate net.safetensors raw --attack fsaa --out other", "--generator"),
        ("evaluate g.safetensors raw --out other", "holds a generator"),
        ("evaluate net.safetensors raw --generator net.safetensors --out other", "holds a classifier"),
        ("evaluate net.safetensors raw --generator missing --out other", "missing"),
        ("train generator net.safetensors raw --k 1,2 --out other", "one --k"),
        ("train classifier chip raw --test nowhere --out other", "nowhere"),
        ("train classifier chip raw --depression steep --out other", "whole degrees"),
    ):
        assert cause in cli(wrong, 2).stderr


def test_a_cifar_folder_means_its_training_batches_in_training(tmp_path):
    (folder := tmp_path / "cifar").mkdir()
    for name, labels in (("data_batch_1", [0, 1, 2]), ("data_batch_2", [3, 4]), ("test_batch", [9])):
        (folder / f"{name}.bin").write_bytes(b"".join(bytes([label] * 3073) for label in labels))
    record = json.loads(cli("train classifier chip cifar --out a --epochs 1 --test cifar --json").stdout)
    assert record["images"] == 5 and [pair[0] for pair in record["test_confusion"]] == [9]
    assert [round(float(image.max()) * 255) for image, _ in fp.load_data(folder, split="train")] == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_a_data_set_needs_no_test_split_to_be_trained_on(tmp_path):
    (folder := tmp_path / "cifar").mkdir()
    (folder / "data_batch_1.bin").write_bytes(b"".join(bytes([label] * 3073) for label in range(4)))
    assert json.loads(cli("train classifier chip cifar --out a --epochs 1 --json").stdout)["images"] == 4


def test_training_images_are_never_test_images():
    command = "train classifier chip raw --test raw --epochs 1 --json --out"
    record = json.loads(cli(f"{command} a --depression 17").stdout)
    assert sum(count for *_, count in record["test_confusion"]) == 12
    assert "cannot serve as a test" in cli(f"{command} b", 2).stderr
