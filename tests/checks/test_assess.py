"""`assess` on made-up evidence: each row of the table, and each side of each threshold."""

import re
import shlex

import pytest

from fewpixels.checks.assess import assess
from fewpixels.checks.evidence import Evidence
from fewpixels.checks.table import TABLE
from fewpixels.core.findings import Code
from tests.checks.made_up import attacks, budgets, part

VOID = {"no-room", "not-searched", "judge-disagrees", "unstable", "weights-drifted"}
DOUBTFUL = {"random-outputs", "nan-outputs", "flat-scores", "scores-jump", "transferred"}
MENDED = {"training-mode", "probabilities", "batch-dependent", "adapts", "quantised", "straight-through"}
EXPLAINING = {
    *("missing-gradients", "not-converted", "script-as-it-is", "zero-gradients", "nan-gradients"),
    *("dense-method-cut", "generator-mismatch", "generator-only", "one-unit-only", "not-exhausted"),
    *("several-outputs", "near-chance", "labels-displaced", "unlabelled", "takes-bgr"),
    *("not-as-published", "fooled-images-only"),
}
# These follow from what the search spent and found, and have tests of their own.
DERIVED = {
    *("partial", "earlier-search", "no-full-search", "short-search", "short-without-gradients"),
    *("still-rising", "gradients-mislead", "misled", "stopped-early"),
}


def assessed(*parts, **more):
    return assess(Evidence(parts or [part()], **{"budgets": 1, "values": 3072, "passes": 2000} | more))


def outcome(*parts, **more):
    assessment = assessed(*parts, **more)
    return assessment.trust, {finding.code: finding.images for finding in assessment.findings}


def test_every_code_has_a_row_and_every_row_is_tested_here():
    assert set(TABLE) == set(Code) == VOID | DOUBTFUL | MENDED | EXPLAINING | DERIVED


def test_a_full_search_that_has_settled_is_sound_and_has_no_warnings():
    assert outcome() == ("sound", {}) and assessed().warnings == []


@pytest.mark.parametrize("code", sorted(VOID | DOUBTFUL | MENDED | EXPLAINING))
def test_each_fault_has_its_effect_on_the_figures(code):
    trust = "void" if code in VOID else "doubtful" if code in DOUBTFUL else "sound"
    assert outcome(part(flagged={Code(code): 7})) == (trust, {code: 7})
    whole_run = assessed(health={Code(code)})
    assert whole_run.trust == trust and whole_run.findings[0].mended == (code in MENDED)
    assert whole_run.warnings[0].startswith(f"Do not sign this off. The figures are {trust}") == (
        trust != "sound"
    )
    assert outcome(part(fooled=100), health={Code(code)})[0] == "sound"


@pytest.mark.parametrize(
    ("effort", "values", "found"),
    [
        ((0, 0), 3072, "no-full-search"),
        ((6, 6), 3072, "short-search"),
        ((500, 499), 3072, "short-search"),
        ((1980, 20), 3072, "short-search"),
        ((500, 500), 3072, None),
        ((1701, 299), 3072, "short-search"),
        ((1700, 300), 3072, None),
        ((299, 1701), 3072, "short-without-gradients"),
        ((300, 1700), 3072, None),
        ((6, 1994), 3072, "short-without-gradients"),
        ((6, 9993), 3072, "short-without-gradients"),
        ((6, 9994), 3072, None),
        ((6, 9994), 16384, "short-without-gradients"),
        ((0, 32768), 16384, None),
        ((6, 1529), 256, "short-without-gradients"),
        ((6, 1530), 256, None),
    ],
)
def test_the_effort_on_the_unbroken_images_decides(effort, values, found):
    assert outcome(part(effort=effort), values=values) == (
        ("doubtful", {found: 50}) if found else ("sound", {})
    )
    assert outcome(part(fooled=100, effort=effort), values=values) == ("sound", {})


def test_an_image_that_stayed_far_from_another_class_needs_no_gradients():
    assert outcome(part(effort=(6, 1994), closed=(0.09, 0.09))) == ("sound", {})
    assert outcome(part(effort=(6, 1994), closed=(0.11, 0.11)))[0] == "doubtful"
    assert outcome(part(effort=(6, 494), closed=(0.01, 0.01)))[0] == "doubtful"


