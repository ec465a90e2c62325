import pytest
import torch

import fewpixels as fp
from benchmarks import common
from tests import toys

pytestmark = [pytest.mark.slow, toys.needs_shared]


@torch.no_grad()
def right(model, data):
    batches = torch.utils.data.DataLoader(data, 32)
    return sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches)


def test_the_first_215_cifar_records_hold_the_200_of_the_reference_set():
    model, data = common.load("resnet20", toys.SHARED)
    assert len(data) == 10_000 and right(model, torch.utils.data.Subset(data, range(215))) == 200


@pytest.mark.parametrize(
    ("network", "folder", "fit", "published"),
    [("chipnet", "mstar-bright", "crop", 2397), ("shufflenet", "mstar-peak", "resize", 2311)],
)
def test_preprocessing_gives_the_checkpoints_known_accuracy(network, folder, fit, published):
    model, _ = common.load(network, toys.SHARED)
    assert right(model, fp.load_data(toys.SHARED / "data" / folder / "test", size=128, fit=fit)) == published


def test_saif_fools_most_cifar_images_with_ten_values():
    model, data = common.load("resnet20", toys.SHARED)
    images, labels = common.first_correct(model, data, 40)
    result = fp.attack(model, images, labels, fp.Budget(10, unit="value"), "saif", passes=90)
    assert "folded" in result.tuning and not toys.faults(result) and result.success_rate >= 0.7


def test_one_short_search_gives_a_strong_curve_on_cifar():
    model, data = common.load("resnet20", toys.SHARED)
    images, labels = common.first_correct(model, data, 40)
    result = fp.attack(model, images, labels, fp.Budget(20, unit="value"), "vertex", passes=90, minimize=True)
    assert result.success.all() and (result.changed <= 5).float().mean() >= 0.6
    # More passes would lower the counts further, and it says so.
    assert result.trust == "doubtful"
