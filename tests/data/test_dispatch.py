"""A new format takes its functions and one row in the table of readers."""

import json

import numpy as np
import pytest

import fewpixels as fp
from fewpixels.data.dataset import Stored
from fewpixels.data.readers import dispatch


def splits_in(path):
    return json.loads(path.read_text())


def read(path, options):
    labels = splits_in(path)[options.split]
    return Stored(
        len(labels), lambda row: np.full((1, 2, 2), 51, np.uint8), lambda row: f"{path}#{row}", labels
    )


def test_a_new_row_is_read_by_its_splits_and_named_among_the_formats(tmp_path, monkeypatch):
    reader = dispatch.Reader("grey squares", lambda path: path.suffix == ".squares", read, splits_in)
    monkeypatch.setattr(dispatch, "READERS", (reader, *dispatch.READERS))
    (path := tmp_path / "a.squares").write_text(json.dumps({"train": ["0", "1", "1"], "test": ["1"]}))
    ((image, label),) = fp.load_data(path)
    assert image.flatten().tolist() == pytest.approx([0.2] * 4) and label == 1
    assert fp.load_data(path, split="train").labels.tolist() == [0, 1, 1]
    with pytest.raises(fp.InputError, match="no split 'val', only train and test"):
        fp.load_data(path, split="val")
    with pytest.raises(fp.InputError, match="no raw chips"):
        fp.load_data(path, depression=15)
    with pytest.raises(
        fp.InputError, match="not in a format that fewpixels reads: grey squares, a radar chip"
    ):
        fp.load_data(path.rename(tmp_path / "a.circles"))
