import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fewpixels as fp
from fewpixels.data.regions import read_region
from tests import toys

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        Image.fromarray(PIXELS).save(root / name / "x.png")
    return root


def test_names_are_numbered_in_sorted_order_and_litter_is_skipped(tmp_path):
    folders(tmp_path, "dog/deep", "cat", ".ipynb_checkpoints", "__MACOSX")
    (tmp_path / "cow").mkdir()
    for litter in ("Thumbs.db", "._x.png"):
        (tmp_path / "cat" / litter).write_text("")
    (tmp_path / "cat/x.png").rename(tmp_path / "cat/x.JPEG")
    (tmp_path / "dog/loop").symlink_to(tmp_path / "dog")
    data = fp.load_data(tmp_path)
    assert data.classes == ["cat", "cow", "dog"] and [label for _, label in data] == [0, 2]
    assert torch.equal(data[-1][0], torch.tensor(PIXELS)[None] / 255)


def test_numbers_are_numbers_unless_the_classes_say_otherwise(tmp_path):
    folders(tmp_path, "1", "10", "2")
    assert fp.load_data(tmp_path).labels.tolist() == [1, 10, 2]
    assert fp.load_data(tmp_path, classes=["1", "2", "10"]).labels.tolist() == [0, 2, 1]


def test_a_models_own_names_and_wordnet_ids_are_looked_up(tmp_path):
    names = ["tench, Tinca tinca", "great white shark", "crane", "crane"] + [f"other {n}" for n in range(996)]
    model = SimpleNamespace(classes=names)
    named = folders(tmp_path / "a", "Great_White_Shark", "tench")
    assert fp.load_data(named, model).labels.tolist() == [1, 0]
    assert fp.load_data(folders(tmp_path / "b", "n01443537", "n02123045"), model).labels.tolist() == [1, 281]
    for name, hint in (("crane", "could be any"), ("unicorn", "not a class")):
        with pytest.raises(fp.InputError, match=hint):
            fp.load_data(folders(tmp_path / name, name), model)


def test_only_some_of_the_classes_cannot_be_numbered_by_sorting(tmp_path):
    data = fp.load_data(folders(tmp_path / "data", "a", "c"))
    with pytest.raises(fp.InputError, match="--classes"):
        fp.evaluate(toys.linear((1, 4, 6)), data, fp.Budget(1), tmp_path / "run")


def test_unclear_layouts_are_refused(tmp_path):
    with pytest.raises(fp.InputError, match="splits"):
        fp.load_data(folders(tmp_path / "a", "train/cat", "test/cat"))
    Image.fromarray(PIXELS).save(folders(tmp_path / "b", "cat") / "stray.png")
    with pytest.raises(fp.InputError, match="stray"):
        fp.load_data(tmp_path / "b")
    with pytest.raises(fp.InputError, match="does not exist"):
        fp.load_data(tmp_path / "c")


@pytest.mark.parametrize(
    ("spoil", "hint"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "cannot be read"),
        (lambda path: Image.new("L", (5, 5)).save(path), "--size"),
        (lambda path: Image.new("1", (10_000, 10_000)).save(path), "decompression bomb"),
    ],
)
def test_files_are_read_lazily_and_a_bad_one_is_named_before_the_work(tmp_path, spoil, hint):
    spoil(folders(tmp_path / "data", "0", "1", "2") / "2/x.png")
    data = fp.load_data(tmp_path / "data")
    with pytest.raises(fp.InputError, match=f"2/x.png.*{hint}"):
        fp.evaluate(toys.linear((1, 4, 6)), data, fp.Budget(1), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_bit_depth_palette_alpha_and_rotation(tmp_path):
    wide = PIXELS.astype(np.uint16) * 200 + 1
    Image.fromarray(wide).save(tmp_path / "16.png")
    tifffile.imwrite(tmp_path / "16.tif", np.dstack([wide] * 3), photometric="rgb")
    Image.fromarray(PIXELS).convert("P").save(tmp_path / "palette.png")
    Image.fromarray(PIXELS).convert("RGBA").save(tmp_path / "alpha.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    data = fp.load_data(tmp_path, channels=3)
    expected = [wide / 65535] * 2 + [PIXELS / 255] * 3
    for (image, label), plane in zip(data, expected, strict=True):
        assert label == -1 and image.shape == (3, 4, 6) and np.allclose(image, plane, atol=1e-7)


def test_a_sixteen_bit_colour_png_keeps_its_low_bits(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    wide = np.arange(1000, 1072).reshape(4, 6, 3).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in wide))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0))
    (tmp_path / "x.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
    assert np.allclose(fp.load_data(tmp_path)[0][0].permute(1, 2, 0) * 65535, wide, atol=0.01)


def test_a_region_file_is_black_and_white(tmp_path):
    Image.fromarray((PIXELS > 100).astype(np.uint8) * 255).save(tmp_path / "mask.png")
    np.save(tmp_path / "mask.npy", PIXELS > 100)
    Image.fromarray(PIXELS).save(tmp_path / "grey.png")
    for name in ("mask.png", "mask.npy"):
        assert np.array_equal(read_region(tmp_path / name), PIXELS > 100)
    Image.new("RGBA", (6, 4), (255, 255, 255, 0)).save(tmp_path / "alpha.png")
    with pytest.raises(fp.InputError, match="transparent"):
        read_region(tmp_path / "alpha.png")
    with pytest.raises(fp.InputError, match="shades of grey"):
        read_region(tmp_path / "grey.png")
