"""Data held in Python. Every form must give the same images and labels."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import fewpixels as fp
from fewpixels.data.selection import Selection
from tests import toys

CLEAN, MODEL = toys.images(7, (3, 8, 10)), toys.linear((3, 8, 10))
LABELS = toys.predictions(MODEL, CLEAN)
LAST = (CLEAN * 255).round().byte().permute(0, 2, 3, 1).numpy()
PICTURES, ONE_HOT = [Image.fromarray(each) for each in LAST], np.eye(3, dtype=np.float32)[LABELS]
PAIRS = {
    "a column of labels": (CLEAN, LABELS.numpy()[:, None]),
    "one-hot": (CLEAN, ONE_HOT),
    "one-hot in bool": (CLEAN, torch.tensor(ONE_HOT).bool()),
    "channels last": (LAST, LABELS.tolist()),
    "float16": (CLEAN.half(), LABELS),
    "bfloat16": (CLEAN.bfloat16(), LABELS),
    "PIL": (PICTURES, LABELS),
    "a list of tensors": (list(CLEAN), LABELS),
}
SETS = {
    "PIL items": list(zip(PICTURES, LABELS.tolist(), strict=True)),
    "dicts": [{"Img": image, "label": label, "id": 9} for image, label in zip(PICTURES, LABELS, strict=True)],
    "a dict of arrays": {"x": LAST, "y": LABELS},
    "a DataLoader": DataLoader(TensorDataset(CLEAN, LABELS), 3, shuffle=True, drop_last=True),
    "one that balances": DataLoader(
        TensorDataset(CLEAN, LABELS), 2, sampler=WeightedRandomSampler([1] * 7, 7)
    ),
    "one that transforms": DataLoader(
        TensorDataset(1 - CLEAN, LABELS),
        2,
        collate_fn=lambda items: default_collate([(1 - image, label) for image, label in items]),
    ),
}


@pytest.mark.parametrize("form", PAIRS | SETS)
def test_every_form_gives_the_same_data(form):
    before = torch.get_rng_state()
    selection = Selection((PAIRS | SETS)[form], None, 0)
    images, labels = selection.read(selection.indices.tolist())
    assert torch.allclose(images, CLEAN, atol=1e-7) and torch.equal(labels, LABELS)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("form", PAIRS)
def test_and_the_same_attack(form):
    usual, result = (
        fp.attack(MODEL, *pair, fp.Budget(2), passes=12) for pair in ((CLEAN, LABELS), PAIRS[form])
    )
    assert usual.success.any() and torch.equal(result.changed, usual.changed)
    assert result.adversarial.shape == CLEAN.shape and torch.equal(result.labels, LABELS)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_grey_images_need_no_channel(count, tmp_path):
    model, grey = toys.linear((1, 8, 10)), CLEAN[:count, 0]
    labels = toys.predictions(model, grey)
    assert fp.attack(model, grey, labels, fp.Budget(1), passes=3).clean_correct.tolist() == [True] * count
    assert (
        fp.evaluate(model, (grey, labels), fp.Budget(1), tmp_path, passes=3).summary["clean_correct"] == count
    )


@pytest.mark.parametrize(("channels", "shape"), [(4, (4, 8, 8)), (8, (8, 8, 4))])
def test_where_the_shape_does_not_tell_the_channels_the_model_does(channels, shape):
    result = fp.attack(toys.convnet(channels), toys.images(5, (8, 8, 4)), None, fp.Budget(1), passes=3)
    assert result.adversarial.shape[1:] == shape


def test_two_items_are_not_taken_for_a_pair():
    for items in ([CLEAN[0], CLEAN[1]], [[CLEAN[0], 1], [CLEAN[1], 2]], PICTURES[:2]):
        assert torch.equal(Selection(items, None, 0).read([0, 1])[0], CLEAN[:2])


def test_a_loader_gives_only_what_its_sampler_draws():
    loader = DataLoader(TensorDataset(CLEAN, LABELS), 2, sampler=SubsetRandomSampler([5, 1, 4]))
    selection = Selection(loader, None, 0)
    assert len(selection) == 3 and torch.equal(selection.read([0, 1, 2])[0], CLEAN[[1, 4, 5]])


def test_pil_images_go_through_a_loaded_models_preprocessing(tmp_path):
    PICTURES[0].save(tmp_path / "a.png")
    model = toys.Then(MODEL)
    model.preprocessing = fp.Preprocessing((5, 6), "resize-crop", 1)
    assert torch.equal(
        Selection(PICTURES, None, 0, model).read([0])[0][0], fp.load_data(tmp_path, model)[0][0]
    )


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SETS["PIL items"])


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        ((CLEAN, np.ones((7, 3))), "class number, or one-hot"),
        ([{"image": CLEAN[0], "species": 1}], "image, species"),
        (DataLoader(Stream()), "in a list"),
        ((CLEAN[0], 1), r"images\[None\]"),
        ([("a.png", 1)], "not str"),
    ],
)
def test_what_is_unclear_is_refused(data, hint):
    with pytest.raises(fp.InputError, match=hint):
        Selection(data, None, 0)


def test_one_colour_image_is_not_taken_for_three_grey_ones():
    with pytest.raises(fp.InputError, match=r"images\[None\]"):
        fp.attack(MODEL, CLEAN[0], None, fp.Budget(1))
