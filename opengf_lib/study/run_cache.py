"""`RunCache`: a result cache that also collects the results that `make publish` stores."""

from collections.abc import Callable
from pathlib import Path

from opengf_lib import __version__
from opengf_lib.cache import Key, ResultCache
from opengf_lib.stored import Result, StoredTable
from opengf_lib.study.provenance import get_commit


class RunCache(ResultCache):
    """A `ResultCache` that collects the publishable results of one notebook run."""

    def __init__(self, retrain: bool = False) -> None:
        super().__init__(retrain)
        self._publishable: dict[str, StoredTable] = {}
        self._commit = get_commit() or __version__

    def get_publishable(self, key: Key, compute: Callable[[], Result]) -> Result:
        """Return the result of `get`, and add it to the publishable tables."""
        return self.keep_result(key, self.get(key, compute))

    def keep_result(self, key: Key, result: Result) -> Result:
        """Add `result` to the publishable tables, and return it."""
        self._publishable.setdefault(key.kind, StoredTable(key.kind)).add(key.config, result, self._commit)
        return result

    def write_publishable(self, directory: Path) -> None:
        """Write the publishable tables to `directory`."""
        for table in self._publishable.values():
            table.write(directory)
