import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.classifier.prepared import prepare
from fewpixels.cli import app
from fewpixels.core.batch import Batch
from fewpixels.training.hardening.adversaries import AttackAdversary, NoiseAdversary, ScoutsAdversary
from fewpixels.training.hardening.config import HardeningConfig
from fewpixels.training.hardening.task import HardeningTask
from tests import toys

SHAPE, BUDGET = (1, 8, 8), fp.Budget(1)
SHORT = {"augment": "none", "learning_rate": 0.05, "batch_size": 20, "progress": False}


def toy_data(count, seed):
    """The whole image tells the class, and so does its first pixel, which one change can turn."""
    labels = torch.arange(count) % 2
    levels = torch.randint(0, 40, (count, *SHAPE), generator=torch.Generator().manual_seed(seed))
    levels[labels == 0, :, :4] += 120
    levels[labels == 1, :, 4:] += 120
    levels[:, 0, 0, 0] = 255 * labels
    return levels / 255, labels


def brittle():
    """It reads the first pixel alone."""
    model = toys.linear(SHAPE, 2)
    with torch.no_grad():
        model[1].weight.zero_()[1, 0] = 2
        model[1].bias.copy_(torch.tensor([1.0, 0]))
    return model


TRAIN, TEST = toy_data(120, 0), toy_data(40, 1)


def exact_robust_accuracy(path):
    """In closed form, with the file loaded into the user's own class."""
    (model := brittle()).load_state_dict(load_file(path))
    right = toys.predictions(model, TEST[0]) == TEST[1]
    return float((right & ~toys.breakable(model, *TEST, BUDGET)).float().mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "trades"},
        {"method": "saif", "objective": "sat", "inner_passes": 6},
        {"method": "sparse-pgd", "objective": "trades", "inner_passes": 4},
    ],
    ids=str,
)
def test_a_brittle_model_becomes_robust_and_the_report_says_by_how_much(tmp_path, options):
    original = brittle()
    done = fp.harden(
        original, TRAIN, BUDGET, tmp_path / "h.safetensors", epochs=4, test=TEST, passes=30, **SHORT | options
    )
    before, after = (run.figures.weakest.robust.value for run in (done.before, done.after))
    assert before == 0 and after == exact_robust_accuracy(tmp_path / "h.safetensors") > 0.9
    assert torch.equal(original[1].weight, brittle()[1].weight) and "side by side" in done.report.read_text()


@pytest.mark.slow
@given(
    k=st.none() | st.integers(1, 300),
    levels=st.sampled_from([3, 255]),
    unit=st.sampled_from(["pixel", "value"]),
    method=st.sampled_from(["noise", "clusters", "scouts", "saif"]),
    shape=st.sampled_from([(3, 8, 8), (1, 5, 60), (2, 1, 7)]),
)
def test_training_images_keep_to_eps_and_leave_the_clean_ones_alone(k, levels, unit, method, shape):
    clean, budget = toys.images(5, shape), fp.Budget(k, levels / 255, unit)
    passes = None if method in ("noise", "clusters") else 4
    with prepare(toys.linear(shape), clean, 0) as prepared:
        changed = HardeningConfig(budget, method, passes=passes).adversary()(
            prepared, Batch(clean, torch.arange(5) % 3)
        )
    allowed = replace(budget, k=k and 4 * k if method == "saif" else None)
    assert allowed.allows(clean, changed).all() and torch.equal(clean, toys.images(5, shape))


def test_scouts_find_the_change_that_matters_and_noise_does_not():
    batch = Batch(*TEST)
    with prepare(brittle(), batch.images, 0) as prepared:
        scouts, noise = (
            toys.predictions(brittle(), kind(BUDGET)(prepared, batch))
            for kind in (ScoutsAdversary, NoiseAdversary)
        )
    assert (scouts != batch.labels).float().mean() > 0.9 and (noise != batch.labels).float().mean() < 0.2


def test_scouts_see_past_a_gradient_that_is_flat_at_both_ends(monkeypatch):
    """Only the left half counts, and only between the levels 0.3 and 0.7."""
    monkeypatch.setattr("fewpixels.training.hardening.adversaries.NOISE_CLUSTERS", 0)
    monkeypatch.setattr("fewpixels.training.hardening.adversaries.NOISE_SHARE", 0)
    model = toys.binary(lambda x: (x[..., :16].clamp(0.3, 0.7) - 0.3).sum((1, 2, 3)), 1)
    batch = Batch(torch.zeros(50, 1, 32, 32), torch.zeros(50, dtype=torch.long))
    with prepare(model, toys.images(4, (1, 32, 32)), 0) as prepared:
        changed = ScoutsAdversary(fp.Budget(3))(prepared, batch)
    assert toys.predictions(model, changed).all()
    assert changed[..., :16].sum() > 3 * changed[..., 16:].sum()


