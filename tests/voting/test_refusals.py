"""Whatever mixes pixels across views costs a model its certificate."""

import pytest
import torch
from torch import nn

import fewpixels as fp
from fewpixels.checks import certificate
from fewpixels.models.model import Model, ModelSource, Network
from fewpixels.voting.model import Voting
from tests import toys, votes

CLEAN = votes.images()


def loaded(function):
    return Model(Network(function, mean=(0.1,), std=(0.9,)), ModelSource("made up"))


def inside(step):
    """A model whose network first does this to its batch of views."""
    model = votes.voting()
    model.network = toys.Then(model.network, before=step)
    return model


def with_layer(layer):
    model = votes.voting()
    model.network.insert(0, layer.eval())
    return model


def hooked():
    model = votes.voting()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] / inputs[0].amax())
    return model


def patched():
    model = votes.voting()
    model.forward = lambda images: Voting.forward(model, images.roll(1, 2) / 2 + images / 2)
    return model


def scaled_by_its_peak():
    model = loaded(votes.voting())
    model.standardised = lambda images: images / images.amax((1, 2, 3), keepdim=True)
    return model


class Own(Voting):
    pass


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: toys.linear(votes.SHAPE), "fewpixels train certified"),
        (lambda: nn.Sequential(nn.AvgPool2d(3, 1, 1), votes.voting()), "wrapped"),
        (lambda: loaded(nn.Sequential(nn.Upsample((6, 6), mode="bilinear"), votes.voting())), "wrapped"),
        (lambda: Own(votes.voting().views, votes.voting().network), "wrapped"),
        (hooked, "hooks"),
        (patched, "replaced forward"),
        (lambda: with_layer(nn.BatchNorm2d(1, track_running_stats=False)), "batch's own statistics"),
        (lambda: with_layer(nn.BatchNorm2d(1)).train(), "training mode"),
        (scaled_by_its_peak, "outside that view"),
        (lambda: inside(lambda views: views + 1e-9 * views.mean(0)), "outside that view"),
        (
            lambda: inside(lambda views: views + 1e-9 * views[::9].repeat_interleave(9, 0)),
            "outside that view",
        ),
        (lambda: inside(lambda views: views + 1e-9 * views.roll(9, 0)), "outside that view"),
        (lambda: inside(lambda views: views + 0.01 * (views.roll(1, 0) == 1)), "outside that view"),
        (lambda: inside(lambda views: views + 0.01 * torch.rand_like(views)), "repeat|outside that view"),
    ],
)
def test_it_is_refused(make, cause, tmp_path):
    with pytest.raises(fp.InputError, match=cause):
        fp.certify(make(), CLEAN)
    with pytest.raises(fp.InputError, match=cause):
        fp.evaluate(make(), CLEAN, fp.Budget(1), tmp_path / "run", method=[])
    assert not (tmp_path / "run").exists()


def test_what_keeps_to_one_view_is_allowed():
    per_view = inside(lambda views: views / views.amax((1, 2, 3), keepdim=True).clamp(min=0.9))
    for model in (loaded(votes.voting()), with_layer(nn.BatchNorm2d(1)), per_view):
        assert fp.certify(model, CLEAN).radius.max() == 4


def test_a_wrapped_model_is_attacked_with_gradients_but_gets_no_certificate(caplog):
    blurred = nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), votes.voting()).eval()
    result = fp.attack(blurred, CLEAN, None, fp.Budget(2), "vertex", passes=30)
    assert result.radius is None and "cannot be certified" in caplog.text
    # The vote alone would have called some of these safe.
    assert (result.success & (fp.certify(blurred[1], blurred[0](CLEAN)).radius >= 2)).any()
    assert toys.faults(result) == {"unlabelled"}


@pytest.mark.parametrize("method", ["auto", "local-search"])
def test_an_example_within_the_radius_stops_the_run(monkeypatch, method):
    honest = certificate.radius_of
    monkeypatch.setattr(certificate, "radius_of", lambda *given: honest(*given).clamp(min=5))
    with pytest.raises(fp.CertificateError, match="certified for 5"):
        fp.attack(
            inside(lambda views: views.round()), CLEAN, None, fp.Budget(6), method, passes=100, minimize=True
        )


def test_a_disproved_run_gives_no_figure_again(monkeypatch, tmp_path):
    model, honest = inside(lambda views: views.round()), certificate.radius_of
    monkeypatch.setattr(certificate, "radius_of", lambda *given: honest(*given).clamp(min=5))
    budgets = [fp.Budget(5), fp.Budget(6)]
    assert (
        fp.evaluate(model, CLEAN, budgets, tmp_path, method=[]).summary["results"][0]["certified_accuracy"]
        == 1
    )
    with pytest.raises(fp.CertificateError, match="certified for 5"):
        fp.evaluate(model, CLEAN, budgets, tmp_path, passes=100)
    assert not (tmp_path / "summary.json").exists()
    for use in (
        fp.write_report,
        fp.Run.certificate,
        lambda _: fp.evaluate(model, CLEAN, budgets, tmp_path, method=[]),
    ):
        with pytest.raises(fp.CertificateError, match="gives no figures"):
            use(fp.open_run(tmp_path))
