import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import fewpixels as fp


@given(st.integers(20, 90), st.integers(20, 90), st.sampled_from(["bilinear", "bicubic"]))
def test_resize_crop_equals_torchvision(height, width, interpolation):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    resize = transforms.Resize(32, transforms.InterpolationMode(interpolation))
    theirs = np.asarray(transforms.CenterCrop(28)(resize(Image.fromarray(pixels))))
    ours = fp.Preprocessing((28, 28), "resize-crop", 3, 0.875, interpolation).apply(pixels.transpose(2, 0, 1))
    assert np.array_equal(ours.transpose(1, 2, 0), theirs)


def test_crop_rounds_its_offset_down_and_never_pads():
    pixels = np.arange(7 * 9, dtype=np.uint8).reshape(1, 7, 9)
    assert np.array_equal(fp.Preprocessing((4, 6), "crop").apply(pixels), pixels[:, 1:5, 1:7])
    with pytest.raises(fp.InputError, match="too small"):
        fp.Preprocessing((8, 8), "crop").apply(pixels)


def test_sixteen_bits_survive_a_resize():
    resized = fp.Preprocessing((4, 6)).apply(np.full((1, 9, 9), 1001, dtype=np.uint16))
    assert resized.dtype == np.uint16 and resized.shape == (1, 4, 6) and (resized == 1001).all()
