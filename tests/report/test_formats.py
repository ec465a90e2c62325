"""Reports as tables and charts."""

import csv
import shutil
import statistics
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import fewpixels as fp
from fewpixels.report.charts import success_by_pass
from tests import toys

NAMES = ["=1+1", r"\input{x} 50% $a_b$ & #1 ~^", "<b>*x*|y</b>"]
CLEAN = toys.images(20)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, labels = tmp_path_factory.mktemp("formats"), toys.predictions(toys.linear(), CLEAN)
    np.savez(root / "data.npz", images=CLEAN, labels=labels)
    data, budgets = fp.load_data(root / "data.npz", classes=NAMES), [fp.Budget(k) for k in (1, 2, 16)]
    return [
        fp.evaluate(toys.linear(), data, budgets, root / name, method=method, passes=64)
        for name, method in ((r"=$\a$_%", ["auto", "saif:loss=cw"]), ("b", "sparse-rs"))
    ]


def rows_in(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_csv_files_hold_the_summary_and_each_image(runs, tmp_path):
    results = rows_in(fp.write_report(*runs, out=tmp_path / "a.CSV"))
    expected = [row for run in runs for row in run.summary["results"]]
    assert [(row["attack"], int(row["fooled"])) for row in results] == [
        (row["attack"], row["fooled"]) for row in expected
    ]
    assert {row["trust"] for row in results[-3:]} == {"doubtful"}

    images = rows_in(fp.write_report(runs[0], per_image=True))
    sizes = toys.fewest(toys.linear(), CLEAN, toys.predictions(toys.linear(), CLEAN), 1, "pixel").tolist()
    assert [int(row["changed"]) for row in images] == [int(row["changed by auto"]) for row in images] == sizes
    assert (
        runs[0].summary["median_changed"] == statistics.median_low(sizes) == int(results[0]["median_changed"])
    )
    assert "'=1+1" in {row["label_name"] for row in images} and images[0]["run"].startswith("'=")


def test_markdown_keeps_names_as_text_and_each_doubtful_table_says_so(runs, tmp_path):
    text = fp.write_report(*runs, out=tmp_path / "a.md").read_text()
    assert r"\<b\>\*x\*\|y\</b\>" in text and "| Median, in pixels |" in text
    own_tables = [table for table in text.split("## ") if table.startswith("2. b")]
    assert len(own_tables) > 2 and all("The figures are doubtful" in table for table in own_tables)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles(runs, tmp_path):
    fp.write_report(*runs, *runs, *runs, out=tmp_path / "tables.tex")
    paper = r"\documentclass{article}\usepackage{graphicx}\begin{document}\input{tables}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL
    )


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["md", "tex", "csv", "pdf", "svg"])
def test_a_file_has_its_format_and_only_a_report_is_overwritten(runs, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    first, second = (fp.write_report(runs[0], out=path).read_bytes() for _ in range(2))
    sign = {
        "md": b"|---",
        "tex": rb"\textbackslash{}input\{x\} 50\%",
        "csv": b"run,",
        "pdf": b"%PDF",
        "svg": b"<svg",
    }
    assert first == second and sign[suffix] in first
    if suffix == "svg":
        assert ElementTree.fromstring(first).tag.endswith("svg") and b"Success against passes" in first
    path.write_text("Mine")
    with pytest.raises(fp.InputError, match="not a report"):
        fp.write_report(runs[0], out=path)
    assert path.read_text() == "Mine"


def test_an_unknown_suffix_is_refused(runs, tmp_path):
    for options in ({"out": tmp_path / "a.docx"}, {"out": tmp_path / "a.tex", "per_image": True}):
        with pytest.raises(fp.InputError, match=r"ends in .*\.csv"):
            fp.write_report(runs[0], **options)
    assert not list(tmp_path.iterdir())


class CountsDown:
    """It lights 5, 4, 3 and then 2 pixels, at passes 3, 6, 9 and 12."""

    minimises = True

    def run(self, search):
        for step in search.steps(most=14):
            images = search.clean.clone()
            if step % 3 == 2:
                images[:, :, : 5 - step // 3] = 1
            search.propose(images)


def test_success_against_passes_has_the_pass_at_which_each_k_was_first_reached(tmp_path):
    model, budgets = toys.binary(lambda x: x.sum((1, 2, 3)), 1.5), [fp.Budget(k) for k in (1, 2, 4, 5)]
    run = fp.evaluate(model, 0 * CLEAN[:2, :1], budgets, tmp_path, method=CountsDown(), passes=60)
    assert [success_by_pass(run, place)[0] for place in range(4)] == [
        ([14], [0]),
        *(([first, 14], [1, 1]) for first in (12, 6, 3)),
    ]


def test_a_users_paper_with_a_report_pasted_in_is_no_report(runs, tmp_path):
    path = fp.write_report(runs[0], out=tmp_path / "paper.tex")
    path.write_text(f"My paper\n{path.read_text()}")
    with pytest.raises(fp.InputError, match="not a report"):
        fp.write_report(runs[0], out=path)


def test_a_median_names_its_eps_its_region_and_where_the_search_left_off(tmp_path):
    budgets, region = [fp.Budget(30, eps) for eps in (1 / 255, 0.5)], np.tri(8)
    run = fp.evaluate(toys.linear(), CLEAN, budgets, tmp_path, method="vertex", passes=9, region=region)
    rows = rows_in(fp.write_report(run, out=tmp_path / "a.csv"))
    assert [bool(row["median_changed"]) for row in rows] == [False, True] * 2
    text = fp.write_report(run, out=tmp_path / "a.md").read_text()
    assert all(
        words in text for words in ("How few pixels, at eps 0.5", " or fewer (1 to", "keep to a region")
    )
