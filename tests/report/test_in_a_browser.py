"""The page in headless Chromium. CHROMIUM may name the program."""

import os
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import fewpixels as fp
from tests import toys

PROGRAM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(PROGRAM is None, reason="Chromium is not installed")]
NAMES = [
    "<img src=x onerror=alert(1)>",
    '"><script>alert(2)<\\script>',
    "=1+1 $\\x$ {{7*7}} 猫 " + "long" * 30,
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, clean = tmp_path_factory.mktemp("<b>runs"), toys.images(40)
    model = toys.Then(toys.linear(), before=lambda images: images.detach())
    for number, (image, label) in enumerate(zip(clean, toys.predictions(model, clean), strict=True)):
        (folder := root / "<i>data" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(
            folder / f"<u>{number}.png"
        )
    data = fp.load_data(root / "<i>data", classes=NAMES)
    return [
        fp.evaluate(
            model, data, [fp.Budget(k), fp.Budget(9)], root / f"<u>{k}", method=["auto", "saif"], passes=30
        )
        for k in (1, 2)
    ]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so neither the page nor the browser can reach anything.
        yield playwright.chromium.launch(
            executable_path=PROGRAM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def visit(browser):
    surprises = []

    def opened(path, width=1200, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        for event in ("console", "dialog", "pageerror"):
            page.on(event, lambda what: surprises.append(what))
        page.on("request", lambda what: what.url.endswith("/report.html") or surprises.append(what))
        page.goto(path.as_uri())
        return page

    yield opened
    assert not surprises


@pytest.mark.parametrize("width", [1200, 360])
@pytest.mark.parametrize("count", [1, 2])
def test_it_fits_the_screen_and_names_stay_text(runs, visit, width, count):
    page = visit(fp.write_report(*runs[:count]), width)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    assert page.locator("u, i").count() == 0 and page.locator("script").count() == 1
    text = page.inner_text("body")
    assert all(name[:50] in text for name in NAMES) and "first layer has no gradient" in text
    if count == 1:
        assert page.locator(".figures div").first.bounding_box()["y"] < 600


def test_the_gallery_filters_by_class_within_each_run(runs, visit):
    first, second = visit(fp.write_report(*runs)).locator(".examples").all()
    labels = [example.label for example in runs[0].examples()]
    assert first.locator("figure:visible").count() == 12 < len(labels)
    first.locator("button").click()
    assert first.locator("figure:visible").count() == len(labels)
    first.locator("select").select_option(label=NAMES[1])
    assert first.locator("figure:visible b:first-child").all_inner_texts() == [NAMES[1]] * min(
        12, labels.count(1)
    )
    assert len(set(second.locator("figure:visible b:first-child").all_inner_texts())) == 3


def test_without_scripts_every_example_shows(runs, visit):
    page = visit(fp.write_report(runs[0]), java_script_enabled=False)
    assert page.locator(".gallery figure:visible").count() == len(list(runs[0].examples()))


def test_nothing_is_cut_off_on_paper(runs, visit):
    page = visit(fp.write_report(*runs), 680)
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 680
    assert 4 < len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) < 20