def test_gradients_that_led_nowhere_count_as_none_where_the_search_came_close():
    assert outcome(part(closed=(0.7, 0.6))) == ("doubtful", {"misled": 50})
    assert outcome(part(closed=(0.7, 0.6), effort=(5000, 5000))) == ("sound", {})
    assert outcome(part(closed=(0.9, 0.4))) == outcome(part(closed=(0.45, 0.45))) == ("sound", {})


def test_one_full_search_is_enough_and_two_halves_are_not_one():
    assert outcome(attacks(part(effort=(0, 0)), part())) == ("sound", {})
    assert outcome(attacks(part(effort=(300, 300)), part(effort=(300, 300))))[0] == "doubtful"


@pytest.mark.parametrize(
    ("search", "found"),
    [
        (part(effort=(6, 6)), {"short-search": 50}),
        (part(effort=(6, 1994)), {"short-without-gradients": 50}),
        (part(closed=(0.7, 0.6)), {"misled": 50}),
        (part(late=30), {"still-rising": 30}),
        (part(closing=30), {"still-rising": 30}),
    ],
)
def test_a_baseline_that_fools_nothing_changes_nothing(search, found):
    baseline = part(fooled=0, effort=(0, 0))
    assert outcome(search) == outcome(attacks(baseline, search)) == ("doubtful", found)


def test_an_image_that_any_attack_fooled_leaves_no_doubt():
    assert outcome(attacks(part(fooled=100, effort=(0, 0)), part(effort=(6, 6)))) == ("sound", {})


def test_a_finding_counts_the_budget_where_it_concerns_the_most_images():
    short = [part(fooled=fooled, effort=(6, 6)) for fooled in (100, 20, 70)]
    assessment = assessed(budgets(*short), budgets=3)
    assert (assessment.trust, assessment.findings[0].images) == ("doubtful", 80)
    assert assessment.unsettled == [0, 80, 30]
    assert assessment.findings[0].message.startswith("Up to 80 images, depending on the budget: ")
    assert assessed(short[1]).findings[0].message.startswith("80 images: ")


def test_shards_add_up():
    shards = [part(flagged={Code.UNSTABLE: count}, effort=(6, 6)) for count in (0, 2, 3)]
    assert outcome(*shards) == ("void", {"unstable": 5, "short-search": 150})


@pytest.mark.parametrize("code", [Code.NAN_OUTPUTS, Code.FLAT_SCORES])
def test_images_with_useless_scores_are_unsettled_but_never_more_than_are_unbroken(code):
    few = assessed(part(flagged={code: 1}))
    assert (few.trust, few.unsettled) == ("sound", [1])
    assert assessed(part(fooled=95, flagged={code: 30})).unsettled == [5]


@pytest.mark.parametrize("code", list(Code))
def test_every_message_suits_one_image(code):
    (finding,) = assessed(part(flagged={code: 1})).findings
    assert finding.message.startswith("1 image: ") and not re.search(r"\bThey\b", finding.message)
    assert bool(TABLE[code].reason) == (TABLE[code].trust != "sound")


def test_a_run_that_recorded_no_effort_is_doubtful():
    assert outcome(effort_recorded=False) == ("doubtful", {"earlier-search": 50})


def test_a_partial_run_is_void_even_if_all_its_images_fell():
    assert outcome(part(fooled=100), missing=3) == ("void", {"partial": 3})


@pytest.mark.parametrize("kind", ["late", "closing"])
@pytest.mark.parametrize(("images", "quiet"), [(4, 1), (10, 2), (100, 12), (2000, 162)])
def test_a_search_that_was_still_gaining_is_doubtful(kind, images, quiet):
    fooled = quiet + 1 if kind == "late" else 0
    assert outcome(part(images, fooled, **{kind: quiet})) == ("sound", {})
    assert outcome(part(images, fooled, **{kind: quiet + 1})) == (
        "doubtful",
        {"still-rising": quiet + 1},
    )


def test_late_examples_do_not_count_if_another_attack_had_them_early_or_no_image_is_left():
    assert outcome(attacks(part(late=40), part())) == ("sound", {})
    assert outcome(part(fooled=100, late=40)) == ("sound", {})


