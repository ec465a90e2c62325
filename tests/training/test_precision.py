import pytest
import torch
from torch import nn

from fewpixels.training.precision import mixed_precision


@pytest.mark.parametrize(("side", "dtype"), [(1, torch.float32), (2, torch.float32), (3, torch.bfloat16)])
def test_weight_gradients_are_right_on_the_smallest_maps(side, dtype):
    layer, maps = nn.Conv2d(192, 96, 3, 2, 1), torch.rand(22, 192, side, side)
    (exact,) = torch.autograd.grad(layer(maps).sum(), layer.weight)
    with mixed_precision(maps.device):
        output = layer(maps)
    (mixed,) = torch.autograd.grad(output.sum(), layer.weight)
    assert output.dtype == dtype and torch.allclose(mixed, exact, rtol=0.03)


def test_each_step_sees_the_new_weights_within_an_outer_autocast():
    """A teacher's checks hold such a context open for the whole training."""
    layer, outputs = nn.Linear(4, 1, bias=False), []
    with torch.autocast("cpu", enabled=False):
        for value in (1, 2):
            nn.init.constant_(layer.weight, value)
            with mixed_precision(torch.device("cpu")):
                outputs.append(layer(torch.ones(4)).item())
    assert outputs == [4, 8]