def test_clustered_noise_has_neighbours_and_plain_noise_hardly_any():
    batch = Batch(torch.zeros(64, 1, 64, 64), torch.zeros(64, dtype=torch.long))
    plain, clustered = (NoiseAdversary(BUDGET, each)(None, batch) for each in (False, True))
    touching = [float((each * each.roll(1, 3)).sum() / each.sum()) for each in (plain, clustered)]
    assert 20 < plain.sum() / 64 < 35 and touching[0] < 0.03 and touching[1] > 0.1


@pytest.mark.parametrize("objective", ["pairing", "sat", "trades"])
def test_each_loss_is_as_documented(objective, monkeypatch):
    monkeypatch.setattr("fewpixels.training.hardening.layout_and_precision.has_bfloat16", lambda _: False)
    model, (images, labels) = toys.linear(SHAPE, 2), TEST
    with prepare(model, images, 0) as prepared:
        hardening = HardeningTask(
            prepared, HardeningConfig(BUDGET, objective=objective, beta=None if objective == "sat" else 3), 1
        )
        hardening.adversary = lambda _, batch: batch.images.flip(3)
        loss = hardening(Batch(*TEST), 0.5)
    logits = model(images), model(images.flip(3))
    clean, changed = (torch.distributions.Categorical(logits=each) for each in logits)
    before, after = (-(0.9 * each.log_prob(labels) + 0.1 * each.logits.mean(1)) for each in (clean, changed))
    expected = {
        "pairing": before / 4 + 3 * after / 4 + 3 * (logits[0] - logits[1]).square().mean(1),
        "sat": torch.cat([before[:10], after[10:]]),
        "trades": before + 3 * torch.distributions.kl_divergence(clean, changed),
    }
    assert torch.allclose(loss, expected[objective].mean())


def test_a_network_that_refuses_channels_last_and_bfloat16_trains_without_them(tmp_path):
    def picky(features):
        assert features.dtype == torch.float32
        return features.view(len(features), -1)[:, :2]

    model = toys.Then(nn.Conv2d(1, 2, 3), after=picky)
    options = {"epochs": 1, "report_images": 0, "allow_low_accuracy": True}
    assert (
        fp.harden(model, TRAIN, BUDGET, tmp_path / "h", **SHORT | options).model.record["precision"]
        == "float32"
    )


def test_the_most_robust_epoch_is_kept(tmp_path, monkeypatch):
    merits, states = iter([1, 5, 2]), []

    def validate(self, *_):
        states.append({name: tensor.clone() for name, tensor in self.network.state_dict().items()})
        return {"accuracy": 1, "robust_accuracy": 1, "merit": next(merits)}

    monkeypatch.setattr(HardeningTask, "validate", validate)
    done = fp.harden(brittle(), TRAIN, BUDGET, tmp_path / "h", epochs=3, report_images=0, **SHORT)
    assert done.report is None and torch.equal(load_file(tmp_path / "h")["1.weight"], states[1]["1.weight"])


@pytest.mark.slow
def test_the_report_uses_no_image_that_trained_the_model_or_chose_its_epoch(tmp_path, monkeypatch):
    seen, forward, validate = [], HardeningTask.forward, HardeningTask.validate

    def note(batch):
        seen.append(batch.images)
        return batch

    monkeypatch.setattr(HardeningTask, "forward", lambda self, batch, at: forward(self, note(batch), at))
    monkeypatch.setattr(HardeningTask, "validate", lambda self, batches: validate(self, map(note, batches)))
    shown = [
        each.clean
        for each in fp.harden(
            brittle(), TRAIN, BUDGET, tmp_path / "a", epochs=1, passes=9, **SHORT
        ).before.examples()
    ]
    assert len(shown) == 6 and not any((torch.cat(seen) == image).flatten(1).all(1).any() for image in shown)
    mixed = tuple(torch.cat([one[:4], two]) for one, two in zip(TRAIN, TEST, strict=True))
    assert (
        fp.harden(
            brittle(), TRAIN, BUDGET, tmp_path / "b", epochs=1, passes=9, test=mixed, **SHORT
        ).after.summary["images"]
        == 40
    )
    with pytest.raises(fp.InputError, match="also a training image"):
        fp.harden(brittle(), TRAIN, BUDGET, tmp_path / "c", test=TRAIN, **SHORT)


def test_the_report_leaves_out_copies_of_training_images(tmp_path):
    with pytest.raises(fp.InputError, match="also a training image"):
        fp.harden(
            brittle(),
            tuple(each[:2].repeat_interleave(60, 0) for each in TRAIN),
            BUDGET,
            tmp_path / "a",
            **SHORT,
        )


