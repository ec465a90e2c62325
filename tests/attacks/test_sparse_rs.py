import pytest
import torch

import fewpixels as fp
from tests import toys


@pytest.mark.slow
def test_it_climbs_by_corner_swaps_that_shrink_and_never_takes_a_gradient():
    weights, seen = torch.randn(1600), []

    def unbreakable(images):
        if len(images) == 1 and not images.requires_grad:
            seen.append(images.flatten().clone())
        return torch.stack([torch.full((len(images),), 1000.0), images.flatten(1) @ weights], 1)

    clean = torch.full((1, 1, 40, 40), 128 / 255)
    result = fp.attack(unbreakable, clean, [0], fp.Budget(100), fp.attacks.SparseRS(alpha=0.8), passes=400)
    tried = seen[-400:]
    assert result.passes == 400
    best, swaps = tried[0], []
    for candidate in tried[1:]:
        moved = candidate != 128 / 255
        assert moved.sum() == 100 and set(candidate[moved].tolist()) <= {0.0, 1.0}
        swaps.append(int((moved & (best == 128 / 255)).sum()))
        best = candidate if candidate @ weights >= best @ weights else best
    # The paper's schedule: alpha * k over 2 at first, over 8 after a tenth, and over 20 at the end.
    assert (swaps[0], swaps[59], swaps[-1]) == (40, 10, 4)


def test_it_recolours_when_the_region_has_no_unit_to_spare():
    code = torch.tensor([1.0, -1, 1, 1, -1, -1, 1, -1])

    def lock(images):
        return torch.stack([torch.full((len(images),), 3.9), (images[:, 0, 0] - 0.5) @ code], 1)

    region = torch.zeros(8, 8, dtype=torch.bool)
    region[0] = True
    result = fp.attack(
        lock, torch.full((1, 1, 8, 8), 0.4), [0], fp.Budget(20), "sparse-rs", region=region, passes=200
    )
    assert result.success and torch.equal(result.adversarial[0, 0, 0], (code > 0).float())


def test_auto_gets_past_misleading_gradients():
    model, clean = toys.linear(classes=2), toys.images(24)
    liar = toys.Then(model, before=lambda x: 2 * x.detach() - x)
    labels = toys.predictions(model, clean)
    assert not fp.attack(liar, clean, labels, fp.Budget(12), "saif", passes=60).success.any()
    assert fp.attack(liar, clean, labels, fp.Budget(12), passes=600).success.all()
