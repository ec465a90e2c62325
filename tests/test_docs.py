"""The README and the manual: examples run, on toy files of the names that they use, and links hold."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
import yaml
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import fewpixels as fp
from fewpixels.cli import app
from fewpixels.models import loading
from fewpixels.models.model import Network
from tests import radar

pytestmark = pytest.mark.filterwarnings("ignore")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Later options win, so these cut each job short.
SHORTER = {
    "harden": ["--epochs", "1", "--passes", "10"],
    "evaluate": ["--passes", "10"],
    "train": ["--epochs", "1", "--augment", "none"],
}


def build():
    """Class 0 if the image is redder than it is green, at any size."""
    layer = nn.Linear(3, 2, bias=False)
    layer.weight.data = torch.tensor([[9.0, -9, 0], [-9, 9, 0]])
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer).eval()


def photos():
    images = torch.randint(100, 104, (12, 3, 16, 16), generator=torch.Generator().manual_seed(0))
    images[torch.arange(12), torch.arange(12) % 2] += 6
    return images / 255, torch.arange(12) % 2


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root, (images, labels) = tmp_path_factory.mktemp("project"), photos()
    rows = ["file,label,x0,y0,x1,y1"]
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (path := root / "photos" / ("apple", "lime")[label] / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)
        rows.append(f"{path.relative_to(root)},{label},2,2,9,9")
    (root / "test.csv").write_text("\n".join(rows))
    for copy in ("train", "test", "chips/train"):
        shutil.copytree(root / "photos", root / copy)
    for number, (chip, label) in enumerate(zip(*radar.bars(24), strict=True)):
        target, serial = (("t72_tank", "132"), ("btr70_transport", "c71"))[label]
        header = {"target": target, "serial": serial, "depression": 17 if number < 16 else 15}
        radar.write_chip(root / f"MSTAR/HB{number}.000", np.asarray(chip[0]), **header)
    (root / "cifar10").mkdir()
    for seed, batch in enumerate(("data_batch_1.bin", "test_batch.bin")):
        # A record is a label and 3,072 values.
        records = np.random.default_rng(seed).integers(0, 256, (30, 3073), dtype=np.uint8)
        records[:, 0] = np.arange(30) % 10
        records.tofile(root / "cifar10" / batch)
    # Other images than those in train/.
    for path in (root / "test").glob("*/*.png"):
        Image.open(path).point(lambda level: level + 9).save(path)
    (root / "net.py").write_text("from tests.test_docs import build")
    torch.save(build().state_dict(), root / "net.pt")
    shutil.copy(root / "net.pt", root / "new.pt")
    torch.onnx.export(build(), (images[:1],), root / "model.onnx", dynamo=False)
    return root


def run_command(line):
    program, *words = shlex.split(line, comments=True)
    if program == "pip":
        # tests/test_package.py installs it.
        assert words == ["install", "."]
    elif program == "make":
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE), line
    elif words[0] == "reproduce":
        # These need the real data sets, and tests/workflows runs them on toys.
        typer.main.get_command(app).commands["reproduce"].commands[words[1]].make_context(words[1], words[2:])
    else:
        # One epoch teaches nothing.
        untrained = (
            ["--allow-low-accuracy"] if {"net.safetensors", "certified.safetensors"} & set(words[1:3]) else []
        )
        # The gate passes no shorter search than this.
        shorter = ["--passes", "1000"] if "--fail-under" in words else SHORTER.get(words[0], [])
        outcome = CliRunner().invoke(app, words + shorter + untrained, catch_exceptions=False)
        assert program == "fewpixels" and outcome.exit_code == 0, (line, outcome.output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    named = Network(build(), fp.Preprocessing((16, 16), channels=3), ["apple", "lime"])
    monkeypatch.setitem(loading.ZOOS, "timm", lambda *_: named)
    for name, shorter in {
        "attack": {"passes": 6},
        "evaluate": {"passes": 6},
        "harden": {"epochs": 1, "passes": 6},
        "train_certified": {"epochs": 1},
        "train_classifier": {"epochs": 1},
        "train_generator": {"epochs": 1, "allow_low_accuracy": True},
    }.items():
        monkeypatch.setattr(fp, name, partial(getattr(fp, name), **shorter))
    images, labels = photos()
    names = {
        "__name__": __name__,
        "fp": fp,
        "model": build(),
        "data": (torch.cat([images, 0.9 * images]), labels.repeat(2)),
    }
    names |= {"build": build, "images": images, "labels": labels}
    if page.name == "README.md":
        # It shows the tutorial's classifier.
        run_command("fewpixels train classifier chip cifar10/ --out net.safetensors")
    for language, code in BLOCK.findall(page.read_text()):
        if language == "sh":
            for line in code.splitlines():
                run_command(line)
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
            exec(code, names)
        else:
            # A page gives the same training both ways, and nothing is ever overwritten.
            for trained in Path().glob("*.safetensors"):
                trained.unlink()
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("file", [ROOT / "CONTRIBUTING.md", ROOT / "src"], ids=lambda file: file.name)
def test_the_files_that_the_guide_and_the_source_name_exist(file):
    text = "".join(each.read_text() for each in ([file] if file.is_file() else file.rglob("*.py")))
    named = re.findall(r"`([\w/]+/\w+\.py)`|\b(docs/[\w/-]+\.md)", text)
    present = [
        path.as_posix() for top in ("src", "tests", "benchmarks", "docs") for path in (ROOT / top).rglob("*")
    ]
    missing = [
        code or page for code, page in named if not any(each.endswith(code or page) for each in present)
    ]
    assert named and not missing


def api_page():
    """The names on the page of the API, each with its options for mkdocstrings."""
    text = (ROOT / "docs/reference/api.md").read_text()
    entries = re.findall(r"^::: fewpixels\.(\S+)(?:\n +options: (.*))?", text, re.MULTILINE)
    return {name: yaml.safe_load(options) or {} for name, options in entries}


def needs_description(member, owner, options):
    if member.name == "__init__":
        # A dataclass describes its fields instead, and users build no object whose constructor is hidden.
        return "dataclass" not in owner.labels and options.get("merge_init_into_class", True)
    if member.name.startswith("_") or member.name not in options.get("members", [member.name]):
        return False
    if member.name == "run" and "dataclass" in owner.labels:
        # The protocol `Attack` describes it for every attack.
        return False
    is_field = "dataclass" in owner.labels and "instance-attribute" in member.labels and member.annotation
    return member.is_function or bool(is_field) or "property" in member.labels


def undescribed(member, name, options):
    """Yields what lacks a description: `member` itself, its parameters, or its public members."""
    docstring = member.docstring
    if member.name == "__init__":
        docstring = docstring or member.parent.docstring
    if not docstring:
        yield name
    elif member.is_function:
        sections = [section for section in docstring.parsed if section.kind.value == "parameters"]
        described = {arg.name.lstrip("*") for section in sections for arg in section.value if arg.description}
        for parameter in member.parameters:
            if parameter.name not in {"self", "cls", *described}:
                yield f"{name}({parameter.name})"
    elif member.is_module:
        for export in options.get("members") or member.exports:
            yield from undescribed(member[export], f"{name}.{export}", {})
    elif member.is_class:
        for key, inner in member.all_members.items():
            if needs_description(inner, member, options):
                yield from undescribed(inner, f"{name}.{key}", {})


def test_the_api_page_has_every_public_name():
    assert set(fp.__all__) <= set(api_page())


@pytest.mark.slow
def test_every_public_parameter_and_field_is_described():
    griffe = pytest.importorskip("griffe", reason="It comes with the extra `docs`.")
    package = griffe.load("fewpixels", search_paths=[ROOT / "src"], docstring_parser="google")
    gaps = [gap for name, options in api_page().items() for gap in undescribed(package[name], name, options)]
    assert not gaps, f"No description: {', '.join(gaps)}"
