"""`make publish`: copy a reference run into the project. Nothing else writes to tracked files."""

import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import nbformat
from PIL import Image

from opengf_lib.errors import InputError
from opengf_lib.methods import LEARNED
from opengf_lib.paths import PROJECT, WEIGHTS, write_if_changed
from opengf_lib.stored import StoredTable
from opengf_lib.study.provenance import hash_notebook_code, list_code_cells
from opengf_lib.study.site.pages import WIDGET_MIME_TYPE
from opengf_lib.training.checkpoints import read_record

MAX_JPEG_BYTES = 100_000


def publish_run(run_directory: Path, project: Path = PROJECT, weights: Path = WEIGHTS) -> None:
    """Copy the notebooks of a reference run, with their figures, tables, stored results and weights.

    A notebook that `run_directory` lacks keeps its published outputs, unless its code has changed. Only files whose
    content differs are rewritten.
    """
    results_directory = project / "data" / "results"
    executed = {}
    for source in sorted((project / "notebooks").glob("*.ipynb")):  # all are checked before any is written
        if _read_provenance(run_directory, source):
            executed[source] = _merge_outputs(run_directory, source)
        elif _read_provenance(results_directory, source).get("code") != hash_notebook_code(nbformat.read(source, 4)):
            raise InputError(
                f"{source.name} has changed. Run: opengf study --profile reference --only {source.name[:2]}"
            )
    if not executed:
        raise InputError(f"{run_directory} has no finished notebook. Run: make reference")
    for source, notebook in executed.items():
        number = source.name[:2]
        # Notebook 11 prints absolute paths.
        text = nbformat.writes(notebook).replace(str(run_directory.resolve()), "runs/reference")
        write_if_changed(source, f"{text}\n".encode())
        _mirror_files(run_directory / "figures", project / "figures", f"{number}_*")
        _mirror_files(run_directory / "results", results_directory, f"{number}_*")
        # The directories of `predictions` are recorded as absolute paths.
        record = (run_directory / "provenance" / f"{number}.json").read_text().replace(f"{project.resolve()}/", "")
        write_if_changed(results_directory / "provenance" / f"{number}.json", record.encode())
        for table in sorted((run_directory / "stored" / number).glob("*.csv")):
            _merge_table(StoredTable.read(table.parent, table.stem), project / "data" / "stored")
    for checkpoint in (run_directory / "weights").glob("*.safetensors"):
        shipped = weights / checkpoint.name
        if not shipped.exists() and checkpoint.stem not in LEARNED:  # a network that a notebook defines
            continue
        if not shipped.exists() or read_record(shipped) != read_record(checkpoint):
            write_if_changed(shipped, checkpoint.read_bytes())


def _read_provenance(directory: Path, source: Path) -> dict[str, Any]:
    path = directory / "provenance" / f"{source.name[:2]}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _mirror_files(source: Path, target: Path, pattern: str) -> None:
    for path in target.glob(pattern):
        if not (source / path.name).exists():
            path.unlink()
    for path in source.glob(pattern):
        write_if_changed(target / path.name, path.read_bytes())


def _merge_table(new: StoredTable, directory: Path) -> None:
    """Add the run's results to a stored table. A training whose weights file is being replaced is removed."""
    table = StoredTable.read(directory, new.kind)
    replaced = {rows[0]["weights"] for rows in new.rows.values() if "weights" in rows[0]}
    retained = {
        key: rows for key, rows in table.rows.items() if key in new.rows or rows[0].get("weights") not in replaced
    }
    StoredTable(new.kind, retained | new.rows, table.arrays | new.arrays).write(directory)


def _merge_outputs(run_directory: Path, source: Path) -> nbformat.NotebookNode:
    """Return the notebook `source` with the run's outputs. Its Markdown may differ from the run's; its code may not."""
    record = _read_provenance(run_directory, source)
    overrides = record.get("overrides", {}).keys() - {"retrain", "predictions"}
    if (record.get("profile"), record.get("corpus")) != ("reference", "open") or overrides:
        raise InputError(f"{run_directory} has no plain reference run of {source.name}. Run: make reference")
    notebook = nbformat.read(source, 4)
    executed = nbformat.read(run_directory / "notebooks" / source.name, 4)
    if hash_notebook_code(notebook) != hash_notebook_code(executed):
        raise InputError(f"{source.name} differs from its copy in {run_directory}. Run it again first.")
    for cell, executed_cell in zip(list_code_cells(notebook), list_code_cells(executed), strict=True):
        # A 3D view's state holds the producers' points, which the project does not redistribute.
        cell.outputs = [output for output in executed_cell.outputs if WIDGET_MIME_TYPE not in output.get("data", {})]
        for output in cell.outputs:
            _compress_image(output.get("data", {}))
        cell.execution_count = executed_cell.execution_count
    notebook.metadata = {name: executed.metadata[name] for name in ("kernelspec", "language_info")}
    return notebook


def _compress_image(data: dict[str, Any]) -> None:
    """Lower the quality of an output's large JPEG, to keep the notebook small. figures/ has the lossless image."""
    content = base64.b64decode(data.get("image/jpeg", ""))
    if len(content) > MAX_JPEG_BYTES:
        buffer = io.BytesIO()
        Image.open(io.BytesIO(content)).save(buffer, "JPEG", quality=35, optimize=True, progressive=True)
        data["image/jpeg"] = base64.b64encode(buffer.getvalue()).decode()


if __name__ == "__main__":
    try:
        publish_run(Path("runs") / "reference")
    except InputError as error:
        sys.exit(f"Error: {error}")
