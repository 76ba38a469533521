"""The static site: its links, resources and equations, a run's outputs in it, and its layout in Chromium."""

import json
import re
import shutil
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from IPython.core.formatters import DisplayFormatter
from selenium.webdriver.support.wait import WebDriverWait

import opengf_lib
from opengf_lib import plots, start_run
from opengf_lib.errors import InputError
from opengf_lib.paths import PROJECT
from opengf_lib.study import runner, site
from opengf_lib.study.site.pages import WIDGET_MIME_TYPE, WIDGET_NOTE, build_pages

LABEL = 'my "filter" <b>v2</b> [a](b) & co'
FALLBACK_NOTE = "This notebook is not part of this run."
EQUATION = r"$$\begin{aligned} a &= \frac{b}{c} \\ d &< \text{e<f} \end{aligned}$$"


class Page(HTMLParser):
    """The elements, ids and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.markup = path.read_text(encoding="utf-8")
        self.feed(self.markup)
        self.ids = {attributes.get("id") for _, attributes in self.elements}
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def write_executed_notebook(run_directory):
    """Write notebook 00 as a run's copy, with a widget, and with a figure and a finding that quote `LABEL`."""
    outputs = [nbformat.v4.new_output("display_data", {WIDGET_MIME_TYPE: {"model_id": "0"}, "text/plain": "Figure()"})]

    def record_output(value, raw=False):
        data, metadata = (value, {}) if raw else DisplayFormatter().format(value)
        outputs.append(nbformat.v4.new_output("display_data", data, metadata=metadata))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opengf_lib.study.notebook.display", record_output)
        run = start_run("00", None, out=str(run_directory))
        run.save_figure(plots.create_figure()[0], "empty", alt=LABEL)
        run.show_finding(f"{LABEL} is in `<directory>`.")
    (source,) = runner.find_notebooks(["00"])
    notebook = nbformat.read(source, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("plots.create_3d_widget(cloud)", outputs=outputs))
    notebook.cells.append(nbformat.v4.new_markdown_cell(EQUATION))
    notebook.metadata.widgets = {"application/vnd.jupyter.widget-state+json": {"state": {}}}
    nbformat.write(notebook, run.prepare_path("notebooks", source.name))
    run.prepare_path("provenance", "00.json").write_text(json.dumps({"profile": "smoke", "corpus": "simulated"}))


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The site of a run of notebook 00, moved out of the run directory."""
    run_directory = tmp_path_factory.mktemp("run")
    write_executed_notebook(run_directory)
    site.build_site(run_directory)
    return (run_directory / "html").rename(tmp_path_factory.mktemp("copy") / "my site")


@pytest.fixture(scope="module")
def pages(site_directory):
    return {path: Page(path) for path in site_directory.rglob("*.html") if "_static" not in path.parts}


def test_links_resolve_inside_the_site_and_no_resource_is_remote(site_directory, pages):
    failures = set()
    for path, page in pages.items():
        for tag, attributes in page.elements:
            address = attributes.get("href") or attributes.get("src") or attributes.get("action") or ""
            url = urlsplit(address)
            if url.scheme == "data" or (tag == "a" and url.scheme in ("http", "https")):
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            exists = not url.scheme and not url.netloc and target.is_file() and site_directory in target.parents
            if not exists or (url.fragment and unquote(url.fragment) not in pages[target].ids):
                failures.add((path.name, address))
    assert len(pages) > 40
    assert not failures
    for path in site_directory.rglob("*.css"):
        assert not re.search(r"(url\(|@import) *[\"']?(https?:)?//", path.read_text(encoding="utf-8")), path


def test_every_image_has_alt_text(pages):
    images = [attributes for page in pages.values() for tag, attributes in page.elements if tag == "img"]
    assert len(images) > 30
    assert all(image.get("alt") for image in images)


def test_equations_are_mathml_without_unknown_commands(site_directory, pages):
    for path, page in pages.items():
        for equation in re.findall(r"<math .*?</math>", page.markup, re.DOTALL):
            assert not re.search(r"\\|&amp;", equation), (path.name, equation)
    assert re.search("<mtable.*<mfrac>.*e&lt;f", pages[site_directory / "notebooks/00_start_here.html"].markup)


def test_run_outputs_replace_the_published_ones_and_labels_stay_text(site_directory, pages):
    page = pages[site_directory / "notebooks/00_start_here.html"]
    assert f"Finding. {LABEL} is in <directory>." in page.text
    assert LABEL in [attributes["alt"] for tag, attributes in page.elements if tag == "img"]
    assert WIDGET_NOTE in page.text
    assert FALLBACK_NOTE not in page.text
    assert FALLBACK_NOTE in pages[site_directory / "notebooks/04_benchmark.html"].text
    assert "this run: 00 (smoke profile, simulated corpus)" in pages[site_directory / "index.html"].text


def test_published_site_has_no_note_about_a_run(tmp_path):
    assert not [name for name, content in build_pages(tmp_path).items() if FALLBACK_NOTE.encode() in content]


def test_index_links_every_notebook_and_manual_page(site_directory, pages):
    links = {attributes.get("href") for _, attributes in pages[site_directory / "index.html"].elements}
    paths = [*PROJECT.glob("notebooks/*.ipynb"), *PROJECT.glob("docs/*.md")]
    assert links >= {f"{path.parent.name}/{path.stem}.html" for path in paths}


def test_api_reference_lists_every_public_callable(site_directory, pages):
    ids = pages[site_directory / "docs/api_reference.html"].ids
    for module in (opengf_lib, plots):
        assert ids >= {f"{module.__name__}.{name}" for name in module.__all__ if callable(getattr(module, name))}


def test_bibliography_has_every_citation():
    keys = re.findall(r"^- \*\*(\w+ \d{4})", (PROJECT / "docs/references.md").read_text("utf-8"), re.MULTILINE)
    text = "".join(path.read_text("utf-8") for path in [*PROJECT.glob("notebooks/*.ipynb"), *PROJECT.glob("docs/*.md")])
    citations = re.findall(r"\[(\w+)[^]\[]*? (\d{4})\w?\]\((?:\.\./docs/)?references\.md\)", text)
    assert citations
    assert {f"{author} {year}" for author, year in citations} <= set(keys)


@pytest.fixture
def stubbed_study(monkeypatch):
    """Make `run_study` copy its notebooks instead of executing them, and build the site."""
    monkeypatch.delenv("OPENGF_SITE")
    monkeypatch.setattr(runner, "_execute_notebook", lambda source, target, *_: shutil.copy(source, target))


def test_run_study_succeeds_with_one_warning_if_the_site_fails(stubbed_study, tmp_path, caplog):
    (tmp_path / ".sphinx").touch()
    runner.run_study("smoke", ["11"], {"survey": "tile.laz"}, tmp_path)
    assert (tmp_path / "provenance" / "11.json").exists()
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert re.fullmatch(r"The site .* was not updated: Cannot write .*", warning)


@pytest.mark.slow
def test_run_study_updates_the_site_even_if_a_notebook_fails(stubbed_study, tmp_path, monkeypatch):
    runner.run_study("smoke", ["11"], {"survey": "tile.laz"}, tmp_path)
    assert "this run: 11 (smoke profile" in Page(tmp_path / "html/index.html").text

    def fail_notebook(source, target, *_):
        shutil.copy(source, target)
        raise InputError("The cell failed.")

    monkeypatch.setattr(runner, "_execute_notebook", fail_notebook)
    with pytest.raises(InputError, match="The cell failed"):
        runner.run_study("smoke", ["11"], {"survey": "tile.laz"}, tmp_path)
    assert "this run: 11 (did not finish)" in Page(tmp_path / "html/index.html").text


# Returns the elements that are cut off: wider than their box or the viewport, unless inside a scrolling container.
FIND_CLIPPED_ELEMENTS = """
const viewportWidth = document.documentElement.clientWidth;
const isScrollable = node => node && !node.matches('article') &&
    (getComputedStyle(node).overflowX === 'auto' || isScrollable(node.parentElement));
return [...document.querySelectorAll('article :is(pre, table, img, math, p)')].filter(node =>
    node.matches('pre') && node.scrollWidth > node.clientWidth + 1 ||
    node.matches('img') && !node.naturalWidth ||
    node.getBoundingClientRect().right > viewportWidth + 1 && !isScrollable(node.parentElement)
).map(node => node.outerHTML.slice(0, 200));
"""


@pytest.mark.slow
@pytest.mark.parametrize("width", [1400, 375], ids=["desktop", "phone"])
def test_pages_load_offline_and_nothing_is_clipped(width, site_directory, pages, browser):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    for path in pages:
        browser.get(path.as_uri())
        assert not browser.execute_script(FIND_CLIPPED_ELEMENTS), path.name
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width, path.name
        assert not browser.get_log("browser"), path.name


@pytest.mark.slow
def test_search_works_from_a_file_url(site_directory, browser):
    browser.get(f"{(site_directory / 'search.html').as_uri()}?q=voxel")
    WebDriverWait(browser, 30).until(lambda _: browser.find_elements("css selector", "ul.search a[href*=glossary]"))
    assert not browser.get_log("browser")
