"""Overwrite protection of the commands' outputs, and their scratch directories."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from opengf_lib.cache import Key, ResultCache
from opengf_lib.errors import InputError
from opengf_lib.paths import describe_file_state, handle_write_errors, hash_file, write_atomically
from opengf_lib.stored import Result

SCRATCH_SUFFIX = ".opengf-scratch"


class Output:
    """A file generated from `inputs`. The cache records its checksum; a file without a record is never replaced.

    Parameters
    ----------
    path : Path
    inputs : sequence of Path or str
    run_key : str
        Identifies the inputs and settings, so that an up-to-date file can be skipped.
    """

    def __init__(self, path: Path, inputs: Sequence[Path | str], run_key: str = "") -> None:
        self.path = path.absolute()
        self.run_key = run_key
        self.key = Key("outputs", {"path": path.resolve()})
        self.inputs = repr(sorted({str(Path(source).resolve()) for source in inputs}))

    def _is_recorded(self, **expected: str) -> bool:
        record = ResultCache().find(self.key)
        return record is not None and expected.items() <= record.rows[0].items()

    def is_current(self) -> bool:
        """Return whether a call with the same `run_key` wrote the file, and it has not changed since."""
        return self.path.exists() and self._is_recorded(run_key=self.run_key, state=describe_file_state(self.path))

    def require_replaceable(self, overwrite: bool) -> None:
        """Raise InputError if the file exists and is not the unedited output of the same inputs, unless `overwrite`."""
        if overwrite or not self.path.exists():
            return
        if not (self._is_recorded(inputs=self.inputs) and self._is_recorded(sha256=hash_file(self.path))):
            raise InputError(
                f"{self.path} exists and is not on record as the unedited output of the same input. "
                "Name another output, or give --overwrite (overwrite=True) to replace it."
            )

    @contextmanager
    def write_atomically(self, scratch: Path | None = None) -> Iterator[Path]:
        """Yield a temporary path, in `scratch` if given, that becomes the recorded output if the block finishes."""
        with write_atomically(self.path, scratch) as temporary_path:
            yield temporary_path
            record = {"inputs": self.inputs, "run_key": self.run_key, "sha256": hash_file(temporary_path)}
        with suppress(InputError):  # with a read-only cache, a rerun needs `overwrite`
            ResultCache().save(self.key, Result([record | {"state": describe_file_state(self.path)}]))


def remove_stale_scratch(directory: Path) -> None:
    """Remove the scratch directories that killed runs left in `directory`. Those in use are locked."""
    for scratch in directory.glob(f".*{SCRATCH_SUFFIX}"):
        with suppress(OSError), _lock_scratch(scratch):  # filelock's Timeout is an OSError
            pass


@contextmanager
def create_scratch(target: Path) -> Iterator[Path]:
    """Yield a directory on the file system of `target`, which has space for a survey and is shared with a cluster."""
    scratch = target.absolute().with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:12]}{SCRATCH_SUFFIX}")
    with ExitStack() as stack:
        with handle_write_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_lock_scratch(scratch))  # before it exists, or another run could remove it as stale
            scratch.mkdir(0o700)
        yield scratch


@contextmanager
def _lock_scratch(scratch: Path) -> Iterator[None]:
    """Hold the lock of `scratch`, and remove the directory and its lock file on exit."""
    lock_file = scratch.with_suffix(".lock")
    with ExitStack() as stack:
        lock = FileLock(lock_file, blocking=False).acquire()
        stack.callback(lock_file.unlink, missing_ok=True)
        stack.enter_context(lock)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield
