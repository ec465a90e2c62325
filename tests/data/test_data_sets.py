"""Data sets in the layouts that they are published in, against torchvision's readers where it has one."""

import gzip
import json
import pickle
import struct
import unicodedata

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy.io import savemat
from torchvision import datasets
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.data.class_lists import read_classes
from tests import toys

DRAWS = np.random.default_rng(0)
COLOUR = DRAWS.integers(0, 256, (6, 3, 8, 10), np.uint8)
GREY, LAST, LABELS = COLOUR[:, :1], COLOUR.transpose(0, 2, 3, 1), np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def holds(data, images=COLOUR, labels=LABELS):
    found = sorted((label, (image * 255).round().byte().tolist()) for image, label in data)
    return found == sorted(zip(labels, np.asarray(images).tolist(), strict=True))


def pictures(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(LAST):
        Image.fromarray(image).save(folder / f"my {number}.png")
    return [(f"my {number}.png", label) for number, label in enumerate(LABELS)]


def save_arrays(where, arrays):
    if where.endswith(".npz"):
        return np.savez(where, **arrays)
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)
    return None


@pytest.mark.parametrize("where", ["all.npz", "."])
@pytest.mark.parametrize("names", ["{}_images {}_labels", "x_{} y_{}", "X_{} Y_{}", "{}X {}Y"])
def test_arrays_are_read_by_their_split(where, names):
    parts = {"train": slice(3), "val": slice(3, 4), "test": slice(4, 6)}
    arrays = {
        name.format(split): values[rows]
        for split, rows in parts.items()
        for name, values in zip(names.split(), (LAST, LABELS[:, None]), strict=True)
    }
    save_arrays(where, arrays)
    for split, rows in (parts | {None: parts["test"]}).items():
        assert holds(fp.load_data(where, split=split), COLOUR[rows], LABELS[rows])
    with pytest.raises(fp.InputError, match="no split 'extra'"):
        fp.load_data(where, split="extra")


@pytest.mark.slow
def test_every_training_takes_the_training_split_unless_told_otherwise():
    np.savez("all.npz", x_train=COLOUR, y_train=LABELS, x_test=COLOUR[:4], y_test=LABELS[:4])
    options, data, budget = {"epochs": 1, "progress": False}, fp.load_data("all.npz"), fp.Budget(1)
    model = fp.train_classifier("chip", data, "a", **options)
    told = fp.train_classifier("chip", fp.load_data("all.npz", split="test"), "b", **options)
    options["allow_low_accuracy"] = True
    hardened = fp.harden(model, data, budget, "c", report_images=0, method="noise", **options).model
    generator = fp.train_generator(model, data, budget, out="d", **options)
    assert [each.record["images"] for each in (model, told, hardened, generator)] == [6, 4, 6, 6]
    words = "train classifier chip all.npz --test all.npz --epochs 1 --out e --json"
    record = json.loads(CliRunner().invoke(app, words).stdout)
    assert (record["images"], sum(count for *_, count in record["test_confusion"])) == (6, 4)


def test_one_npy_of_all_images_takes_the_labels_beside_it():
    np.save("fog.npy", np.asfortranarray(LAST))
    assert holds(fp.load_data("fog.npy"), labels=[-1] * 6)
    np.save("labels.npy", np.eye(3)[LABELS])
    assert holds(fp.load_data("fog.npy"))
    np.save("labels.npy", LABELS[:5])
    with pytest.raises(fp.InputError, match="6 images"):
        fp.load_data("fog.npy")


@pytest.mark.parametrize(
    "names",
    ["ood_images ood_labels", "x2 y2", "cifar_x_test cifar_y_test", "X_eval Y_eval", "x_test y_test_true"],
)
def test_an_npy_never_takes_the_labels_of_other_images(names):
    images, labels = names.split()
    save_arrays(".", {"images": COLOUR, "labels": LABELS[::-1], images: COLOUR})
    assert holds(fp.load_data(f"{images}.npy"), labels=[-1] * 6)
    np.save(labels, LABELS)
    assert holds(fp.load_data(f"{images}.npy"))


