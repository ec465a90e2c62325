import base64
import io
import re

import numpy as np
import torch
from PIL import Image

import fewpixels as fp
from tests import toys


def test_the_page_shows_the_real_example_with_its_change_ringed(tmp_path):
    clean = toys.images(1, (3, 6, 9))
    run = fp.evaluate(toys.linear((3, 6, 9)), clean, [fp.Budget(1), fp.Budget(8)], tmp_path, passes=9)
    page, (example,) = fp.write_report(run).read_text(), run.examples()
    shown = re.search(r'alt="Adversarial image" src="data:image/png;base64,([^"]+)"', page)[1]
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(shown))))
    assert torch.equal(torch.tensor(pixels).permute(2, 0, 1) / 255, example.adversarial)
    rings = [[int(y), int(x)] for x, y in re.findall(r'cx="(\d+).5" cy="(\d+).5"', page)]
    assert rings == (example.adversarial != clean[0]).any(0).nonzero().tolist()
    assert "100.0% (1 of 1" in page and "Success rate against k" in page and "unlabelled" in page
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_names_stay_text_and_findings_reach_the_page(tmp_path):
    model, clean = toys.Then(toys.linear(), before=torch.Tensor.detach), toys.images(6)
    np.savez(path := tmp_path / "<img src=x>.npz", images=clean, labels=toys.predictions(model, clean))
    data = fp.load_data(path, classes=["<script>a", "<script>b", "<script>c"])
    runs = [fp.evaluate(model, data, fp.Budget(k), tmp_path / f"$\\no{k}$<b>", passes=30) for k in (9, None)]
    page = fp.write_report(*runs).read_text()
    assert (
        "&lt;script&gt;" in page and "<script" not in page and "<img src=x" not in page and "$<b>" not in page
    )
    assert "Gradients are missing" in page and "Worst case of each run" in page


def test_a_partial_run_says_so(tmp_path):
    run = fp.evaluate(toys.linear(), toys.images(4), fp.Budget(1), tmp_path, passes=3)
    run.folder.shard_path(0).unlink()
    assert "partial: 0 of 4" in fp.write_report(tmp_path).read_text()
