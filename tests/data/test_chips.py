from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

import fewpixels as fp
from tests import toys
from tests.data.refusals import may_be_refused
from tests.radar import magnitudes, phoenix_bytes, write_chip, write_sample


def first(path, **options):
    return fp.load_data(path, **options)[0][0][0].numpy()


@given(rows=st.integers(1, 9), columns=st.integers(4, 9), seed=st.integers(0, 99))
def test_a_chip_is_its_magnitudes_over_their_peak(tmp_path, rows, columns, seed):
    magnitude = magnitudes(rows, columns, seed)
    assert np.array_equal(first(write_chip(tmp_path / "HB1.015", magnitude)), magnitude / magnitude.max())


@pytest.mark.parametrize("name", ["HB03333.015", "chip", "chip.bin", "chip.JPG", "chip.csv"])
def test_a_chip_is_known_by_its_content(tmp_path, name):
    path = write_chip(tmp_path / "deep/er" / name, target="zsu23-4_gun", serial="d08", depression=15)
    for data in (fp.load_data(path), fp.load_data(tmp_path)):
        (header,) = data.headers
        assert (header.target, header.serial, header.depression) == ("ZSU234", "d08", 15)
        assert data.origin.preprocessing.scale == "peak"


@pytest.mark.parametrize(
    ("scale", "recorded", "expected"),
    [
        ("peak", "peak", [0, 0.0001, 0.01, 0.25, 1]),
        ("gain:0.5", "gain:0.5", [0, 0.0002, 0.02, 0.5, 1]),
        ("QPM", "quarter-power", [0, 0.01, 0.1, 0.5, 1]),
        ("decibel", "decibel:50", [0, 0, 0.2, 1 - 12.0412 / 50, 1]),
        ("decibel:100", "decibel:100", [0, 0.2, 0.6, 1 - 0.120412, 1]),
    ],
)
def test_each_scale_in_each_format(tmp_path, scale, recorded, expected):
    magnitude = np.array([[0, 0.0004, 0.04, 1, 4]] * 2, np.float32)
    tifffile.imwrite(tmp_path / "float.tif", magnitude)
    tifffile.imwrite(tmp_path / "complex.tif", (magnitude * np.exp(2j)).astype(np.complex64))
    write_chip(tmp_path / "chip.000", magnitude)
    write_sample(tmp_path / "chip.mat", magnitude, target_name="m1")
    for path in tmp_path.iterdir():
        assert first(path, scale=scale)[0] == pytest.approx(expected, abs=1e-6)
        assert fp.load_data(path, scale=scale).origin.preprocessing.scale == recorded


def test_a_wide_tiff_is_scaled_only_on_request(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.array([[0, 100, 200, 400]] * 2, np.uint16))
    assert first(path)[0, 3] == pytest.approx(400 / 65535)
    assert first(path, scale="peak")[0].tolist() == [0, 0.25, 0.5, 1]
    tifffile.imwrite(path, magnitudes())
    with pytest.raises(fp.InputError, match=r"a\.tif.*--scale"):
        first(path)


@pytest.mark.parametrize("scale", ["log", "gain:0", "gain:x", "peak:2", "decibel:inf", "none"])
def test_a_bad_scale_is_refused(tmp_path, scale):
    with pytest.raises(fp.InputError, match="scale"):
        fp.load_data(write_chip(tmp_path / "a.000"), scale=scale)


def test_a_picture_is_never_scaled_again(tmp_path):
    Image.new("L", (5, 6), 51).save(path := tmp_path / "a.png")
    assert first(path, preprocessing=fp.Preprocessing(scale="decibel")).max() == pytest.approx(0.2)
    with pytest.raises(fp.InputError, match="already scaled"):
        fp.load_data(path, scale="peak")


def test_an_empty_chip_is_black(tmp_path):
    path = write_chip(tmp_path / "a.000", np.zeros((4, 4)))
    assert all(not first(path, scale=scale).any() for scale in ("peak", "decibel", "quarter-power"))


def test_chips_are_cropped_unless_a_resize_is_asked_for(tmp_path):
    magnitude = magnitudes(9, 8)
    path, whole = write_chip(tmp_path / "a.000", magnitude), magnitude / magnitude.max()
    assert np.array_equal(first(path, size=4), whole[2:6, 2:6])
    resized = np.asarray(Image.fromarray(whole).resize((4, 4), Image.BILINEAR))
    assert np.allclose(first(path, size=4, fit="resize"), resized)


