"""Break the judge, the budget, the certificate and the gate on purpose, and see that their tests notice.

    python -m tests.mutations [judge] [budget] [certificate] [gate]

Each fault is made in a temporary copy of the source. The script fails if a fault survives, if its text is no
longer in the source, or if the tests fail with no fault. It needs `fork`, and is not part of CI.
"""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Imported once, before the forks. fewpixels itself must be imported afresh for each fault.
SLOW_IMPORTS = ("torch", "torchvision", "scipy.stats", "hypothesis.strategies")
PATCHES = "tests/attacks/test_patches.py"
TESTS = {
    "judge": ["tests/core/test_judge.py"],
    "budget": [
        "tests/core/test_budget.py",
        f"{PATCHES}::test_an_example_is_allowed_only_if_k_squares_cover_it",
    ],
    "certificate": [
        "tests/voting/test_radius.py",
        "tests/voting/test_refusals.py",
        f"{PATCHES}::test_a_certificate_covers_a_patch_only_if_it_covers_all_its_pixels",
    ],
    "gate": ["tests/checks/test_assess.py", "tests/runs/test_gate.py", "tests/voting/test_gate.py"],
}
# For each part and file: what goes wrong, the right text, and the wrong text that replaces it.
FAULTS = {
    ("judge", "core/judge.py"): [
        ("the budget is not checked", "if broken.any():", "if False:"),
        ("one example may be over budget", "if broken.any():", "if broken.all():"),
        ("the region is not checked", "batch.region, squares)", "None, squares)"),
        ("the clean image is judged", "scores = self.scores(examples)", "scores = self.scores(batch.images)"),
        ("NaN is the top score", "scores.isnan().any(1)", "scores.isnan().all(1)"),
        ("NaN is class 0", "any(1), -1, scores", "any(1), 0, scores"),
        ("NaN is right if there are no labels", " & (votes >= 0)", ""),
        ("a rounding error is a success", " & ~fragile", ""),
        ("an exact tie is no success", "(margin > 0)", "(margin >= 0)"),
        ("an offset hides successes", ".clamp(max=ROUNDING_CAP)", ""),
        ("rounding ignores the scores' size", "* magnitude(scores)", "* torch.ones_like(margin)"),
        ("a masked class sets the rounding", ".topk(2).values", ""),
        ("a huge runner-up sets the rounding", ".masked_fill(top >= HUGE, 0)", ""),
        ("a targeted margin has the wrong sign", "batch.targets is not None", "False"),
        ("a random model is asked once", "if self.random:", "if False:"),
        ("24 votes are enough", "<= VOTES - VOTES_TO_FOOL", "<= VOTES - VOTES_TO_FOOL + 1"),
        ("25 votes are too few", "<= VOTES - VOTES_TO_FOOL", "< VOTES - VOTES_TO_FOOL"),
        ("the last vote is not counted", "votes[: turn + 1]", "votes[:turn]"),
        ("one loser ends the vote for all", "not can_win.any()", "not can_win.all()"),
        ("a success is recorded with its label", "votes, distinct)", "votes, votes)"),
        ("a clean image gets one vote", "VOTES if self.random else 1", "1"),
        ("half the votes make a clean image right", "> len(votes) / 2", ">= len(votes) / 2"),
    ],
    ("certificate", "voting/radius.py"): [
        ("a patch counts as one pixel", " * budget.unit_type.area", ""),
        ("a changed view costs one vote", "spare // 2", "spare"),
        ("the radius is rounded up", "spare // 2", "(spare + 1) // 2"),
        ("every tie is won", "others + ~wins_a_tie", "others + 0 * wins_a_tie"),
        ("a tie goes to the higher class", "> classes.unsqueeze(1)", "< classes.unsqueeze(1)"),
        ("an unsure view only abstains", " - (~sure).sum(1)", ""),
        ("rounding is ignored", "allow_for_rounding * rounding_of", "0 * rounding_of"),
        ("rounding ignores the scores' size", " * scores.abs().amax(2).clamp(min=1)", ""),
        ("tiny scores are sure", ".clamp(min=1)", ""),
        ("one more pixel is proved", "radius.unsqueeze(1) >=", "radius.unsqueeze(1) + 1 >="),
    ],
    ("certificate", "voting/model.py"): [
        ("NaN has a vote", "scores.isfinite().all(2)", "(scores == scores).any(2)")
    ],
    ("certificate", "voting/views.py"): [("views are blocks", "0, 3, 5, 1, 2, 4", "0, 2, 4, 1, 3, 5")],
    ("certificate", "checks/certificate.py"): [
        ("a subclass is trusted", "type(voting) is Voting", "isinstance(voting, Voting)"),
        ("views are not tried apart", "    _check_views_apart(certifier, health.probe[:1])", ""),
        ("no NaN is tried", "image.where(pixels, torch.nan), ", "image, "),
        ("no noise is tried", "image.where(pixels, noise)", "image"),
        ("other images are not spoilt", "image * torch.nan", "image"),
    ],
    ("certificate", "core/judge.py"): [("a disproof is ignored", "if disproves.any():", "if False:")],
    ("judge", "core/batch.py"): [
        ("NaN is a success", " & (predicted >= 0)", ""),
        ("class 0 is no success", "predicted >= 0", "predicted > 0"),
        ("any wrong class meets a target", "predicted == self.targets", "predicted != self.labels"),
        ("the label is the target's margin", " if self.targets is None else self.targets\n", "\n"),
    ],
    ("budget", "core/budget.py"): [
        ("k + 1 units are allowed", ".cpu() > self.k", ".cpu() > self.k + 1"),
        ("k units are refused", ".cpu() > self.k", ".cpu() >= self.k"),
        ("one level too many is allowed", "levels_moved > self.levels", "levels_moved > self.levels + 1"),
        ("levels may fall freely", "to_levels(clean)).abs()", "to_levels(clean))"),
        ("eps is 1% wider off the grid", "moved > self.eps", "moved > 1.01 * self.eps"),
        ("values may fall freely off the grid", "(changed - clean).abs()", "(changed - clean)"),
        ("eps is checked in float32", "clean.cpu().double(), changed.cpu().double()", "clean, changed"),
        ("eps rounds to the nearest level", "math.floor(self.eps", "round(self.eps"),
        ("eps loses a level to rounding", "LEVELS + GRID_TOLERANCE", "LEVELS"),
        ("NaN is in range", "(changed >= 0) & (changed <= 1)", "~((changed < 0) | (changed > 1))"),
        ("values may pass 1", " & (changed <= 1)", ""),
        ("values may be negative", "(changed >= 0) & ", ""),
        ("the grid may be left", "is_8_bit & ~on_grid(changed)", "is_8_bit & False"),
        ("one image sets a batch's grid", "on_grid(clean)\n", "on_grid(clean).all()\n"),
        ("the region may be left", "outside.flatten(1).any(1)", "outside.flatten(1).all(1)"),
        (
            "allows forgets the region",
            "changed, region, squares).values()",
            "changed, None, squares).values()",
        ),
        (
            "a change may lie outside its squares",
            "= uncovered.flatten(1).any(1)",
            "= uncovered.flatten(1).all(1)",
        ),
        ("the box forgets the region", "torch.where(region, limit, clean)", "limit"),
        ("the box is a level short", "sign * self.levels", "sign * max(self.levels - 1, 0)"),
        ("the box may round past eps", " - 2 * torch.finfo(clean.dtype).eps", ""),
        ("the box stops short of 0 and 1", "1.0 if self.eps == 1 else ", ""),
        ("the box disturbs fixed values", "moved == levels, clean", "moved < 0, clean"),
        ("k may pass the image's size", "min(self.k or units, units)", "self.k or units"),
    ],
    ("budget", "core/units.py"): [
        ("a pixel counts only if all channels change", "changed).any(1)", "changed).all(1)"),
        ("a tiny change is not counted", "clean != changed", "(clean - changed).abs() > 1e-6"),
        ("values are counted as pixels", "spans_channels=False", "spans_channels=True"),
        ("an image has only H x W values", "self.planes(channels) * ceil", "ceil"),
        ("the stored counts are swapped", "pixels if self.spans_channels else values", "values"),
        (
            "a value is the larger unit",
            "self.side, self.spans_channels",
            "self.side, not self.spans_channels",
        ),
        (
            "a square lies above its corner",
            "(self.side - 1, 0, self.side - 1, 0)",
            "(self.side - 1, 0, 0, self.side - 1)",
        ),
        ("all squares count as one", "squares.flatten(1).sum(1)", "squares.flatten(1).any(1)"),
    ],
    ("gate", "runs/analysis/gate.py"): [
        ("exactly enough fails", "rate.total < percent", "rate.total <= percent"),
        ("one image too few passes", "rate.count / rate.total", "(rate.count + 1) / rate.total"),
        ("the interval's upper end is used", "rate.interval[0]", "rate.interval[1]"),
        ("a sample needs no interval", "limit is not None", "limit is False"),
        ("all the data needs an interval", "limit is not None", "limit is not False"),
        ("the first budget is the weakest", "summary.weakest.robust", "summary.worst_case[0].robust"),
        ("doubtful passes", "is not Trust.SOUND", "is Trust.VOID"),
        ("void passes", "is not Trust.SOUND", "is Trust.DOUBTFUL"),
        ("unsettled images are robust", "count - unsettled", "count"),
        ("unsettled images are left out", "row.robust.total)", "row.robust.total - unsettled)"),
        ("unsettled images need no interval", "_may_be_under(run, Rate(", "_is_under(Rate("),
        ("a certified sample needs no interval", "_may_be_under(run, certified,", "_is_under(certified,"),
        ("the budgets are mixed up", "assessment.unsettled,", "assessment.unsettled[::-1],"),
    ],
    ("gate", "checks/assess.py"): [
        ("the mildest finding decides", "findings[0].trust if", "findings[-1].trust if"),
        ("doubt about 2% is tolerated", "TOLERATED = 0.01", "TOLERATED = 0.02"),
        ("a few void images are tolerated", "trust is Trust.DOUBTFUL and images", "images"),
        ("doubt about the run is tolerated", "images is not None and images <=", "(images or 0) <="),
        ("a partial run is excused", " and code is not Code.PARTIAL", ""),
        ("one broken budget excuses the rest", "unbroken.any()", "unbroken.all()"),
        ("the best budget is reported", "Rate(int(counts.max())", "Rate(int(counts.min())"),
        ("the share's upper end is used", "share.interval[0]", "share.interval[1]"),
        ("the model's health is ignored", "dict.fromkeys(evidence.health)", "{}"),
        ("only one shard's faults count", "evidence.parts), Counter", "evidence.parts[:1]), Counter"),
        ("NaN and flat scores are settled", "get(code, flagged[code])", "get(code, 0)"),
        ("fooled images are unsettled", "unbroken.clamp(max=in_doubt)", "in_doubt"),
    ],
    ("gate", "checks/rules.py"): [
        ("only one shard is counted", "part in evidence.parts)", "part in evidence.parts[:1])"),
        ("999 passes are enough", "part.passes >= FULL_PASSES)", "part.passes >= FULL_PASSES - 1)"),
        ("stops need no audit", "        return left\n", "        return 0 * left\n"),
        ("a fall in the audit is ignored", "left * fell /", "0 * fell /"),
        ("gradients alone are enough", " & (part.score_passes >= FULL_PASSES_EACH_WAY)", ""),
        ("299 passes each way are enough", "score_passes >= FULL_PASSES_EACH_WAY", "score_passes >= 299"),
        ("a baseline beside a short search hides it", "(part.passes > 0).any(1)", "(part.passes > 0).all(1)"),
        ("a large image needs no more passes", "LEAST_PASSES_PER_VALUE * evidence.values", "0"),
        ("images about to fall are ignored", "count(about_to_fall, evidence)", "torch.tensor(0)"),
        ("a baseline that failed hides late successes", "(way | ~part.fooled).all(1)", "way.all(1)"),
        ("a baseline hides masked gradients", "was_misled.any(1)", "was_misled.all(1)"),
    ],
    ("gate", "checks/evidence.py"): [
        ("every attack must fool an image", "~self.fooled.any(1)", "~self.fooled.all(1)"),
    ],
}


