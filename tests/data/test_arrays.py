import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from tests.data.refusals import may_be_refused

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), dtype=np.uint8)
LABELS = np.array([2, 0, 1])


def assert_holds(path, pixels=PIXELS, split=None):
    images, labels = zip(*fp.load_data(path, split=split), strict=True)
    assert torch.allclose(torch.stack(images), torch.tensor(pixels) / 255, atol=1e-7)
    assert list(labels) == [2, 0, 1]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS},
        {"X": PIXELS.transpose(0, 2, 3, 1), "Y": LABELS[:, None]},
        {"arr_0": np.asfortranarray(PIXELS / 255), "arr_1": np.eye(3)[LABELS]},
        {"x": (PIXELS / 255).astype(">f4"), "y": np.array(["c", "a", "b"])},
        {"x_train": PIXELS[:1], "y_train": LABELS[:1], "x_test": PIXELS, "y_test": LABELS.astype(float)},
    ],
)
def test_an_npz_in_its_usual_forms(tmp_path, save, arrays):
    save(tmp_path / "d.npz", **arrays)
    assert_holds(tmp_path / "d.npz")


def test_an_npz_of_grey_images(tmp_path):
    np.savez(tmp_path / "d.npz", images=PIXELS[:, 0], labels=LABELS)
    assert_holds(tmp_path / "d.npz", PIXELS[:, :1])


@pytest.mark.parametrize(
    ("arrays", "hint"),
    [
        ({"pictures": PIXELS}, "Name them"),
        ({"images": PIXELS, "truth": LABELS}, "Name them"),
        ({"images": PIXELS, "labels": LABELS[:2]}, "3 images"),
        ({"images": PIXELS, "labels": LABELS / 4}, "whole"),
        ({"images": PIXELS.reshape(3, -1)}, "N x H x W"),
        ({"images": PIXELS.astype(np.float32)}, r"d.npz#0.*divide by 255"),
        ({"images": PIXELS.astype(object)}, "numbers"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "pickle"),
    ],
)
def test_a_bad_npz_names_the_cause(tmp_path, arrays, hint):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(fp.InputError, match=hint):
        list(fp.load_data(tmp_path / "d.npz"))


def binary_batch():
    return b"".join(bytes([label]) + image.tobytes() for label, image in zip(LABELS, PIXELS, strict=True))


def test_cifar_binary_as_a_file_or_a_folder(tmp_path):
    (tmp_path / "test_batch.bin").write_bytes(binary_batch())
    (tmp_path / "data_batch_1.bin").write_bytes(binary_batch()[:-1])
    assert_holds(tmp_path / "test_batch.bin")
    assert_holds(tmp_path)
    assert fp.load_data(tmp_path).classes[2] == "bird"
    assert fp.load_data(tmp_path, classes=fp.load_data(tmp_path).classes[::-1]).labels.tolist() == [7, 9, 8]
    with pytest.raises(fp.InputError, match="cut off"):
        fp.load_data(tmp_path / "data_batch_1.bin")


def test_cifars_training_batches_are_joined_in_order(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(binary_batch()[:3073])
    (tmp_path / "data_batch_2.bin").write_bytes(binary_batch()[3073:])
    assert_holds(tmp_path, split="train")
    assert fp.load_data(tmp_path, split="train").source(2) == f"{tmp_path / 'data_batch_2.bin'}#1"


@pytest.mark.parametrize("protocol", [2, 5])
def test_cifar_pickled(tmp_path, protocol):
    batch = {b"data": PIXELS.reshape(3, -1), b"labels": LABELS.tolist()}
    (tmp_path / "test_batch").write_bytes(pickle.dumps(batch, protocol))
    assert_holds(tmp_path)


def test_a_damaged_type_in_a_pickle_does_not_crash_numpy(tmp_path):
    whole = pickle.dumps({"data": PIXELS.reshape(3, -1), "labels": LABELS.astype(">i4")}, 2)
    # Of the three Nones in the state of each dtype, two are cut out.
    assert whole.count(b"NNNJ") == 2
    (tmp_path / "test_batch").write_bytes(whole.replace(b"NNNJ", b"NJ"))
    assert_holds(tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(fp.InputError, match="would run"):
        fp.load_data(tmp_path)
    assert not (tmp_path / "ran").exists()


@given(st.floats(0, 0.999), st.integers(1, 255), st.booleans())
def test_a_damaged_npz_is_refused_or_unharmed(tmp_path_factory, where, flip, cut):
    np.savez(path := tmp_path_factory.mktemp("npz") / "d.npz", images=PIXELS[:, :, :5, :5], labels=LABELS)
    raw = bytearray(path.read_bytes())
    raw[int(where * len(raw))] ^= flip
    path.write_bytes(raw[: int(where * len(raw))] if cut else raw)
    with may_be_refused(naming="d.npz"):
        assert_holds(path, PIXELS[:, :, :5, :5])


def test_an_npy_is_found_whatever_the_case_of_its_extension(tmp_path):
    for name, values in (("IMAGES", PIXELS), ("LABELS", LABELS), ("one", PIXELS[0])):
        np.save(tmp_path / name, values)
        (tmp_path / f"{name}.npy").rename(tmp_path / f"{name}.NPY")
    assert_holds(tmp_path)
    assert_holds(tmp_path / "IMAGES.NPY")
    (tmp_path / "list.csv").write_text("file,label\none,1")
    assert fp.load_data(tmp_path / "list.csv").source(0) == str(tmp_path / "one.NPY")
