"""Downloads, from a loopback server that injects faults."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import laspy
import numpy as np
import pooch
import pytest
from index_potree import index_site
from replay import ReplayServer

from opengf_lib.datasets import catalog, corpus, download
from opengf_lib.datasets.corpus import load_corpus
from opengf_lib.datasets.download import CATALOG_HOST, RemoteFile, fetch_files
from opengf_lib.errors import DownloadError, InputError, UnreachableError
from opengf_lib.io.las import build_las
from opengf_lib.study.inputs import list_inputs
from opengf_lib.study.runner import plan_study

CONTENTS = {f"{index:02}.laz": b"points %02d" % index for index in range(40)}
FILES = [
    RemoteFile(f"site/{name}", f"{CATALOG_HOST}/{name}", hashlib.sha256(content).hexdigest(), len(content))
    for name, content in CONTENTS.items()
]


@pytest.fixture
def start_server(tmp_path, monkeypatch, no_mirror):
    served = tmp_path / "served"
    served.mkdir()
    for name, content in CONTENTS.items():
        (served / name).write_bytes(content)
    monkeypatch.setattr(pooch.core, "time", type("NoDelay", (), {"sleep": lambda seconds: None}))
    with ExitStack() as stack:

        def start_replay_server(*arguments, directory=served, **options):
            server = stack.enter_context(ReplayServer(directory, *arguments, **options))
            monkeypatch.setenv("OPENGF_DOWNLOAD_URL", f"{server.url}/")
            return server

        yield start_replay_server


def read_contents(files):
    return [path.read_bytes() for path in fetch_files(files)]


def test_fetch_files_pools_connections_and_repeats_only_damaged_files(start_server, caplog):
    caplog.set_level("INFO")
    server = start_server()
    paths = fetch_files(FILES + FILES[:3])
    assert "in 40 files" in caplog.text
    assert len(server.paths) == 40
    assert len(server.clients) <= download.CONNECTION_COUNT
    paths[7].write_bytes(b"damaged")
    assert read_contents(FILES) == list(CONTENTS.values())
    assert server.paths[40:] == ["/07.laz"]


@pytest.mark.parametrize("fault", [429, 503, "truncated", "html"])
def test_fetch_files_retries_transient_faults(fault, start_server):
    server = start_server(lambda number, path: fault if server.paths.count(path) == 1 and "5" in path else None)
    assert read_contents(FILES[5:16]) == list(CONTENTS.values())[5:16]
    assert len(server.paths) == 11 + 2


def test_fetch_files_honours_retry_after(start_server):
    request_times = []

    def reject_first_request(number, path):
        request_times.append(time.monotonic())
        return 429 if number == 1 else None

    start_server(reject_first_request, retry_after=1)
    fetch_files(FILES[:1])
    assert request_times[1] - request_times[0] >= 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [(429, "HTTP 429"), (503, "HTTP 503"), (404, "HTTP 404"), ("truncated", "incomplete"), ("html", "SHA-256")],
)
def test_fetch_files_raises_on_persistent_fault_and_resumes(fault, message, start_server, cache, monkeypatch):
    monkeypatch.setattr(download.REQUEST_RETRY, "backoff_factor", 0)
    server = start_server(lambda number, path: fault if path == "/01.laz" else None)
    with pytest.raises(DownloadError, match=f"{message}.*a rerun resumes") as caught:
        fetch_files(FILES[:2])
    assert not isinstance(caught.value, UnreachableError)
    assert len(server.paths) <= 2 + download.REQUEST_RETRY.total
    assert [path.name for path in (cache / "downloads" / "site").iterdir()] == ["00.laz"]
    server = start_server()
    fetch_files(FILES[:2])
    assert server.paths == ["/01.laz"]


def test_fetch_files_resumes_after_kill(start_server):
    stalled, released = threading.Event(), threading.Event()

    def block_request(number, path):
        if number > 20:
            stalled.set()
            released.wait()

    start_server(block_request)
    program = f"from opengf_lib.datasets.download import *; fetch_files({FILES})"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        assert stalled.wait(60)
        process.kill()
    released.set()
    server = start_server()
    assert read_contents(FILES) == list(CONTENTS.values())
    assert 20 <= len(server.paths) <= 20 + download.CONNECTION_COUNT


def test_fetch_files_prefers_and_verifies_mirror(start_server, tmp_path, monkeypatch):
    server = start_server()
    shutil.copytree(tmp_path / "served", tmp_path / "mirror" / "site")
    monkeypatch.setenv("OPENGF_DATA", str(tmp_path / "mirror"))
    (path,) = fetch_files(FILES[:1])
    assert (path, server.paths) == (tmp_path / "mirror" / "site" / "00.laz", [])
    path.write_bytes(b"edited")
    with pytest.raises(InputError, match=r"expected SHA-256 \w+, found \w+"):
        fetch_files(FILES[:1])
    monkeypatch.setenv("OPENGF_DATA", str(tmp_path / "mistyped"))
    with pytest.raises(InputError, match=r"OPENGF_DATA.*mistyped"):
        load_corpus()


def test_load_corpus_auto_falls_back_only_if_host_is_unreachable(start_server):
    fallback = load_corpus("auto")
    assert (fallback.name, fallback.fallback_reason[:12]) == ("simulated", "Cannot reach")
    with pytest.raises(UnreachableError, match="set OPENGF_DATA"):
        load_corpus("open", windows=[("isprs", 0)])
    start_server()
    with pytest.raises(DownloadError, match="HTTP 404"):
        load_corpus("auto")


def test_fetch_files_distinguishes_lost_connection_from_unreachable_host(start_server):
    start_server()
    refused_file = RemoteFile("site/other.laz", f"{os.environ['http_proxy']}/other.laz", "0" * 64, 99)
    with pytest.raises(DownloadError, match="a rerun resumes") as caught:
        fetch_files([FILES[0], refused_file])
    assert not isinstance(caught.value, UnreachableError)


@pytest.fixture
def potree_site(mirror, start_server, tmp_path, monkeypatch):
    """A catalog entry for the mirror's small octree, indexed by the tool, and its points from the site's LAZ file."""
    (tmp_path / "served" / "owner").mkdir()
    directory = tmp_path / "served" / "owner" / "repository"
    directory.symlink_to(mirror / "potree_sample")
    source = {"url": f"{CATALOG_HOST}/owner/repository/cloud.js", "window": [5208900, 3905900, 5209100, 3906100]}
    entry = catalog.read_catalog()["sites"]["ky_woodford"] | {"potree": source, "points": 25_402, "ground_points": 3048}
    nodes, fields = index_site(directory, entry)
    source |= fields
    nodes.to_csv(tmp_path / "sample.csv", index=False)
    monkeypatch.setattr(catalog, "NODE_LISTS", tmp_path)
    las = laspy.read(mirror / "ky_woodford" / "ky_woodford.laz")
    x, y = np.round(np.array(las.x), 2), np.round(np.array(las.y), 2)
    las.points = las.points[(x >= 5208900) & (x < 5209100) & (y >= 3905900) & (y < 3906100)]
    las.write(tmp_path / "expected.laz")
    return entry, catalog.read_cloud(tmp_path / "expected.laz", catalog.build_epsg_reference(3089), ())


def describe_site(entry):
    return corpus._describe_site("sample", entry, {"credit": "", "country": ""})


def sort_rows(cloud):
    return sorted(map(tuple, np.column_stack([cloud.xyz, cloud.classes]).tolist()))


def test_read_site_potree_nodes_match_laz_coordinates_exactly(potree_site, start_server, cache, monkeypatch):
    entry, expected = potree_site
    server = start_server(lambda number, path: {1: "html", 4: 429, 6: "truncated", 9: 503}.get(number))
    assert sort_rows(catalog.read_site("sample", entry)) == sort_rows(expected)
    assert server.paths[0] == server.paths[1]
    assert not [path for path in server.paths if path.endswith(".hrc")]
    request_count = len(server.paths)
    monkeypatch.setenv("OPENGF_DATA", str((cache / "downloads").rename(cache / "mirror")))  # as docs/teaching.md does
    assert len(catalog.read_site("sample", entry)) == len(expected)
    assert len(server.paths) == request_count


def test_site_load_fetches_window_lazily_and_matches_full_crop(potree_site, start_server):
    server = start_server()
    site = describe_site(potree_site[0])
    cloud = site.load(10).with_name("renamed")
    assert cloud.identity != site.load(11).identity
    assert server.paths == []
    assert len(cloud) > 100
    assert len(server.paths) < len(site.list_files(0))
    for size in (10, 25, 45):
        assert site.load(size).fingerprint == site.load().crop_window(size).fingerprint


def test_read_site_rejects_wrong_point_counts(potree_site, start_server):
    start_server()
    with pytest.raises(InputError, match=r"should have \(25402, 1\) .* has \(25402, 3048\)"):
        catalog.read_site("sample", potree_site[0] | {"ground_points": 1})


def test_read_site_accepts_assembled_mirror_file_and_rejects_others(potree_site, tmp_path, monkeypatch):
    entry, expected = potree_site
    source = laspy.read(tmp_path / "expected.laz")
    las = build_las(catalog.get_coordinates(source), np.array(source.classification), 0.01)  # with other offsets
    (tmp_path / "sample").mkdir()
    path = tmp_path / "sample" / "ky_woodford.laz"
    las.write(path)
    monkeypatch.setenv("OPENGF_DATA", str(tmp_path))
    with pytest.raises(InputError, match="not the catalog's file"):
        catalog.read_site("sample", entry)
    las.header.generating_software = catalog.ASSEMBLED_SOFTWARE_ID
    las.write(path)
    assert sort_rows(catalog.read_site("sample", entry)) == sort_rows(expected)


def test_list_inputs_laptop_profile_is_under_975_files_and_350_mb(no_mirror):
    inputs = {
        pair
        for path, parameters in plan_study("laptop", [], {}).items()
        for pair in list_inputs(path.name[:2], parameters)
    }
    sites = load_corpus("open").sites.values()
    windows = [(site, size) for part, size in inputs for site in sites if part in (site.split, site.name)]
    files = {file for site, size in windows for file in site.list_files(size)}
    assert len({site.name for site, _ in windows}) == len(sites)
    assert len(files) < 975
    assert sum(file.size for file in files) < 350e6


def test_load_corpus_downloads_supplementary_sites_by_name_but_not_by_split(start_server):
    server = start_server()
    load_corpus("open", ["nz_coromandel"], [("validation", 0)])
    assert server.paths == []
    with pytest.raises(DownloadError, match=r"Coromandel.*HTTP 404"):
        load_corpus("open", ["nz_coromandel"], [("nz_coromandel", 0)])