def run_tests(copy, part):
    """Pytest's exit code for a part's tests on the copy, from a forked process."""

    def child():
        os.chdir(copy)
        sys.path[:0] = [str(copy / "src"), str(copy)]
        # `python -m` has imported the package of the tests from the working tree.
        sys.modules.pop("tests", None)
        if not Path(importlib.import_module("fewpixels").__file__).is_relative_to(copy):
            sys.exit(pytest.ExitCode.USAGE_ERROR)
        with (copy / "log").open("w") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
        sys.exit(pytest.main(["-qx", "--tb=line", f"--basetemp={copy / 'tmp'}", *TESTS[part]]))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode


def rewrite(path, text):
    path.write_text(text)
    # Python takes old bytecode for current if the size and the second of the change are the same.
    Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)


def outcome(copy, part, file, right, wrong):
    path = copy / "src/fewpixels" / file
    source = path.read_text()
    if source.count(right) != 1:
        return "TEXT NOT FOUND ONCE"
    rewrite(path, source.replace(right, wrong))
    code = run_tests(copy, part)
    rewrite(path, source)
    return {pytest.ExitCode.TESTS_FAILED: "caught", pytest.ExitCode.OK: "SURVIVED"}.get(code, "DID NOT RUN")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(TESTS), help=f"any of {', '.join(TESTS)}")
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(TESTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        for name in ("src", "tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        (copy / "log").touch()
        for part in parts:
            if run_tests(copy, part) != pytest.ExitCode.OK:
                sys.exit(f"{(copy / 'log').read_text()}\nThe tests of the {part} fail with no fault.")
        for (part, file), faults in FAULTS.items():
            if part in parts:
                for fault, right, wrong in faults:
                    results.append(f"{outcome(copy, part, file, right, wrong)}: {file}: {fault}")
                    print(results[-1], flush=True)
    missed = [result for result in results if not result.startswith("caught")]
    print(f"\n{len(results) - len(missed)} of {len(results)} faults were caught.", *missed, sep="\n")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
