"""Checksummed files from the mirror, the cache or the network."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from urllib.parse import urlsplit

import pooch
import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ConnectTimeoutError, ProxyError
from urllib3.util import Retry

from opengf_lib.errors import DownloadError, InputError, UnreachableError
from opengf_lib.paths import get_cache_directory, get_mirror_directory, handle_write_errors, hash_file
from opengf_lib.runtime import show_progress

CATALOG_HOST = "https://raw.githubusercontent.com"
CONNECTION_COUNT = 8
TIMEOUT = (10, 30)  # seconds to connect, and between two reads
# urllib3 repeats failed requests, after Retry-After if there is one. pooch repeats truncated and wrong bodies.
REQUEST_RETRY = Retry(
    total=6,
    connect=2,
    backoff_factor=0.5,
    status_forcelist=(429, 500, 502, 503, 504),
    raise_on_status=False,
    retry_after_max=600,
)
BODY_RETRY_COUNT = 3
RESUME_ADVICE = "Completed files are kept, so a rerun resumes."

log = logging.getLogger(__name__)
pooch.get_logger().setLevel("WARNING")  # it would log every file


@dataclass(frozen=True)
class RemoteFile:
    """A pinned file. `path` is relative to the mirror and to the cache's download directory."""

    path: str
    url: str
    sha256: str
    size: int  # bytes


def find_in_mirror(path: str) -> Path | None:
    """Return the mirror's file at the relative `path`, unverified, or None."""
    mirror = get_mirror_directory()
    return mirror / path if mirror and (mirror / path).is_file() else None


def find_local_file(file: RemoteFile) -> Path | None:
    """Return a verified copy of `file`, or None. A checksum mismatch raises in the mirror, but not in the cache."""
    if path := find_in_mirror(file.path):
        if (found := hash_file(path)) != file.sha256:
            raise InputError(f"{path} is not the catalog's file: expected SHA-256 {file.sha256}, found {found}.")
        return path
    path = _get_download_directory() / file.path
    return path if path.is_file() and hash_file(path) == file.sha256 else None


def fetch_files(files: Iterable[RemoteFile]) -> list[Path]:
    """Return a verified local path for each file, downloading those that have none.

    Raises UnreachableError if the host accepts no connection, and DownloadError for any later failure.
    """
    files = list(files)
    paths = {file: find_local_file(file) for file in set(files)}
    if missing := sorted((file for file, path in paths.items() if not path), key=lambda file: (file.size, file.path)):
        _download_files(missing)
    return [paths[file] or _get_download_directory() / file.path for file in files]


def check_reachable(files: Iterable[RemoteFile]) -> None:
    """Download the smallest of `files` that has no local copy, if any, to learn whether the host is reachable."""
    missing = (
        file
        for file in sorted(files, key=lambda file: file.size)
        if not find_in_mirror(file.path) and not find_local_file(file)
    )
    fetch_files(islice(missing, 1))


def _get_download_directory() -> Path:
    return get_cache_directory() / "downloads"


def _download_files(files: list[RemoteFile]) -> None:
    total = sum(file.size for file in files)
    log.info(f"Downloading {total / 1e6:.1f} MB in {len(files):,} files to {_get_download_directory()}.")
    # The pool's threads are daemons, so neither an error nor Ctrl-C waits for another thread's retries.
    with (
        show_progress(None, "download", total=total, unit="B", unit_scale=True) as bar,
        ThreadPool(CONNECTION_COUNT) as pool,
    ):
        bar.update(_download_file(files[0]))  # first, to distinguish an unreachable host from an interrupted download
        try:
            for size in pool.imap_unordered(_download_file, files[1:]):
                bar.update(size)
        except UnreachableError as error:
            raise DownloadError(f"The connection was lost during the download. {RESUME_ADVICE}") from error


def _download_file(file: RemoteFile) -> int:
    """Download and verify one file, and return its size."""
    url = file.url.replace(CATALOG_HOST, (os.environ.get("OPENGF_DOWNLOAD_URL") or CATALOG_HOST).rstrip("/"), 1)
    target = _get_download_directory() / file.path
    registry = pooch.Pooch(target.parent, "", {target.name: file.sha256}, {target.name: url}, BODY_RETRY_COUNT)
    with handle_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            registry.fetch(target.name, downloader=_write_response)
        except _RequestError as failure:
            raise failure.args[0] from failure.__cause__
        except requests.RequestException as error:
            raise DownloadError(f"The response from {url} is incomplete ({error}). {RESUME_ADVICE}") from error
        except ValueError as error:
            message = f"{url} is not the catalog's file: expected SHA-256 {file.sha256}. {RESUME_ADVICE}"
            raise DownloadError(message) from error
    return file.size


class _RequestError(Exception):
    """Carries an error past pooch, which would repeat a request that urllib3 has already retried."""


def _write_response(url: str, path: str, _registry: pooch.Pooch) -> None:
    try:
        response = _get_session().get(url, timeout=TIMEOUT, stream=True)
    except requests.RequestException as error:
        # A refused connection and a failed DNS lookup are ConnectTimeoutErrors too.
        if isinstance(getattr(error.args[0], "reason", None), ConnectTimeoutError | ProxyError):
            advice = "Connect, or set OPENGF_DATA to a mirror directory."
            raise _RequestError(UnreachableError(f"Cannot reach {urlsplit(url).netloc}. {advice}")) from error
        raise _RequestError(DownloadError(f"Cannot download {url} ({error}). {RESUME_ADVICE}")) from error
    with response:
        if not response.ok:
            status = f"HTTP {response.status_code} {response.reason}"
            raise _RequestError(DownloadError(f"Cannot download {url}: {status}. {RESUME_ADVICE}"))
        Path(path).write_bytes(response.content)


@cache
def _get_session() -> requests.Session:
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTION_COUNT, max_retries=REQUEST_RETRY))
    return session
