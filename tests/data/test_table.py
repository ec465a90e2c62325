import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fewpixels as fp
from tests.data.refusals import may_be_refused

EXPECTED = [(10, 2), (20, 0)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    (folder / "in").mkdir()
    for name, grey in (("a.png", 10), ("b é.png", 20)):
        Image.fromarray(np.full((2, 2), grey, np.uint8)).save(folder / "in" / name)

    def load(text, encoding="utf-8", **more):
        (folder / "t.csv").write_bytes(text.encode(encoding))
        return [
            (round(float(image.mean()) * 255), label)
            for image, label in fp.load_data(folder / "t.csv", **more)
        ]

    return load


@given(
    delimiter=st.sampled_from([",", ";", "\t", ", "]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([("file", "label"), ("File Name", "CLASS"), ("Path", "Label")]),
    title=st.sampled_from([[], ["Test set, June", ""], ["sep=;"]]),
    flags=st.tuples(*[st.booleans()] * 6),
)
def test_a_table_as_people_save_it_gives_the_same_data(load, delimiter, newline, header, title, flags):
    mark, quoted, blanks, backslashes, swapped, decimals = flags
    slash = "\\" if backslashes else "/"
    point = ".0" if decimals else ""
    rows = [header, (f"in{slash}a.png", f"2{point}"), (f"in{slash}b é.png", f"0{point}")]
    lines = [
        delimiter.join(f'"{cell}"' if quoted else cell for cell in row[:: -1 if swapped else 1])
        for row in rows
    ]
    if blanks:
        lines[2:2] = ["", delimiter]
    assert load(newline.join(title + lines), "utf-8-sig" if mark else "utf-8") == EXPECTED


@given(st.text(st.sampled_from([*'abin/.png012,;"\n\r\0- ', "é"]), max_size=60))
def test_any_text_gives_data_or_an_input_error(load, text):
    with may_be_refused():
        assert load("file,label\nin/a.png,1\n" + text)[0][0] == 10


def test_a_repeated_file_is_one_image(load):
    assert (
        load("file,label,x0,y0,x1,y1\nin/a.png,2,0,0,1,1\n./in/a.png,2,1,1,2,2\nin/b é.png,0,0,0,1,1")
        == EXPECTED
    )


def test_numbers_from_savetxt_and_accents_from_macos(load):
    assert load("file,label\nin/a.png,2.000e+00\nin/b e\u0301.png,0.000e+00") == EXPECTED


def test_no_label_column_means_unlabelled(load):
    assert load("file\nin/a.png") == [(10, -1)]


def test_names_follow_the_given_classes(load):
    assert load("file,label\nin/a.png,Cat\nin/b é.png,dog", classes="dog,fox,cat") == EXPECTED


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("in/gone.png,2", "line 1.*names no file"),
        ("file,label", "no images"),
        ("file,truth\nin/a.png,2", "no 'label' column"),
        ("file,label,label\nin/a.png,2,1", "more than one"),
        ("file,label\nin/a.png,2\nin/c.png,1", "line 3: there is no file"),
        ("file,label\nin/a.png,2\nin/b é.png", "line 3.*no label"),
        ("file,label\nin/a.png,2\nin/a.png,1", "both '2' and '1'"),
        ("file,label\nin/a.png,-1", "negative"),
        ("file,label\nin/a.png,cat\nin/b é.png,Cat", "letter case"),
        ("file,label\nin/a.png,cat\nin/b é.png,cat.", "punctuation"),
    ],
)
def test_an_ambiguous_table_names_the_cause(load, text, hint):
    with pytest.raises(fp.InputError, match=hint):
        load(text)


def test_another_encoding_is_named(load):
    with pytest.raises(fp.InputError, match="UTF-8"):
        load("file,label\nin/b é.png,0", "cp1252")
