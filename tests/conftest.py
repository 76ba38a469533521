"""Shared fixtures. No test reads the user's cache or contacts another host."""

import os
import shutil
import socket
from pathlib import Path

import bench
import matplotlib as mpl
import pytest
from clouds import make_house

from opengf_lib.datasets.corpus import load_corpus

mpl.use("agg")
MIRROR = os.environ.get("OPENGF_DATA")


def skip_or_fail(reason):
    """Skip the test, or fail it in CI, where everything is installed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """Proxy every download, except from loopback, to a closed loopback port."""
    with socket.socket() as closed_socket, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENGF_CACHE", str(tmp_path_factory.mktemp("cache")))  # for fixtures that outlive a test
        patch.delenv("OPENGF_DOWNLOAD_URL", raising=False)
        patch.setenv("OPENGF_SITE", "0")  # only the site's tests build it
        closed_socket.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy"):
            for spelling in (name, name.upper()):
                patch.setenv(spelling, f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        for spelling in ("no_proxy", "NO_PROXY"):
            patch.setenv(spelling, "127.0.0.1,localhost")
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_mirror(monkeypatch):
    monkeypatch.delenv("OPENGF_DATA", raising=False)


@pytest.fixture(scope="session")
def mirror():
    return Path(MIRROR).resolve() if MIRROR else skip_or_fail("set OPENGF_DATA to a mirror of the open corpus")


@pytest.fixture(scope="session")
def formats(mirror):
    return mirror / "formats" if (mirror / "formats").is_dir() else skip_or_fail("the mirror has no formats directory")


@pytest.fixture(scope="session")
def corpus(mirror):
    return load_corpus("open")


@pytest.fixture(scope="session")
def isprs(corpus):
    return corpus.load_split("isprs")


@pytest.fixture(scope="session")
def peers():
    return bench.PEER_PYTHON.parent if bench.PEER_PYTHON.exists() else skip_or_fail("run `make .peers`")


@pytest.fixture
def browser():
    """Headless Chromium, which can resolve no host name."""
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        skip_or_fail("put chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless enable-unsafe-swiftshader disable-background-networking disable-component-update disable-sync"
    for flag in [*flags.split(), "window-size=1300,900", *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="session")
def house():
    return make_house()


def pytest_collection_modifyitems(items):
    """Schedule the notebooks first, then the files by descending size, so that parallel workers finish together."""

    def get_priority(item):
        is_doctest = not item.path.name.startswith("test_")
        return item.path.name != "test_notebooks.py", is_doctest, -item.path.stat().st_size, item.path

    items.sort(key=get_priority)


@pytest.fixture
def restore_registry():
    """Undo the test's calls of `register_method`."""
    from opengf_lib.methods import METHODS

    original = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(original)
