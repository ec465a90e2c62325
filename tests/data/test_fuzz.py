"""Whatever is done to a file, its reader gives valid data or an InputError that hides no bug.

FUZZ_EXAMPLES=20000 searches for longer.
"""

import io
import json
import os
import pickle
import struct

import imagecodecs
import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

import fewpixels as fp
from fewpixels.core.files import checksum
from fewpixels.data.class_lists import read_classes
from fewpixels.data.formats import image_files
from fewpixels.models.formats import format_of
from fewpixels.models.model_file import read_model_file
from tests import radar
from tests.data.refusals import may_be_refused

pytestmark = pytest.mark.filterwarnings("ignore")
PIXELS = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
WIDE = PIXELS.astype(np.uint16) * 300


def written(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def load(path):
    for image, label in fp.load_data(path):
        assert image.ndim == 3 and image.min() >= 0 and image.max() <= 1 and label >= -1


def listed(path):
    names = read_classes(path)
    assert len(names) > 1 and all(names)


def model_file():
    card = {"format": 1, "kind": "classifier", "architecture": None, "shape": [1, 4, 6], "outputs": 2}
    text = json.dumps(card | {"classes": None, "preprocessing": {}, "settings": {}, "training": {}})
    state = {"bias": torch.zeros(2)}
    return safetensors.torch.save(state, {"fewpixels": text, "sha256": checksum(text, state)})


def read_classifier(path):
    card, state = read_model_file(path, "classifier")
    assert card.shape == (1, 4, 6) and [tensor.tolist() for tensor in state.values()] == [[0, 0]]


SEEDS = {
    "t.csv": (b'Title\nFile;Label;x0;y0;x1;y1\na.png;1;0;0;2;2\n"b.png";0;1;1;3;3\n', load),
    "a.npz": (written(lambda file: np.savez(file, images=PIXELS[None], labels=[1])), load),
    "test_batch.bin": (bytes(3073), load),
    "test_batch": (pickle.dumps({"labels": [1], "data": np.zeros((1, 3072), np.uint8)}, 2), load),
    "HB1.000": (radar.phoenix_bytes(radar.magnitudes(), Chip_MD5_CheckSum=None), load),
    "chip.mat": (
        written(lambda file: savemat(file, {"complex_img": WIDE[0] + 1j, "target_name": "t72"})),
        load,
    ),
    "wide.png": (bytes(imagecodecs.png_encode(WIDE)), load),
    "wide.tif": (written(lambda file: tifffile.imwrite(file, WIDE, compression="lzw")), load),
    "photo.jpg": (written(lambda file: Image.fromarray(PIXELS).save(file, "JPEG")), load),
    "list.txt": (b"Title\na.png 1 0 0 2 2\nb.png 0 1 1 3 3\n", load),
    "a.npy": (written(lambda file: np.save(file, PIXELS)), load),
    "t10k-images-idx3-ubyte": (struct.pack(">4I", 0x803, 3, 4, 6) + PIXELS.tobytes(), load),
    "test_32x32.mat": (written(lambda file: savemat(file, {"X": PIXELS[..., None], "y": [[1]]})), load),
    "bands.tif": (written(lambda file: tifffile.imwrite(file, PIXELS[..., :2], planarconfig="contig")), load),
    "wide.ppm": (b"P6 6 4 65535 " + WIDE.astype(">u2").tobytes(), load),
    "packed_32x32.mat": (
        written(lambda file: savemat(file, {"X": PIXELS[..., None], "y": [[1]]}, do_compression=True)),
        load,
    ),
    "trained.safetensors": (model_file(), read_classifier),
    "classes.py": (b"NAMES = {0: 'ant', 1: 'bee'}", listed),
    "classes.txt": (b"0 ant\n1 bee\nn01443537 cow\n", listed),
    "classes.json": (json.dumps({"id2label": {"0": ["n1", "ant"], "1": "bee"}}).encode(), listed),
    "model.pt": (written(lambda file: np.savez(file, **{"constants.pkl": 1})), format_of),
}
TOKENS = [b"\0", b"\xff" * 4, b"-1", b"9" * 12, b"nan", b'"', b"\n", b";", b"/", b"\\", b"[", b"null", b"1e9"]
EDITS = st.tuples(
    st.integers(0, 9999), st.sampled_from(TOKENS) | st.binary(max_size=3), st.none() | st.integers(0, 9)
)


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_file_loads_or_is_refused(tmp_path, name):
    whole, read = SEEDS[name]
    for listed_file in ("a.png", "b.png"):
        Image.fromarray(PIXELS).save(tmp_path / listed_file)
    (path := tmp_path / name).write_bytes(whole)
    read(path)

    @settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))
    @given(st.lists(EDITS, min_size=1, max_size=4))
    def check(edits):
        content = bytearray(whole)
        for spot, patch, cut in edits:
            place = spot % (len(content) + 1)
            content[place : place + (len(patch) if cut is None else cut)] = patch
        path.write_bytes(content)
        with may_be_refused():
            read(path)

    check()


def test_a_matlab_type_code_that_would_crash_scipy_is_refused(tmp_path):
    whole = bytearray(SEEDS["chip.mat"][0])
    whole[whole.index(b"complex_img") + 16] = 200
    (tmp_path / "chip.mat").write_bytes(whole)
    with pytest.raises(fp.InputError, match="damaged"):
        load(tmp_path / "chip.mat")


def test_a_bug_in_a_reader_does_not_pass_for_a_refusal(tmp_path, monkeypatch):
    (path := tmp_path / "photo.jpg").write_bytes(SEEDS["photo.jpg"][0])
    monkeypatch.setattr(image_files, "_GREY_MODES", None)
    with pytest.raises(AssertionError, match=r"A bug was reported.*TypeError"), may_be_refused():
        load(path)
