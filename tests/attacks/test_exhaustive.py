from itertools import product

import pytest
import torch

import fewpixels as fp
from tests import toys


def brute_force(model, image, label, unit, region):
    channels = [[0, 1, 2]] if unit == "pixel" else [[0], [1], [2]]
    tried = []
    for (row, column), group in product(region.nonzero().tolist(), channels):
        for ends in product([0.0, 1.0], repeat=len(group)):
            tried.append(image.clone())
            tried[-1][group, row, column] = torch.tensor(ends)
    return bool((toys.predictions(model, torch.stack(tried)) != label).any())


@pytest.mark.parametrize(("unit", "needed"), [("pixel", 128), ("value", 96)])
def test_it_fools_what_brute_force_fools_in_as_many_passes(unit, needed):
    model, clean = toys.convnet(), toys.images(24)
    labels, region = toys.predictions(model, clean), torch.zeros(8, 8, dtype=torch.bool)
    region[2:6, 3:7] = True
    result = fp.attack(model, clean, labels, fp.Budget(1, unit=unit), "exhaustive", region=region)
    expected = [brute_force(model, *pair, unit, region) for pair in zip(clean, labels, strict=True)]
    assert result.success.tolist() == expected and 2 < sum(expected) < 22
    assert (result.passes[~result.success] == needed).all() and not toys.faults(result)


def test_the_smallest_change_comes_last_and_a_search_cut_short_says_so():
    clean = torch.full((1, 1, 8, 8), 100 / 255)
    clean[0, 0, 3, 3] = 1 / 255
    model = toys.binary(lambda x: -x[:, 0, 3, 3], -0.5 / 255)
    whole, short = (fp.attack(model, clean, [0], fp.Budget(1), "exhaustive", passes=n) for n in (128, 60))
    assert whole.success and not whole.warnings
    assert not short.success and toys.faults(short) == {"not-exhausted"} and short.passes == 60


def test_a_larger_k_is_reported_for_the_unbroken_images():
    model, clean = toys.linear(), toys.images()
    result = fp.attack(model, clean, toys.predictions(model, clean), fp.Budget(5), "exhaustive")
    (finding,) = (each for each in result.findings if each.code != "no-full-search")
    assert finding.code == "one-unit-only" and finding.images == (~result.success).sum()


def test_many_channels_do_not_overflow_the_count_of_corners():
    model = toys.binary(lambda x: x.sum((1, 2, 3)), 999)
    result = fp.attack(model, toys.images(1, (70, 2, 2)), [0], fp.Budget(1), "exhaustive", passes=40)
    assert result.passes == 40 and toys.faults(result) == {"not-exhausted"}
