import pytest
import torch

import fewpixels as fp
from fewpixels.attacks import SparsePGD
from tests import toys

WEIGHTS = torch.linspace(0.1, 1, 400).view(20, 20)
GREY = torch.full((1, 1, 20, 20), 0.501)


def changes(attack, steps):
    """Of each iterate, on a model that it cannot fool."""
    seen = []
    model = toys.recording(toys.binary(lambda x: (x * WEIGHTS).sum((1, 2, 3)), 999), seen)
    fp.attack(model, GREY, [0], fp.Budget(20, 0.2), attack, passes=2 * steps)
    return (torch.cat(seen[-steps:]) - GREY).flatten(1)


@pytest.mark.parametrize("variant", ["projected", "unprojected"])
def test_a_chosen_value_takes_signed_steps_and_the_mask_finds_the_heavy_units(variant):
    path = changes(SparsePGD(variant, patience=999), 60)
    kept = (path[:-1] != 0) & (path[1:] != 0)
    assert torch.allclose(path[1:][kept], (path[:-1][kept] + 0.05).clamp(max=0.2), atol=1e-5)
    assert WEIGHTS.flatten()[path[-1] != 0].mean() > 0.7 > WEIGHTS.flatten()[path[0] != 0].mean()


def test_only_the_unprojected_variant_moves_values_outside_the_mask():
    def late_entries(variant):
        path = changes(SparsePGD(variant), 60)
        return path[10:][(path[10:] != 0) & (path[9:-1] == 0)]

    assert late_entries("unprojected").min() > 0.199 and late_entries("projected").min() < 0


def test_a_mask_that_stalls_is_drawn_anew():
    def least_kept(patience):
        chosen = changes(SparsePGD("unprojected", patience=patience), 60)[10:] != 0
        return (chosen[1:] & chosen[:-1]).sum(1).min()

    assert least_kept(3) < 6 < 10 < least_kept(999)


@pytest.mark.parametrize("settings", [{"variant": "other"}, {"alpha": -1}, {"patience": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(fp.InputError, match=next(iter(settings))):
        SparsePGD(**settings)
