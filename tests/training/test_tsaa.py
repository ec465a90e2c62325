import json

import pytest
import torch
from safetensors import safe_open
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.attacks.baselines.radar.tsaa_he import LargestFirst
from fewpixels.classifier.wrapper import Chunks, Classifier
from fewpixels.cli import app
from fewpixels.core.batch import Batch
from fewpixels.models.generators import Generator, Maps
from fewpixels.training.generator.loss_weights import Weights
from fewpixels.training.generator.tsaa_loss import TSAATask
from tests import radar, toys
from tests.training.test_generators import train, two_weak_spots

BUDGET = fp.Budget(4)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tsaa") / "g.safetensors"
    train(path, BUDGET, method="tsaa-he", epochs=24)
    return path


@pytest.mark.slow
def test_the_mask_comes_down_to_about_k_and_fools_the_model(file):
    generator, (images, labels) = fp.attacks.TSAAHe(file), radar.bars(40, seed=1)
    result = fp.attack(two_weak_spots(), images, labels, BUDGET, generator)
    # It may settle for the weak spot of one class.
    assert result.success_rate >= 0.5 and toys.codes(result) == {"generator-only"}
    free = fp.Budget().count(images, generator.perturb(images, fp.Budget()))
    assert 1 <= free.float().mean() < 12


def test_it_keeps_the_largest_amplitudes_among_the_masked_units():
    amplitude, scores = torch.tensor([0.1, 3.0, -0.6, 0.4, 0.2]), torch.tensor([9.0, -1, 0.1, 2, 5])
    maps, budget = Maps(amplitude.view(1, 1, 1, 5), scores.view(1, 1, 1, 5)), fp.Budget(2, 0.25)
    changed = LargestFirst(budget, 0.5).apply(maps, budget, torch.full((1, 1, 1, 5), 0.5), None)
    assert torch.allclose(changed.flatten(), 0.5 + 0.25 * amplitude.tanh() * torch.tensor([0, 0, 1, 1, 0]))


def test_the_gradient_is_that_of_the_published_loss():
    class Free(Generator):
        def __init__(self):
            super().__init__((3, 8, 8), 3, BUDGET)
            self.maps = torch.nn.ParameterList([torch.randn(6, 3, 8, 8), torch.randn(6, 1, 8, 8)])

        def forward(self, images, labels=None):
            return Maps(*self.maps)

    model, clean, network = toys.linear(), toys.images(6), Free()
    labels, rule = toys.predictions(model, clean), LargestFirst(fp.Budget(4, 0.2), 0.5)
    labels[0] = (labels[0] + 1) % 3
    task = TSAATask(network, Classifier(model, torch.float32, Chunks(6)), rule, Weights(1.0, None, 0.3, 0.95))
    torch.manual_seed(0)
    ours = torch.autograd.grad(task(Batch(clean, labels), 0.5), list(network.maps))

    torch.manual_seed(0)
    rho = (1 + (network.maps[1] / 2).tanh()) / 2
    rounded = (rho >= 0.5).float()
    mask = torch.where(torch.rand_like(rho) < 0.5, rho, rounded)
    logits = model((clean + 0.2 * network.maps[0].tanh() * mask).clamp(0, 1))
    margin = logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    loss = margin.relu().sum() + 0.3 * mask.sum() + 0.3 / 4 * (rho - rounded).square().sum()
    assert 0 < (margin > 0).sum() < 6
    for one, other in zip(ours, torch.autograd.grad(loss / 6, list(network.maps)), strict=True):
        assert torch.allclose(one, other, atol=1e-6)


@pytest.mark.slow
def test_its_file_names_the_method_and_the_command_follows_it(file, tmp_path):
    with safe_open(file, "pt") as stored:
        card = json.loads(stored.metadata()["fewpixels"])
    assert (card["format"], card["settings"]["method"]) == (4, "tsaa-he")
    with pytest.raises(fp.InputError, match="for tsaa-he, not for fsaa"):
        fp.attacks.FSAA(file)
    arguments = ["evaluate", "m", "d", "--generator", str(file), "--attack", "fsaa", "--out", str(tmp_path)]
    assert "fsaa needs a trained generator" in CliRunner().invoke(app, arguments).stderr


def test_what_it_cannot_do_is_refused(file, tmp_path):
    with pytest.raises(fp.InputError, match="--method tsaa-he"):
        fp.attacks.resolve("tsaa-he")
    with pytest.raises(fp.InputError, match="tsaa-he is untargeted"):
        fp.attack(two_weak_spots(), *radar.bars(2), BUDGET, fp.attacks.TSAAHe(file), targets="random")
    with pytest.raises(fp.InputError, match="no amplitude term"):
        train(tmp_path / "g", method="tsaa-he", amplitude_weight=1)
