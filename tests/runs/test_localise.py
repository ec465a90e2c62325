import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.metrics.rates import Mean
from fewpixels.runs.analysis.localise import highest_localisation, localisation
from tests import toys

pixels = st.sets(st.integers(0, 29), min_size=1)


@given(pixels, pixels)
def test_the_score_is_equation_7_and_never_passes_the_highest(changed, box):
    masks = [torch.isin(torch.arange(30), torch.tensor(list(each))).view(1, 5, 6) for each in (changed, box)]
    score = float(localisation(*masks))
    assert score == pytest.approx(len(changed & box) / (len(box) + len(changed - box)))
    highest = float(highest_localisation(masks[1], len(changed)))
    assert score <= highest and (score == highest or not changed <= box)


def test_a_mean_has_students_interval():
    values = [3.0, 5, 4, 9, 7]
    assert Mean.of(values).interval == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    assert Mean.of([0.0, 0.9]).interval == (0, 1) and Mean.of([]).value is None


@pytest.fixture
def boxed(tmp_path):
    """The files are 32 x 16, and the model sees their central half at half the size."""
    for number in range(4):
        Image.fromarray(np.full((16, 32), 10 + number, np.uint8)).save(tmp_path / f"{number}.png")
    rows = ["0.png,0,8,0,15,7", "1.png,0,16,8,23,15", "1.png,0,8,0,9,1", "2.png,0,0,0,5,15", "3.png,0,,,,"]
    (tmp_path / "boxes.csv").write_text("\n".join(["file,label,x0,y0,x1,y1", *rows]))
    data = fp.load_data(tmp_path / "boxes.csv", size=8, fit="resize-crop")
    model = toys.binary(lambda x: x[:, 0, 0, 0] + x[:, 0, 1, 1] + x[:, 0, 7, 0], 2.5)
    return fp.evaluate(model, data, [fp.Budget(1), fp.Budget(3)], tmp_path / "run", method="saif", passes=9)


def test_boxes_are_carried_through_the_resize_and_the_crop(boxed):
    none, three = fp.localise(boxed)
    assert none.score.total == 0 and none.highest is None
    # The boxes are 16 and 17 pixels, and hold two and one of the three changes. The others have none in view.
    assert three.score.total == 2 and three.score.value == pytest.approx((2 / 17 + 1 / 19) / 2)
    assert three.highest == pytest.approx((3 / 16 + 3 / 17) / 2)
    assert (three.inside, three.by_chance) == pytest.approx((0.5, 33 / 128))


def test_the_command_prints_the_highest_score_and_refuses_other_data(boxed, tmp_path):
    def localise(*arguments):
        return CliRunner().invoke(app, ["localise", str(boxed.path), *map(str, arguments)])

    assert "0.1820" in localise().stdout
    assert json.loads(localise("--json").stdout)["results"][1]["images"] == 2
    (tmp_path / "plain.csv").write_text("file,label\n0.png,0\n1.png,0\n2.png,0")
    assert "has no boxes" in localise("--data", tmp_path / "plain.csv").stderr
    Image.fromarray(np.zeros((16, 32), np.uint8)).save(tmp_path / "1.png")
    assert localise().exit_code == 2 and "not the ones" in localise().stderr
    (tmp_path / "boxes.csv").unlink()
    assert "not at hand" in localise().stderr
