import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity

import fewpixels as fp
from fewpixels.metrics.similarity import global_ssim, windowed_ssim
from tests import toys


def peer(first, second):
    return structural_similarity(
        first.double().numpy(), second.double().numpy(),
        data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False,
    )  # fmt: skip


@pytest.mark.parametrize("shape", [(1, 30, 17), (3, 11, 11)])
def test_windowed_ssim_is_scikit_images(shape):
    clean = toys.images(3, shape) * 0.3
    changed = torch.where(toys.images(3, shape, 1) > 0.97, 1, clean)
    assert windowed_ssim(clean, changed).tolist() == pytest.approx(list(map(peer, clean, changed)))


def test_global_ssim_is_the_papers_formula():
    x, y = (toys.images(1, (1, 9, 7), seed).double() ** (seed + 1) for seed in (0, 1))
    (xx, xy), (_, yy) = np.cov(x.flatten(), y.flatten(), bias=True)
    a, b = float(x.mean()), float(y.mean())
    expected = (2 * a * b + 1e-4) * (2 * xy + 9e-4) / ((a * a + b * b + 1e-4) * (xx + yy + 9e-4))
    assert float(global_ssim(x, y)) == pytest.approx(expected)


def test_an_image_smaller_than_the_window_has_a_figure():
    tiny = toys.images(2, (1, 2, 5))
    assert (
        windowed_ssim(tiny, tiny).tolist() == pytest.approx([1, 1])
        and (windowed_ssim(tiny, 1 - tiny) < 0).all()
    )


def test_a_runs_figures_are_those_of_its_examples(tmp_path):
    shape = (3, 12, 12)
    model, clean = toys.linear(shape), toys.images(20, shape)
    labels = toys.predictions(model, clean)
    labels[0] = (labels[0] + 1) % 3
    budgets, methods = [fp.Budget(1), fp.Budget(2)], ["saif", "sparse-rs"]
    run = fp.evaluate(model, (clean, labels), budgets, tmp_path, method=methods, passes=9, shard_size=7)
    examples, worst = list(run.examples()), run.summary["results"][-1]
    assert 3 < len(examples) < 19 and len({example.changed for example in examples}) == 2
    mean = np.mean([example.changed for example in examples])
    assert (worst["mean_changed"], worst["sparsity"]) == pytest.approx((mean, mean / 144))
    assert worst["windowed_ssim"] == pytest.approx(
        np.mean([peer(each.clean, each.adversarial) for each in examples])
    )
    for example in examples:
        clean[example.index] = example.adversarial
    assert list(worst["predicted"].values()) == toys.predictions(model, clean).bincount().tolist()
    assert all(0 < row["seconds_per_image"] < 60 for row in run.timing)