def test_gradients_mislead_only_after_a_long_search_with_them():
    assert outcome(part(by_scores=14)) == ("sound", {"gradients-mislead": 14})
    assert outcome(part(by_scores=13)) == outcome(part(10, 5, by_scores=2), part(5, 2)) == ("sound", {})
    assert outcome(part(by_scores=40, effort=(75, 75))) == ("doubtful", {"short-search": 50})


def test_doubt_about_a_few_images_is_left_to_the_gate_but_a_failed_attack_is_not():
    few = assessed(part(198, 99, closing=3), part(2, 0, effort=(6, 1994)))
    assert (few.trust, few.unsettled) == ("sound", [5]) and len(few.warnings) == 1
    assert assessed(part(late=7, closing=3)).unsettled == [7]
    assert outcome(part(197, 99), part(3, 0, effort=(6, 1994)))[0] == "doubtful"
    assert outcome(part(2000, flagged={Code.UNSTABLE: 1}))[0] == "void"


def test_stopped_images_fall_at_the_rate_that_the_audit_found():
    stopped = part(200, 80, effort=(90, 64), stopped_at=1)
    assert outcome(stopped, part(10, 0, audited_at=1)) == ("sound", {})
    few, many = (assessed(stopped, part(20, fell, audited_at=1)) for fell in (1, 5))
    assert (few.trust, few.unsettled) == ("sound", [6])
    assert re.search("on 120 images .* to 20 more .* 1 fell", few.headline)
    assert (many.trust, many.unsettled) == ("doubtful", [30]) and "passes=2000" in many.headline


def test_a_budget_with_no_audit_of_its_own_takes_the_worst_rate():
    stopped = budgets(*(part(100, fooled, effort=(90, 64), stopped_at=1) for fooled in (20, 60)))
    audited = budgets(part(10, 5, audited_at=1), part(10, 10))
    assert assessed(stopped, audited, budgets=2).unsettled == [40, 20]


def test_a_stop_counts_only_with_an_audit_or_a_full_search_beside_it():
    stopped = part(effort=(90, 64), stopped_at=2)
    assert outcome(stopped) == ("doubtful", {"stopped-early": 50})
    assert outcome(stopped, part(5, 5, audited_at=1), part(5, 0, audited_at=2))[0] == "doubtful"
    assert outcome(attacks(stopped, part())) == ("sound", {})


def test_misled_images_that_are_too_few_for_a_finding_are_left_to_the_gate():
    few = assessed(part(92, 46), part(8, 0, closed=(0.7, 0.6)))
    assert (few.trust, few.unsettled) == ("sound", [8])


def test_the_gravest_finding_comes_first():
    found = outcome(part(effort=(6, 6), flagged={Code.NO_ROOM: 1}), health={Code.PROBABILITIES})
    assert found[0] == "void" and list(found[1]) == ["no-room", "short-search", "probabilities"]


@pytest.mark.parametrize(
    ("evidence", "passes", "added"),
    [
        (part(effort=(0, 0)), 12, "--passes 2000"),
        (part(late=30), 2000, "--passes 8000"),
        (part(effort=(6, 1994)), 2000, "--passes 10000"),
        (part(closed=(0.7, 0.6)), 2000, "--passes 10000"),
        (part(flagged={Code.JUDGE_DISAGREES: 1}), 3000, "--passes 3000 --tuning off"),
    ],
)
def test_the_command_keeps_the_options_and_adds_what_is_missing(evidence, passes, added):
    command = [
        "my net.onnx",
        "data",
        "--attack",
        "saif",
        "--passes",
        str(passes),
        "--k",
        "2",
        "--workers",
        "4",
    ]
    words = shlex.split(assessed(evidence, passes=passes, command=command).headline.partition("run: ")[2])
    assert words[:8] == ["fewpixels", "evaluate", "my net.onnx", "data", "--attack", "saif", "--k", "2"]
    assert words[8:-1] == [*added.split()[:2], "--attack", "auto", *added.split()[2:], "--out"]
    assert f"passes={added.split()[1]}" in assessed(evidence, passes=passes).headline


def test_no_command_is_offered_where_only_the_model_can_be_mended():
    headline = assessed(part(effort=(6, 6)), health={Code.RANDOM_OUTPUTS}, command=["a", "b"]).headline
    assert (
        "too short, and the model's outputs are random" in headline and "fewpixels evaluate" not in headline
    )