def test_the_standard_split_takes_standard_vehicles_and_keeps_their_numbers(tmp_path):
    for number, (target, serial, depression) in enumerate(
        [
            ("t72_tank", "132", 17),
            ("t72_tank", "812", 17),
            ("t72_tank", "132", 15),
            ("bmp2_tank", "9563", 17),
            ("brdm2_truck", "E-71", 15),
            ("2s1_gun", "b01", 30),
            ("slicey", "1", 15),
        ]
    ):
        write_chip(
            tmp_path / f"{depression}_DEG/HB{number}.000", target=target, serial=serial, depression=depression
        )
    (tmp_path / "README.txt").write_text("Not a chip.")
    assert fp.load_data(tmp_path, split="train").labels.tolist() == [7, 1]
    assert fp.load_data(tmp_path, split="test").labels.tolist() == [7, 2]
    steep = fp.load_data(tmp_path, depression=30)
    assert len(steep) == 1 and steep.source(0).endswith("HB5.000")
    assert steep.classes == fp.load_data(tmp_path).classes == ["2S1", "BMP2", "BRDM2", "SLICY", "T72"]
    assert fp.load_data(tmp_path, split="test", classes="T_72,BRDM_2").labels.tolist() == [0, 1]
    with pytest.raises(fp.InputError, match=r"\[15, 17, 30\]"):
        fp.load_data(tmp_path, depression=45)


def test_previews_are_not_counted_beside_their_chips(tmp_path):
    write_chip(tmp_path / "T72/HB1.015")
    Image.new("L", (5, 6)).save(tmp_path / "T72/HB1.JPG")
    assert [fp.load_data(tmp_path, scale=scale).raw for scale in ("none", "peak")] == [False, True]
    with pytest.raises(fp.InputError, match=r"--scale none.*--scale peak"):
        fp.load_data(tmp_path)
    assert len(fp.load_data(tmp_path, split="train")) == 1
    Image.new("L", (5, 6)).save(tmp_path / "T72/other.png")
    with pytest.raises(fp.InputError, match=r"other\.png"):
        fp.load_data(tmp_path)
    pictures = fp.load_data(tmp_path, scale="none")
    assert len(pictures) == 2 == len(fp.load_data(tmp_path, preprocessing=pictures.origin.preprocessing))


def test_a_models_scale_is_not_applied_to_floats_that_may_have_it_already(tmp_path):
    model = SimpleNamespace(preprocessing=fp.Preprocessing(scale="quarter-power"))
    tifffile.imwrite(path := tmp_path / "a.tif", np.array([[1, 4, 1, 1]] * 4, np.float32))
    assert first(path, model=model).min() == 0.5
    tifffile.imwrite(path, np.array([[0.5, 1, 1, 1]] * 4, np.float32))
    with pytest.raises(fp.InputError, match="--scale none"):
        first(path, model=model)


def test_a_csv_may_give_chips_other_labels(tmp_path):
    write_chip(tmp_path / "a.000"), write_chip(tmp_path / "b.001", target="bmp2_tank")
    (table := tmp_path / "list.csv").write_text("file\na.000\nb.001\n")
    assert fp.load_data(table).labels.tolist() == [1, 0]
    table.write_text("file,label\na.000,heavy\nb.001,light\n")
    assert fp.load_data(table).labels.tolist() == [0, 1]


