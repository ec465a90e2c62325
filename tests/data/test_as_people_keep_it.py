"""Each way of keeping data gives what the clean data gives, or a message that names the cause."""

import json
import zipfile

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

import fewpixels as fp
from fewpixels.data.formats.image_files import read_image
from tests import toys

GREY = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
WIDE = GREY.astype(np.uint16) * 257
COLOUR = np.dstack([GREY] * 3)
OPAQUE = np.full_like(WIDE, 65535)


def oriented(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


WAYS = {
    "a.png": lambda path: Image.fromarray(GREY).save(path),
    "b.JPEG": lambda path: Image.fromarray(COLOUR).save(path, "PNG"),
    "c.PNG": lambda path: Image.fromarray(GREY).convert("LA").save(path),
    "d.gif": lambda path: Image.fromarray(GREY).convert("P").save(path),
    "e.png": lambda path: Image.fromarray(GREY).convert("P").save(path, transparency=bytes(range(256))),
    "f.Tif": lambda path: Image.fromarray(COLOUR).convert("CMYK").save(path),
    "g.png": lambda path: Image.fromarray(WIDE).save(path),
    "h.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([WIDE] * 3 + [OPAQUE]))),
    "i.tiff": lambda path: Image.fromarray(WIDE).save(path, compression="tiff_lzw"),
    "j.tif": lambda path: tifffile.imwrite(path, np.dstack([WIDE] * 3 + [OPAQUE]), photometric="rgb"),
    "k.tif": lambda path: tifffile.imwrite(path, 65535 - WIDE, photometric="miniswhite"),
    "l.tif": lambda path: tifffile.imwrite(
        path, np.dstack([0 * WIDE] * 3 + [~WIDE]), photometric="separated"
    ),
    "m.webp": lambda path: Image.fromarray(np.rot90(COLOUR)).save(path, lossless=True, exif=oriented(6)),
    "n.ppm": lambda path: path.write_bytes(
        b"P6 8 8 510 " + (COLOUR.astype(">u2") * 2).astype(">u2").tobytes()
    ),
    "p": lambda path: Image.fromarray(GREY).save(path, "BMP"),
    "o": lambda path: Image.fromarray(COLOUR).convert("RGBA").save(path, "PNG"),
}


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("first", ["a.png", "b.JPEG", "j.tif"])
def test_every_way_of_saving_gives_the_image_that_the_model_takes(tmp_path, first, channels):
    for name, save in WAYS.items():
        save(tmp_path / (f"0{name}" if name == first else name))
    model = toys.linear((channels, 8, 8))
    data = fp.load_data(tmp_path, model)
    assert len(data) == len(WAYS)
    for image, _ in data:
        assert torch.equal(image, (torch.tensor(GREY) / 255).expand(channels, 8, 8))
    run = fp.evaluate(model, data, fp.Budget(1), tmp_path / ".run", passes=3)
    assert fp.verify(run, model).ok


@pytest.mark.parametrize("number", range(1, 9))
def test_wide_images_turn_as_pillow_turns_narrow_ones(tmp_path, number):
    Image.fromarray(GREY[:5]).save(tmp_path / "8.png", exif=oriented(number))
    tifffile.imwrite(tmp_path / "16.tif", WIDE[:5], extratags=[(0x0112, "H", 1, number, False)])
    narrow = (tmp_path / "8.png").read_bytes()
    chunk = narrow[narrow.index(b"eXIf") - 4 : narrow.index(b"IDAT") - 4]
    wide = bytes(imagecodecs.png_encode(np.dstack([WIDE[:5]] * 3)))
    (tmp_path / "16.png").write_bytes(wide[:33] + chunk + wide[33:])
    for name in ("16.tif", "16.png"):
        assert np.array_equal(read_image(tmp_path / name)[0] // 257, read_image(tmp_path / "8.png")[0])


def test_a_model_that_takes_grey_and_colour_gets_colour_only_if_there_is_some(tmp_path):
    model = toys.Then(toys.linear(), before=lambda x: x - torch.zeros(3, 1, 1))
    WAYS["a.png"](tmp_path / "a.png")
    assert [len(image) for image, _ in fp.load_data(tmp_path, model)] == [1]
    WAYS["b.JPEG"](tmp_path / "b.png")
    assert [len(image) for image, _ in fp.load_data(tmp_path, model)] == [3, 3]


def test_a_model_of_four_channels_keeps_the_fourth(tmp_path):
    Image.fromarray(np.dstack([COLOUR, 255 - GREY])).save(tmp_path / "a.png")
    image, _ = fp.load_data(tmp_path, toys.linear((4, 8, 8)))[0]
    assert torch.equal(image[3], torch.tensor(255 - GREY) / 255)


def test_trying_the_model_leaves_it_and_the_generators_as_they_were(tmp_path):
    WAYS["a.png"](tmp_path / "a.png")
    model = toys.convnet().train()
    before = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    fp.load_data(tmp_path, model)
    assert model.training and torch.equal(torch.get_rng_state(), before[1])
    assert all(torch.equal(value, before[0][key]) for key, value in model.state_dict().items())


def test_resize_crop_takes_a_fraction_as_torchvision_does(tmp_path):
    from torchvision.transforms import functional

    photo = Image.fromarray((toys.images(1, (3, 50, 70))[0] * 255).byte().permute(1, 2, 0).numpy())
    photo.save(tmp_path / "a.png")
    theirs = functional.to_tensor(functional.center_crop(functional.resize(photo, 32), 28))
    assert torch.equal(fp.load_data(tmp_path, size=28, fit="resize-crop:0.875")[0][0], theirs)
    with pytest.raises(fp.InputError, match="Only resize-crop"):
        fp.load_data(tmp_path, size=28, fit="crop:0.5")


def brightness(classes):
    """A model whose class is the nearest of 0, 20, 40, ... to the image's mean."""
    return lambda x: -(x.mean((1, 2, 3))[:, None] * 255 - 20 * torch.arange(classes)).abs()


def folders(root, truths, each=5):
    for name, truth in truths.items():
        (root / name).mkdir(parents=True)
        for number in range(each):
            Image.new("L", (8, 8), 20 * truth).save(root / name / f"{number}.png")
    return root


def evaluate(model, root, **options):
    return fp.evaluate(model, fp.load_data(root, model), fp.Budget(1), root / ".run", passes=3, **options)


def test_two_classes_out_of_order_stop_the_run(tmp_path):
    root = folders(tmp_path, {"a": 0, "b": 2, "c": 1, "d": 3, "e": 4, "f": 5})
    with pytest.raises(fp.InputError, match=r"another order.*b \(5 images\) is given as class 1.*says 2"):
        evaluate(brightness(6), root)
    assert "labels-displaced" in toys.codes(evaluate(brightness(6), root, allow_low_accuracy=True).figures)


def test_one_class_under_the_wrong_number_is_reported(tmp_path):
    """As torchvision numbers the folders 0 to 11."""
    run = evaluate(brightness(12), folders(tmp_path, {"0": 0, "1": 1, "2": 4}))
    assert "labels-displaced" in toys.codes(run.figures)


def test_a_model_that_confuses_two_classes_is_not_blamed_on_the_labels(tmp_path):
    run = evaluate(brightness(4), folders(tmp_path, {"a": 0, "b": 0, "c": 2, "d": 3}))
    assert run.summary["clean_correct"] == 15 and "labels-displaced" not in toys.codes(run.figures)


def test_some_of_the_classes_are_refused_on_loading_unless_they_are_listed(tmp_path):
    root = folders(tmp_path, {"ant": 0, "cow": 2})
    with pytest.raises(fp.InputError, match=r"2 classes \(ant, cow\) and the model has 3"):
        fp.load_data(root, brightness(3))
    assert fp.load_data(root, brightness(3), classes="ant,bee,cow").labels.unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    "names",
    [("n01443537", "n02123045"), ("N01443537-goldfish", "n02123045_tabby"), ("Goldfish", "tabby_cat")],
)
def test_a_model_of_1000_unnamed_classes_is_given_imagenets(tmp_path, names):
    root = folders(tmp_path, dict.fromkeys(names, 0), each=1)
    assert fp.load_data(root, toys.linear((1, 8, 8), 1000)).labels.tolist() == [1, 281]
    assert fp.load_data(root, toys.linear((1, 8, 8), 2)).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcow\r\n\r\nbee \r\nant\r\n"),
        ("a.txt", "0 cow\n1 bee\n2 ant"),
        ("a.csv", "0,cow\n1,bee\n2,ant"),
        ("a.csv", 'Our classes\nid;name\n"0";"cow"\n"1";"bee"\n"2";"ant"'),
        ("a.txt", "n00000003 cow, moo\nn00000002 bee\nn00000001 ant"),
        ("a.JSON", json.dumps(["cow", "bee", "ant"], indent=1)),
        ("a.json", json.dumps({"ant": 2, "bee": 1, "cow": 0})),
        ("a.json", json.dumps({"id2label": {"2": "ant", "0": "cow", "1": "bee"}})),
        (
            "a.json",
            json.dumps({"0": ["n00000003", "cow"], "1": ["n00000002", "bee"], "2": ["n00000001", "ant"]}),
        ),
    ],
)
def test_lists_of_classes(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    root = folders(tmp_path / "data", {"ant": 0, "cow": 0}, each=1)
    assert fp.load_data(root, classes=tmp_path / name).labels.tolist() == [2, 0]


def test_a_list_with_its_own_wordnet_ids_sets_their_order(tmp_path):
    lines = [f"n9{number:07d} thing {number}" for number in range(999)] + ["n01443537 goldfish"]
    (tmp_path / "synsets.txt").write_text("\n".join(lines))
    root = folders(tmp_path / "data", {"n01443537": 0}, each=1)
    assert fp.load_data(root, classes=tmp_path / "synsets.txt").labels.tolist() == [999]


def test_a_map_that_counts_from_1_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"ant": 1, "cow": 2}')
    with pytest.raises(fp.InputError, match="from 0"):
        fp.load_data(folders(tmp_path / "data", {"ant": 0}), classes=tmp_path / "a.json")


