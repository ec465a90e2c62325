import fewpixels as fp
from fewpixels.runs.analysis.gate import why_it_fails
from tests import votes

MODEL, CLEAN = votes.voting(), votes.images()
PROOF = fp.certify(MODEL, CLEAN)
DATA = CLEAN, PROOF.predicted


def test_the_gate_passes_on_the_certificate_alone(tmp_path):
    run = fp.evaluate(MODEL, DATA, fp.Budget(3), tmp_path, method="sparse-rs", passes=1)
    proved, upper = 100 * PROOF.certified_accuracy(3), 100 * run.figures.weakest.robust.value
    assert run.trust != "sound" and proved + 1 < upper
    assert why_it_fails(run, proved - 0.01) is None and "only sound figures" in why_it_fails(run, proved + 1)


def test_a_sample_passes_the_gate_only_by_the_lower_end_of_its_interval(tmp_path):
    run = fp.evaluate(MODEL, DATA, fp.Budget(1), tmp_path, method=[], limit=20)
    rate = run.figures.least_certified
    assert why_it_fails(run, 100 * rate.interval[0] - 1) is None
    assert "its interval reaches under" in why_it_fails(run, 100 * rate.value - 1)


def test_without_labels_no_figure_is_called_an_accuracy(tmp_path):
    run = fp.evaluate(MODEL, CLEAN, fp.Budget(4), tmp_path, method=[])
    assert why_it_fails(run, 99).startswith("the share of predictions certified is")
