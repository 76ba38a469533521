"""Stored results: CSV tables of configuration, scores, hardware and commit, and NPZ files of their arrays."""

import csv
import hashlib
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from opengf_lib.paths import write_if_changed

Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """Rows of JSON values, and named arrays. `commit` is that of a stored result, and None for any other."""

    rows: list[Row]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    commit: str | None = None

    @property
    def source(self) -> str:
        """The value of the `source` column in a notebook's tables."""
        return "trained here" if self.commit is None else "stored"


@dataclass
class StoredTable:
    """The results of one kind, by `id`: a checksum of the configuration's cells. A result may have several rows."""

    kind: str
    rows: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # by "<id>/<name>"

    @classmethod
    def read(cls, directory: Path, kind: str) -> Self:
        """Read `<kind>.csv` and `<kind>.npz`. A table without files is empty."""
        table = cls(kind)
        csv_path, npz_path = directory / f"{kind}.csv", directory / f"{kind}.npz"
        if csv_path.exists():
            for row in csv.DictReader(csv_path.read_text(encoding="utf-8").splitlines()):
                table.rows.setdefault(row["id"], []).append(row)
        if npz_path.exists():
            with np.load(npz_path) as archive:
                table.arrays = dict(archive)
        return table

    def find(self, config: Row) -> Result | None:
        """Return the result with this configuration. Clouds are keyed by their `identity`, so none is loaded."""
        if not self.rows or (result_id := _hash_config(config)) not in self.rows:
            return None
        cells = self.rows[result_id]
        key_columns = {"id", "commit", *config}
        rows = [{name: _parse_cell(cell) for name, cell in row.items() if name not in key_columns} for row in cells]
        arrays = {key.partition("/")[2]: array for key, array in self.arrays.items() if key.startswith(result_id)}
        return Result(rows, arrays, cells[0]["commit"])

    def add(self, config: Row, result: Result, commit: str) -> None:
        """Add or replace a result. One that was stored before keeps its own commit."""
        result_id = _hash_config(config)
        self.rows[result_id] = [
            {"id": result_id, **_format_row(normalise_numbers(config) | row), "commit": result.commit or commit}
            for row in result.rows
        ]
        self.arrays |= {f"{result_id}/{name}": array for name, array in result.arrays.items()}

    def write(self, directory: Path) -> None:
        """Write the files whose content has changed."""
        rows = [row for group in self.rows.values() for row in group]
        columns = list(dict.fromkeys(name for row in rows for name in row))
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_if_changed(directory / f"{self.kind}.csv", text.getvalue().encode())
        if self.arrays:
            archive = io.BytesIO()
            np.savez_compressed(archive, allow_pickle=False, **self.arrays)
            write_if_changed(directory / f"{self.kind}.npz", archive.getvalue())


def normalise_numbers(value: Any) -> Any:
    """Return a configuration with plain Python numbers, and integral ones as int, so that 10 and 10.0 are equal."""
    match value:
        case dict():
            return {name: normalise_numbers(item) for name, item in value.items()}
        case list() | tuple():
            return [normalise_numbers(item) for item in value]
        case np.generic():
            return normalise_numbers(value.item())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _hash_config(config: Row) -> str:
    return _hash_text(json.dumps(_format_row(normalise_numbers(config)), sort_keys=True))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _format_row(row: Row) -> dict[str, str]:
    return {name: _format_cell(value) for name, value in row.items()}


def _format_cell(value: Any) -> str:
    if hasattr(value, "identity"):
        return f"{value.name} #{value.identity[:12]}"
    if isinstance(value, list) and value and hasattr(value[0], "identity"):
        suffix = f" and {len(value) - 1} more" if len(value) > 1 else ""
        return f"{value[0].name}{suffix} #{_hash_text(' '.join(map(_format_cell, value)))}"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _parse_cell(cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        return cell