def test_a_table_from_windows_may_spell_files_in_another_case(tmp_path):
    folders(tmp_path, {"Cats": 1}, each=2)
    (tmp_path / "t.csv").write_text("\ufeffFile;Label\r\n;\r\ncats\\0.PNG;1\r\nCats\\1.png;0\r\n")
    data = fp.load_data(tmp_path / "t.csv")
    assert [data.source(row) for row in (0, 1)] == [str(tmp_path / f"Cats/{row}.png") for row in (0, 1)]
    (tmp_path / "Cats/0.Png").write_text("")
    with pytest.raises(fp.InputError, match="line 3"):
        fp.load_data(tmp_path / "t.csv")


def test_pictures_that_are_not_read_are_not_left_out_in_silence(tmp_path):
    root = folders(tmp_path, {"0": 0, "1": 1}, each=1)
    (root / "0/0.CR2").write_text("")
    (root / "System Volume Information").mkdir()
    assert len(fp.load_data(root)) == 2
    (root / "1/phone.HEIC").write_text("")
    with pytest.raises(fp.InputError, match=r"phone.HEIC.*not read"):
        fp.load_data(root)


def test_a_lone_split_is_not_a_class(tmp_path):
    with pytest.raises(fp.InputError, match="only the split test"):
        fp.load_data(folders(tmp_path, {"test/a": 0, "test/b": 1}))


