import numpy as np
import pytest
import torch
from PIL import Image
from skimage.filters import gabor, threshold_otsu

import fewpixels as fp
from fewpixels.data import segmentation
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from tests import toys
from tests.radar import write_chip


def masks(region, data):
    images = Selection(data, None, 0)
    return as_regions(region, images).masks(images.indices, images.read(images.indices.tolist())[0])[:, 0]


def speckled_targets():
    """Two bright rectangles on dark speckle, each with a small decoy far away."""
    truth = torch.zeros(2, 1, 96, 96, dtype=torch.bool)
    truth[0, 0, 20:44, 30:48] = truth[1, 0, 50:66, 40:70] = True
    speckle = torch.empty(truth.shape).exponential_(generator=torch.Generator().manual_seed(0)).sqrt()
    images = (speckle * torch.where(truth, 0.5, 0.04)).clamp(max=1)
    images[..., 84:89, 5:10] = 0.6
    return images, truth


def test_the_threshold_is_scikit_images():
    grey = toys.images(8, (30, 20)).double() ** torch.arange(1, 9).view(-1, 1, 1)
    for image, ours in zip(grey.numpy(), segmentation.above_otsu(grey).numpy(), strict=True):
        # It names the centre of the last dark bin, and we cut at that bin's upper edge.
        assert np.array_equal(ours, image >= threshold_otsu(image) + np.ptp(image) / 512)


def test_the_filters_are_scikit_images():
    grey = toys.images(1, (70, 64)).double()
    real, imaginary = gabor((grey - grey.mean())[0].numpy(), 1 / 8, np.pi / 4)
    expected = segmentation._despeckled(torch.from_numpy(np.hypot(real, imaginary))[None])
    assert torch.allclose(segmentation._textures(grey)[:, 5], expected)


@pytest.mark.parametrize(("method", "most_area"), [("otsu", 1.3), ("gabor", 2.5)])
def test_segmentation_finds_the_target_alone(method, most_area):
    images, truth = speckled_targets()
    found = segmentation.segment(images, method)
    area = truth.sum((1, 2, 3))
    assert ((found & truth).sum((1, 2, 3)) > 0.9 * area).all() and (
        found.sum((1, 2, 3)) < most_area * area
    ).all()
    assert not found[..., 84:89, 5:10].any()
    assert torch.equal(segmentation.segment(images[1:], method), found[1:])
    assert not segmentation.segment(torch.full((1, 3, 5, 4), 0.3), method).any()


@pytest.mark.parametrize("method", ["otsu", "gabor"])
def test_attacks_and_runs_keep_to_a_segmentation(tmp_path, method):
    images, _ = speckled_targets()
    model, outside = toys.linear((1, 96, 96)), ~segmentation.segment(images, method)
    result = fp.attack(model, images, None, fp.Budget(300), "saif", passes=9, region=method)
    run = fp.evaluate(model, images, fp.Budget(300), tmp_path, method="saif", passes=9, region=method)
    assert result.success.all() and not (result.adversarial != images)[outside].any()
    assert torch.equal(torch.stack([example.adversarial for example in run.examples()]), result.adversarial)
    assert fp.open_run(tmp_path).manifest.settings.region == method and fp.verify(run, model).ok


@pytest.fixture
def boxed(tmp_path):
    Image.new("L", (20, 10)).save(tmp_path / "a.png")

    def load(rows, header="file,label,x0,y0,x1,y1", **options):
        (tmp_path / "boxes.csv").write_text("\n".join([header, *rows]))
        return fp.load_data(tmp_path / "boxes.csv", **options)

    return load


@pytest.mark.parametrize(
    ("options", "rows", "columns"),
    [
        ({}, (2, 6), (8, 12)),
        ({"size": (20, 10), "fit": "resize"}, (4, 12), (4, 6)),
        ({"size": 6, "fit": "crop"}, (0, 4), (1, 5)),
        ({"size": 20, "fit": "resize-crop"}, (4, 12), (6, 14)),
    ],
)
def test_a_box_follows_the_resize_and_crop(boxed, options, rows, columns):
    (found,) = masks("box", boxed(["a.png,0,8,2,11,5"], **options))
    expected = torch.zeros_like(found)
    expected[slice(*rows), slice(*columns)] = True
    assert torch.equal(found, expected)


def test_several_boxes_are_joined_whatever_the_spelling(boxed):
    data = boxed(["0;0;1,0;1;a.png;0", "5.000e+00;5;6;7;a.png;0"], "XMin;YMin;XMax;YMax;File;Label")
    assert masks("box", data).sum() == 4 + 6


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ("0.1,0.1,0.5,0.5", "fractions"),
        ("8,2,4,3", "both corners"),
        ("8,2,80,5", "20 wide"),
        ("8,2,,5", "line 2"),
        (",,,", "no boxes"),
    ],
)
def test_a_bad_box_is_named_when_boxes_are_used(boxed, box, cause):
    data = boxed([f"a.png,0,{box}"])
    assert len(list(data)) == 1
    with pytest.raises(fp.InputError, match=cause):
        masks("box", data)


def test_each_image_gets_its_own_mask(tmp_path):
    def save(name, size, white=None):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.new("L", size)
        if white:
            image.putpixel(white, 255)
        image.save(path)

    save("data/a/1.jpg", (8, 8)), save("data/b/1.jpg", (8, 8)), save("data/b/2.jpg", (8, 8))
    save("masks/a/1.png", (8, 8), (2, 3)), save("masks/2.png", (4, 4), (0, 0))
    data = fp.load_data(tmp_path / "data", size=4, fit="crop")
    with pytest.raises(fp.InputError, match=r"no masks for .*b.1\.jpg"):
        masks(tmp_path / "masks", data)
    save("masks/b/1.png", (8, 8), (5, 4))
    assert masks(tmp_path / "masks", data).nonzero().tolist() == [[0, 1, 0], [1, 2, 3], [2, 0, 0]]
    with pytest.raises(fp.InputError, match="otsu, gabor"):
        masks("osu", data)


@pytest.mark.parametrize("scale", ["decibel:200", "quarter-power"])
def test_a_chips_segmentation_does_not_depend_on_its_scale(tmp_path, scale):
    write_chip(tmp_path / "a.000", speckled_targets()[0][0, 0].numpy())
    assert torch.equal(*(masks("otsu", fp.load_data(tmp_path, scale=each)) for each in (scale, "peak")))
    images = fp.load_data(tmp_path, scale=scale)[0][0][None]
    model = toys.linear((1, 96, 96))
    model.preprocessing = fp.Preprocessing(scale=scale)
    result = fp.attack(model, images, None, fp.Budget(), "frank-wolfe", passes=3, region="otsu")
    changed = (result.adversarial != images)[:, 0]
    assert changed.any() and not (changed & ~masks("otsu", fp.load_data(tmp_path))).any()


def test_chips_of_one_scene_do_not_share_a_mask(tmp_path):
    write_chip(tmp_path / "raw/HB1.000"), write_chip(tmp_path / "raw/HB1.015")
    (tmp_path / "masks").mkdir()
    Image.new("L", (5, 6), 255).save(tmp_path / "masks/HB1.png")
    with pytest.raises(fp.InputError, match=r"HB1\.000\.png"):
        masks(tmp_path / "masks", fp.load_data(tmp_path / "raw"))
