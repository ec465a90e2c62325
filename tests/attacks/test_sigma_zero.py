import math

import pytest
import torch

import fewpixels as fp
from tests import toys


def by_autograd(model, clean, label, steps):
    """The published loss under torch's own Adam, for one image."""
    delta, tau, iterates = torch.zeros_like(clean, requires_grad=True), 0.3, []
    adam = torch.optim.Adam([delta], lr=1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps, eta_min=0.1)
    for _ in range(steps):
        iterates.append((clean + delta).detach())
        scores = model(clean + delta)[0]
        margin = scores[label] - scores[torch.arange(len(scores)) != label].max()
        adam.zero_grad()
        (margin.clamp(min=0) + (delta**2 / (delta**2 + 1e-3)).mean()).backward()
        delta.grad /= delta.grad.abs().max()
        adam.step()
        schedule.step()
        (rate,) = schedule.get_last_lr()
        tau = min(max(tau + 0.01 * rate * (1 if margin < 0 else -1), 0), 1)
        with torch.no_grad():
            delta.copy_((clean + delta).clamp(0, 1) - clean)
            delta[delta.abs() < tau] = 0
    return torch.cat(iterates)


def test_its_iterates_are_those_of_the_published_algorithm():
    model, clean, seen = toys.linear().double(), toys.images(1).double() * 0.987, []
    label = toys.predictions(model, clean)
    model[1].bias.data[label] += 8
    budget = fp.Budget(unit="value")
    fp.attack(toys.recording(model, seen), clean, label, budget, "sigma-zero", passes=60, minimize=True)
    expected = by_autograd(model, clean, int(label), 30)
    assert len((expected != clean).flatten(1).sum(1).unique()) > 5
    assert torch.allclose(torch.cat(seen[-30:]), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("eps", "unit"), [(1.0, "pixel"), (16 / 255, "value"), (16 / 255, "pixel")])
def test_it_comes_close_to_the_fewest_units_under_every_budget(eps, unit):
    model, clean = toys.linear(classes=2), toys.images(24)
    labels = toys.predictions(model, clean)
    fewest = toys.fewest(model, clean, labels, eps, unit)
    result = fp.attack(
        model,
        clean,
        labels,
        fp.Budget(None, eps, unit),
        "sigma-zero",
        passes=600,
        targets=1 - labels,
        minimize=True,
    )
    assert torch.equal(result.success, fewest > 0) and result.changed.sum() <= 1.25 * fewest.sum()


def test_an_example_over_k_is_not_a_candidate():
    model = toys.binary(lambda x: x.sum((1, 2, 3)), 5.5)
    result = fp.attack(model, torch.zeros(1, 1, 4, 4), [0], fp.Budget(5), "sigma-zero", passes=40)
    assert not result.success and result.passes == 40


@pytest.mark.parametrize("settings", [{"rate": 0}, {"sigma": math.nan}, {"threshold": 2}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(fp.InputError, match=next(iter(settings))):
        fp.attacks.SigmaZero(**settings)
