import pytest
import torch

import fewpixels as fp
from tests import toys


@pytest.mark.slow
def test_it_climbs_a_hill_that_uniform_draws_miss():
    rows = torch.arange(96.0)
    hill = torch.exp(-((rows[:, None] - 20) ** 2 + (rows - 70) ** 2) / 800)
    model = toys.binary(lambda x: (x * hill).sum((1, 2, 3)), 0.98 * 4)
    clean = torch.zeros(8, 1, 96, 96)
    clean[:, 0, -1, :8] = torch.eye(8)
    ours, uniform = (
        fp.attack(model, clean, [0] * 8, fp.Budget(4), method, passes=400)
        for method in ("local-search", "sparse-rs")
    )
    assert ours.success.sum() >= 6 and uniform.success.sum() <= 2


def test_it_finds_a_weakness_inside_the_box():
    model = toys.binary(lambda x: -(x[:, 0, 0, 0] - 0.6).abs(), -0.1)
    result = fp.attack(model, torch.zeros(1, 1, 2, 2), [0], fp.Budget(1), "local-search", passes=1500)
    assert result.success and 0.5 < result.adversarial[0, 0, 0, 0] < 0.7


def test_it_starts_where_the_last_stage_came_closest():
    class Hinted:
        def run(self, search):
            search.propose(torch.ones(1, 1, 3), torch.tensor([[100, 2000, 3900]]))
            search.propose(torch.ones(1, 1, 1), torch.tensor([[7]]))
            search.stage(fp.attacks.LocalSearch())

    def needles(x):
        flat = x.flatten(1)
        return flat[:, [100, 2000, 3900]].sum(1) + 0.1 * flat.sum(1)

    arguments = toys.binary(needles, 3.35), torch.zeros(1, 1, 64, 64), [0], fp.Budget(4)
    assert fp.attack(*arguments, Hinted(), passes=30).success
    assert not fp.attack(*arguments, "local-search", passes=30).success