@pytest.mark.parametrize(
    "others", [{}, {"x_test": COLOUR, "test_ids": LABELS}, {"x_new": COLOUR, "y_new": LABELS}]
)
def test_the_training_images_are_never_taken_for_the_test_images(others):
    np.savez("all.npz", x_train=COLOUR, y_train=LABELS, **others)
    with pytest.raises(fp.InputError, match=r"only train.*--split|test_ids"):
        fp.load_data("all.npz")
    assert CliRunner().invoke(app, "train classifier chip all.npz --epochs 1 --out a").exit_code == 0


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("labels.csv", "id,img_path,label\n0,1.png,7\n1,0.png,8", [8, 7]),
        ("classes.txt", "0 cat\n1 dog", [-1, -1]),
        ("labels.txt", "label\n1\n0", [-1, -1]),
    ],
)
def test_a_number_is_not_taken_for_a_file_nor_a_mask_for_an_image(tmp_path, name, text, labels):
    folders = {"images": LAST[:2], "labels": LAST[2:4]} if name == "labels.csv" else {"images": LAST[:2]}
    for folder, images in folders.items():
        (tmp_path / folder).mkdir()
        for number, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / folder / f"{number}.png")
    (tmp_path / name).write_text(text)
    assert holds(fp.load_data("."), COLOUR[:2], labels)