WHOLE = phoenix_bytes(magnitudes())
DAMAGED = {
    "cut off": WHOLE[:-1],
    "no whole Phoenix header": WHOLE[:60],
    "checksum": WHOLE[:-1] + b"\x01",
    "copied as text": WHOLE.replace(b"\n", b"\r\n"),
    "claims 999,999,999": phoenix_bytes(magnitudes(), NumberOfRows=999_999_999),
    "NumberOfRows": phoenix_bytes(magnitudes(), NumberOfRows=-6),
    "accounts for": phoenix_bytes(magnitudes(), NumberOfRows=3, Chip_MD5_CheckSum=None),
    "full scene": phoenix_bytes(magnitudes(), native_header_length=512),
    "no class": phoenix_bytes(magnitudes(), target=""),
    "NaN": phoenix_bytes(magnitudes() * np.nan),
    "is cut off or is not one": b"",
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_chip_is_named_and_never_skipped(tmp_path, cause):
    write_chip(tmp_path / "a.000")
    (tmp_path / "b.001").write_bytes(DAMAGED[cause])
    with pytest.raises(fp.InputError, match=rf"b\.001.*{cause}"):
        list(fp.load_data(tmp_path))


@given(place=st.integers(0, len(WHOLE) - 1), patch=st.binary(max_size=4), cut=st.integers(0, 4))
def test_an_altered_chip_is_refused_or_has_the_same_pixels(tmp_path, place, patch, cut):
    (path := tmp_path / "a.000").write_bytes(WHOLE[:place] + patch + WHOLE[place + cut :])
    with may_be_refused(naming="a.000"):
        assert np.array_equal(first(path), magnitudes() / magnitudes().max())


def test_sample_chips_are_labelled_by_name_or_by_variables(tmp_path):
    write_sample(tmp_path / "m548_real_A_elevDeg_017_azCenter_010_63_serial_c245hab.mat", magnitudes())
    write_sample(tmp_path / "renamed.mat", magnitudes(), target_name="M60", elevation=14.97)
    data = fp.load_data(tmp_path)
    assert [tuple(vars(header).values()) for header in data.headers] == [
        ("m548", "c245hab", 17),
        ("m60", None, 15),
    ]
    assert np.allclose(data[1][0][0], magnitudes() / magnitudes().max())
    assert fp.load_data(tmp_path, depression=[14, 15, 16]).labels.tolist() == [1]


@pytest.mark.parametrize("kept", [0, 100, 150, 400])
def test_a_cut_off_matlab_file_is_named(tmp_path, kept):
    path = write_sample(tmp_path / "m1_real_A_elevDeg_017_azCenter_010_18_serial_x.mat", magnitudes())
    path.write_bytes(path.read_bytes()[:kept])
    for where in (path, tmp_path):
        with pytest.raises(fp.InputError, match="serial_x"):
            list(fp.load_data(where))


def test_a_cut_off_tiff_is_named(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", magnitudes(40, 40).astype(np.complex64))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(fp.InputError, match=r"a\.tif is cut off"):
        first(path)


def test_other_matlab_files_beside_photos_are_left_alone(tmp_path):
    Image.new("L", (5, 6)).save(tmp_path / "a.png")
    savemat(tmp_path / "meta.mat", {"synsets": [1, 2]})
    assert len(fp.load_data(tmp_path)) == 1


def test_a_run_records_scale_and_split_and_its_export_is_not_scaled_again(tmp_path):
    for seed in range(4):
        write_chip(tmp_path / f"raw/{seed}.000", magnitudes(8, 8, seed), depression=(15, 17)[seed % 2])
    model = toys.linear((1, 8, 8), 10)
    with torch.no_grad():
        model[1].bias[7] += 14
    data = fp.load_data(tmp_path / "raw", scale="decibel", split="test")
    run = fp.evaluate(model, data, fp.Budget(30), tmp_path / "run", passes=20)
    source = fp.open_run(run.path).manifest.data.source
    assert (source.preprocessing.scale, source.split) == ("decibel:50", "test")
    assert fp.verify(run, model).ok and fp.export(run, tmp_path / "out")
    again = fp.load_data(tmp_path / "out", preprocessing=source.preprocessing)
    assert torch.equal(again[0][0], next(run.examples()).adversarial)


@toys.needs_shared
def test_real_chips():
    raw = toys.SHARED / "data/mstar-raw"
    data = fp.load_data(raw, scale="gain:0.5")
    assert [(header.target, header.serial, header.depression) for header in data.headers] == [
        ("BMP2", "9563", 17),
        ("BTR70", "c71", 17),
        ("SLICY", "1", 15),
        ("T72", "132", 17),
    ]
    slicy = data[2][0] * 2
    assert slicy.shape == (1, 54, 54)
    assert [float(slicy.min()), float(slicy.median()), float(slicy.max())] == pytest.approx(
        [0, 0.032, 1.912], abs=6e-4
    )
    assert fp.load_data(raw, split="train").labels.tolist() == [1, 4, 7]
