import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fewpixels as fp
from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.wrapper import Chunks, Classifier
from fewpixels.core.batch import Batch
from fewpixels.models.generators import Generator, Maps, build_generator
from fewpixels.training import loop
from fewpixels.training.generator.fsaa_loss import LOSS_SCALE, FSAATask
from fewpixels.training.generator.loss_weights import LossWeightScheduler, Weights
from tests import radar, toys

pytestmark = pytest.mark.slow

WEAK_SPOTS = ((2, 3), (13, 11))


def two_weak_spots(shape=(1, 16, 16), strength=12.0):
    """Tells the bars apart. Only a bright pixel at one spot turns class 0 into 1, and at another 1 into 0."""
    weight = torch.zeros(2, *shape)
    weight[0, 0, shape[1] // 2, 2:-2] = weight[1, 0, 2:-2, shape[2] // 2] = 1
    for label, (row, column) in enumerate(WEAK_SPOTS):
        weight[1 - label, 0, row, column] = strength
    layer = nn.Linear(weight[0].numel(), 2, bias=False)
    layer.weight.data = weight.flatten(1)
    return nn.Sequential(nn.Flatten(), layer).eval()


def train(out, budget=None, model=None, data=None, **options):
    options = {"epochs": 14, "augment": "none", "progress": False} | options
    data = radar.bars(160) if data is None else data
    return fp.train_generator(model or two_weak_spots(), data, budget or fp.Budget(1), out=out, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("generator") / "g")


def test_it_finds_each_classes_weak_spot_without_being_told_the_class(trained):
    images, labels = radar.bars(40, seed=1)
    result = fp.attack(two_weak_spots(), images, labels, fp.Budget(1), trained)
    assert result.success.float().mean() >= 0.9 and (result.passes == 1).all()
    assert toys.codes(result) == {"generator-only"}
    changed = trained.perturb(images)
    assert (changed != images).nonzero()[:, 2:].tolist() == [list(WEAK_SPOTS[label]) for label in labels]
    assert torch.equal(changed[result.success], result.adversarial[result.success])


def test_a_fixed_pattern_is_the_same_for_every_image(tmp_path):
    images, labels = radar.bars(120)
    mostly_first = (labels == 0) | (torch.arange(120) < 12)
    fixed = train(
        tmp_path / "g", data=(images[mostly_first], labels[mostly_first]), architecture="fixed", epochs=30
    )
    assert (fixed.perturb(images) != images).any(0).nonzero().tolist() == [[0, *WEAK_SPOTS[0]]]


def test_it_attacks_a_model_that_it_has_not_seen_and_that_has_no_gradients(trained):
    other = toys.Then(two_weak_spots(strength=20), after=torch.Tensor.detach)
    assert fp.attack(other, *radar.bars(10, seed=1), fp.Budget(1), trained).success.all()


def test_the_amplitude_term_makes_changes_fainter(tmp_path):
    model = two_weak_spots(strength=40)
    adaptive, ablated = (
        train(tmp_path / name, model=model, fooling_rate=0.8, amplitude_weight=weight).record["held_out"][-1]
        for name, weight in (("adaptive", None), ("ablated", 0))
    )
    assert adaptive["largest_change"] < 0.4 < 0.5 < ablated["largest_change"]
    assert adaptive["accuracy"] < 0.5 and adaptive["global_ssim"] > ablated["global_ssim"]


def test_the_sparsity_term_is_what_keeps_a_free_count_low(tmp_path):
    sparse, dense = (
        train(tmp_path / name, fp.Budget(None), amplitude_weight=0, sparsity_weight=weight).record[
            "held_out"
        ][-1]
        for name, weight in (("sparse", 0.05), ("dense", 0))
    )
    assert (
        sparse["changed"] < 12 and dense["changed"] > 150 and max(sparse["accuracy"], dense["accuracy"]) < 0.2
    )


def test_a_collapse_is_found_and_mended(tmp_path, caplog, monkeypatch):
    with caplog.at_level(logging.WARNING):
        record = train(tmp_path / "mended", amplitude_weight=30).record
    assert record["collapses"] and "collapsed" in caplog.text
    assert record["held_out"][record["kept_epoch"] - 1]["accuracy"] < 0.8
    monkeypatch.setattr(FSAATask, "after_step", lambda self, step: None)
    assert train(tmp_path / "left", amplitude_weight=30).record["held_out"][-1]["accuracy"] == 1


def test_training_finds_the_best_spot_inside_its_region(tmp_path):
    model, region = two_weak_spots(strength=40), torch.zeros(16, 16, dtype=torch.bool)
    region[:8] = True
    with torch.no_grad():
        model[1].weight[0, 5 * 16 + 12] = 12
    images, labels = radar.bars(40, seed=1)
    changed = train(tmp_path / "g", model=model, region=region).perturb(images)
    assert (changed != images)[labels == 1].any(0).nonzero().tolist() == [[0, 5, 12]]


def test_images_that_are_wrong_when_clean_do_not_count_as_fooled(tmp_path, caplog):
    images, labels = radar.bars(160)
    labels[:64] = 1 - labels[:64]
    model = two_weak_spots(strength=0)
    with caplog.at_level(logging.WARNING):
        options = {"fooling_rate": 0.25, "epochs": 3, "allow_low_accuracy": True}
        record = train(tmp_path / "g", fp.Budget(1, 0.1), model, (images, labels), **options).record
    assert record["held_out"][-1]["steered_weight"] < 0.1 and "fools few" in caplog.text


def test_a_stopped_training_resumes_to_the_same_generator(tmp_path, monkeypatch):
    model = two_weak_spots().train()
    whole = train(tmp_path / "whole", model=model, epochs=2)
    assert model.training and model[1].weight.grad is None

    def stop(self, step):
        if step == 13:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(FSAATask, "after_step", stop)
        train(tmp_path / "resumed", epochs=2)
    assert train(tmp_path / "resumed", epochs=2) == whole != train(tmp_path / "other", epochs=2, seed=1)


@pytest.mark.parametrize(
    ("architecture", "shape", "unit"),
    [("compact", (3, 19, 70), "value"), ("compact", (2, 66, 65), "pixel"), ("paper", (3, 14, 13), "pixel")],
)
def test_any_size_and_channels_and_no_labels(tmp_path, architecture, shape, unit):
    budget, images = fp.Budget(3, 16 / 255, unit), toys.images(9, shape)
    generator = train(tmp_path / "g", budget, toys.linear(shape), images, architecture=architecture, epochs=1)
    for clean in (images, toys.images(2, (shape[0], 33, 10))):
        changed = generator.perturb(clean)
        assert budget.allows(clean, changed).all() and (changed != clean).any()


def test_the_paper_network_is_table_1():
    network, sizes = build_generator("paper", (1, 128, 128), 10, fp.Budget(7)).to("meta"), []
    for stage in (*network.encoder, *network.amplitude, *network.position):
        stage.register_forward_hook(lambda _, __, output: sizes.append(tuple(output.shape[1:3])))
    network(torch.zeros(2, 1, 128, 128, device="meta"))
    assert sizes == [(64, 128), (128, 64), *[(256, 32)] * 7, *[(128, 64), (64, 128), (1, 128)] * 2]


def test_the_threshold_is_equation_1_within_k():
    rho = torch.tensor([0.9, 0.2, 0.61, 0.59, 0.7]).view(1, 1, 1, 5)
    box = tuple(torch.full((1, 1, 5), value) for value in (0.25, 0.0, 1.0))
    for k, expected in ((None, [0, 4, 2]), (2, [0, 4]), (4, [0, 4, 2])):
        values, units = Rule(fp.Budget(3), 0.6).changes(Maps(rho * 0 + 0.5, rho.logit()), fp.Budget(k), box)
        assert units[values[:, 0] == 0.75].tolist() == expected and (values != 0.25).sum() == len(expected)


def test_with_no_k_the_gradient_is_that_of_equation_2():
    torch.manual_seed(0)
    model, clean, budget = toys.linear(), 0.25 + toys.images(6) / 2, fp.Budget(None, 0.2)
    labels = toys.predictions(model, clean)
    amplitude, scores = torch.rand(6, 3, 8, 8) * 2 - 1, torch.randn(6, 1, 8, 8)
    maps = amplitude.requires_grad_(), scores.requires_grad_()
    network = Generator((3, 8, 8), 3, budget)
    network.forward = lambda images, labels: Maps(*maps)
    scheduler = LossWeightScheduler(Weights(1.5, 0.3, 0.02, 0.95), has_k=False, clean_accuracy=1)
    task = FSAATask(network, Classifier(model, torch.float32, Chunks(6)), Rule(budget, 0.5), scheduler, False)
    ours = torch.autograd.grad(task(Batch(clean, labels), 0.5), maps)

    rho = scores.sigmoid()
    mask = (rho > 0.5).float() + rho - rho.detach()
    delta = 0.2 * amplitude * mask
    attack = -(1 - model(clean + delta).softmax(1)[range(6), labels]).log()
    loss = 1.5 * attack + 0.3 * delta.flatten(1).norm(dim=1) + 0.02 * mask.sum((1, 2, 3))
    for actual, expected in zip(ours, torch.autograd.grad(loss.mean(), maps), strict=True):
        assert torch.allclose(actual * scheduler.unit_loss_rms / LOSS_SCALE, expected, atol=1e-5)


@pytest.fixture(scope="module")
def colour(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("colour") / "g", fp.Budget(5), toys.linear(), toys.images(40), epochs=2
    )


@given(
    size=st.tuples(st.integers(1, 7), st.integers(1, 12)),
    k=st.one_of(st.none(), st.integers(1, 300)),
    eps=st.sampled_from([1.0, 0.3, 8 / 255]),
    unit=st.sampled_from(["pixel", "value"]),
    flags=st.tuples(*[st.booleans()] * 2),
    seed=st.integers(0, 1000),
)
def test_the_output_keeps_to_any_budget(colour, size, k, eps, unit, flags, seed):
    grid, confined = flags
    clean = toys.images(4, (3, *size), seed) * (1 if grid else 0.987)
    region = toys.images(4, (1, *size), seed + 1) > (0.6 if confined else -1)
    changed = colour.perturb(clean, budget := fp.Budget(k, eps, unit), region)
    differs = changed != clean
    assert ((differs.any(1) if unit == "pixel" else differs).flatten(1).sum(1) <= (k or 5)).all()
    assert (changed.double() - clean.double()).abs().max() <= eps + 1e-7 * grid and not (
        differs & ~region
    ).any()
    assert changed.min() >= 0 and changed.max() <= 1
    assert not grid or torch.equal(changed, (changed * 255).round() / 255)
    result = fp.attack(toys.linear((3, *size)), clean, None, budget, colour, region=region)
    assert torch.equal(result.adversarial[result.success], changed[result.success])


def test_a_run_knows_the_generator_by_its_weights(trained, tmp_path):
    arguments = two_weak_spots(), radar.bars(10, seed=1), [fp.Budget(1), fp.Budget(2)]
    run = fp.evaluate(*arguments, tmp_path / "run", method=trained)
    assert fp.verify(run, two_weak_spots()).ok
    confined = fp.evaluate(*arguments[:2], fp.Budget(1), tmp_path / "confined", method=trained, region="otsu")
    assert "generator-mismatch" in toys.codes(confined.figures)
    for name, model, found in (
        ("own", two_weak_spots(), set()),
        ("other", toys.Then(two_weak_spots()), {"generator-mismatch"}),
    ):
        if found:
            model.register_buffer("more", torch.ones(1))
        alone = fp.evaluate(model, arguments[1], fp.Budget(1), tmp_path / name, method=trained)
        assert toys.codes(alone.figures) == {"generator-only"} | found
    with pytest.raises(fp.InputError, match="other attacks"):
        fp.evaluate(*arguments, tmp_path / "run", method=train(tmp_path / "g", epochs=1))
    with pytest.raises(fp.InputError, match="untargeted"):
        fp.evaluate(*arguments, tmp_path / "aimed", method=trained, targets="random")
    assert not (tmp_path / "aimed").exists()


def test_what_a_generator_was_not_made_for_is_said(trained):
    images, labels = radar.bars(4)
    assert "generator-mismatch" in toys.codes(
        fp.attack(two_weak_spots(), images, labels, fp.Budget(9), trained)
    )
    with pytest.raises(fp.InputError, match="1 channels"):
        fp.attack(toys.linear(), toys.images(), None, fp.Budget(1), trained)
    with pytest.raises(fp.InputError, match="train generator"):
        fp.attack(toys.linear(), toys.images(), None, fp.Budget(1), "fsaa")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": toys.Then(two_weak_spots(), after=torch.Tensor.detach)}, "gradients"),
        ({"model": toys.Then(two_weak_spots(), after=torch.neg)}, "near chance"),
        ({"budget": fp.Budget(1, 0.001)}, "no change at all"),
        ({"threshold": 1}, "threshold"),
        ({"amplitude_weight": -1}, "amplitude_weight"),
        ({"fooling_rate": 96}, "fooling_rate"),
        ({"method": "saif"}, "fsaa"),
        ({"architecture": "large"}, "compact"),
    ],
)
def test_a_training_that_cannot_work_is_refused(tmp_path, options, cause):
    with pytest.raises(fp.InputError, match=cause):
        train(tmp_path / "g", **options)
    assert not list(tmp_path.glob("g*"))
