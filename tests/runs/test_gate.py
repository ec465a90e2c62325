"""The gate: on made-up runs against arithmetic, and on a real run against a closed form."""

import math
from types import SimpleNamespace

import pytest

import fewpixels as fp
from fewpixels.checks.assess import assess
from fewpixels.checks.evidence import Evidence
from fewpixels.core.findings import Code
from fewpixels.metrics.rates import Rate
from fewpixels.runs.analysis.gate import why_it_fails
from tests import toys
from tests.checks.made_up import budgets, part


def run_of(*parts, sampled=False):
    """All that the gate reads of a run. Each part is a budget, and every clean image is right."""
    evidence = Evidence([budgets(*parts)], len(parts), values=3072, passes=2000)
    rows = [SimpleNamespace(robust=Rate(int((~each.fooled).sum()), len(each.fooled))) for each in parts]
    weakest = min(rows, key=lambda row: row.robust.count)
    return SimpleNamespace(
        figures=SimpleNamespace(
            worst_case=rows,
            weakest=weakest,
            labelled=True,
            searched=True,
            least_certified=None,
            assessment=assess(evidence),
        ),
        manifest=SimpleNamespace(settings=SimpleNamespace(limit=evidence.attacked if sampled else None)),
    )


def wilson_lower_end(count, total):
    """In percent."""
    z = 1.959964
    return (
        100 * (count + z * z / 2 - z * math.sqrt(count * (1 - count / total) + z * z / 4)) / (total + z * z)
    )


def passes_up_to(run, percent, reason):
    assert why_it_fails(run, percent - 0.01) is None
    assert reason in why_it_fails(run, percent + 0.01)


@pytest.mark.parametrize(("robust", "percent"), [(0, 0), (150, 60), (161, 64.4), (250, 100)])
def test_exactly_the_demand_passes_and_any_less_fails(robust, percent):
    run = run_of(part(250, fooled=250 - robust))
    assert why_it_fails(run, percent) is None
    assert why_it_fails(run, percent + 0.01).endswith(f"under {percent + 0.01:g}%.")


def test_the_weakest_budget_decides_and_is_quoted():
    passes_up_to(run_of(part(fooled=10), part(fooled=40), part(fooled=20)), 60, "-69.1), under 60.01%")


@pytest.mark.parametrize(("images", "fooled"), [(9, 0), (100, 40), (1000, 990)])
def test_a_sample_must_pass_at_the_lower_end_of_its_interval(images, fooled):
    run = run_of(part(images, fooled), sampled=True)
    passes_up_to(run, wilson_lower_end(images - fooled, images), "Raise --limit")


@pytest.mark.parametrize(
    ("search", "trust"), [(part(effort=(6, 6)), "doubtful"), (part(flagged={Code.UNSTABLE: 1}), "void")]
)
def test_figures_that_are_not_sound_pass_no_demand(search, trust):
    reason = why_it_fails(run_of(search), 0)
    assert reason.startswith("only sound figures pass") and f"are {trust}" in reason
    assert why_it_fails(run_of(search), 51).endswith("under 51%.")


@pytest.mark.parametrize(
    ("doubt", "unsettled"), [({"late": 4}, 4), ({"closing": 3}, 3), ({"flagged": {Code.NAN_OUTPUTS: 1}}, 1)]
)
def test_the_few_images_that_may_yet_fall_count_as_fooled(doubt, unsettled):
    reason = f"might fool {unsettled} more"
    passes_up_to(run_of(part(fooled=40, **doubt)), 60 - unsettled, reason)
    passes_up_to(
        run_of(part(fooled=40, **doubt), sampled=True), wilson_lower_end(60 - unsettled, 100), reason
    )


def test_each_budget_counts_its_own_unsettled_images():
    passes_up_to(run_of(part(fooled=38, closing=5), part(fooled=40, closing=1)), 57, "might fool 5 more")


def test_a_run_with_no_images_yet_fails():
    assert "only sound figures pass" in why_it_fails(run_of(part(0, 0, flagged={Code.PARTIAL: 5})), 50)


@pytest.mark.slow
def test_a_real_run_passes_up_to_the_true_robust_accuracy(tmp_path):
    model, clean, budget = toys.linear((1, 4, 4)), toys.images(20, (1, 4, 4)), fp.Budget(1, 60 / 255)
    labels = toys.predictions(model, clean)
    robust = ~toys.breakable(model, clean, labels, budget)
    # An image that is wrong when clean counts against the model too.
    wrong = robust.nonzero()[0]
    labels[wrong], robust[wrong] = (labels[wrong] + 1) % 3, False
    assert 2 < robust.sum() < 18
    run = fp.evaluate(model, (clean, labels), budget, tmp_path, passes=1000, device="cpu", progress=False)
    passes_up_to(run, 5 * int(robust.sum()), "), under")