def test_every_unreadable_file_is_named_at_once(tmp_path):
    root = folders(tmp_path, {"0": 0, "1": 1})
    (root / "0/3.png").write_text("")
    (root / "1/4.png").write_text("<html>")
    with pytest.raises(fp.InputError, match=r"0/3.png is an empty file.\n.*1/4.png cannot be read"):
        evaluate(brightness(2), root)


def array_header(shape):
    text = str({"descr": "|u1", "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "megabytes", "hint"),
    [((1, 9000, 9000), 0, "limits"), ((10**8, 1, 1), 0, "limits"), ((260, 1024, 1024), 260, "bomb")],
)
def test_an_array_past_the_limits_is_refused_before_it_is_unpacked(tmp_path, shape, megabytes, hint):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as zipped,
        zipped.open("x.npy", "w") as file,
    ):
        file.write(array_header(shape))
        file.writelines([bytes(2**20)] * megabytes)
    with pytest.raises(fp.InputError, match=hint):
        fp.load_data(tmp_path / "a.npz")


@pytest.mark.slow
def test_the_limit_on_pixels_holds_where_pillows_own_was_lifted(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    Image.new("1", (20_000, 20_000)).save(tmp_path / "a.png")
    with pytest.raises(fp.InputError, match="20,000 x 20,000"):
        fp.load_data(tmp_path, nn.Flatten())[0]


def test_twelve_bits_reach_white_and_a_wide_ppm_keeps_its_low_bits(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.full((8, 8), 65535, np.uint16))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages.first.tags["BitsPerSample"].overwrite(12)
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 65535 " + np.array([1000, 1, 2], ">u2").tobytes())
    assert fp.load_data(tmp_path / "a.tif")[0][0].min() == 1
    assert read_image(tmp_path / "a.ppm").ravel().tolist() == [1000, 1, 2]


@pytest.mark.parametrize("name", ["2024.01.05", "a.jpg_large", "IM0001"])
def test_a_picture_under_an_odd_name_is_named_unless_it_is_a_backup(tmp_path, name):
    root = folders(tmp_path, {"0": 0}, each=1)
    (root / "0/0.png.bak").write_bytes(content := (root / "0/0.png").read_bytes())
    assert len(fp.load_data(root)) == 1
    (root / "0" / name).write_bytes(content if "." in name else bytes(128) + b"DICM")
    with pytest.raises(fp.InputError, match=name):
        fp.load_data(root)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0 0\n1 1\n2 10\n3 2"),
        ("a.json", '{"id2label": {"0": 0, "1": 1, "2": 10, "3": 2}}'),
        ("a.json", '{"0": 0, "1": 1, "10": 2, "2": 3}'),
    ],
)
def test_a_numbered_list_of_classes_that_are_named_by_numbers(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    root = folders(tmp_path / "data", {"1": 0, "2": 0}, each=1)
    assert fp.load_data(root, classes=tmp_path / name).labels.tolist() == [1, 3]


def test_swaps_are_found_among_many_classes_but_a_chain_only_warns(tmp_path):
    labels = torch.arange(250).repeat_interleave(5)

    def run(name, says):
        def model(images):
            return torch.eye(250)[says[(images.mean((1, 2, 3)) * 255).round().long().clamp(max=249)]]

        data = (labels / 255).view(-1, 1, 1, 1), labels
        return fp.evaluate(model, data, fp.Budget(1), tmp_path / name, passes=1, shard_size=1250)

    with pytest.raises(fp.InputError, match="another order"):
        run("swaps", torch.tensor([each ^ 1 if each < 20 else each for each in range(250)]))
    assert "labels-displaced" in toys.codes(run("chain", torch.tensor([1, 2, *range(2, 250)])).figures)


def test_a_swap_is_found_past_the_limit_and_many_with_two_images_each(tmp_path):
    root = folders(tmp_path / "few", {"a": 0, "b": 2, "c": 1, "d": 3, "e": 4, "f": 5})
    with pytest.raises(fp.InputError, match="another order"):
        evaluate(brightness(6), root, limit=6)
    root = folders(tmp_path / "many", dict(zip("abcdefgh", (1, 2, 3, 0, 4, 5, 6, 7), strict=True)), each=2)
    with pytest.raises(fp.InputError, match="another order"):
        evaluate(brightness(8), root)


def expects_levels():
    return lambda x: brightness(4)(x / 255)


def expects_the_centre():
    return brightness(4)


def test_a_forgotten_standardisation_or_fit_is_named(tmp_path):
    root = folders(tmp_path, {"a": 0, "b": 1, "c": 2, "d": 3})
    with pytest.raises(fp.InputError, match="5 of 20 right, but 20 with --std 1/255"):
        evaluate(fp.load_model(f"{__name__}:expects_levels"), root)
    for path in root.glob("[ab]/*.png"):
        Image.fromarray(np.pad(np.array(Image.open(path)), 8, constant_values=255)).save(path)
    model = fp.load_model(f"{__name__}:expects_the_centre")
    with pytest.raises(fp.InputError, match="10 of 20 right, but 20 with --fit crop"):
        fp.evaluate(model, fp.load_data(root, model, size=8), fp.Budget(1), root / ".run", passes=3)
    chosen = fp.load_data(root, model, size=8, fit="resize")
    assert fp.evaluate(model, chosen, fp.Budget(1), root / ".run", passes=3).summary["clean_correct"] == 10


def test_a_table_may_leave_out_extensions(tmp_path):
    folders(tmp_path, {"in": 1}, each=1)
    (tmp_path / "t.csv").write_text("id,label\nin/0,1")
    assert fp.load_data(tmp_path / "t.csv").source(0) == str(tmp_path / "in/0.png")