def test_three_planes_are_one_image_or_three_as_the_channels_say():
    np.save("a.npy", COLOUR[0])
    assert [len(fp.load_data("a.npy", channels=each)) for each in (1, 3)] == [3, 1]
    with pytest.raises(fp.InputError, match="--channels 1 or --channels 3"):
        fp.load_data("a.npy")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(LAST, COLOUR), (COLOUR / 255, COLOUR), (GREY[:, 0], GREY), (LAST[..., :1], GREY)],
)
def test_an_npy_for_each_image(tmp_path, stored, expected):
    for number, (image, label) in enumerate(zip(stored, LABELS, strict=True)):
        (folder := tmp_path / "set" / "abc"[label]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", image)
    (tmp_path / "set.csv").write_text("".join(f"{'abc'[n]}/{row},{n}\n" for row, n in enumerate(LABELS)))
    assert holds(fp.load_data("set"), expected) and holds(fp.load_data("set.csv"), expected)
    pictures(tmp_path / "set" / "d")
    with pytest.raises(fp.InputError, match="both pictures and a folder of arrays"):
        fp.load_data("set")


def test_an_npy_of_objects_is_never_unpickled(tmp_path):
    np.save("a.npy", np.array([[{}]]))
    with pytest.raises(fp.InputError, match="array of numbers"):
        fp.load_data("a.npy")


def idx_bytes(values):
    return (
        struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
        + values.astype("u1").tobytes()
    )


@pytest.mark.parametrize("packed", [False, True])
def test_mnist(tmp_path, packed):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for start, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        (raw / f"{start}-images-idx3-ubyte").write_bytes(idx_bytes(GREY[rows, 0]))
        (raw / f"{start}-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS[rows]))
    theirs = {split: datasets.MNIST(".", train=split == "train") for split in ("train", None)}
    if packed:
        for file in list(raw.iterdir()):
            file.rename(f"{file}.gz").write_bytes(gzip.compress(file.with_suffix(".gz").read_bytes()))
    for split, expected in theirs.items():
        for path in (".", "MNIST", raw):
            assert holds(fp.load_data(path, split=split), expected.data[:, None], expected.targets.tolist())
    file = next(raw.glob("train-images*"))
    assert holds(fp.load_data(file), GREY[:4], LABELS[:4])
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(fp.InputError, match="cut off"):
        fp.load_data(file)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", [np.uint8, np.float64])
def test_svhn_whose_zero_has_the_label_ten(monkeypatch, compressed, kind):
    labels = np.where(LABELS == 0, 10, LABELS).astype(kind)[:, None]
    savemat("test_32x32.mat", {"X": COLOUR.transpose(2, 3, 1, 0), "y": labels}, do_compression=compressed)
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda _: True)
    monkeypatch.setattr("fewpixels.data.readers.svhn.PIECE_BYTES", 400)
    theirs = datasets.SVHN(".", "test")
    assert all(
        holds(fp.load_data(path), theirs.data, theirs.labels.tolist()) for path in (".", "test_32x32.mat")
    )
    with pytest.raises(fp.InputError, match="no split 'train'"):
        fp.train_classifier("chip", fp.load_data("."), "out")


def test_cifar_100_has_its_fine_labels(tmp_path, monkeypatch):
    images, fine = DRAWS.integers(0, 256, (3, 3072), np.uint8), [99, 0, 42]
    names = [f"kind{number}" for number in range(100)]
    (python := tmp_path / "cifar-100-python").mkdir()
    (python / "test").write_bytes(
        pickle.dumps({"data": images, "fine_labels": fine, "coarse_labels": [1, 2, 3]})
    )
    (python / "meta").write_bytes(pickle.dumps({"fine_label_names": names}))
    (tmp_path / "binary").mkdir()
    np.column_stack([[1, 2, 3], fine, images]).astype(np.uint8).tofile("binary/test.bin")
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    theirs = datasets.CIFAR100(".", train=False)
    for path in (".", python / "test", "binary"):
        assert holds(fp.load_data(path), theirs.data.transpose(0, 3, 1, 2), theirs.targets)
    assert fp.load_data(".").classes == names


@pytest.mark.parametrize(
    "line",
    ["{} {}", "{}\t{}", "{},{}", '"{}";{};', "{1} {0}", "{1},{0}", "{}  {} 0 0 4 4", "{}\t{}\t0\t0\t4\t4"],
)
@pytest.mark.parametrize("above", ["", "My validation set\n\n", "Bild;Klasse\n"])
def test_a_list_needs_no_header(tmp_path, line, above):
    rows = pictures(tmp_path)
    (tmp_path / "val.txt").write_text(above + "\r\n".join(line.format(*row) for row in rows) + "\n\n")
    assert holds(data := fp.load_data("val.txt")) and data.has_boxes == line.endswith("4")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("gone.png 1\nmy 1.png 1", "line 1.*names no file"),
        ("my 0.png,1\nmy 1.png", "line 2.*1 columns"),
        ("my 0.png,1,train", "3 columns.*add the header"),
        ("gone,cat\nmy 1,dog", "line 1.*names no file"),
        ("".join(f"{number + 1} my {number}.png\n" for number in range(6)), "seems to number its files"),
        ("Nothing here", "needs a file and its label"),
    ],
)
def test_an_unclear_list_names_the_line(tmp_path, text, hint):
    pictures(tmp_path)
    (tmp_path / "val.txt").write_text(text)
    with pytest.raises(fp.InputError, match=hint):
        fp.load_data("val.txt")


def test_a_table_finds_its_folder_beside_it(tmp_path):
    text = "file,label\n" + "".join(f"{name},{label}\n" for name, label in pictures(tmp_path / "train"))
    for name in ("labels.csv", "test_labels.csv"):
        (tmp_path / name).write_text(text)
    assert holds(fp.load_data("labels.csv"))
    pictures(tmp_path / "test/images")
    assert "test/images" in fp.load_data("test_labels.csv").source(0)
    (tmp_path / "test/images").rename(tmp_path / "more")
    with pytest.raises(fp.InputError, match="in both"):
        fp.load_data("labels.csv")


def test_a_folder_called_images_is_no_class(tmp_path):
    text = "".join(f"{name}\tn0{label}\n" for name, label in pictures(tmp_path / "images"))
    (tmp_path / "README.txt").write_text("Photos of three kinds.")
    assert holds(fp.load_data("."), labels=[-1] * 6)
    (tmp_path / "annotations.txt").write_text(text)
    assert holds(fp.load_data("."))
    (tmp_path / "more.txt").write_text(text)
    with pytest.raises(fp.InputError, match=r"annotations\.txt, more\.txt"):
        fp.load_data(".")