@pytest.mark.slow
def test_a_spec_that_gives_one_network_every_time_keeps_its_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "one_net.py").write_text(
        f"from {__name__} import brittle\nnet = brittle()\ndef build(): return net"
    )
    done = fp.harden(
        fp.load_model("one_net:build"), TRAIN, BUDGET, "h", epochs=4, test=TEST, passes=20, **SHORT
    )
    assert done.before.figures.weakest.robust.value == 0 and done.after.figures.weakest.robust.value > 0.9


@pytest.mark.slow
def test_another_report_goes_beside_the_first_and_trains_nothing(tmp_path):
    first, again, other = (
        fp.harden(brittle(), TRAIN, BUDGET, tmp_path / "h.safetensors", epochs=1, **SHORT | options)
        for options in ({"passes": 4}, {"passes": 4}, {"passes": 6, "test": TEST})
    )
    assert [each.report.parent.name for each in (first, again, other)] == [
        "h-report",
        "h-report",
        "h-report-2",
    ]
    assert first.model.record == other.model.record


class TwoFaced(nn.Sequential):
    def forward(self, images):
        return (images.flatten(1), None) if self.training else super().forward(images).softmax(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize(
    "wrap",
    [lambda net: TwoFaced(*net).train(), nn.DataParallel, lambda net: torch.compile(net, backend="eager")],
    ids=["other outputs in training", "DataParallel", "compiled"],
)
def test_a_wrapped_network_is_hardened_into_its_own_class(tmp_path, wrap):
    fp.harden(wrap(brittle()), TRAIN, BUDGET, tmp_path / "h", epochs=4, test=TEST, passes=4, **SHORT)
    assert exact_robust_accuracy(tmp_path / "h") > 0.9


def test_an_attack_that_proposes_nothing_leaves_noise():
    class Idle:
        def run(self, search):
            pass

    with prepare(brittle(), TEST[0], 0) as prepared:
        changed = AttackAdversary(BUDGET, Idle(), 2)(prepared, Batch(*TEST))
    assert (changed != TEST[0]).any((1, 2, 3)).float().mean() > 0.4


def through_a_lambda():
    inner = brittle()
    model = toys.Then(nn.Identity(), after=lambda images: inner(images))
    model.inner = inner
    return model


@pytest.mark.slow
def test_a_collapse_of_clean_accuracy_is_said_even_with_no_report(tmp_path, caplog, monkeypatch):
    fp.harden(brittle(), TRAIN, BUDGET, tmp_path / "a", epochs=2, report_images=0, **SHORT)
    assert "clean accuracy" not in caplog.text
    monkeypatch.setattr(HardeningTask, "after_step", lambda self, _: nn.init.zeros_(self.network[1].weight))
    fp.harden(brittle(), TRAIN, BUDGET, tmp_path / "b", epochs=1, report_images=0, **SHORT)
    assert "from 100% to 50%" in caplog.text


def test_an_interrupted_hardening_resumes_to_the_same_weights(tmp_path, monkeypatch):
    def harden(name):
        model = nn.Sequential(toys.convnet(1, 2), nn.Softmax(1)).eval()
        options = {"epochs": 2, "report_images": 0, "allow_low_accuracy": True}
        return fp.harden(model, TRAIN, BUDGET, tmp_path / name, **SHORT | options).model(TEST[0])

    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(HardeningTask, "after_step", lambda self, step: 1 / (step - 8))
        harden("stopped")
    assert (tmp_path / "stopped.resume").exists() and torch.equal(harden("stopped"), harden("whole"))


@pytest.mark.slow
def test_a_generator_can_make_the_training_images(tmp_path):
    generator = fp.train_generator(brittle(), TRAIN, BUDGET, out=tmp_path / "g", epochs=1, progress=False)
    batch = Batch(*TEST)
    with prepare(toys.linear(SHAPE, 2), batch.images, 0) as prepared:
        made, own = AttackAdversary(BUDGET, generator, 20)(prepared, batch), generator.perturb(batch.images)
    changed = (own != batch.images).any((1, 2, 3))
    assert changed.sum() > 10 and torch.equal(made[changed], own[changed])
    done = fp.harden(
        brittle(), TRAIN, BUDGET, tmp_path / "h", method=generator, epochs=1, report_images=0, **SHORT
    )
    assert done.model.record["hardening"]["method"] == "fsaa"


def cli(command, status=0):
    outcome = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert outcome.exit_code == status, outcome.output
    return outcome


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (images, labels) in (("train", TRAIN), ("test", TEST)):
        padded = nn.functional.pad(images, (2, 2, 2, 2), value=1)
        np.savez(f"{name}.npz", images=padded, labels=np.array(["cat", "dog"])[labels])


@pytest.mark.slow
def test_the_file_carries_its_preprocessing_to_evaluate(project):
    own = f"{__name__}:brittle"
    command = (
        f"harden {own} train.npz --size 8 --fit crop --mean 0.01 --std 0.9 --k 1 --epochs 3 --passes 20 "
        "--augment none --learning-rate 0.05 --test test.npz --out h.safetensors --device cpu"
    )
    first = json.loads(cli(f"{command} --json").stdout)
    again = cli(command)
    assert (
        "Robust accuracy at 1 pixel" in again.stdout
        and "--weights" in again.stderr
        and "Epoch" not in again.stderr
    )
    later = cli(
        f"evaluate {own} test.npz --weights h.safetensors --k 1 --passes 20 --out run --device cpu --json"
    )
    assert json.loads(later.stdout)["results"] == first["after"]["results"] != first["before"]["results"]
    for run in ("before", "after"):
        cli(f"verify h-report/{run}")
    assert (
        "never overwritten"
        in cli(f"harden {own} train.npz --weights h.safetensors --out h.safetensors", 2).stderr
    )


@pytest.mark.slow
def test_a_known_architecture_gives_a_model_by_itself_and_a_pickled_one_takes_the_file(project):
    options = "--epochs 1 --report-images 0 --limit 12 --allow-low-accuracy --device cpu"
    torch.save(timm.create_model("test_resnet", num_classes=2, in_chans=1).state_dict(), "w.pt")
    assert (
        "by itself"
        in cli(f"harden timm:test_resnet train.npz --weights w.pt --size 16 --out a {options}").stderr
    )
    assert fp.load_model("a").classes == ["cat", "dog"]
    torch.save(brittle(), "whole.pt")
    cli(f"harden whole.pt train.npz --trust --size 8 --out b {options}")
    loaded = fp.load_model("whole.pt", weights="b", trust=True)
    assert loaded.preprocessing.size == (8, 8) and torch.equal(
        loaded.network[1].weight, load_file("b")["1.weight"]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("change", "hint"),
    [
        (lambda: {"model": torch.jit.script(brittle())}, "cannot be trained"),
        (lambda: {"model": lambda x: x.mean((2, 3))}, "with weights"),
        (lambda: {"model": through_a_lambda()}, "original's layers"),
        (lambda: {"test": (TEST[0], TEST[1] + 1)}, "In the test images"),
        (lambda: {"data": TRAIN[0]}, "no labels"),
        (lambda: {"budget": fp.Budget(1, 0.001)}, "no change"),
        (lambda: {"method": "fsaa"}, "needs a trained generator"),
        (lambda: {"method": "scout"}, "also takes scouts"),
        (lambda: {"objective": "mart"}, "sat or trades"),
        (lambda: {"beta": 3, "objective": "sat"}, "sat lacks"),
        (lambda: {"test": (toys.images(4), [0] * 4)}, "shape"),
    ],
)
def test_what_cannot_be_hardened_is_refused_before_training(tmp_path, change, hint):
    with pytest.raises(fp.InputError, match=hint):
        fp.harden(out=tmp_path / "h", **{"model": brittle(), "data": TRAIN, "budget": BUDGET} | change())
    assert not list(tmp_path.glob("h*"))


@pytest.mark.slow
def test_a_hardening_that_made_the_model_worse_says_so(tmp_path, caplog):
    """The original has been hardened, and is now taught the opposite labels."""
    robust = fp.harden(brittle(), TRAIN, BUDGET, tmp_path / "a", epochs=4, test=TEST, passes=20, **SHORT)
    options = {"epochs": 4, "test": TEST, "passes": 20, "allow_low_accuracy": True}
    worse = fp.harden(robust.model, (TRAIN[0], 1 - TRAIN[1]), BUDGET, tmp_path / "b", **SHORT | options)
    assert not robust.warnings and "made the model worse" in worse.warnings[0]
    assert worse.warnings[0] in caplog.text and worse.warnings[0] in worse.report.read_text()


@pytest.mark.slow
def test_the_report_of_the_hardened_model_names_its_mean_and_std(tmp_path):
    model = fp.load_model(f"{__file__}:brittle", mean=0.01, std=0.97)
    done = fp.harden(model, TRAIN, BUDGET, tmp_path / "a", epochs=1, test=TEST, passes=3, **SHORT)
    assert "mean 0.01 and std 0.97" in fp.write_report(done.after).read_text()


@pytest.mark.slow
def test_a_model_that_counts_its_calls_in_a_buffer_is_still_trained(tmp_path):
    def count(module, _):
        module.calls += 1

    (model := brittle()).register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(count)
    done = fp.harden(model, TRAIN, BUDGET, tmp_path / "a", epochs=4, test=TEST, passes=20, **SHORT)
    assert done.after.figures.weakest.robust.value > 0.9 and not done.warnings
