"""Project and cache paths, file checksums and atomic writes."""

import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opengf_lib.errors import InputError

IMPORTED_AT_NS = time.time_ns()  # a source file modified after this may differ from the code in memory
PACKAGE = Path(__file__).parent
# A wheel bundles the notebooks and tables inside the package; a checkout has them in its root.
PROJECT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
WEIGHTS = PACKAGE / "weights"
RESULTS = PROJECT / "data" / "results"  # the tables of the published reference run
STORED = PROJECT / "data" / "stored"  # the tables of stored results
STUDY_STARTED = "OPENGF_STUDY_STARTED"  # the environment variable that passes the runner's start time to its kernels


def get_cache_directory() -> Path:
    """Return the directory for downloads, prepared sites and experiments: `OPENGF_CACHE`, or the user's cache."""
    import platformdirs

    return Path(os.environ.get("OPENGF_CACHE") or platformdirs.user_cache_dir("opengf")).expanduser()


def get_mirror_directory() -> Path | None:
    """Return the directory in `OPENGF_DATA`, or None if the variable is unset."""
    if not (name := os.environ.get("OPENGF_DATA")):
        return None
    directory = Path(name).expanduser()
    if not directory.is_dir():
        raise InputError(f"OPENGF_DATA names {name}, which is not a directory.")
    return directory


def describe_file_state(path: Path) -> str:
    """Return a file's resolved path, size and modification time, as a change marker that needs no read."""
    return repr((str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns))


def hash_file(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_files_recursively(directory: Path) -> list[Path]:
    """Return the files at any depth below `directory`, following symbolic links and visiting no directory twice."""
    files, visited = [], {directory.resolve()}
    for parent, subdirectories, names in directory.walk(follow_symlinks=True):
        files += [parent / name for name in names]
        targets = {(parent / name).resolve(): name for name in sorted(subdirectories, reverse=True)}
        subdirectories[:] = sorted(name for target, name in targets.items() if target not in visited)
        visited.update(targets)
    return sorted(files)


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError into an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def write_atomically(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, in `scratch` or next to `target`, and rename it to `target` if the block succeeds."""
    with handle_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = (scratch or target.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with handle_write_errors(target):
            yield temporary_path
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_if_changed(target: Path, content: bytes) -> None:
    """Write `content` atomically, unless `target` already has it."""
    if not target.is_file() or target.read_bytes() != content:
        with write_atomically(target) as temporary_path:
            temporary_path.write_bytes(content)