def test_one_label_in_two_unicode_forms_is_one_class(tmp_path):
    names = ["ant", "zebra", "éland", "ant", "zebra", unicodedata.normalize("NFD", "éland")]
    rows = zip(pictures(tmp_path), names, strict=True)
    (tmp_path / "a.csv").write_text("".join(f"{file},{name}\n" for (file, _), name in rows), "utf-8")
    assert holds(fp.load_data("a.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "class_name\nant\nbee\n",
        "# My classes\nLabels:\nant\nbee",
        "id,name\n1,bee\n0,ant",
        "My classes\nbee;1;checked\nant;0.0;",
        "name,id\nbee,1\nant,0",
        "{0: 'ant',\n 1: \"bee\",}",
        "CLASSES = ['ant', 'bee']",
        "{'bee': 1, 'ant': 0}",
    ],
)
def test_lists_of_classes(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    assert read_classes("classes.txt") == read_classes({1: "bee", 0: "ant"}) == ["ant", "bee"]


def test_a_first_class_may_be_called_like_a_header(tmp_path):
    for name in ("label", "passport"):
        pictures(tmp_path / "set" / name)
    (tmp_path / "classes.txt").write_text("label\npassport")
    assert fp.load_data("set", classes="classes.txt").classes == ["label", "passport"]
    for names in (["display", "mouse"], ["(0, 9]", "(9, 20]"], ["grade: 1", "grade: 2"]):
        (tmp_path / "classes.txt").write_text("\n".join(names))
        assert read_classes("classes.txt") == names


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '[null, "ant"]'), ("a.json", '{"0": "ant", "1": null}'), ("a.txt", "['a', print('b')]")],
)
def test_a_class_with_no_name_is_refused_and_no_code_is_run(tmp_path, name, text, capsys):
    (tmp_path / name).write_text(text)
    with pytest.raises(fp.InputError, match=name):
        read_classes(name)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("bands", [2, 3, 4])
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_an_8_bit_tiff_keeps_its_bands(bands, planes):
    pixels = COLOUR.reshape(-1, 8, 10)[:bands]
    stored = pixels.transpose(1, 2, 0) if planes == "contig" else pixels
    tifffile.imwrite("a.tif", stored, photometric="minisblack", planarconfig=planes)
    assert holds(fp.load_data("a.tif"), pixels[None], [-1])


def test_a_band_beside_rgb_and_bands_on_pages_go_to_a_model_that_takes_them():
    pixels = COLOUR.reshape(-1, 8, 10)[:4]
    tifffile.imwrite("a.tif", pixels.transpose(1, 2, 0), photometric="rgb", extrasamples=["unspecified"])
    for bands in (3, 4):
        assert holds(fp.load_data("a.tif", toys.linear((bands, 8, 10))), pixels[None, :bands], [-1])
    tifffile.imwrite("b.tif", pixels[:2], photometric="minisblack")
    assert holds(fp.load_data("b.tif", toys.linear((2, 8, 10))), pixels[None, :2], [-1])


def test_a_signed_tiff_is_not_read_as_unsigned():
    tifffile.imwrite("a.tif", np.full((8, 10), -1, np.int8))
    with pytest.raises(fp.InputError, match="int8"):
        fp.load_data("a.tif")[0]


def linear():
    return toys.linear((3, 8, 10))


def test_the_command_line_gives_blue_first_and_repeats_so():
    np.savez("a.npz", images=COLOUR, labels=toys.predictions(linear(), torch.tensor(COLOUR).flip(1) / 255))
    words = f"evaluate {__file__}:linear a.npz --channels bgr --k 1 --passes 9 --out run --json"
    assert json.loads(CliRunner().invoke(app, words).stdout)["clean_correct"] == 6
    assert "--channels bgr" in " ".join(fp.open_run("run").manifest.command) and fp.verify("run").ok
