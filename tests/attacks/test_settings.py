"""Attacks named by text, and the names that their results get."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewpixels as fp
from fewpixels.attacks import by_name, resolve
from fewpixels.attacks.settings import descriptions_of, parameters_of
from tests import toys


@dataclass
class Mine:
    name: str = "a"
    deep: bool = False
    step: float = 0.1

    def run(self, search):
        raise AssertionError("It is only built.")


@pytest.mark.parametrize(
    ("text", "attack", "name"),
    [
        ("saif:steps=50, loss=cw", fp.attacks.SAIF(50, "cw"), "saif:loss=cw,steps=50"),
        ("saif:restart-after=None", fp.attacks.SAIF(restart_after=None), "saif:restart_after=none"),
        ("saif:loss=ce", fp.attacks.SAIF(), "saif"),
        ("vertex:smooth=FALSE", fp.attacks.Vertex(smooth=False), "vertex:smooth=false"),
        ("sparse-rs:alpha=1/4", fp.attacks.SparseRS(0.25), "sparse-rs:alpha=0.25"),
    ],
)
def test_settings_are_read_and_name_the_results(text, attack, name):
    assert by_name([text, attack]) == {name: attack} and resolve(name) == attack


def test_your_own_class_takes_settings_of_its_own_types():
    attack = resolve(f"{__file__}:Mine:name=007,deep=true,step=2")
    assert vars(attack) == {"name": "007", "deep": True, "step": 2.0}
    assert list(by_name(attack)) == ["Mine:deep=true,name=007,step=2.0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("saif:step=5", "It has steps, loss"),
        ("saif:steps", "NAME=VALUE"),
        ("saif:steps=1,steps=2", "once"),
        ("saif:steps=2.5", "steps cannot be"),
        ("saif:steps=0", "at least 1"),
        ("saif:loss=hinge", "loss cannot be"),
        ("vertex:smooth=no", "smooth cannot be"),
        ("exhaustive:a=1", "It has none"),
        ("saiff:steps=1", "no attack named"),
        ("nowhere.py:Mine", "does not exist"),
        (f"{toys.__file__}:linear", "run\\(search\\)"),
    ],
)
def test_bad_settings_are_refused_by_name(text, message):
    with pytest.raises(fp.InputError, match=message):
        resolve(text)


@given(
    st.lists(st.sampled_from(["steps", "loss", "=", ",", ":", "cw", "1", "/", "0", " ", "nan", "e9", "-"]))
)
def test_any_text_gives_an_attack_or_a_refusal(words):
    try:
        attack = resolve(f"saif:{''.join(words)}")
    except fp.InputError:
        return
    assert resolve(*by_name(attack)) == attack


def test_attacks_that_differ_in_no_setting_keep_apart():
    class Plain:
        def run(self, search): ...

    one, two = Plain(), Plain()
    two.file = "b"
    assert list(by_name([one, two, Plain()])) == ["Plain", "Plain:file=b", "Plain (3)"]


def test_a_setting_that_is_kept_under_another_name_still_shows():
    class Fast:
        def __init__(self, steps=5):
            self.n = steps

        def run(self, search): ...

    assert list(by_name([Fast(2), Fast(3)])) == ["Fast:n=2", "Fast:n=3"]


@pytest.mark.parametrize("name", toys.SEARCHES)
def test_every_setting_is_described_and_its_default_can_be_typed(name):
    kind = fp.attacks.METHODS[name].settings
    assert set(parameters_of(kind)) <= set(descriptions_of(kind))
    typed = ",".join(f"{setting}={each.default}" for setting, each in parameters_of(kind).items())
    assert resolve(f"{name}:{typed}") == kind()


def test_sparse_autoattack_gives_each_stage_its_share_and_says_if_that_is_not_as_published():
    seen = []
    model = toys.recording(toys.linear(), seen)
    result = fp.attack(
        model, toys.images(1), None, fp.Budget(1, 1 / 255), "sparse-autoattack", passes=100, tuning="off"
    )
    gradients = sum(
        (batch != result.clean).any(1).sum((1, 2)).le(1).sum() for batch in seen if len(batch) == 1
    )
    assert (
        result.passes.tolist() == [100] and 40 <= gradients < 46 and "not-as-published" in toys.codes(result)
    )


def test_sparse_autoattack_has_its_published_passes_by_default(tmp_path):
    run = fp.evaluate(toys.linear(), toys.images(2), fp.Budget(30), tmp_path, method="sparse-autoattack")
    assert torch.equal(next(run.shards()).limits, torch.full((2, 1, 1), 50_000))
    assert run.summary["results"][0]["fooled"] == 2 and "not-as-published" not in toys.codes(run.figures)
