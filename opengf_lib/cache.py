"""`ResultCache`: every expensive result is looked up in the stored tables, then in the local cache, then computed."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from opengf_lib.paths import STORED, STUDY_STARTED, get_cache_directory, handle_write_errors, write_atomically
from opengf_lib.source import hash_source
from opengf_lib.stored import Result, StoredTable, normalise_numbers


@dataclass(frozen=True, eq=False)
class Key:
    """The inputs that determine a result.

    Attributes
    ----------
    kind : the name of the stored table, and of the cache's subdirectory.
    config : JSON values, point clouds and datasets.
    modules : the library modules that compute the result. Without any, no edit or upgrade invalidates the entry.
    """

    kind: str
    config: dict[str, Any]
    modules: Sequence[str] = ()

    @cached_property
    def path(self) -> Path:
        """The cache file. Clouds are keyed by their `fingerprint`, so this loads their points."""
        config = normalise_numbers(self.config)
        text = json.dumps(config, sort_keys=True, default=lambda value: getattr(value, "fingerprint", str(value)))
        return get_cache_directory() / self.kind / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.npz"

    @cached_property
    def source(self) -> str:
        """The checksum of the code. The cache file holds it, so a recomputed entry replaces the outdated one."""
        return hash_source(__name__, *self.modules) if self.modules else ""


class ResultCache:
    """Finds results by key. With `retrain`, stored results and those cached before this study began are ignored."""

    def __init__(self, retrain: bool = False) -> None:
        self.retrain = retrain
        self._saved_paths: set[Path] = set()
        self._tables: dict[str, StoredTable] = {}

    def get(self, key: Key, compute: Callable[[], Result]) -> Result:
        """Return the result for `key`, computing it once even if several processes request it concurrently."""
        if result := self.find(key):
            return result
        with handle_write_errors(key.path):
            key.path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(key.path.with_suffix(".lock")).acquire()
        with lock:
            return self.find(key) or self.save(key, compute())

    def find(self, key: Key) -> Result | None:
        """Return the stored or cached result, or None if there is none or it is outdated or damaged."""
        if key.kind not in self._tables:
            self._tables[key.kind] = StoredTable.read(STORED, key.kind)
        if not self.retrain and (result := self._tables[key.kind].find(key.config)):
            return result
        path, source = key.path, key.source  # the checksum is taken now: a file may be edited during the computation
        try:
            # A result of an earlier notebook of the same study counts as retrained.
            is_recent = path.stat().st_mtime > float(os.environ.get(STUDY_STARTED, "inf"))
            if self.retrain and not is_recent and path not in self._saved_paths:
                return None
            with path.open("rb") as file, np.load(file) as archive:
                header = json.loads(archive["header"].item())
                if header["source"] != source:
                    return None
                return Result(header["rows"], {name: archive[name] for name in header["arrays"]})
        except OSError, EOFError, KeyError, ValueError, RuntimeError, BadZipFile, zlib.error:
            return None

    def save(self, key: Key, result: Result) -> Result:
        """Write a result to the cache, atomically and without pickle, and return it."""
        header = {"source": key.source, "rows": result.rows, "arrays": list(result.arrays)}
        with write_atomically(key.path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, header=json.dumps(header), allow_pickle=False, **result.arrays)
        self._saved_paths.add(key.path)
        return result
